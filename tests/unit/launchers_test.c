/* How many ranks each launcher's command line starts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rules/launchers.h"
#include "tests/unit/unit.h"

static void expect(const char *command, const char *expected)
{
    char *line = strdup(command), *rest = line, *argv[32], found[64];
    for (size_t i = 0; (argv[i] = strsep(&rest, " ")); i++)
        ;
    struct launch launch = launch_read(argv);
    if (launch.ranks)
        snprintf(found, sizeof found, "%u", launch.ranks);
    else
        snprintf(found, sizeof found, launch.script ? "unknown" : "program");
    free(line);
    if (strcmp(found, expected) != 0)
        fail_msg("%s: %s, not %s", command, found, expected);
}

static void a_launchers_flags_give_its_ranks_on_this_node(void **)
{
    expect("torchrun --nproc-per-node 8 train.py", "8");
    expect("/opt/env/bin/torchrun --standalone --log-dir /tmp/logs --nproc_per_node=4 train.py", "4");
    expect("torchrun --nproc_per_node 2 --nproc_per_node 8 train.py", "8");
    expect("python -m torch.distributed.launch --nproc_per_node 3 train.py", "3");
    expect("colossalai run --nproc_per_node 4 train.py", "4");
    expect("accelerate launch --multi_gpu --num_processes 8 train.py", "8");
    expect("deepspeed --num_gpus 4 train.py", "4");
    expect("python -m paddle.distributed.launch --nproc_per_node 3 train.py", "3");
    expect("mpirun -x A=1 --bind-to none -np 6 ./train", "6");
    expect("mpirun -np 16 -N 8 ./train", "8");
    expect("mpiexec -n 16 -ppn 2 ./train", "2");
    expect("mpiexec -n 1 ./server : -n 7 ./worker", "8");
    expect("horovodrun -np 4 -H localhost:4 python train.py", "4");
    expect("srun --ntasks-per-node=4 python train.py", "4");
}

static void where_they_do_not_the_ranks_are_unknown_or_overestimated(void **)
{
    expect("torchrun --nproc-per-node gpu train.py", "unknown");
    expect("torchrun --nproc-per-node", "unknown");
    expect("accelerate launch --config_file a.yaml train.py", "unknown");
    expect("deepspeed --include localhost:1,5,6 train.py", "unknown");
    expect("mpirun ./train", "unknown");
    expect("mpirun -np 16 --map-by ppr:4:node ./train", "16");
    expect("srun -n 64 python train.py", "unknown");
    expect("bash train.sh", "unknown");
    expect("./train.sh torchrun --nproc-per-node 2", "unknown");
}

static void the_programs_own_words_are_not_the_launchers(void **)
{
    expect("torchrun train.py --nproc-per-node 8", "unknown");
    expect("torchrun --nproc-per-node 4 -m train", "4");
    expect("mpirun -np 8 train -N 1", "8");
    expect("mpirun -np 8 --use-hwthread-cpus ./train -N 1", "8");
    expect("mpirun -np 8 python -m train -N 1", "8");
    expect("mpirun -np 8 ./train --out runs/torchrun", "8");
    expect("python train.py --launcher torchrun", "program");
    expect("env SCRIPT=train.py torchrun --nproc-per-node 8 train.py", "8");
    expect("env SHELL=/bin/bash ./train", "program");
}

static void the_innermost_launcher_counts_behind_any_wrapper(void **)
{
    expect("env A=1 nice -n 5 time torchrun --nproc-per-node 8 train.py", "8");
    expect("srun --ntasks-per-node 1 torchrun --nproc-per-node 8 train.py", "8");
    expect("mpirun -np 2 python -m torch.distributed.run --nproc-per-node 4 train.py", "4");
    expect("srun --pty mpirun -np 4 ./train", "4");
    expect("conda run -n deepspeed torchrun --nproc-per-node 2 train.py", "2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_launchers_flags_give_its_ranks_on_this_node),
        cmocka_unit_test(where_they_do_not_the_ranks_are_unknown_or_overestimated),
        cmocka_unit_test(the_programs_own_words_are_not_the_launchers),
        cmocka_unit_test(the_innermost_launcher_counts_behind_any_wrapper),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

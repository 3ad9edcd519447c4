/* How many ranks each launcher's command line starts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/run/launchers.h"
#include "tests/unit/unit.h"

static void expect(const char *command, const char *expected)
{
    char *line = strdup(command), *rest = line, *argv[32], found[64];
    for (size_t i = 0; (argv[i] = strsep(&rest, " ")); i++)
        ;
    struct launch launch = launch_read(argv);
    if (launch.script || launch.per_device || !launch.known)
        snprintf(found, sizeof found,
                 launch.script       ? "unknown"
                 : launch.per_device ? "per device"
                                     : "program");
    else
        snprintf(found, sizeof found, launch.devices ? "%u on %s" : "%u", launch.ranks, launch.devices);
    free(line);
    if (strcmp(found, expected) != 0)
        fail_msg("%s: %s, not %s", command, found, expected);
}

static void torchrun(void **state)
{
    (void)state;
    expect("torchrun train.py", "1");
    expect("torchrun --nproc-per-node 8 train.py", "8");
    expect("/opt/env/bin/torchrun --standalone --log-dir /tmp/logs --nproc_per_node=4 train.py", "4");
    expect("torchrun --nproc_per_node 2 --nproc_per_node 8 train.py", "8");
    expect("torchrun --nproc-per-node gpu train.py", "per device");
    expect("torchrun --nproc-per-node", "1");
    expect("python -m torch.distributed.launch --nproc_per_node 3 train.py", "3");
    expect("python -mtorch.distributed.run --nproc 3 train.py", "3");
    expect("torchrun --log-dir python_logs --nproc-per-node 8 train.py", "8");
    expect("torchrun --nproc_per_n 2 train.py", "2");
    expect("python lib/torch/distributed/run.py --nproc-per-node 4 train.py", "4");
    expect("colossalai run --nproc_per_node 4 train.py", "4");
    setenv("PET_NPROC_PER_NODE", "5", true);
    expect("torchrun train.py", "5");
    unsetenv("PET_NPROC_PER_NODE");
}

static void accelerate_deepspeed_and_paddle(void **state)
{
    (void)state;
    expect("accelerate launch --multi_gpu --num_processes 8 train.py", "8");
    expect("accelerate launch --num_processes=16 --num_machines=2 train.py", "8");
    expect("accelerate launch --gpu_ids 2,3 train.py", "2 on 2,3");
    expect("accelerate launch --config_file a.yaml train.py", "unknown");
    expect("deepspeed train.py", "per device");
    expect("deepspeed --num_gpus 4 train.py", "4");
    expect("deepspeed --include localhost:1,5,6 train.py", "3 on 1,5,6");
    expect("python -m paddle.distributed.launch train.py", "per device");
    expect("python -m paddle.distributed.launch --gpus=4,5 train.py", "2 on 4,5");
    expect("python -m paddle.distributed.launch --nproc_per_node 3 train.py", "3");
}

static void mpi_and_slurm(void **state)
{
    (void)state;
    expect("mpirun ./train", "unknown");
    expect("mpirun --mca btl self,vader -x A=1 --bind-to none -np 6 ./train", "6");
    expect("mpirun -np 16 -N 8 ./train", "8");
    expect("mpirun -np 16 --map-by ppr:4:node ./train", "4");
    expect("mpiexec -genv A 1 -n 16 -ppn 2 ./train", "2");
    expect("mpiexec -n 1 python server.py : -n 7 python worker.py", "8");
    expect("horovodrun -np 4 -H localhost:4 python train.py", "4");
    expect("srun --ntasks-per-node=4 python train.py", "4");
    expect("srun -n 64 python train.py", "unknown");
}

static void the_programs_own_flags_are_not_the_launchers(void **state)
{
    (void)state;
    expect("torchrun train.py --nproc-per-node 8", "1");
    expect("torchrun --nproc-per-node 2 -m train --nproc 64", "2");
    expect("mpirun -np 8 train -N 1", "8");
    expect("mpirun -np 8 --oversubscribe train -N 1", "8");
    expect("mpirun -np 8 --use-hwthread-cpus ./train -N 1", "8");
    expect("mpirun -np 8 --new-switch python3.12 -m train -N 1", "8");
    expect("mpirun -np 8 --new-switch python -m train -N 1", "8");
    expect("mpirun -np 8 python -m train -N 1", "8");
    expect("python train.py --launcher torchrun", "program");
    expect("python -m train --strategy deepspeed", "program");
}

static void a_value_that_spells_a_launcher_is_none(void **state)
{
    (void)state;
    expect("torchrun --nproc-per-node 4 -m train --strategy deepspeed", "4");
    expect("torchrun --nproc-per-node 8 --log-dir logs/torchrun train.py", "8");
    expect("torchrun --nproc-per-node 8 --rdzv-id deepspeed train.py", "8");
    expect("mpirun -np 3 python3 -m train --strategy deepspeed", "3");
    expect("mpirun -np 8 ./train --out runs/torchrun", "8");
    expect("mpirun -np 8 ./train --strategy deepspeed --rate 3 data", "8");
    expect("srun -J deepspeed --ntasks-per-node 8 python train.py", "8");
    expect("mpirun -np 2 ./train deepspeed config.json", "2");
    expect("env PYTHONPATH=/opt/deepspeed torchrun --nproc-per-node 4 train.py", "4");
    expect("env SCRIPT=train.py torchrun --nproc-per-node 8 train.py", "8");
    expect("env SHELL=/bin/bash python train.py", "program");
    expect("conda run -n deepspeed python train.py", "program");
    expect("./train --strategy deepspeed", "program");
    expect("./train torchrun", "program");
}

static void wrappers_are_seen_through_and_the_innermost_launcher_wins(void **state)
{
    (void)state;
    expect("env A=1 nice -n 5 time torchrun --nproc-per-node 8 train.py", "8");
    expect("srun --ntasks-per-node 1 torchrun --nproc-per-node 8 train.py", "8");
    expect("mpirun -np 2 python -m torch.distributed.run --nproc-per-node 4 train.py", "4");
    expect("srun --label torchrun --nproc-per-node 8 -m train", "8");
    expect("srun --pty mpirun -np 4 ./train", "4");
    expect("uv run --frozen deepspeed train.py", "per device");
    expect("conda run -n deepspeed torchrun --nproc-per-node 2 train.py", "2");
    expect("python -m cProfile -o out -m torch.distributed.run --nproc_per_node 8 train.py", "8");
    expect("bash train.sh", "unknown");
    expect("./train.sh torchrun", "unknown");
    expect("python train.py", "program");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(torchrun),
        cmocka_unit_test(accelerate_deepspeed_and_paddle),
        cmocka_unit_test(mpi_and_slurm),
        cmocka_unit_test(the_programs_own_flags_are_not_the_launchers),
        cmocka_unit_test(a_value_that_spells_a_launcher_is_none),
        cmocka_unit_test(wrappers_are_seen_through_and_the_innermost_launcher_wins),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

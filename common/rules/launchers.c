#include "common/rules/launchers.h"

#include <stdio.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "proto/request.h"

const struct launcher launchers[] = {
    {"PADDLE_LOCAL_RANK",
     {"PADDLE_LOCAL_SIZE"},
     {"PADDLE_MASTER"},
     .defaults_to_one = "PADDLE_LOCAL_RANK",
     .programs = "paddle.distributed.launch fleetrun",
     .node_flags = "--nproc-per-node"},
    {"LOCAL_RANK",
     {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"},
     {"TORCHELASTIC_RUN_ID", "MASTER_PORT"},
     .defaults_to_one = "TORCHELASTIC_RUN_ID",
     .programs = "torchrun torch.distributed.run torch.distributed.launch accelerate deepspeed colossalai",
     .node_flags = "--nproc-per-node --nproc --num-gpus",
     .total_flags = "--num-processes"},
    {"OMPI_COMM_WORLD_LOCAL_RANK",
     {"OMPI_COMM_WORLD_LOCAL_SIZE"},
     {"PMIX_NAMESPACE"},
     .starts_anything = true,
     .binds_ranks = true,
     .programs = "mpirun mpiexec orterun prterun mpirun.openmpi mpiexec.openmpi horovodrun",
     .node_flags = "-N -npernode --npernode -ppn",
     .total_flags = "-n -np --np -c"},
    {"MPI_LOCALRANKID",
     {"MPI_LOCALNRANKS"},
     .starts_anything = true,
     .programs = "mpirun.mpich mpiexec.mpich mpiexec.hydra",
     .node_flags = "-ppn",
     .total_flags = "-n -np"},
    {"SLURM_LOCALID",
     {"SLURM_STEP_TASKS_PER_NODE"},
     {"SLURM_JOB_ID", "SLURM_STEP_ID"},
     .starts_anything = true,
     .programs = "srun",
     .node_flags = "--ntasks-per-node"},
    {nullptr},
};

static const struct launcher *launcher_named(const char *name)
{
    for (const struct launcher *launcher = launchers; launcher->rank; launcher++)
        if (text_is_one_of(name, launcher->programs))
            return launcher;
    return nullptr;
}

/* The number after one of `flags`, or 0. Python's launchers take - and _ alike. */
static unsigned flag_number(char *const *word, const char *flags)
{
    char flag[32];
    int length = (int)strcspn(*word, "=");
    snprintf(flag, sizeof flag, "%.*s", length, *word);
    for (char *underscore; (underscore = strchr(flag, '_'));)
        *underscore = '-';
    if (!flags || !text_is_one_of(flag, flags))
        return 0;
    long number = text_number((*word)[length] ? *word + length + 1 : word[1], INT32_MAX);
    return number > 0 ? smaller(number, MAX_RANKS) : 0;
}

struct launch launch_read(char *const *argv)
{
    struct launch launch = {};
    unsigned on_node = 0, total = 0;
    bool in_program = false; /* past the launcher's own flags, where others may look like them */
    for (const char *before = ""; *argv; before = *argv++) {
        const char *name = strchr(*argv, '=') ? "" : basename(*argv);
        const struct launcher *launcher = launcher_named(name);
        if (launcher && (!in_program || !(on_node || total) || strcmp(before, "-m") == 0)) {
            launch.launcher = launcher;
            launch.binds_ranks |= launcher->binds_ranks;
            on_node = total = 0;
            in_program = false;
        } else if (launch.launcher && strcmp(name, ":") == 0) {
            in_program = false; /* "-n 1 server : -n 7 worker" starts eight */
        } else if (launch.launcher && !in_program) {
            on_node = larger(on_node, flag_number(argv, launch.launcher->node_flags));
            total += flag_number(argv, launch.launcher->total_flags);
            /* A word after a flag may be its value, and one after a launcher's name its subcommand. */
            in_program = **argv != '-' &&
                         (*before != '-' || strchr(before, '=') || text_starts_with(*argv, "./")) &&
                         !text_is_one_of(name, "launch run");
        }
        launch.script |=
            text_is_one_of(name, "sh bash dash zsh ksh csh tcsh fish make gmake just xargs parallel") ||
            text_ends_with(name, ".sh");
        launch.python |= text_starts_with(name, "python") || text_ends_with(name, ".py");
        /* What follows a script of the user's is that script's own. */
        if (text_ends_with(name, ".py") || text_ends_with(name, ".sh"))
            break;
    }
    /* Given only a total, all ranks are taken to be on this node. */
    launch.ranks = smaller(on_node ? on_node : total, MAX_RANKS);
    launch.script = !launch.ranks && (launch.script || launch.launcher);
    return launch;
}

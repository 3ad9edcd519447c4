#include "client/cli/run/mpirun.h"

#include <argz.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/rules/openmpi.h"
#include "common/sys/text.h"

/* By default, Open MPI binds each rank to one core in a job of up to this many. */
enum { MOST_RANKS_ON_CORES = 2 };

unsigned mpirun_cpus_of_rank(char *const *command, const struct launch *launch, bool unbound)
{
    if (!launch->binds_ranks)
        return 0;
    struct strings words = {}, variables = {};
    argz_create(command, &words.text, &words.length);
    argz_create(environ, &variables.text, &variables.length);
    struct openmpi_binding binding = openmpi_read_binding(&words, &variables);
    free(words.text);
    free(variables.text);
    /* Under Slurm the count reaches the ranks on other nodes too, which this job's helper cannot move. */
    bool default_stays = unbound || text_number(getenv("SLURM_JOB_NUM_NODES"), INT_MAX) > 1;
    bool on_one_core =
        binding.kind == OPENMPI_DEFAULT && launch->ranks && launch->ranks <= MOST_RANKS_ON_CORES;
    return on_one_core && default_stays ? 1 : binding.cpus;
}

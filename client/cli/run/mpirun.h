/* What a command line with Open MPI's mpirun means for the exported count. */
#pragma once

#include "common/rules/launchers.h"

/* The CPUs of a rank whose binding allot will leave as it is, or 0 if that is no limit on its count. */
unsigned mpirun_cpus_of_rank(char *const *command, const struct launch *launch, bool unbound);

/* Open MPI binds each rank as it starts it: by default to one core or one socket, whatever its count and its
 * device. Asking it not to would change which command lines it accepts, and would reach hosts where allot
 * does nothing. So it binds as it always does, and allot undoes that for the ranks that it looks after. */
#pragma once

#include <sys/types.h>

#include "proto/request.h"

#define OPENMPI_RANK_VARIABLE "OMPI_COMM_WORLD_LOCAL_RANK"
/* `allot run --no-bind` sets this, so that ranks keep Open MPI's binding too. */
#define NO_BIND_VARIABLE "ALLOT_NO_BIND"

/* What the user has told mpirun. */
struct openmpi_binding {
    enum { OPENMPI_DEFAULT, OPENMPI_USERS, OPENMPI_NONE } kind;
    unsigned cpus; /* that each rank has at least, if it is bound to so many and no more; otherwise 0 */
};

/* Goes by its words and its variables. */
struct openmpi_binding openmpi_read_binding(const struct strings *words, const struct strings *variables);

/* For a process that has OPENMPI_RANK_VARIABLE: gives its rank the CPUs of mpirun. A binding that the
 * user has asked for stays, unless the rank is stuck with a count of allot's that it cannot hold. Returns
 * whether the rank is left on CPUs of its own. */
bool openmpi_unbind(pid_t pid);

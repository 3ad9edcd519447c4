/* A job's detached helper. It finds the job's ranks, enters them in the ledger and keeps them on their CPUs,
 * since only a process's own user may bind it. If it dies, only that stops. */
#pragma once

#include "client/cli/run/launchers.h"
#include "client/lib/membership/join.h"

/* Leaves a helper for the job whose first process is `root`. Without a page in the admission, the helper goes
 * on asking for one. */
void helper_start(pid_t root, json_t *request, const struct admission *admission,
                  const struct launch *launch);

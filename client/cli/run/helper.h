/* A job's detached helper. It enters the job's native ranks in the ledger, and keeps every member on its
 * CPUs, since only a process's own user may bind it. If it dies, the job runs on unbound. */
#pragma once

#include "client/lib/membership/join.h"

/* Leaves a helper for the job whose first process is `root`, and returns once that process is on its CPUs.
 * Without a page in the admission, the helper goes on asking for one. With `starts_daemon`, it starts the
 * user's own daemon again if that dies. */
void helper_start(pid_t root, const struct request *request, const struct admission *admission,
                  bool starts_daemon);

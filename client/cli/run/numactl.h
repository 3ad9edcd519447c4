/* numactl fails if it is asked for CPUs outside the mask that it has inherited, and in a job that mask is
 * allot's. So it has to start on its user's affinity, wherever in the job it is run. */
#pragma once

#include <sys/types.h>

#include "client/cli/run/exports.h"

/* Where numactl is installed, puts numactl_stand_in.c in front of it on PATH. */
void numactl_put_stand_in_on_path(export_fn *set);

/* Whether the command names a script that runs numactl. It may do so by a path, or with a PATH of its own, so
 * such a script is left to place its programs itself. */
bool numactl_is_in_script(char *const *argv);

/* Whether the process is numactl or its stand-in, which must be left alone until it has started its program.
 */
bool numactl_is_running_in(pid_t pid);

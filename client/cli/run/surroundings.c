#include "client/cli/run/surroundings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "common/sys/process.h"
#include "proto/address.h"

void warn_of_missing_kernel_files(void)
{
    if (access("/proc/thread-self/children", F_OK) < 0)
        cli_warn("there is no /proc/PID/task/TID/children, so allot cannot follow the processes that the job "
                 "starts; use a kernel with CONFIG_PROC_CHILDREN");
    else if (access("/proc/thread-self/schedstat", F_OK) < 0)
        cli_warn(
            "there is no /proc/PID/schedstat, so allot cannot see the job wait for CPUs; use a kernel with "
            "CONFIG_SCHED_INFO");
}

void warn_of_daemon_version(const char *version)
{
    /* Releases that differ only in their last number have the same rules. */
    static const char own[] = ALLOT_VERSION;
    if (strncmp(version, own, strrchr(own, '.') + 1 - own) != 0)
        cli_warn(
            "the daemon is version %s and this is allot %s, so budgets may follow other rules; upgrade the "
            "older of the two, and restart the daemon",
            version, own);
}

void warn_of_missing_mount(void)
{
    /* Apptainer is the one engine that usually leaves a container in the host's PID namespace. */
    if (own_pid_namespace() || getenv("APPTAINER_CONTAINER"))
        cli_warn(
            "this container cannot reach the node's daemon, so its jobs know nothing of their neighbours; "
            "mount the node's " SYSTEM_DIRECTORY " into it, or run allotd in it");
}

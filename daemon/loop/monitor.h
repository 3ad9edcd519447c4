/* Follows the processes in the ledger: their ends, their reports and their files. */
#pragma once

#include <uv.h>

#include "daemon/loop/publish.h"
#include "daemon/loop/sampler.h"

struct monitor {
    struct ledger *ledger;
    struct publisher publisher;
    struct sampler sampler;
    uv_timer_t timer; /* runs only while the ledger has a process */
    uint64_t checked_at, ends_checked_at;
    bool looks_for_ends; /* there is no pidfd here, so a process's end does not wake the daemon */
};

void monitor_init(struct monitor *monitor, uv_loop_t *loop, struct ledger *ledger);

/* Takes the processes that an earlier daemon left back into the ledger. */
void monitor_restore(struct monitor *monitor);

/* Gives a newcomer its files, enters it in the ledger and follows it. Takes over `handle` if it succeeds.
 * Returns 0 or -errno. */
int monitor_admit(struct monitor *monitor, struct process *process, int handle);

/* Acts on the ends and reports that the loop has not got to yet. The loop may come to a call before an event
 * that preceded it, and the caller must not be shown the node as it was before that event. */
void monitor_catch_up(struct monitor *monitor);

/* ledger_find(), after acting on whatever has happened to the process that the loop has not got to yet. */
struct process *monitor_find_current(struct monitor *monitor, pid_t pid);

/* Undoes a join through the library: a process that `allot run` entered stays, and any other is removed. */
void monitor_detach(struct monitor *monitor, struct process *process);
void monitor_remove(struct monitor *monitor, struct process *process);

/* Removes a process, and has its library join again. */
void monitor_dismiss(struct monitor *monitor, struct process *process);

/* Reads the node again if CPUs have come or gone. */
void monitor_follow_hotplug(struct monitor *monitor);

/* Reads every request again, after the node has been replaced. */
void monitor_node_changed(struct monitor *monitor);

/* Closes the handles and leaves the files. */
void monitor_stop(struct monitor *monitor);

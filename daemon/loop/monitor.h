/* Follows the processes in the ledger: their ends, their reports, their load and their limits. */
#pragma once

#include <uv.h>

#include "daemon/ledger/ledger.h"
#include "daemon/node/cpu_load.h"

struct monitor {
    struct ledger *ledger;
    int last_pid_file;
    uv_timer_t sampler; /* runs only while the ledger has a process */
    uint64_t sampled_at, hotplug_checked_at;
    uint64_t members_cpu; /* since `load` was read */
    float last_outside;
    struct cpu_load load;
};

void monitor_init(struct monitor *monitor, uv_loop_t *loop, struct ledger *ledger);

/* Takes the processes that an earlier daemon left back into the ledger. */
void monitor_restore(struct monitor *monitor);

/* Starts following a process that is in the ledger. Takes over `pidfd`. */
void monitor_follow(struct monitor *monitor, struct process *process, int pidfd);

/* Acts on whatever has happened to a process that the loop has not got to yet. NULL if it has left. */
struct process *monitor_catch_up(struct monitor *monitor, pid_t pid);

/* Undoes a join through the library: a process that `allot run` entered stays, and any other is removed. */
void monitor_detach(struct monitor *monitor, struct process *process);
void monitor_remove(struct monitor *monitor, struct process *process);

/* Reads every request again, after the node has been replaced. */
void monitor_node_changed(struct monitor *monitor);

/* Closes the handles and leaves the records. */
void monitor_stop(struct monitor *monitor);

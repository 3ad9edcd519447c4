/* The figures of `allot run --report`: gathered from the daemon's events while the job runs, then printed. */
#pragma once

#include <sys/resource.h>

#include "proto/varlink.h"

struct job_report {
    struct varlink_client client; /* its socket is -1 while there is no daemon */
    pid_t command;                /* the job's first process */
    uint64_t job;
    json_t *running; /* the latest word of each rank, by pid */
    json_t *ended;
    uint64_t started;
};

/* Forks, and returns in the child, which goes on to join and exec. The parent waits, prints the report, and
 * ends as the child did. */
void report_fork(uint64_t job);

/* Subscribes to the daemon's events. Waits at most 100 ms for it, and does without a daemon that is absent.
 */
void report_connect(struct job_report *report);

/* Takes in the events that have arrived. */
void report_receive(struct job_report *report);

/* Call when the command has ended but has not been reaped, so that the daemon can still read its totals.
 * Waits briefly for them. */
void report_settle(struct job_report *report);

/* Prints to standard error. `usage` is the command's, and `ended` the time at which it ended. */
void report_print(const struct job_report *report, const struct rusage *usage, uint64_t ended);
void report_clear(struct job_report *report);

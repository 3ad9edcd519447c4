/* What the helper knows of its job. */
#pragma once

#include <stddef.h>

#include "client/cli/run/helper.h"
#include "client/cli/run/pins.h"
#include "client/cli/run/priorities.h"
#include "common/sys/process.h"
#include "common/sys/process_handle.h"

/* The job's first process, a rank that the helper found, or a member that joined by itself. */
struct tracked {
    pid_t pid;
    int handle;
    bool joins_itself;
    struct request request;        /* for one that joins itself, only its variables */
    const struct grant_page *page; /* null until a daemon has answered */
    struct cpuset affinity;        /* what its user has confined it to; empty for nothing */
    uint32_t target,
        main_mask; /* hashes, as of the last pass: its CPUs (0: unbound), and its first thread's */
    struct priorities *priorities;
    struct tracked *next;
};

struct job {
    uint64_t id;
    uint32_t helper; /* in the marks of its processes */
    /* In order of arrival, so the first process comes first while it lives. Empty while only strays remain.
     */
    struct tracked *tracked;
    pid_t root, guard;
    bool starts_daemon;
    int last_pid_file;
    uint32_t arrivals_listed,
        arrivals_seen;             /* the pages' count at the last listing, and at the last attempt */
    struct strings root_variables; /* as the kernel showed them since the last exec */
    struct cpuset affinity;        /* the first process's */
    struct history *history;
    struct pins pins;
    bool sweep_is_due;
};

struct tracked *job_find(const struct job *job, pid_t pid);

/* Takes over `request`. null if the process has ended. */
struct tracked *job_track(struct job *job, pid_t pid, struct request *request);

/* Whether a process has entered the job since the helper last asked who is in it. */
bool job_has_newcomers(const struct job *job);

/* Whether a process with this mark, and everything below it, is for another helper to look after. */
static inline bool job_is_foreign(const struct job *job, const struct mark *mark)
{
    return mark->helper != job->helper && mark->helper != MARK_ABANDONED;
}

/* ranks.c */

/* Follows a first process that has given itself devices by exec. Its request is then marked `execed`. */
void job_follow_exec(struct job *job);

/* Tracks the ranks that have appeared, and returns whether there were any. */
bool job_find_ranks(struct job *job);

/* binder.c */

/* Moves a process, its threads and its children to the CPUs that its page names, and returns whether anything
 * had changed. Unless it `sweeps`, it looks past the first thread only if that or the page has changed. */
bool job_bind(struct job *job, struct tracked *tracked, bool sweeps);

/* Gives one process its user's affinity back, and leaves `helper` in its mark. */
void job_release(struct job *job, pid_t pid, const struct mark *mark, uint32_t helper);

/* strays.c. Each of these looks at every process on the node. */

void job_release_strays(struct job *job);

/* One of the job's processes that still runs, or 0. */
pid_t job_find_survivor(struct job *job);

/* Releases all of the job's processes for good. */
void job_abandon(struct job *job);

/* guard.c */

/* Starts the guard, unless it is running. */
void job_keep_guard(struct job *job);
void job_dismiss_guard(struct job *job);

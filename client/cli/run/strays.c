/* Strays are a job's processes that are no longer below any of its members: the background children of a
 * script that has finished, and servers that have detached. The daemon does not measure them, so nobody would
 * notice that they wait for CPUs, and they get their user's affinity back. Only their marks still show whose
 * they are.
 */
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/run/job.h"

/* A process that forks and ends during a search leaves a child that the search has missed. */
enum { MAX_SEARCHES = 4 };

static bool is_below_member(const struct job *job, pid_t pid, pid_t *known_parent)
{
    struct process_stat stat;
    struct mark mark;
    pid_t parent = 0;
    for (; job->tracked && !job_find(job, pid); pid = stat.parent) {
        if (process_read_stat(pid, &stat) < 0 || !stat.parent)
            return false;
        parent = parent ? parent : stat.parent;
        if (parent == *known_parent)
            return true;
        if (mark_read(stat.parent, &mark) && job_is_foreign(job, &mark))
            return false;
    }
    *known_parent = parent;
    return job->tracked;
}

/* Calls `visit` for each process that has this helper's mark, and returns whether it was true for any. */
static bool search(struct job *job, bool (*visit)(struct job *, pid_t, const struct mark *, pid_t *),
                   pid_t *note)
{
    struct pid_list all = {};
    bool any = false;
    process_list_all(&all);
    for (unsigned i = 0; i < all.count; i++) {
        struct mark mark;
        if (mark_read(all.pids[i], &mark) && mark.helper == job->helper)
            any |= visit(job, all.pids[i], &mark, note);
    }
    free(all.pids);
    return any;
}

static bool release_if_stray(struct job *job, pid_t pid, const struct mark *mark, pid_t *known_parent)
{
    if ((!mark->mask && !mark->lowered) || is_below_member(job, pid, known_parent))
        return false;
    job_release(job, pid, mark, job->helper);
    return true;
}

void job_release_strays(struct job *job)
{
    for (int i = 0; i < MAX_SEARCHES && search(job, release_if_stray, &(pid_t){}); i++)
        ;
}

static bool note_if_running(struct job *job, pid_t pid, const struct mark *mark, pid_t *survivor)
{
    (void)job, (void)mark;
    int handle = *survivor ? -1 : process_open(pid);
    if (handle >= 0 && !process_has_ended(handle))
        *survivor = pid;
    close(handle);
    return *survivor;
}

pid_t job_find_survivor(struct job *job)
{
    pid_t survivor = 0;
    for (int i = 0; i < MAX_SEARCHES; i++) {
        pid_t last_pid = process_last_pid(job->last_pid_file);
        if (search(job, note_if_running, &survivor) || process_last_pid(job->last_pid_file) == last_pid)
            break;
    }
    return survivor;
}

static bool abandon(struct job *job, pid_t pid, const struct mark *mark, pid_t *)
{
    job_release(job, pid, mark, MARK_ABANDONED);
    return true;
}

void job_abandon(struct job *job)
{
    for (int i = 0; i < MAX_SEARCHES && search(job, abandon, nullptr); i++)
        ;
}

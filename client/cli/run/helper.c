#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/run/job.h"
#include "proto/request.h"

/* The helper looks for ranks often while the job is young or changing, and ever more rarely after. */
#define SHORTEST_PAUSE (10 * MILLISECOND)
#define LONGEST_PAUSE SECOND
#define REJOIN_PAUSE (200 * MILLISECOND)
/* In a settled job most looks are skipped while no process starts. Not all: a rank gets its variables at
 * exec, which takes no new pid. */
enum { QUIET_LOOK_INTERVAL = 10 };

struct tracked *job_find(const struct job *job, pid_t pid)
{
    struct tracked *tracked = job->tracked;
    while (tracked && tracked->pid != pid)
        tracked = tracked->next;
    return tracked;
}

static struct tracked *append(struct job *job, struct tracked entry)
{
    struct tracked **end = &job->tracked;
    while (*end)
        end = &(*end)->next;
    if (!(*end = malloc(sizeof entry)))
        _exit(EXIT_FAILURE);
    **end = entry;
    return *end;
}

struct tracked *job_track(struct job *job, pid_t pid, json_t *request)
{
    int pidfd = process_open(pid);
    if (pidfd >= 0)
        return append(job, (struct tracked){pid, pidfd, request});
    json_decref(request);
    return NULL;
}

static void forget_ended(struct job *job)
{
    for (struct tracked **link = &job->tracked, *tracked; (tracked = *link);) {
        if (!process_has_ended(tracked->pidfd)) {
            link = &tracked->next;
            continue;
        }
        *link = tracked->next;
        page_unmap(tracked->page);
        close(tracked->pidfd);
        json_decref(tracked->request);
        free(tracked);
    }
}

/* Also for a page that no daemon renews, in case the next daemon does not know it. */
static bool needs_join(const struct tracked *tracked)
{
    if (!tracked->page)
        return true;
    return !page_has(tracked->page, PAGE_ENDED) &&
           (!page_leased(tracked->page) || json_object_get(tracked->request, "execed"));
}

/* Returns whether all have joined. A rank waits for the first process, or it would become a job of its own.
 */
static bool join_missing(struct job *job)
{
    for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next) {
        if (!needs_join(tracked))
            continue;
        struct admission admission;
        int error = join_daemon(tracked->request, tracked->pidfd, &admission);
        if (!error) {
            const struct grant_page *previous = tracked->page;
            tracked->page = admission.page;
            admission.page = previous;
            json_object_del(tracked->request, "execed");
        }
        admission_release(&admission);
        if (error)
            return false;
    }
    return true;
}

static uint64_t clamp(uint64_t value, uint64_t least, uint64_t most)
{
    return value < least ? least : value > most ? most : value;
}

/* The daemon rings the first process's page for the whole job. Without that page, the helper can only poll.
 */
static const struct grant_page *doorbell(const struct job *job)
{
    const struct tracked *first = job->tracked;
    return first->pid == job->root && first->page && !page_has(first->page, PAGE_ENDED) ? first->page : NULL;
}

static void serve(struct job *job)
{
    uint64_t changed_at = clock_now(), look_at = changed_at + SHORTEST_PAUSE;
    int last_pid_file = process_open_last_pid();
    pid_t last_pid = 0;
    unsigned quiet_looks = 0;
    for (forget_ended(job); job->tracked; forget_ended(job)) {
        uint64_t now = clock_now();
        if (now >= look_at) {
            pid_t newest = process_last_pid(last_pid_file);
            bool settled = now - changed_at > 10 * LONGEST_PAUSE;
            quiet_looks = newest == last_pid ? (quiet_looks + 1) % QUIET_LOOK_INTERVAL : 0;
            last_pid = newest;
            if (!settled || quiet_looks <= 1) {
                job_follow_exec(job);
                changed_at = job_find_ranks(job) ? now : changed_at;
            }
            look_at = now + clamp((now - changed_at) / 10, SHORTEST_PAUSE, LONGEST_PAUSE);
        }
        bool joined = join_missing(job), moved = false;
        const struct grant_page *bell = doorbell(job);
        uint32_t moves = bell ? atomic_load_explicit(&bell->job_moves, memory_order_acquire) : 0;
        for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next)
            moved |= job_bind(job, tracked);

        uint64_t pause = joined ? clamp(look_at - now, MILLISECOND, LONGEST_PAUSE) : REJOIN_PAUSE;
        /* Walking a job's threads is not free, so moves that come in a burst are taken together. */
        if (bell && joined && !moved && !page_has(bell, PAGE_ENDED))
            page_wait_for_moves(bell, moves, pause);
        else
            poll(&(struct pollfd){job->tracked->pidfd, POLLIN}, 1,
                 (int)((moved ? SHORTEST_PAUSE : clamp(pause, 0, REJOIN_PAUSE)) / MILLISECOND));
    }
}

void helper_start(pid_t root, json_t *request, const struct admission *admission, const struct launch *launch)
{
    struct job job = {.root = root, .launch = *launch};
    if (!launch->known)
        job.root_variables = request_gather_variables(root);
    int pidfd = process_open(root);
    cpuset_get_affinity(root, &job.original);
    if (pidfd >= 0 && detach(pidfd)) {
        rename_self("allot-helper");
        json_object_set_new(request, "running", json_integer(admission->threads));
        append(&job, (struct tracked){root, pidfd, request, admission->page});
        serve(&job);
        _exit(EXIT_SUCCESS);
    }
    json_decref(job.root_variables);
    close(pidfd);
}

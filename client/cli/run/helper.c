#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/run/job.h"
#include "client/cli/run/own_daemon.h"
#include "client/lib/membership/gather.h"
#include "common/sys/process_handle.h"

/* The helper looks for ranks often while the job is young or changing, and ever more rarely after. */
#define SHORTEST_PAUSE (10 * MILLISECOND)
#define LONGEST_PAUSE SECOND
/* Without a page to sleep on, it looks at its ranks' pages this often. */
#define POLL_PAUSE (200 * MILLISECOND)
/* Nothing waits for the helper, so it keeps its place in a daemon's backlog rather than try again. */
#define PATIENCE (2 * SECOND)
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

struct tracked *job_track(struct job *job, pid_t pid, struct request *request)
{
    int handle = process_open(pid);
    if (handle >= 0)
        return append(job, (struct tracked){pid, handle, .request = *request});
    request_clear(request);
    return NULL;
}

static void forget_ended(struct job *job)
{
    for (struct tracked **link = &job->tracked, *tracked; (tracked = *link);) {
        bool has_left = tracked->joins_itself && tracked->page && page_has(tracked->page, PAGE_ENDED);
        bool runs = !process_has_ended(tracked->handle);
        if (runs && !has_left) {
            link = &tracked->next;
            continue;
        }
        if (runs)
            job_bind(job, tracked); /* gives it back the job's own mask */
        *link = tracked->next;
        page_unmap(tracked->page);
        close(tracked->handle);
        request_clear(&tracked->request);
        free(tracked);
    }
}

/* Also for a page that no daemon renews, in case the next daemon does not know it. */
static bool needs_join(const struct tracked *tracked)
{
    if (!tracked->page)
        return true;
    return !page_has(tracked->page, PAGE_ENDED) && (!page_leased(tracked->page) || tracked->request.execed);
}

static int connect_daemon(const struct job *job, struct varlink_client *client)
{
    char path[SOCKET_PATH_SIZE];
    return job->starts_daemon ? connect_or_start_daemon(client, PATIENCE, path)
                              : address_connect(client, PATIENCE, path);
}

/* Returns whether all have their pages. A member that joins by itself may be refused, since it has not done
 * so yet with this daemon. */
static bool join_missing(struct job *job)
{
    bool complete = true;
    for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next) {
        struct varlink_client client;
        struct admission admission;
        if (!needs_join(tracked))
            continue;
        if (connect_daemon(job, &client) < 0)
            return false;
        int error =
            join_over(&client, tracked->joins_itself ? NULL : &tracked->request, tracked->handle, &admission);
        if (!error) {
            const struct grant_page *previous = tracked->page;
            tracked->page = admission.page;
            tracked->request.execed = false;
            admission.page = previous;
            job->id = tracked->pid == job->root && admission.job ? admission.job : job->id;
        }
        admission_release(&admission);
        if (error && error != -EREMOTEIO)
            return false;
        complete &= !error || tracked->joins_itself;
    }
    return complete;
}

/* Tracks the members that have joined by themselves, whenever the pages show that someone has entered the
 * job. */
static void list_members(struct job *job)
{
    const struct tracked *listed = job->tracked;
    while (listed && (!listed->page || !page_leased(listed->page)))
        listed = listed->next;
    uint32_t arrivals = listed ? atomic_load_explicit(&listed->page->job_arrivals, memory_order_relaxed) : 0;
    struct varlink_client client;
    if (arrivals <= 1 || arrivals == job->arrivals || connect_daemon(job, &client) < 0)
        return;
    char id[JOB_ID_SIZE];
    json_t *reply = NULL, *pid;
    size_t index;
    int error =
        varlink_call(&client, "ListJob", json_pack("{s:s}", "job_id", job_id_format(job->id, id)), false, -1);
    if (!error && ((error = varlink_reply(&client, &reply)) == 0 || error == -EREMOTEIO))
        job->arrivals = arrivals;
    json_array_foreach(json_object_get(reply, "pids"), index, pid) {
        struct request request = EMPTY_REQUEST;
        if (job_find(job, (pid_t)json_integer_value(pid)))
            continue;
        gather_variables(&request, (pid_t)json_integer_value(pid));
        struct tracked *tracked = job_track(job, (pid_t)json_integer_value(pid), &request);
        if (tracked)
            tracked->joins_itself = true;
    }
    json_decref(reply);
    varlink_client_close(&client);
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
    unsigned quiet_looks = 0, failures = 0;
    for (forget_ended(job); job->tracked; forget_ended(job)) {
        const struct tracked *oldest = job->tracked;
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
        failures = joined ? 0 : failures;
        const struct grant_page *bell = doorbell(job);
        uint32_t moves = bell ? atomic_load_explicit(&bell->job_moves, memory_order_acquire) : 0;
        list_members(job);
        joined = joined && join_missing(job);
        for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next)
            moved |= job_bind(job, tracked);

        uint64_t pause = joined ? clamp(look_at - now, MILLISECOND, LONGEST_PAUSE) : join_pause(&failures);
        /* Walking a job's threads is not free, so moves that come in a burst are taken together. */
        if (bell && joined && !moved && !page_has(bell, PAGE_ENDED))
            page_wait_for_moves(bell, moves, pause);
        else
            process_wait(oldest->handle, !joined ? pause
                                         : moved ? SHORTEST_PAUSE
                                                 : clamp(pause, 0, POLL_PAUSE));
    }
}

void helper_start(pid_t root, const struct request *request, const struct admission *admission,
                  bool starts_daemon)
{
    struct job job = {.id = request->job, .root = root, .starts_daemon = starts_daemon};
    struct request at_launch = EMPTY_REQUEST;
    gather_variables(&at_launch, root);
    job.root_variables = at_launch.environment;
    int handle = process_open(root);
    cpuset_get_affinity(root, &job.original);
    if (handle >= 0 && detach(handle)) {
        rename_self("allot-helper");
        page_survive_faults();
        struct tracked *first =
            append(&job, (struct tracked){root, handle, .request = *request, admission->page});
        first->request.running = (int)admission->threads;
        serve(&job);
        _exit(EXIT_SUCCESS);
    }
    request_clear(&at_launch);
    close(handle);
}

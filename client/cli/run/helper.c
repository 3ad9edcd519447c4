#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/run/job.h"
#include "client/cli/run/own_daemon.h"
#include "client/lib/membership/gather.h"
#include "common/rules/affinity.h"

/* The helper looks for ranks often while the job is young or changing, and ever more rarely after. */
constexpr uint64_t SHORTEST_PAUSE = 10 * MILLISECOND;
constexpr uint64_t LONGEST_PAUSE = SECOND;
/* Without a page to sleep on, it looks at its ranks' pages this often. */
constexpr uint64_t POLL_PAUSE = 200 * MILLISECOND;
/* Nothing waits for the helper, so it keeps its place in a daemon's backlog rather than try again. */
constexpr uint64_t PATIENCE = 2 * SECOND;
/* In a settled job most looks are skipped while no process starts. Not all: a rank gets its variables at
 * exec, which takes no new pid. */
enum { QUIET_LOOK_INTERVAL = 10 };
constexpr uint64_t SETTLING_TIME = 10 * SECOND;
/* Nothing announces that a process has lost its parent, so the helper searches for strays now and then. */
constexpr uint64_t SHORTEST_SEARCH_PAUSE = 200 * MILLISECOND;
constexpr uint64_t LONGEST_SEARCH_PAUSE = 5 * SECOND;
/* However large the job or the node, looks and searches each take at most one part in this many of a CPU. */
enum { CHANGING_DUTY = 10, SETTLED_DUTY = 400 };

/* When the helper next does what no page tells it to do. */
struct schedule {
    uint64_t changed_at, moved_at; /* when a rank last appeared, and when a thread was last moved */
    uint64_t look_at, search_at;
    pid_t last_pid;
    unsigned quiet_looks;
    int survivor; /* the handle of a stray that keeps the helper alive, or -1 */
};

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
    return nullptr;
}

static uint64_t started_at(pid_t pid)
{
    struct process_stat stat;
    return process_read_stat(pid, &stat) == 0 ? stat.started << 22 | (uint64_t)pid : 0;
}

/* Marks the first process as this helper's. Its mask may be one that an enclosing job's helper has given it.
 */
static void claim_root(const struct job *job)
{
    struct mark mark;
    mark_read(job->root, &mark);
    mark.helper = job->helper;
    mark_write(job->root, &mark);
}

/* A later launch takes a process over. An earlier one's helper may have written its mark just too late. */
static bool is_taken_over(const struct job *job, const struct tracked *tracked)
{
    struct mark mark;
    mark_read(tracked->pid, &mark);
    if (!job_is_foreign(job, &mark))
        return false;
    pid_t other = tracked->pid == job->root ? mark_find_helper(mark.helper) : 0;
    if (!other || started_at(other) > started_at(getpid()))
        return true;
    claim_root(job);
    return false;
}

/* Returns whether there were any. */
static bool forget_ended(struct job *job)
{
    bool any = false;
    for (struct tracked **link = &job->tracked, *tracked; (tracked = *link);) {
        bool has_left = tracked->joins_itself && tracked->page && page_has(tracked->page, PAGE_ENDED);
        bool is_ours = !process_has_ended(tracked->handle) && !is_taken_over(job, tracked);
        if (is_ours && !has_left) {
            link = &tracked->next;
            continue;
        }
        if (is_ours)
            job_bind(job, tracked, true); /* gives it back its user's affinity */
        *link = tracked->next;
        history_end(job->history, tracked->pid);
        priorities_free(tracked->priorities);
        page_unmap(tracked->page);
        close(tracked->handle);
        request_clear(&tracked->request);
        free(tracked);
        any = true;
    }
    return any;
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
    /* Strays alone are no reason to start a daemon. */
    return job->starts_daemon && job->tracked ? connect_or_start_daemon(client, PATIENCE, path)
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
        int error = join_over(&client, tracked->joins_itself ? nullptr : &tracked->request, tracked->handle,
                              &admission);
        if (!error) {
            const struct grant_page *previous = tracked->page;
            tracked->page = admission.page;
            tracked->affinity = admission.affinity;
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

/* How many processes have entered the job, or 0 if no daemon keeps a page of it up to date. */
static uint32_t read_arrivals(const struct job *job)
{
    const struct tracked *listed = job->tracked;
    while (listed && (!listed->page || !page_leased(listed->page)))
        listed = listed->next;
    return listed ? atomic_load_explicit(&listed->page->job_arrivals, memory_order_relaxed) : 0;
}

bool job_has_newcomers(const struct job *job)
{
    return read_arrivals(job) != job->arrivals_seen;
}

/* Tracks the members that have joined by themselves, whenever the pages show that someone has entered the
 * job. With only strays left there is no page, and one of them may yet join, so it asks every time. */
static void list_members(struct job *job)
{
    uint32_t arrivals = job->arrivals_seen = read_arrivals(job);
    struct varlink_client client;
    if ((job->tracked && (arrivals <= 1 || arrivals == job->arrivals_listed)) ||
        connect_daemon(job, &client) < 0)
        return;
    char id[JOB_ID_SIZE];
    json_t *reply = nullptr, *pid;
    size_t index;
    int error =
        varlink_call(&client, "ListJob", json_pack("{s:s}", "job_id", job_id_format(job->id, id)), false, -1);
    if (!error && ((error = varlink_reply(&client, &reply)) == 0 || error == -EREMOTEIO))
        job->arrivals_listed = arrivals;
    json_array_foreach(json_object_get(reply, "pids"), index, pid) {
        struct request request = EMPTY_REQUEST;
        struct mark mark;
        mark_read((pid_t)json_integer_value(pid), &mark);
        if (job_find(job, (pid_t)json_integer_value(pid)) || job_is_foreign(job, &mark))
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

/* The daemon rings the page of every launch, and all pages once a job has no launch left. */
static const struct grant_page *doorbell(const struct job *job)
{
    const struct tracked *first = job->tracked;
    return first && first->page && !page_has(first->page, PAGE_ENDED) ? first->page : nullptr;
}

static uint64_t cpu_used(void)
{
    return clock_read(CLOCK_THREAD_CPUTIME_ID);
}

static bool is_settled(const struct schedule *schedule, uint64_t now)
{
    return now - schedule->changed_at > SETTLING_TIME;
}

/* The time of a task's next turn: after `pause`, or later if it has been costly since `cpu_before`. */
static uint64_t next_turn(const struct schedule *schedule, uint64_t now, uint64_t pause, uint64_t cpu_before)
{
    uint64_t duty = is_settled(schedule, now) ? SETTLED_DUTY : CHANGING_DUTY;
    return now + clamp((cpu_used() - cpu_before) * duty, pause, UINT64_MAX);
}

/* Looks for ranks, unless nothing can have happened. Returns whether the job's threads need a look too. */
static bool look(struct job *job, struct schedule *schedule, uint64_t now)
{
    pid_t newest = process_last_pid(job->last_pid_file);
    schedule->quiet_looks =
        newest == schedule->last_pid ? (schedule->quiet_looks + 1) % QUIET_LOOK_INTERVAL : 0;
    schedule->last_pid = newest;
    if (is_settled(schedule, now) && schedule->quiet_looks > 1)
        return now - schedule->moved_at < SETTLING_TIME;
    job_follow_exec(job);
    schedule->changed_at = job_find_ranks(job) ? now : schedule->changed_at;
    return true;
}

static void search_for_strays(struct job *job, struct schedule *schedule, uint64_t now)
{
    if (now < schedule->search_at || !job->history->count)
        return;
    uint64_t cpu_before = cpu_used();
    job_release_strays(job);
    uint64_t pause = clamp((now - schedule->changed_at) / 2, SHORTEST_SEARCH_PAUSE, LONGEST_SEARCH_PAUSE);
    schedule->search_at = next_turn(schedule, now, pause, cpu_before);
}

/* The helper lives as long as any process that has its mark, since each may yet join and be bound. */
static bool has_survivor(struct job *job, struct schedule *schedule)
{
    while (schedule->survivor < 0 || process_has_ended(schedule->survivor)) {
        close(schedule->survivor);
        pid_t pid = job_find_survivor(job);
        if (!pid)
            return false;
        schedule->survivor = process_open(pid);
    }
    return true;
}

static void serve(struct job *job)
{
    struct schedule schedule = {.changed_at = clock_now(), .survivor = -1};
    schedule.look_at = schedule.changed_at + SHORTEST_PAUSE;
    schedule.search_at = schedule.changed_at + SHORTEST_SEARCH_PAUSE;
    for (unsigned failures = 0;;) {
        if (forget_ended(job))
            schedule.search_at = 0;
        if (job->tracked) {
            close(schedule.survivor);
            schedule.survivor = -1;
        } else if (!has_survivor(job, &schedule)) {
            return;
        }
        job_keep_guard(job);

        uint64_t now = clock_now(), cpu_before = cpu_used();
        bool looks = now >= schedule.look_at, moved = false;
        bool sweeps = (looks && look(job, &schedule, now)) || job->sweep_is_due;
        job->sweep_is_due = false;
        bool joined = join_missing(job);
        failures = joined ? 0 : failures;
        const struct grant_page *bell = doorbell(job);
        uint32_t moves = bell ? atomic_load_explicit(&bell->job_moves, memory_order_acquire) : 0;
        list_members(job);
        joined = joined && join_missing(job);
        for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next)
            moved |= job_bind(job, tracked, sweeps);
        schedule.moved_at = moved ? now : schedule.moved_at;
        if (looks)
            schedule.look_at =
                next_turn(&schedule, now,
                          clamp((now - schedule.changed_at) / 10, SHORTEST_PAUSE, LONGEST_PAUSE), cpu_before);
        search_for_strays(job, &schedule, now);

        uint64_t pause =
            joined ? clamp(schedule.look_at - now, MILLISECOND, LONGEST_PAUSE) : join_pause(&failures);
        pause = clamp(pause, 0, job_keep_priorities(job));
        /* Walking a job's threads is not free, so moves that come in a burst are taken together. */
        moved |= job->sweep_is_due;
        if (!job->tracked)
            process_wait(schedule.survivor, pause);
        else if (bell && joined && !moved && !page_has(bell, PAGE_ENDED))
            page_wait_for_moves(bell, moves, pause);
        else
            process_wait(job->tracked->handle, !joined ? pause
                                               : moved ? SHORTEST_PAUSE
                                                       : clamp(pause, 0, POLL_PAUSE));
    }
}

/* Closes `started` once the first process is on its CPUs. */
static void become_helper(struct job *job, const struct request *request, const struct admission *admission,
                          int started)
{
    rename_self(HELPER_NAME);
    page_survive_faults();
    job->helper = mark_new_helper();
    job->last_pid_file = process_open_last_pid();
    /* Its mask may be an enclosing job's, and others read the job's affinity from it. */
    struct cpuset own = affinity_as_mask(&job->affinity);
    cpuset_set_affinity(0, &own);
    struct request copy = *request;
    struct tracked *first = (job->history = history_new()) ? job_track(job, job->root, &copy) : nullptr;
    if (!first)
        return;
    first->page = admission->page;
    first->affinity = job->affinity;
    first->request.running = (int)admission->threads;
    job_keep_guard(job);
    claim_root(job);
    job->arrivals_seen = read_arrivals(job);
    /* The command may name numactl by a path, and that has to start on its user's affinity (numactl.h). */
    bool waits = strstr(request->command, "numactl");
    if (!waits)
        job_bind(job, first, true);
    close(started);
    if (waits)
        process_wait(first->handle, POLL_PAUSE);
    serve(job);
    job_dismiss_guard(job);
}

void helper_start(pid_t root, const struct request *request, const struct admission *admission,
                  bool starts_daemon)
{
    struct job job = {.id = request->job, .root = root, .starts_daemon = starts_daemon};
    struct request at_launch = EMPTY_REQUEST;
    int started[2];
    if (pipe2(started, O_CLOEXEC) < 0)
        return;
    gather_variables(&at_launch, root);
    job.root_variables = at_launch.environment;
    job.affinity = admission->page ? admission->affinity : request->affinity;
    if (detach(started[1])) {
        become_helper(&job, request, admission, started[1]);
        _exit(EXIT_SUCCESS);
    }
    close(started[1]);
    poll(&(struct pollfd){started[0], POLLIN}, 1, SECOND / MILLISECOND);
    close(started[0]);
    request_clear(&at_launch);
}

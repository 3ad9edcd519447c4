/* What Python calls: _allot/native.py loads this library, and the hook and the `allot` package share it.
 *
 * It is in C so that a process pays for no compiling when it loads a runtime, and so that a resize runs no
 * Python code. Callers hold the GIL. `lock` is for builds of Python that have none. The calls that
 * discover() give the GIL up for a moment, for the reason in libraries.h. */
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "client/python/native/backlog.h"
#include "client/python/native/libgomp.h"
#include "client/python/native/record.h"
#include "client/python/native/variables.h"
#include "client/python/native/watcher.h"
#include "common/rules/affinity.h"
#include "common/rules/formula.h"

#define EXPORTED [[gnu::visibility("default")]]
#define LOCK_UNTIL_RETURN [[gnu::cleanup(unlock), maybe_unused]] int locked = pthread_mutex_lock(&lock)

/* These are in CPython's stable ABI. */
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);

#define WITHOUT_GIL(statement)                                                                               \
    do {                                                                                                     \
        void *state = PyEval_SaveThread();                                                                   \
        statement;                                                                                           \
        PyEval_RestoreThread(state);                                                                         \
    } while (0)

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool elastic;
static struct limits limits;
static bool program_wrote_count; /* OMP_NUM_THREADS is the program's, and stays as it wrote it */
static unsigned loading;         /* runtimes that are being imported */
static unsigned worker_threads;  /* its count while it has not joined, or 0 if that is not allot's to say */
static unsigned pool_threads;    /* what a worker shares with the rest of its pool, or 0 */
static unsigned task_threads;    /* its present task's part of that */

static unsigned package_joins, package_syncers;
static unsigned executor_threads; /* the most that an executor runs, or 0 if none has run a task */

static allot_member *_Atomic awaited_member;
static unsigned hold_changes_at_last_look, last_aim;
static void (*_Atomic read_loading)(void);

static void unlock(const int *)
{
    pthread_mutex_unlock(&lock);
}

/* Counts */

static struct aim current_aim(bool with_loan)
{
    if (record_member())
        return record_aim(with_loan && !counts_are_held());
    /* What a worker gets from its idle siblings is to it as a loan is to a member. */
    unsigned own = at_least_one(worker_threads);
    return (struct aim){with_loan && !counts_are_held() ? larger(own, task_threads) : own, own};
}

static bool identify(struct library *library)
{
    return driver_identify(library) || runtimes_identify(library);
}

static struct scan *scan_libraries(void)
{
    return libraries_scan(identify);
}

static void publish(struct scan *scan)
{
    LOCK_UNTIL_RETURN;
    libraries_publish(scan);
    counts_adopt(limits, variables_number("OMP_NUM_THREADS"));
}

/* Neither this nor discover() may be called with `lock`. */
static struct scan *scan_without_gil(void)
{
    struct scan *scan;
    WITHOUT_GIL(scan = scan_libraries());
    return scan;
}

static void discover(void)
{
    publish(scan_without_gil());
}

/* A launcher's default that does not bind this process is lifted only while a runtime loads, since it still
 * holds for the programs that the process starts. */
static void export_count(const struct aim *aim)
{
    unsigned threads = counts_within(limits, aim->budget, UINT_MAX);
    unsigned openmp = counts_within(limits, threads, loading ? aim->lifts : 0);
    variables_export(threads, program_wrote_count && !loading ? limits.users : openmp);
}

static void hold_at_usual_budget(enum hold hold, const char *reason)
{
    counts_hold(hold, reason, record_member() ? record_usual_budget() : at_least_one(worker_threads), 0);
}

/* Catches what the guards in Python cannot see. */
static void hold_if_unsafe(void)
{
    const struct runtime *torch = runtimes_torch(), *sharer = runtimes_binding_torch();
    if (torch && !loading && torch_is_deterministic(torch))
        hold_at_usual_budget(HOLD_DETERMINISTIC, "asks for deterministic algorithms");
    if (sharer) {
        char reason[NOTE_SIZE];
        snprintf(reason, sizeof reason, "%s runs on PyTorch's OpenMP and may size buffers by its count",
                 sharer->name);
        hold_at_usual_budget(HOLD_SHARED_OPENMP, reason);
    }
}

/* Programs set a count and put it back many times a second, so unless it is `final`, a report waits until the
 * holds have stayed as they are from one look to the next. It also waits for an import that may bring a
 * runtime which follows. */
static void report(const struct aim *aim, bool final)
{
    static bool has_told_user;
    struct standing standing;
    counts_describe(&standing);
    bool was_fixed = record_is_fixed();
    if (standing.fixed && !final && (loading || counts_hold_changes() != hold_changes_at_last_look))
        return;
    if (!standing.threads && package_syncers)
        standing.threads = aim->threads;
    if (!standing.fixed && executor_threads > aim->budget)
        standing.threads = larger(standing.threads, executor_threads);
    if (!standing.threads && executor_threads)
        standing.threads = aim->budget;
    record_report(&standing);
    if (elastic && !was_fixed && record_is_fixed() && !has_told_user) {
        has_told_user = true;
        dprintf(STDERR_FILENO, "allot: process %d now stays at %u threads and borrows none: %s\n", getpid(),
                standing.threads, standing.note);
    }
}

static unsigned step(bool with_loan)
{
    if (!record_member())
        return at_least_one(worker_threads);
    hold_if_unsafe();
    struct aim aim = current_aim(with_loan);
    counts_apply(&aim);
    last_aim = aim.threads;
    export_count(&aim);
    report(&aim, !watcher_is_running());
    return aim.threads;
}

static void step_worker(void)
{
    hold_if_unsafe();
    struct aim aim = current_aim(true);
    counts_apply(&aim);
}

/* A program that calls sync() has chosen the points at which its counts change, unless it runs under
 * --elastic. */
static bool follows_unasked(void)
{
    return watcher_is_running() && (elastic || !package_syncers);
}

static int tell_facts(void)
{
    facts.borrows =
        elastic || package_syncers || executor_threads || (package_joins && !watcher_is_running());
    pool_threads = task_threads = 0;
    int error = record_tell();
    if (watcher_is_running())
        awaited_member = record_member();
    return error;
}

/* The watcher */

/* A join sets the preferred NUMA node of the calling thread only. */
static bool main_thread_must_tell;

static void adopt_device(void)
{
    char device[ADDRESS_SIZE];
    if (!driver_device(device) || strcmp(device, facts.device) == 0)
        return;
    memcpy(facts.device, device, sizeof device);
    main_thread_must_tell = gettid() != getpid();
    if (!record_member())
        facts.users_count = limits.users;
    if (tell_facts() == 0)
        counts_move_holds(current_aim(false).budget);
}

static bool wait_for_grant(int milliseconds)
{
    static unsigned seen;
    unsigned before = seen;
    if (awaited_member)
        seen = allot_wait(awaited_member, seen, milliseconds);
    else
        usleep(milliseconds * 1000);
    return seen != before;
}

static void look(struct scan *scan, bool overdue, bool idle)
{
    if (read_loading)
        read_loading(); /* before the lock, since Python code may let go of the GIL */
    LOCK_UNTIL_RETURN;
    publish(scan);
    adopt_device();
    if (record_member()) {
        struct aim aim = current_aim(elastic);
        if (overdue && follows_unasked())
            counts_apply_for_main_thread(&aim, idle);
        if (overdue || !follows_unasked())
            report(&aim, false);
        const struct runtime *torch = runtimes_torch();
        bool stays = counts_are_held() || record_is_fixed() || record_is_pinned() || !follows_unasked();
        if (torch)
            libgomp_throttle_if_squeezed(&torch->openmp, stays ? torch->count : 0, torch->largest);
    }
    hold_changes_at_last_look = counts_hold_changes();
}

static bool is_about_to_resize_torch(void)
{
    LOCK_UNTIL_RETURN;
    return follows_unasked() && record_member() && runtimes_torch() &&
           current_aim(elastic).threads != last_aim;
}

static void step_unasked(void)
{
    /* A library that forbids the resize may have been loaded since the watcher's scan. */
    if (is_about_to_resize_torch())
        discover();
    LOCK_UNTIL_RETURN;
    driver_poll_current();
    adopt_device();
    if (main_thread_must_tell && gettid() == getpid()) {
        main_thread_must_tell = false;
        tell_facts();
    }
    if (follows_unasked())
        step(elastic);
}

static const struct watch watch = {wait_for_grant, scan_libraries, look, step_unasked};

/* The hook */

EXPORTED void follower_start(const char *exported_names, bool borrows)
{
    LOCK_UNTIL_RETURN;
    variables_start(exported_names);
    elastic = borrows;
}

/* Says what OMP_NUM_THREADS means for the runtimes that are loaded from now on. */
EXPORTED void follower_limit(unsigned users, unsigned launchers, bool written_after_start)
{
    struct scan *scan = scan_without_gil();
    LOCK_UNTIL_RETURN;
    libraries_publish(scan);
    counts_adopt(limits, record_member() ? current_aim(false).budget : worker_threads);
    limits = (struct limits){users, launchers};
    program_wrote_count = written_after_start && users;
}

/* Joins, or says that the process has a new place or rank (-1: none). Returns its budget, or 0 for a guest.
 */
EXPORTED unsigned follower_join(enum place place, int rank)
{
    LOCK_UNTIL_RETURN;
    if (!watcher_is_running() || !record_member())
        facts.users_count = limits.users;
    facts.place = place;
    facts.rank = rank >= 0 ? rank : facts.rank;
    watcher_start(&watch);
    if (tell_facts() != 0)
        return 0;
    struct aim aim = current_aim(false);
    counts_move_holds(aim.budget);
    export_count(&aim);
    return allot_is_guest(record_member()) ? 0 : aim.budget;
}

EXPORTED void follower_discover(void)
{
    discover();
}

/* Makes the process a worker, which runs at most `threads` threads and does not join. */
EXPORTED void follower_work(unsigned threads)
{
    LOCK_UNTIL_RETURN;
    worker_threads = threads;
    counts_narrow(threads);
    counts_lower_holds(threads);
    variables_export(threads, threads);
    variables_lower_others(threads);
}

/* Lets a worker share `budget` with the others of its pool. */
EXPORTED void follower_share(unsigned budget)
{
    LOCK_UNTIL_RETURN;
    counts_remember();
    pool_threads = budget;
}

/* Call it on a worker's main thread. `pipe` carries the pool's tasks. */
EXPORTED void follower_begin_task(int pipe)
{
    static unsigned hold_changes_at_last_task;
    if (!pool_threads)
        return;
    unsigned before = larger(task_threads, worker_threads);
    unsigned part = backlog_choose_count(pipe, pool_threads, worker_threads, before);
    if (part == before && counts_hold_changes() == hold_changes_at_last_task)
        return;
    discover();
    LOCK_UNTIL_RETURN;
    task_threads = part;
    step_worker();
    hold_changes_at_last_task = counts_hold_changes();
}

EXPORTED void follower_state_backlog(int pipe, unsigned tasks)
{
    backlog_state(pipe, tasks);
}

EXPORTED bool follower_counts_are_programs(void)
{
    LOCK_UNTIL_RETURN;
    return counts_are_programs();
}

/* Starts to watch a worker that has initialised a driver, so that it joins once it has a device. */
EXPORTED void follower_watch_for_device(void)
{
    discover();
    LOCK_UNTIL_RETURN;
    if (!watcher_is_running() && driver_is_in_use())
        watcher_start(&watch);
}

/* Brackets the import of a runtime. */
EXPORTED void follower_load(bool begins)
{
    discover();
    LOCK_UNTIL_RETURN;
    loading += begins ? 1 : loading ? -1 : 0;
    if (!begins && pool_threads) {
        counts_remember();
        step_worker();
    }
    if (!record_member())
        return;
    struct aim aim = current_aim(false);
    export_count(&aim);
    if (!begins && follows_unasked())
        step(elastic);
}

/* Brackets the import of PyTorch, whose libraries are in `directory`. That is null afterwards. */
EXPORTED void follower_load_torch(const char *directory)
{
    pthread_mutex_lock(&lock);
    bool is_watched = directory && record_member();
    libgomp_allow_spinning(is_watched, elastic);
    pthread_mutex_unlock(&lock);
    if (is_watched && !libgomp_places_threads())
        WITHOUT_GIL(libgomp_load_unbound(directory));
}

EXPORTED void follower_step(void)
{
    step_unasked();
}

/* The count that a runtime or a pool of this process may use, without loans. 0 if it is not known. */
EXPORTED unsigned follower_budget(void)
{
    LOCK_UNTIL_RETURN;
    return record_member() ? counts_within(limits, current_aim(false).budget, UINT_MAX) : worker_threads;
}

EXPORTED bool follower_has_joined(void)
{
    LOCK_UNTIL_RETURN;
    return record_member();
}

/* Call it without the GIL, before the interpreter ends. */
EXPORTED void follower_stop(void)
{
    bool was_running = watcher_is_running();
    watcher_stop();
    LOCK_UNTIL_RETURN;
    if (was_running && record_member()) {
        struct aim aim = current_aim(elastic);
        report(&aim, true);
    }
}

/* Has the watcher call `read` at each look. That answers with follower_report_loading(). */
EXPORTED void follower_watch_loading(void (*read)(void))
{
    read_loading = read;
}

EXPORTED void follower_report_loading(double waited_seconds, unsigned workers, bool tuned)
{
    LOCK_UNTIL_RETURN;
    if (record_member())
        allot_loading(record_member(), waited_seconds, workers, tuned);
}

/* The guards */

EXPORTED void follower_allow_torch(void)
{
    LOCK_UNTIL_RETURN;
    counts_allow_torch();
}

EXPORTED void follower_name_other_runtime(const char *name)
{
    LOCK_UNTIL_RETURN;
    runtimes_add_other(name);
    publish(nullptr);
}

/* Gives back any loan, and keeps the counts that `hold` concerns from changing. */
EXPORTED void follower_hold(enum hold hold, const char *reason, unsigned own_torch_count)
{
    discover();
    LOCK_UNTIL_RETURN;
    if (hold == HOLD_TORCH_COUNT || hold == HOLD_LIMITS) {
        counts_hold(hold, reason, current_aim(false).budget, own_torch_count);
    } else {
        /* The count is for good, so it has to be the one that goes with the device. */
        if (watcher_is_running()) {
            driver_poll();
            driver_poll_current();
            adopt_device();
        }
        hold_at_usual_budget(hold, reason);
        if (pool_threads)
            step_worker();
    }
    if (!pool_threads && (watcher_is_running() || package_syncers))
        step(false);
}

EXPORTED void follower_release(enum hold hold)
{
    LOCK_UNTIL_RETURN;
    counts_release(hold);
}

EXPORTED void follower_limit_torch(unsigned launchers)
{
    pthread_mutex_lock(&lock);
    counts_limit_torch(launchers);
    pthread_mutex_unlock(&lock);
    step_unasked();
}

/* PyTorch's setter gives the process a pool for its mobile kernels, and starts that again in a forked child.
 */
EXPORTED bool follower_torch_setter_would_add_threads(void)
{
    LOCK_UNTIL_RETURN;
    return !record_member() && worker_threads == 1 && counts_resized_torch();
}

EXPORTED void follower_use_one_thread(bool on)
{
    if (on)
        discover();
    LOCK_UNTIL_RETURN;
    counts_use_one_thread(on);
}

/* The CPUs that the process would have in its mask without allot. */
EXPORTED unsigned follower_count_users_cpus(void)
{
    struct cpuset cpus = {};
    if (affinity_read_users(0, &cpus) && !cpuset_count(&cpus))
        cpuset_online(&cpus);
    return cpuset_count(&cpus);
}

/* Forks */

/* All that a fork needs whose child is about to exec. */
EXPORTED void follower_expect_fork(void)
{
    WITHOUT_GIL(libraries_expect_fork());
}

EXPORTED void follower_before_fork(void)
{
    discover();
    bool can_offload = false;
    if (runtimes_use_libgomp())
        WITHOUT_GIL(can_offload = runtimes_probe_offloading());
    follower_expect_fork();
    LOCK_UNTIL_RETURN;
    counts_before_fork(can_offload);
    driver_before_fork();
}

/* The child has not joined, and keeps its parent's counts until it is told what it is. */
EXPORTED void follower_in_forked_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    watcher_in_forked_child();
    driver_in_forked_child();
    libgomp_in_forked_child();
    runtimes_in_forked_child();
    counts_in_forked_child();
    record_in_forked_child();
    counts_narrow(UINT_MAX);
    awaited_member = nullptr;
    main_thread_must_tell = false;
    read_loading = nullptr;
    package_joins = package_syncers = executor_threads = worker_threads = pool_threads = task_threads = 0;
}

/* The `allot` package */

/* Returns 0 or a negative errno. Only the first of several joins has a say in the name and the count. */
EXPORTED int follower_enter(const char *name, unsigned pin)
{
    discover();
    LOCK_UNTIL_RETURN;
    if (package_joins++)
        return 0;
    facts.declared = true;
    facts.pin = pin;
    snprintf(facts.name, sizeof facts.name, "%s", name ? name : "");
    if (!record_member())
        facts.users_count = limits.users;
    int error = tell_facts();
    package_joins -= error != 0;
    if (!error && follows_unasked())
        step(elastic);
    return error;
}

/* Undoes one follower_enter(). Under the hook, the process goes back to being the hook's member. */
EXPORTED void follower_exit(bool has_synced)
{
    discover();
    LOCK_UNTIL_RETURN;
    if (has_synced && package_syncers == 1)
        step(false);
    package_syncers -= has_synced && package_syncers;
    if (!package_joins || --package_joins)
        return;
    facts.declared = false;
    facts.pin = executor_threads = 0;
    *facts.name = '\0';
    if (watcher_is_running())
        tell_facts();
    else
        record_leave();
}

/* Applies the grant for the calling thread, and returns the count. */
EXPORTED unsigned follower_sync(bool first)
{
    discover();
    LOCK_UNTIL_RETURN;
    if (first && package_joins && !package_syncers++ && !facts.borrows)
        tell_facts();
    unsigned threads = step(true);
    struct standing standing;
    counts_describe(&standing);
    return standing.fixed ? standing.threads : threads;
}

/* Why the count has stopped following the grant, or null. It is valid until the thread's next call. */
EXPORTED const char *follower_fixed_reason(void)
{
    static thread_local struct standing standing;
    LOCK_UNTIL_RETURN;
    counts_describe(&standing);
    return standing.fixed ? standing.note : nullptr;
}

EXPORTED void follower_report_executors(unsigned threads)
{
    LOCK_UNTIL_RETURN;
    if (!package_joins)
        return;
    executor_threads = threads;
    if (!facts.borrows)
        tell_facts();
    struct aim aim = current_aim(true);
    report(&aim, false);
}

/* Gives the calling thread, which has run no operation yet, a count of 1. Other threads keep theirs. */
EXPORTED void follower_confine_new_thread(void)
{
    discover();
    LOCK_UNTIL_RETURN;
    FOREACH_RUNTIME(runtime)
        if (runtime_is_per_thread(runtime))
            runtime_narrow(runtime, 1);
}

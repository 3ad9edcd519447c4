/* The threads themselves: how they start, sleep, fail to start, and vanish in a fork. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/pool/forking.h"
#include "tests/pool/rig.h"

/* Workers in any of the kernel's `states`. */
static unsigned workers_in(const char *states)
{
    unsigned count = 0;
    DIR *threads = opendir("/proc/self/task");
    assert_non_null(threads);
    for (struct dirent *thread; threads && (thread = readdir(threads));) {
        char path[300], state;
        snprintf(path, sizeof path, "/proc/self/task/%s/stat", thread->d_name);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        char id[16];
        count += fscanf(file, "%*d (allot-w:%15[0-9]) %c", id, &state) == 2 &&
                 strcmp(id, thread->d_name) == 0 && strchr(states, state);
        fclose(file);
    }
    if (threads)
        closedir(threads);
    return count;
}

static unsigned workers(void)
{
    return workers_in("RSD");
}

TEST(workers_start_on_first_use_are_shared_and_end_with_the_last_pool)
{
    WAIT_UNTIL(workers() == 0);
    allot_pool *first = pool;
    use_threads(5);
    assert_int_equal(allot_pool_new(member, &pool), 0);
    allot_pool_free(first);
    use_threads(5);
    assert_int_equal(workers(), 4);
    close_pool(nullptr);
    WAIT_UNTIL(workers() == 0);
}

static void *count_workers(void *count)
{
    *(unsigned *)count = workers();
    return nullptr;
}

static int count_workers_from_a_new_thread(int task, [[maybe_unused]] int tasks, void *count)
{
    pthread_t thread;
    return task == 1 &&
           (pthread_create(&thread, nullptr, count_workers, count) || pthread_join(thread, nullptr));
}

TEST(a_thread_started_inside_a_task_does_not_pass_for_a_worker)
{
    WAIT_UNTIL(workers() == 0);
    unsigned count = 0;
    assert_int_equal(allot_gang(pool, nullptr, 2, count_workers_from_a_new_thread, &count, nullptr), 0);
    assert_int_equal(count, 1);
}

TEST(workers_park_when_idle_unless_the_pool_is_active)
{
    use_threads(2);
    WAIT_UNTIL(workers_in("S") == 1);
    allot_pool_activate(pool);
    use_threads(2);
    /* Far longer than a worker would otherwise spin. */
    for (uint64_t end = clock_now() + 20 * MILLISECOND; clock_now() < end;)
        WAIT_UNTIL(workers_in("R") == 1);
    allot_pool_deactivate(pool);
    WAIT_UNTIL(workers_in("S") == 1);
}

static void count_blocked(void *arg, size_t begin, size_t end, unsigned worker)
{
    static struct meeting meeting = {.expected = 5};
    meet_in_loop(&meeting, begin, end, worker);
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    *(_Atomic unsigned *)arg += sigismember(&blocked, SIGTERM) && !sigismember(&blocked, SIGSEGV);
}

TEST(workers_take_no_signals_but_their_own_faults)
{
    _Atomic unsigned blocking = 0;
    allot_for(pool, 5, count_blocked, &blocking);
    assert_int_equal(blocking, 4);
}

static void record_placement(void *threads, unsigned thread)
{
    ((pid_t *)threads)[thread] += gettid();
}

TEST(the_affinity_callback_runs_once_on_each_thread)
{
    pid_t threads[5] = {}, before[5];
    use_threads(3);
    allot_pool_affinity(pool, record_placement, threads);
    assert_int_equal(threads[0], gettid());
    use_threads(5);
    memcpy(before, threads, sizeof before);
    use_threads(5);
    assert_memory_equal(threads, before, sizeof before);
    for (size_t i = 0; i < LENGTH(threads); i++)
        assert_int_equal(tgkill(getpid(), threads[i], 0), 0);
    allot_pool_affinity(pool, nullptr, nullptr);
}

static void record_cpu_count(void *counts, size_t begin, size_t end, unsigned worker)
{
    static struct meeting meeting = {.expected = 2};
    meet_in_loop(&meeting, begin, end, worker);
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    ((int *)counts)[worker] = CPU_COUNT(&cpus);
}

TEST(workers_do_not_inherit_the_callers_pinning)
{
    cpu_set_t all, one = {};
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int counts[2] = {};
    allot_for(pool, 2, record_cpu_count, counts);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(counts[0], 1);
    assert_int_equal(counts[1], CPU_COUNT(&all));
}

static thread_local bool has_moved_itself;

/* Stands in front of the C library's, to tell a thread's own moves from the kernel's. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
{
    int before = sched_getcpu(), result = (int)syscall(SYS_sched_setaffinity, thread, size, cpus);
    has_moved_itself |= !CPU_ISSET_S(before, size, cpus) && sched_getcpu() != before;
    return result;
}

struct crowding {
    cpu_set_t all, callers, workers;
    bool worker_has_left;
};

/* Leaves the worker on the caller's CPU, free to go anywhere, as a wake-up by the kernel may. */
static int join_the_caller(int task, [[maybe_unused]] int tasks, void *arg)
{
    struct crowding *crowding = arg;
    if (task == 1) {
        sched_setaffinity(0, sizeof(cpu_set_t), &crowding->callers);
        sched_setaffinity(0, sizeof(cpu_set_t), &crowding->all);
        has_moved_itself = false;
    }
    return 0;
}

static int look_at_the_worker(int task, [[maybe_unused]] int tasks, void *arg)
{
    struct crowding *crowding = arg;
    if (task == 1) {
        crowding->worker_has_left = has_moved_itself;
        sched_getaffinity(0, sizeof(cpu_set_t), &crowding->workers);
    }
    return 0;
}

TEST(a_worker_leaves_its_callers_cpu_and_keeps_its_affinity)
{
    struct crowding crowding = {};
    assert_int_equal(sched_getaffinity(0, sizeof(cpu_set_t), &crowding.all), 0);
    if (CPU_COUNT(&crowding.all) < 2)
        skip();
    CPU_SET(sched_getcpu(), &crowding.callers);
    assert_int_equal(sched_setaffinity(0, sizeof(cpu_set_t), &crowding.callers), 0);
    /* The kernel may part the two first, so the test repeats until the worker has had to. */
    for (uint64_t end = clock_now() + 20 * SECOND; !crowding.worker_has_left && clock_now() < end;) {
        allot_gang(pool, nullptr, 2, join_the_caller, &crowding, nullptr);
        for (int gangs = 0; gangs < 10; gangs++)
            allot_gang(pool, nullptr, 2, look_at_the_worker, &crowding, nullptr);
    }
    assert_int_equal(sched_setaffinity(0, sizeof(cpu_set_t), &crowding.all), 0);
    assert_true(crowding.worker_has_left);
    assert_true(CPU_EQUAL(&crowding.workers, &crowding.all));
}

/* No address space holds a stack this large, so pthread_create() really fails. */
static void let_threads_start(bool let)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, let ? (size_t)8 << 20 : SIZE_MAX / 4);
    assert_int_equal(pthread_setattr_default_np(&attributes), 0);
    pthread_attr_destroy(&attributes);
}

static void assert_work_completes_without_new_threads(unsigned existing)
{
    WAIT_UNTIL(workers() == existing);
    let_threads_start(false);
    assert_int_equal(items_run(nullptr, 10000), 10000);

    struct meeting meeting = {.expected = 5};
    assert_int_equal(allot_gang(pool, nullptr, 5, meet_in_gang, &meeting, nullptr), -EAGAIN);
    assert_int_equal(meeting.arrived, 0);

    allot_interpreter *interpreter;
    assert_int_equal(allot_interpreter_new(pool, ALLOT_ON_ACCELERATOR, 2000, false, &interpreter), 0);
    _Atomic unsigned tasks = 0;
    for (allot_role role = ALLOT_HOST; role <= ALLOT_PREPARE; role++)
        assert_int_equal(
            allot_submit(allot_interpreter_queue(interpreter, role), nullptr, nullptr, count_task, &tasks),
            0);
    WAIT_UNTIL(tasks == 4);
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
    assert_int_equal(workers(), existing);

    let_threads_start(true);
    WAIT_UNTIL(allot_gang(pool, nullptr, 5, meet_in_gang, &meeting, nullptr) == 0);
}

TEST(work_completes_when_no_thread_can_start)
{
    assert_work_completes_without_new_threads(0);
}

TEST(work_completes_when_only_some_threads_started)
{
    assert_int_equal(allot_gang(pool, nullptr, 3, meet_in_gang, &(struct meeting){.expected = 3}, nullptr),
                     0);
    assert_work_completes_without_new_threads(2);
}

static void meet_in_task(void *meeting)
{
    meet(meeting);
}

TEST(a_forked_child_drops_the_parents_tasks_and_runs_its_own_loops)
{
    allot_interpreter *interpreter;
    allot_group *group;
    assert_int_equal(allot_interpreter_new(pool, ALLOT_ON_CPU, 10, false, &interpreter), 0);
    assert_int_equal(allot_group_new(pool, &group), 0);
    allot_queue *host = allot_interpreter_queue(interpreter, ALLOT_HOST),
                *gc = allot_interpreter_queue(interpreter, ALLOT_GC);
    struct meeting after_fork = {.expected = 4};
    _Atomic unsigned tasks = 0;
    allot_queue *const queues[] = {host, host, gc};
    for (size_t i = 0; i < LENGTH(queues); i++)
        assert_int_equal(allot_submit(queues[i], group, nullptr, meet_in_task, &after_fork), 0);
    WAIT_UNTIL(after_fork.arrived == 3);
    for (size_t i = 0; i < LENGTH(queues); i++)
        assert_int_equal(allot_submit(queues[i], group, nullptr, count_task, &tasks), 0);

    pid_t child = fork();
    if (child == 0) {
        bool right = items_run(nullptr, 1000) == 1000 && allot_group_wait(group) == -ECANCELED && tasks == 0;
        for (unsigned round = 1; round <= 2 && CHILD_MAY_START_THREADS; round++)
            right &= allot_submit(host, group, nullptr, count_task, &tasks) == 0 &&
                     allot_group_wait(group) == 0 && tasks == round;
        allot_interpreter_free(interpreter, ALLOT_DRAIN);
        allot_group_free(group);
        close_pool(nullptr);
        _exit(right ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);

    meet(&after_fork);
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(tasks, 3);
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
    allot_group_free(group);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_THREADS(5, workers_start_on_first_use_are_shared_and_end_with_the_last_pool),
        ON_THREADS(2, a_thread_started_inside_a_task_does_not_pass_for_a_worker),
        ON_THREADS(2, workers_park_when_idle_unless_the_pool_is_active),
        ON_THREADS(5, workers_take_no_signals_but_their_own_faults),
        ON_THREADS(5, the_affinity_callback_runs_once_on_each_thread),
        ON_THREADS(2, workers_do_not_inherit_the_callers_pinning),
        ON_THREADS(2, a_worker_leaves_its_callers_cpu_and_keeps_its_affinity),
        ON_THREADS(5, work_completes_when_no_thread_can_start),
        ON_THREADS(5, work_completes_when_only_some_threads_started),
        ON_THREADS(2, a_forked_child_drops_the_parents_tasks_and_runs_its_own_loops),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

#include <fenv.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "tests/pool/rig.h"

static allot_queue *queue;
static allot_group *group;
static _Atomic unsigned counter, faults;

static void open_queue(unsigned width)
{
    counter = faults = 0;
    assert_int_equal(allot_queue_new(pool, width, &queue), 0);
    assert_int_equal(allot_group_new(pool, &group), 0);
}

static void close_queue(void)
{
    allot_queue_free(queue, ALLOT_DRAIN);
    allot_group_free(group);
    assert_int_equal(faults, 0);
}

static void submit(allot_queue *to, allot_group *in, allot_task_fn *fn, void *arg)
{
    faults += allot_submit(to, in, nullptr, fn, arg) != 0;
}

static void increment(void *plain)
{
    ++*(unsigned char *)plain;
}

TEST(each_task_of_a_batch_runs_once)
{
    static unsigned char runs[20000];
    memset(runs, 0, sizeof runs);
    open_queue(0);
    for (unsigned round = 1; round <= 3; round++) {
        for (size_t i = 0; i < LENGTH(runs); i++)
            submit(queue, group, increment, &runs[i]);
        assert_int_equal(allot_group_wait(group), 0);
        for (size_t i = 0; i < LENGTH(runs); i++)
            assert_int_equal(runs[i], round);
    }
    close_queue();
}

/* Tasks take their depth as a place in this array. */
static char levels[13];

static void branch(void *level)
{
    counter++;
    for (int child = 0; child < 2 && level != levels; child++)
        submit(queue, group, branch, (char *)level - 1);
}

TEST(a_wait_covers_the_tasks_that_tasks_submit)
{
    open_queue(0);
    submit(queue, group, branch, &levels[12]);
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(counter, 8191);
    close_queue();
}

static void branch_and_wait(void *level);

static void wait_for_children(void *level, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    allot_group *children;
    faults += allot_group_new(pool, &children) != 0;
    for (; begin < end; begin++)
        submit(queue, children, branch_and_wait, (char *)level - 1);
    faults += allot_group_wait(children) != 0;
    allot_group_free(children);
}

static void branch_and_wait(void *level)
{
    counter++;
    if (level != levels)
        allot_for(pool, 2, wait_for_children, level);
}

TEST(waits_nest_inside_tasks_and_loops_on_a_narrow_queue)
{
    open_queue(1);
    submit(queue, group, branch_and_wait, &levels[8]);
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(counter, 511);
    close_queue();
}

static void meet_in_task(void *meeting)
{
    meet(meeting);
    counter++;
}

TEST(tasks_fill_the_grant_with_nobody_waiting)
{
    open_queue(0);
    for (unsigned round = 1; round <= 3; round++) {
        struct meeting meeting = {.expected = allot_pool_threads(pool)};
        for (unsigned i = 0; i < meeting.expected; i++)
            submit(queue, nullptr, meet_in_task, &meeting);
        WAIT_UNTIL(counter == round * meeting.expected);
        allot_pool_deactivate(pool);
    }
    close_queue();
}

static void hold_worker_index(void *gauge)
{
    static _Atomic bool in_use[3];
    int worker = allot_queue_worker(queue);
    faults += worker < 0 || worker >= 3 || atomic_exchange(&in_use[worker], true) || allot_in_loop();
    gauge_pass(gauge);
    in_use[(unsigned)worker % 3] = false;
}

TEST(a_queue_keeps_to_its_width)
{
    open_queue(3);
    struct gauge gauge = {};
    for (int i = 0; i < 1000; i++)
        submit(queue, group, hold_worker_index, &gauge);
    assert_int_equal(allot_group_wait(group), 0);
    assert_in_range(gauge.peak, 1, allot_pool_threads(pool) < 3 ? allot_pool_threads(pool) : 3);
    assert_int_equal(allot_queue_worker(queue), -1);
    allot_pool_limit(pool, 1);
    assert_int_equal(allot_queue_width(queue), 1);
    close_queue();
}

struct gate {
    _Atomic bool reached, open;
};

static void stop_at_gate(void *arg)
{
    struct gate *gate = arg;
    gate->reached = true;
    WAIT_UNTIL(gate->open);
}

static void block(allot_queue *blocked, struct gate *gate)
{
    submit(blocked, nullptr, stop_at_gate, gate);
    WAIT_UNTIL(gate->reached);
}

static void record_thread(void *thread)
{
    *(pid_t *)thread = gettid();
}

TEST(a_waiter_helps_with_its_own_group_only)
{
    open_queue(0);
    allot_queue *other;
    assert_int_equal(allot_queue_new(pool, 0, &other), 0);
    struct gate gate = {};
    block(other, &gate);
    pid_t thread = 0;
    submit(queue, nullptr, count_task, &counter);
    submit(queue, group, record_thread, &thread);
    submit(queue, nullptr, count_task, &counter);
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(thread, gettid());
    assert_int_equal(counter, 0);
    gate.open = true;
    allot_queue_free(other, ALLOT_DRAIN);
    close_queue();
    assert_int_equal(counter, 2);
}

static void resubmit_until_counted(void *arg)
{
    if (counter == 0)
        submit(queue, nullptr, resubmit_until_counted, arg);
}

TEST(a_task_that_resubmits_itself_starves_nobody)
{
    open_queue(0);
    submit(queue, nullptr, resubmit_until_counted, nullptr);
    submit(queue, nullptr, count_task, &counter);
    WAIT_UNTIL(counter == 1);
    close_queue();
}

static void note_caller(void *caller, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    faults += *(pid_t *)caller == gettid();
    counter += end - begin;
}

TEST(a_detached_loop_keeps_the_caller_out)
{
    open_queue(0);
    pid_t caller = gettid();
    for (int i = 0; i < 10; i++)
        assert_int_equal(allot_for_detached(pool, group, nullptr, 1000, note_caller, &caller), 0);
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(counter, 10000);

    /* The workers make up the whole grant, whichever of them are asleep. */
    for (int round = 0; round < 20; round++) {
        struct meeting with_caller = {.expected = allot_pool_threads(pool) + 1};
        allot_loop split = {.split = ALLOT_STATIC};
        assert_int_equal(allot_for_detached(pool, group, &split, 1000, meet_in_loop, &with_caller), 0);
        meet(&with_caller);
        assert_int_equal(allot_group_wait(group), 0);
        allot_pool_deactivate(pool);
        usleep(round * 20);
    }
    close_queue();
}

static void assert_plan(allot_place place, size_t ops, bool serial, const unsigned widths[4])
{
    allot_interpreter *interpreter;
    assert_int_equal(allot_interpreter_new(pool, place, ops, serial, &interpreter), 0);
    for (allot_role role = ALLOT_HOST; role <= ALLOT_PREPARE; role++)
        assert_int_equal(allot_queue_width(allot_interpreter_queue(interpreter, role)), widths[role]);
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
}

TEST(interpreters_get_the_planned_queues)
{
    const unsigned rows[][3] = {{1, 1, 1}, {2, 1, 2}, {3, 1, 3}, {4, 2, 4}, {6, 4, 4}, {48, 4, 4}};
    for (size_t row = 0; row < LENGTH(rows); row++) {
        open_pool(rows[row][0]);
        assert_plan(ALLOT_ON_ACCELERATOR, 1000, false, (unsigned[]){rows[row][1], 1, 1, 0});
        assert_plan(ALLOT_ON_CPU, 1001, false, (unsigned[]){rows[row][2], 0, 1, 1});
        assert_plan(ALLOT_ON_CPU, 1001, true, (unsigned[]){0, 1, 1, 1});
        close_pool(nullptr);
    }
}

static allot_interpreter *interpreter;

static allot_queue *queue_of(allot_role role)
{
    return allot_interpreter_queue(interpreter, role);
}

static void open_interpreter(void)
{
    open_queue(0);
    assert_int_equal(allot_interpreter_new(pool, ALLOT_ON_ACCELERATOR, 2000, false, &interpreter), 0);
}

static char tickets[1000];

static void expect_turn(void *ticket)
{
    faults += ticket != &tickets[counter++];
}

TEST(a_lane_runs_in_order_and_does_not_narrow_a_loop)
{
    open_interpreter();
    struct gate gate = {};
    block(queue_of(ALLOT_DEVICE), &gate);
    for (size_t i = 0; i < LENGTH(tickets); i++)
        submit(queue_of(ALLOT_DEVICE), group, expect_turn, &tickets[i]);
    use_threads(allot_pool_threads(pool));
    gate.open = true;
    assert_int_equal(allot_group_wait(group), 0);
    assert_int_equal(counter, LENGTH(tickets));
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
    close_queue();
}

static void hop(void *arg)
{
    unsigned hops = ++counter;
    if (hops < 400)
        submit(queue_of(3 - hops % 4), nullptr, hop, arg);
}

TEST(draining_follows_tasks_from_queue_to_queue)
{
    open_interpreter();
    submit(queue_of(ALLOT_HOST), nullptr, hop, nullptr);
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
    assert_int_equal(counter, 400);
    close_queue();
}

static void repeat_on_gc(void *arg)
{
    submit(queue_of(ALLOT_GC), group, repeat_on_gc, arg);
}

/* The gc chain ends only by being cancelled, which tells this task that cancelling has begun. */
static void hold_until_cancelled(void *reached)
{
    ++*(_Atomic unsigned *)reached;
    faults += allot_group_wait(group) != -ECANCELED;
}

TEST(cancelling_drops_what_has_not_started)
{
    for (allot_role role = ALLOT_HOST; role <= ALLOT_DEVICE; role++) {
        open_interpreter();
        allot_group *dropped;
        assert_int_equal(allot_group_new(pool, &dropped), 0);
        _Atomic unsigned reached = 0;
        repeat_on_gc(nullptr);
        submit(queue_of(role), nullptr, hold_until_cancelled, &reached);
        WAIT_UNTIL(reached);
        for (int i = 0; i < 100; i++)
            submit(queue_of(role), dropped, count_task, &counter);
        allot_interpreter_free(interpreter, ALLOT_CANCEL);
        assert_int_equal(allot_group_wait(dropped), -ECANCELED);
        assert_int_equal(allot_group_wait(dropped), 0);
        assert_int_equal(counter, 0);
        allot_group_free(dropped);
        close_queue();
    }
}

TEST(bad_arguments_are_refused)
{
    allot_pool *unmade = nullptr;
    assert_int_equal(allot_pool_new(nullptr, &unmade), -EINVAL);
    assert_null(unmade);
    assert_int_equal(allot_queue_new(nullptr, 0, &queue), -EINVAL);
    assert_int_equal(allot_group_new(pool, nullptr), -EINVAL);
    assert_int_equal(allot_submit(nullptr, nullptr, nullptr, count_task, nullptr), -EINVAL);
    assert_int_equal(allot_for_detached(pool, nullptr, nullptr, 1, count_items, nullptr), -EINVAL);
    assert_int_equal(allot_interpreter_new(pool, 7, 1, false, &interpreter), -EINVAL);
}

static void log_span(void *log, const allot_span *span)
{
    faults += span->begin == 0 || span->end < span->begin;
    sprintf(strchr(log, '\0'), "%s:%zu ", span->name, span->items);
}

TEST(the_profile_sees_each_loop_and_task)
{
    char log[100] = "";
    open_queue(0);
    allot_pool_profile(pool, log_span, log);
    items_run(&(allot_loop){.name = "relu"}, 50);
    items_run(nullptr, 7);
    allot_gang(pool, nullptr, 2, meet_in_gang, &(struct meeting){}, nullptr);
    allot_launch(pool, "fused", 3, meet_in_gang, &(struct meeting){});
    assert_int_equal(allot_submit(queue, group, "copy", count_task, &counter), 0);
    allot_group_wait(group);
    allot_pool_profile(pool, nullptr, nullptr);
    items_run(nullptr, 9);
    assert_string_equal(log, "relu:50 loop:7 gang:2 fused:3 copy:0 ");
    close_queue();
}

/* Leaves the last thread of a gang spinning after the others have gone to sleep. */
static int end_last(int task, int tasks, void *)
{
    if (task == tasks - 1)
        nanosleep(&(struct timespec){.tv_nsec = 3000000}, nullptr);
    return 0;
}

static void wait_for_a_task(void *unused, size_t begin, size_t end, unsigned worker)
{
    (void)unused, (void)begin, (void)end, (void)worker;
    WAIT_UNTIL(counter);
}

TEST(a_task_is_not_left_to_a_worker_beyond_the_grant)
{
    open_queue(1);
    for (int round = 0; round < 20; round++) {
        assert_int_equal(allot_gang(pool, nullptr, 3, end_last, nullptr, nullptr), 0);
        counter = 0;
        submit(queue, nullptr, count_task, &counter);
        allot_for(pool, 1, wait_for_a_task, nullptr);
        assert_int_equal(counter, 1);
    }
    close_queue();
}

static void check_rounding(void *unused, size_t begin, size_t end, unsigned worker)
{
    (void)unused, (void)begin, (void)end, (void)worker;
    faults += fegetround() != FE_UPWARD;
}

TEST(a_detached_loop_rounds_as_its_caller_does)
{
    open_queue(0);
    use_threads(2);
    fesetround(FE_UPWARD);
    int error = allot_for_detached(pool, group, nullptr, 1000, check_rounding, nullptr);
    fesetround(FE_TONEAREST);
    assert_int_equal(error, 0);
    allot_group_wait(group);
    close_queue();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ANY_THREADS(each_task_of_a_batch_runs_once),
        ON_ANY_THREADS(a_wait_covers_the_tasks_that_tasks_submit),
        ON_ANY_THREADS(waits_nest_inside_tasks_and_loops_on_a_narrow_queue),
        ON_ANY_THREADS(tasks_fill_the_grant_with_nobody_waiting),
        ON_ANY_THREADS(a_queue_keeps_to_its_width),
        ON_THREADS(1, a_waiter_helps_with_its_own_group_only),
        ON_THREADS(1, a_task_that_resubmits_itself_starves_nobody),
        ON_ANY_THREADS(a_detached_loop_keeps_the_caller_out),
        cmocka_unit_test(interpreters_get_the_planned_queues),
        ON_THREADS(5, a_lane_runs_in_order_and_does_not_narrow_a_loop),
        ON_ANY_THREADS(draining_follows_tasks_from_queue_to_queue),
        ON_THREADS(2, cancelling_drops_what_has_not_started),
        ON_THREADS(2, a_task_is_not_left_to_a_worker_beyond_the_grant),
        ON_THREADS(2, a_detached_loop_rounds_as_its_caller_does),
        ON_THREADS(2, bad_arguments_are_refused),
        ON_THREADS(2, the_profile_sees_each_loop_and_task),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

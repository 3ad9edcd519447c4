#include <fenv.h>
#include <string.h>

#include "tests/pool/rig.h"

enum { MOST_ITEMS = 200003, MOST_WORKERS = 4096 };

static struct coverage {
    unsigned char runs[MOST_ITEMS]; /* plain, so that TSan checks the pool's ordering */
    _Atomic bool in_use[MOST_WORKERS];
    _Atomic unsigned faults;
    allot_loop options;
} coverage;

static void cover(void *, size_t begin, size_t end, unsigned worker)
{
    size_t grain = coverage.options.grain ? coverage.options.grain : 1;
    unsigned bound = coverage.options.threads ? coverage.options.threads : allot_pool_workers(pool);
    coverage.faults += begin >= end || begin % grain || worker >= bound || !allot_in_loop() ||
                       (coverage.options.split == ALLOT_DYNAMIC && end - begin > grain);
    coverage.faults += atomic_exchange_explicit(&coverage.in_use[worker], true, memory_order_relaxed);
    for (size_t item = begin; item < end; item++)
        coverage.runs[item]++;
    atomic_store_explicit(&coverage.in_use[worker], false, memory_order_relaxed);
}

static void assert_covered(size_t n)
{
    size_t once = 0;
    while (once < MOST_ITEMS && coverage.runs[once] == 1)
        coverage.runs[once++] = 0;
    assert_int_equal(once, n);
    assert_int_equal(coverage.faults, 0);
}

TEST(every_item_runs_once_in_every_split)
{
    const size_t sizes[] = {0, 1, 2, 3, 63, 64, 65, 1000, 65535, 65536, MOST_ITEMS};
    const allot_loop variants[] = {{0}, {.grain = 7}, {.grain = SIZE_MAX}, {.threads = 3}};
    for (allot_split split = ALLOT_ADAPTIVE; split <= ALLOT_DYNAMIC; split++)
        for (size_t variant = 0; variant < LENGTH(variants); variant++)
            for (size_t size = 0; size < LENGTH(sizes); size++) {
                coverage.options = variants[variant];
                coverage.options.split = split;
                allot_for_with(pool, &coverage.options, sizes[size], cover, nullptr);
                assert_covered(sizes[size]);
            }
    assert_false(allot_in_loop());
}

TEST(back_to_back_loops_do_not_mix)
{
    coverage.options = (allot_loop){};
    for (size_t round = 0; round < 5000; round++) {
        allot_for(pool, round % 70, cover, nullptr);
        assert_covered(round % 70);
    }
}

TEST(the_largest_loop_does_not_overflow)
{
    assert_true(items_run(nullptr, SIZE_MAX) == SIZE_MAX);
    assert_true(items_run(&(allot_loop){.grain = 1000, .split = ALLOT_STATIC}, SIZE_MAX) == SIZE_MAX);
    assert_true(items_run(&(allot_loop){.grain = SIZE_MAX / 3 + 1, .split = ALLOT_DYNAMIC}, SIZE_MAX) ==
                SIZE_MAX);
}

TEST(a_null_pool_runs_here)
{
    assert_int_equal(items_run(nullptr, 100), 100);
    assert_int_equal(items_run(&(allot_loop){.threads = 4, .split = ALLOT_STATIC}, 100), 100);
}

TEST(every_granted_thread_takes_part)
{
    for (int round = 0; round < 3; round++) {
        struct meeting meeting = {.expected = allot_pool_threads(pool)};
        allot_for(pool, meeting.expected, meet_in_loop, &meeting);
        assert_int_equal(meeting.arrived, meeting.expected);
        allot_pool_deactivate(pool);
    }
}

static void meet_unless_early(void *meeting, size_t begin, size_t end, unsigned worker)
{
    if (begin >= 3)
        meet_in_loop(meeting, begin, end, worker);
}

/* Threads with empty items take parts before the workers that should have woken the rest. */
TEST(sleeping_workers_are_woken_when_early_items_are_empty)
{
    for (int round = 0; round < 30; round++) {
        struct meeting meeting = {.expected = 61};
        allot_for(pool, 64, meet_unless_early, &meeting);
        assert_int_equal(meeting.arrived, 61);
        allot_pool_deactivate(pool);
        usleep(round * 50);
    }
}

struct stall {
    size_t item, n;
    _Atomic size_t done;
};

static void stall_one(void *arg, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    struct stall *stall = arg;
    if (begin <= stall->item && stall->item < end)
        WAIT_UNTIL(stall->done == stall->n - (end - begin));
    stall->done += end - begin;
}

TEST(others_steal_from_a_stalled_thread)
{
    const size_t stalled[] = {0, 1, 499, 500, 999};
    for (size_t i = 0; i < 2 * LENGTH(stalled); i++) {
        struct stall stall = {stalled[i / 2], 1000};
        allot_for_with(pool, &(allot_loop){.split = i % 2 ? ALLOT_DYNAMIC : ALLOT_ADAPTIVE}, stall.n,
                       stall_one, &stall);
        assert_int_equal(stall.done, stall.n);
    }
}

static void sleep_through(void *longest, size_t begin, size_t end, unsigned worker)
{
    size_t *most = (size_t *)longest + worker;
    *most = end - begin > *most ? end - begin : *most;
    /* Longer than any kernel's tick. */
    nanosleep(&(struct timespec){.tv_nsec = 11000000}, nullptr);
}

TEST(slow_items_are_claimed_one_at_a_time)
{
    size_t longest[2] = {};
    allot_for(pool, 40, sleep_through, longest);
    assert_int_equal(longest[0], 1);
    assert_in_range(longest[1], 0, 1);
}

static void record_part(void *parts, size_t begin, size_t end, unsigned worker)
{
    memcpy((size_t *)parts + 2 * worker, (size_t[]){begin, end}, 2 * sizeof(size_t));
}

TEST(a_static_split_gives_the_first_parts_one_more)
{
    size_t parts[10] = {};
    allot_for_with(pool, &(allot_loop){.split = ALLOT_STATIC}, 13, record_part, parts);
    assert_memory_equal(parts, ((size_t[]){0, 3, 3, 6, 6, 9, 9, 11, 11, 13}), sizeof parts);
    allot_for_with(pool, &(allot_loop){.grain = 4, .threads = 3, .split = ALLOT_STATIC}, 13, record_part,
                   parts);
    assert_memory_equal(parts, ((size_t[]){0, 8, 8, 12, 12, 13}), 6 * sizeof *parts);
}

static void record_thread(void *thread, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end, (void)worker;
    *(pid_t *)thread = gettid();
}

TEST(one_item_runs_inline)
{
    pid_t thread = 0;
    allot_for_with(pool, &(allot_loop){.split = ALLOT_STATIC}, 1, record_thread, &thread);
    assert_int_equal(thread, gettid());
}

static void pass_gauge(void *gauge, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end, (void)worker;
    gauge_pass(gauge);
}

TEST(a_cap_holds_for_its_pool_alone)
{
    allot_pool *capped;
    assert_int_equal(allot_pool_new(member, &capped), 0);
    unsigned bound = allot_pool_workers(capped);
    allot_pool_limit(capped, 2);
    use_threads(5);
    struct gauge gauge = {};
    allot_for_with(capped, &(allot_loop){.split = ALLOT_DYNAMIC}, 500, pass_gauge, &gauge);
    assert_in_range(gauge.peak, 1, 2);
    assert_int_equal(allot_pool_workers(capped), bound);
    allot_pool_limit(capped, 0);
    assert_int_equal(allot_pool_threads(capped), 5);
    allot_pool_free(capped);
}

struct nest {
    int depth;
    struct gauge *gauge;
    _Atomic size_t *leaves;
};

static void descend(void *arg, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    struct nest inner = *(struct nest *)arg;
    for (inner.depth--; begin < end; begin++)
        if (inner.depth > 0) {
            allot_for(pool, 4, descend, &inner);
        } else {
            gauge_pass(inner.gauge);
            ++*inner.leaves;
        }
}

static void *run_nest(void *nest)
{
    allot_for(pool, 4, descend, nest);
    return nullptr;
}

TEST(nested_loops_stay_within_the_grant)
{
    struct gauge gauge = {};
    _Atomic size_t leaves = 0;
    run_nest(&(struct nest){5, &gauge, &leaves});
    assert_int_equal(leaves, 1024);
    assert_in_range(gauge.peak, 1, allot_pool_threads(pool));
}

struct callers {
    struct meeting all_inside, all_done;
    struct nest nest;
};

static void nest_among_callers(void *arg, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end, (void)worker;
    struct callers *callers = arg;
    meet(&callers->all_inside);
    run_nest(&callers->nest);
    meet(&callers->all_done);
}

static void *call_from_thread(void *callers)
{
    allot_for(pool, 1, nest_among_callers, callers);
    return nullptr;
}

TEST(several_callers_share_the_grant)
{
    struct gauge gauge = {};
    _Atomic size_t leaves = 0;
    pthread_t threads[3];
    struct callers callers = {{.expected = 3}, {.expected = 3}, {4, &gauge, &leaves}};
    for (size_t i = 0; i < LENGTH(threads); i++)
        assert_int_equal(pthread_create(&threads[i], nullptr, call_from_thread, &callers), 0);
    for (size_t i = 0; i < LENGTH(threads); i++)
        pthread_join(threads[i], nullptr);
    assert_int_equal(leaves, 3 * 256);
    assert_in_range(gauge.peak, 1, allot_pool_threads(pool) > 3 ? allot_pool_threads(pool) : 3);
}

static void nest_first_item(void *depth, size_t begin, size_t end, unsigned worker)
{
    (void)end, (void)worker;
    if (begin == 0 && --*(int *)depth > 0)
        allot_for(pool, 2, nest_first_item, depth);
}

TEST(nesting_may_be_deeper_than_the_pool_has_slots)
{
    int depth = 100;
    allot_for(pool, 2, nest_first_item, &depth);
    assert_int_equal(depth, 0);
}

static void cover_tile(void *arg, const allot_tile *tile, unsigned worker)
{
    (void)arg, (void)worker;
    coverage.faults += tile->row_begin % 8 || tile->column_begin % 16 ||
                       tile->row_end - tile->row_begin > 8 || tile->column_end - tile->column_begin > 16;
    for (size_t row = tile->row_begin; row < tile->row_end; row++)
        for (size_t column = tile->column_begin; column < tile->column_end; column++)
            coverage.runs[row * 101 + column]++;
}

TEST(tiles_cover_the_grid)
{
    assert_int_equal(allot_for_tiles(pool, nullptr, 203, 101, 8, 16, cover_tile, nullptr), 0);
    assert_covered(203 * 101);
    assert_int_equal(allot_for_tiles(pool, nullptr, 5, 0, 8, 16, cover_tile, nullptr), 0);
    assert_int_equal(allot_for_tiles(pool, nullptr, 5, 5, 0, 16, cover_tile, nullptr), -EINVAL);
    assert_int_equal(allot_for_tiles(pool, nullptr, SIZE_MAX, SIZE_MAX, 8, 16, cover_tile, nullptr),
                     -EOVERFLOW);
    assert_covered(0);
}

static void fold_series(void *, size_t begin, size_t end, void *sum)
{
    for (; begin < end; begin++)
        *(float *)sum += 1 / (float)(begin + 1);
}

static void add_floats(void *, void *sum, const void *part)
{
    *(float *)sum += *(const float *)part;
}

static float series(allot_pool *on, const allot_loop *options)
{
    float sum = 0;
    assert_int_equal(allot_reduce(on, options, 100000, fold_series, add_floats, nullptr, &sum, sizeof sum),
                     0);
    return sum;
}

TEST(a_reduction_gives_the_same_bits_on_any_threads)
{
    const allot_loop variants[] = {{0}, {.grain = 1}, {.grain = 333, .split = ALLOT_STATIC}};
    for (size_t i = 0; i < 5 * LENGTH(variants); i++) {
        fesetround(i < LENGTH(variants) ? FE_TONEAREST : FE_UPWARD);
        float serial = series(nullptr, &variants[i % LENGTH(variants)]),
              parallel = series(pool, &variants[i % LENGTH(variants)]);
        assert_memory_equal(&serial, &parallel, sizeof serial);
        assert_float_equal(parallel, 12.09015, 0.002);
    }
    fesetround(FE_TONEAREST);
}

/* Merging is right only from left to right, and the size takes the partials off the stack. */
struct stretch {
    alignas(64) size_t begin, end, breaks;
};

static void fold_stretch(void *, size_t begin, size_t end, void *partial)
{
    *(struct stretch *)partial = (struct stretch){begin, end, (uintptr_t)partial % 64};
}

static void merge_stretch(void *, void *result, const void *partial)
{
    struct stretch *left = result;
    const struct stretch *right = partial;
    left->breaks += right->breaks + (left->end != right->begin);
    left->end = right->end;
}

TEST(a_reduction_merges_in_order)
{
    struct stretch whole = {};
    assert_int_equal(
        allot_reduce(pool, nullptr, 0, fold_stretch, merge_stretch, nullptr, &whole, sizeof whole), 0);
    assert_int_equal(
        allot_reduce(pool, nullptr, SIZE_MAX, fold_stretch, merge_stretch, nullptr, &whole, sizeof whole), 0);
    assert_true(whole.end == SIZE_MAX);
    assert_int_equal(whole.breaks, 0);
    assert_int_equal(allot_reduce(pool, nullptr, 9, fold_stretch, merge_stretch, nullptr, &whole, 0),
                     -EINVAL);
    assert_int_equal(allot_reduce(pool, nullptr, 9, fold_stretch, merge_stretch, nullptr, &whole, SIZE_MAX),
                     -ENOMEM);
}

static void count_upward(void *arg, size_t begin, size_t end, unsigned worker)
{
    meet_in_loop(arg, begin, end, worker);
    volatile float tiny = 1e-20F;
    coverage.runs[begin] = 1 + tiny > 1 && fegetround() == FE_UPWARD;
}

TEST(workers_adopt_the_rounding_mode)
{
    use_threads(5);
    fesetround(FE_UPWARD);
    allot_for(pool, 5, count_upward, &(struct meeting){.expected = 5});
    assert_covered(5);
    allot_group *group;
    assert_int_equal(allot_group_new(pool, &group), 0);
    struct meeting meeting = {.expected = 4};
    assert_int_equal(allot_for_detached(pool, group, nullptr, 4, count_upward, &meeting), 0);
    fesetround(FE_TONEAREST);
    allot_group_wait(group);
    allot_group_free(group);
    assert_covered(4);
}

static int cover_task(int task, int tasks, void *expected_tasks)
{
    coverage.runs[task]++;
    coverage.faults += tasks != *(int *)expected_tasks;
    return task == 70 ? -7 : 0;
}

TEST(a_launch_runs_each_task_and_returns_a_failure)
{
    int tasks = (int)allot_pool_threads(pool), result = 1;
    assert_int_equal(allot_launch(pool, nullptr, 0, cover_task, &tasks), 0);
    assert_covered(tasks);
    assert_int_equal(allot_gang(pool, nullptr, 0, cover_task, &tasks, &result), 0);
    assert_int_equal(result, 0);
    assert_covered(tasks);

    tasks = 80;
    assert_int_equal(allot_launch(pool, nullptr, tasks, cover_task, &tasks), -7);
    assert_covered(tasks);
    assert_int_equal(allot_gang(pool, nullptr, tasks, cover_task, &tasks, &result), 0);
    assert_int_equal(result, -7);
    assert_covered(tasks);

    assert_int_equal(allot_launch(pool, nullptr, -1, cover_task, &tasks), -EINVAL);
    assert_int_equal(allot_gang(pool, nullptr, 4097, cover_task, &tasks, nullptr), -EINVAL);
    assert_covered(0);
}

static void run_gangs(void *met, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    for (; begin < end; begin++) {
        struct meeting meeting = {.expected = 7};
        if (allot_gang(pool, nullptr, 7, meet_in_gang, &meeting, nullptr) == 0)
            *(_Atomic unsigned *)met += meeting.arrived;
    }
}

TEST(gangs_meet_even_when_every_worker_is_busy)
{
    _Atomic unsigned met = 0;
    allot_for(pool, 20, run_gangs, &met);
    assert_int_equal(met, 20 * 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ANY_THREADS(every_item_runs_once_in_every_split),
        ON_ANY_THREADS(back_to_back_loops_do_not_mix),
        ON_THREADS(5, the_largest_loop_does_not_overflow),
        cmocka_unit_test(a_null_pool_runs_here),
        ON_ANY_THREADS(every_granted_thread_takes_part),
        ON_THREADS(64, sleeping_workers_are_woken_when_early_items_are_empty),
        ON_THREADS(2, others_steal_from_a_stalled_thread),
        ON_THREADS(64, others_steal_from_a_stalled_thread),
        ON_THREADS(2, slow_items_are_claimed_one_at_a_time),
        ON_THREADS(5, a_static_split_gives_the_first_parts_one_more),
        ON_THREADS(5, one_item_runs_inline),
        ON_THREADS(5, a_cap_holds_for_its_pool_alone),
        ON_ANY_THREADS(nested_loops_stay_within_the_grant),
        ON_ANY_THREADS(several_callers_share_the_grant),
        ON_THREADS(2, nesting_may_be_deeper_than_the_pool_has_slots),
        ON_ANY_THREADS(tiles_cover_the_grid),
        ON_ANY_THREADS(a_reduction_gives_the_same_bits_on_any_threads),
        ON_THREADS(5, a_reduction_merges_in_order),
        ON_THREADS(5, workers_adopt_the_rounding_mode),
        ON_ANY_THREADS(a_launch_runs_each_task_and_returns_a_failure),
        ON_ANY_THREADS(gangs_meet_even_when_every_worker_is_busy),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

/* The verdicts, from made-up figures, and the figures, from made-up surveys. */
#include "client/cli/shared/diagnosis.h"

#include <string.h>

#include "daemon/node/breakdown.h"
#include "tests/unit/unit.h"

#define MEASURED(...) {.seconds = 3, .knows_data_wait = true, __VA_ARGS__}
#define HAS(main, threads, loaders, others, main_wait, loader_wait, data_wait)                               \
    .figures = {main, threads, loaders, others, main_wait, loader_wait, data_wait}

static void each_cause_is_told_from_the_others(void **)
{
    static const struct {
        struct situation situation;
        const char *cause, *words;
    } cases[] = {
        {{{.seconds = 0}, 12, 6}, "unknown", "Ask again"},
        {{MEASURED(HAS(1, 0.1, 3, 0, 0.01, 0, 0.01), .workers = 4), 12, 6}, "none", "fewer, larger kernels"},
        {{MEASURED(HAS(0.2, 0, 0.5, 0, 0, 0, 0), .workers = 4), 12, 6}, "none", "sleeps"},
        {{MEASURED(HAS(1, 0, 3, 8, 0.02, 0.1, 0), .workers = 4), 12, 6}, "none", "would not help"},
        {{MEASURED(HAS(0.39, 0, 1, 0, 0, 0, 0.61), .workers = 1), 12, 6}, "few_workers", "Try 4 workers"},
        {{MEASURED(HAS(0.1, 0, 4, 0, 0, 0, 0.9), .workers = 4), 12, 6}, "few_workers", "Try 12 workers"},
        {{MEASURED(HAS(0.6, 0, 1, 0, 0, 0, 0.4), .workers = 1), 2, 1}, "few_workers", "Try 2 workers"},
        {{MEASURED(HAS(0.4, 0, 2, 0, 0, 0, 0.6), .workers = 2, .tuned = true), 12, 6},
         "few_workers",
         "memory"},
        {{{3, HAS(0.5, 0, 2, 0, 0, 0, 0), .workers = 2}, 12, 6}, "few_workers", "Try 5 workers"},
        {{MEASURED(HAS(1, 0, 0, 0, 0, 0, 0.6)), 12, 6}, "no_workers", "Try 2 workers"},
        {{MEASURED(HAS(1, 0, 0, 0, 0, 0, 0.6)), 1, 1}, "heavy_loading", "would not help"},
        {{MEASURED(HAS(0.4, 0, 0, 0, 0, 0, 0.6)), 12, 6}, "slow_storage", "reads overlap"},
        {{MEASURED(HAS(0.4, 0, 0.3, 0, 0, 0, 0.6), .workers = 2), 12, 6}, "slow_storage", "try 7 workers"},
        {{MEASURED(HAS(0.6, 0, 1, 0, 0, 0, 0.4), .workers = 4, .worker_starts = 12), 12, 6},
         "short_epochs",
         "persistent_workers"},
        {{MEASURED(HAS(0.5, 0, 11.4, 0, 0.1, 4.5, 0.4), .workers = 16), 12, 6}, "heavy_loading", "cheaper"},
        {{MEASURED(HAS(0.3, 0, 2, 9.7, 0.3, 2, 0.4), .workers = 4), 12, 6}, "side_work", "fewer of those"},
        {{MEASURED(HAS(0.4, 0, 1, 10.6, 0.6, 1, 0), .workers = 4), 12, 6}, "side_work", "fewer of those"},
        {{MEASURED(HAS(0.4, 0, 1, 0, 0.6, 1, 0), .workers = 4), 12, 6}, "neighbours", "what else runs"},
        {{MEASURED(HAS(0.3, 0, 1.7, 0, 0.2, 2, 0.5), .workers = 4), 12, 6, 2}, "quota", "CPU limit"},
        {{MEASURED(HAS(0.3, 11.7, 0, 0, 0.7, 0, 0)), 12, 6}, "own_threads", "grant of 6"},
        {{MEASURED(HAS(0.7, 0, 11.2, 0, 0.3, 5, 0), .workers = 32), 12, 6}, "many_workers", "fewer workers"},
        {{MEASURED(HAS(0.5, 0, 1, 2, 0, 0, 0), .workers = 4), 12, 6}, "awaited_children", "beside it"},
        {{MEASURED(HAS(1, 4.8, 0, 0, 0, 0, 0)), 12, 6}, "computing", "--elastic"},
        {{MEASURED(HAS(1, 4.8, 0, 0, 0, 0, 0)), 12, 6, .borrows = true}, "computing", "more CPUs"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct diagnosis found = diagnose(&cases[i].situation);
        if (strcmp(found.cause, cases[i].cause) != 0 || !strstr(found.advice, cases[i].words))
            fail_msg("case %zu is %s: %s %s", i, found.cause, found.text, found.advice);
    }
}

static void the_sentence_gives_the_figures(void **)
{
    struct situation starved = {MEASURED(HAS(0.39, 0.6, 1, 0, 0, 0, 0.61), .workers = 1), 12, 6};
    assert_string_equal(
        diagnose(&starved).text,
        "It waits for data 61% of the time; its 1 loader worker is saturated and 10 of its CPUs are idle.");
}

static int slowest_of(struct work usual, struct work odd)
{
    bool stands_out;
    size_t slowest = find_slowest((struct work[]){usual, {0}, odd, usual}, 4, &stands_out);
    return stands_out ? (int)slowest : -1;
}

static void the_slowest_rank_is_found_whether_the_others_spin_or_sleep(void **)
{
    struct work spins = MEASURED(HAS(1, 0, 1, 0, 0, 0, 0), .workers = 2);
    struct work sleeps = MEASURED(HAS(0.4, 0, 1, 0, 0, 0, 0.1), .workers = 2);
    struct work starved = MEASURED(HAS(0.5, 0, 2, 0, 0, 0, 0.5), .workers = 2);
    struct work crowded = MEASURED(HAS(0.6, 0, 1, 0, 0.4, 0, 0), .workers = 2);
    assert_int_equal(slowest_of(spins, starved), 2);
    assert_int_equal(slowest_of(spins, crowded), 2);
    assert_int_equal(slowest_of(sleeps, starved), 2);
    assert_int_equal(slowest_of(sleeps, spins), 2);
    assert_int_equal(slowest_of(spins, spins), -1);
    assert_int_equal(slowest_of(starved, starved), -1);
}

/* Each second has a survey and four reports. */
static void pass_time(struct breakdown *breakdown, uint64_t *now, struct loading *loading, int seconds,
                      double data_wait)
{
    for (int quarter = 1; quarter <= 4 * seconds; quarter++) {
        loading->waited_ms += (uint32_t)(250 * data_wait);
        breakdown_report(breakdown, loading, *now += 250 * MILLISECOND);
        if (quarter % 4 == 0)
            breakdown_add(breakdown, &(struct work){1, {[WORK_MAIN] = 1 - data_wait}, .workers = 9});
    }
}

static void recent_figures_forget_the_past_and_totals_keep_it(void **)
{
    struct breakdown breakdown = {};
    struct loading loading = {.waited_ms = 3600000, .workers = 2}; /* from before this daemon */
    uint64_t now = SECOND;
    assert_true(breakdown_recent(&breakdown).seconds == 0);
    pass_time(&breakdown, &now, &loading, 10, 0.8);
    assert_float_equal(breakdown_recent(&breakdown).figures[WORK_DATA_WAIT], 0.8, 0.01);
    pass_time(&breakdown, &now, &loading, 5, 0.2);
    struct work recent = breakdown_recent(&breakdown), total = breakdown_total(&breakdown);
    assert_float_equal(recent.figures[WORK_DATA_WAIT], 0.2, 0.01);
    assert_float_equal(recent.figures[WORK_MAIN], 0.8, 0.01);
    assert_int_equal(recent.workers, 2);
    assert_float_equal(total.figures[WORK_DATA_WAIT], 8.8, 0.01);
    assert_float_equal(total.figures[WORK_MAIN], 6, 0.01);

    for (int second = 0; second < 5; second++)
        breakdown_add(&breakdown, &(struct work){1});
    assert_false(breakdown_recent(&breakdown).knows_data_wait);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_cause_is_told_from_the_others),
        cmocka_unit_test(the_sentence_gives_the_figures),
        cmocka_unit_test(the_slowest_rank_is_found_whether_the_others_spin_or_sleep),
        cmocka_unit_test(recent_figures_forget_the_past_and_totals_keep_it),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

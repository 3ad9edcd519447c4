/* The estimate of a measured member's need and demand, for a member that is lent whatever it asks for. */
#include "common/rules/formula.h"
#include "daemon/policy/demand.h"
#include "tests/unit/unit.h"

enum { BUDGET = 6, CORES = 48 };

static struct demand demand;
static uint64_t now;

static unsigned applied(void)
{
    return smaller(larger(demand.wanted, BUDGET), CORES);
}

/* Returns how often the member's need or count changed. */
static unsigned run(unsigned threads, uint64_t time)
{
    unsigned changes = 0;
    for (uint64_t end = now + time; now < end;) {
        unsigned count = applied(), need = demand.need;
        now += SAMPLE_PERIOD;
        demand_observe(&demand,
                       &(struct sample){now, (float)smaller(threads, count), BUDGET, count, count - BUDGET});
        changes += count != applied() || need != demand.need;
    }
    return changes;
}

static int start(void **)
{
    demand_start(&demand, now = SECOND);
    return 0;
}

static void a_spinning_rank_lends_the_rest_and_has_it_back_after_one_sample(void **)
{
    run(1, SECOND);
    assert_int_equal(demand.need, 1);
    assert_int_equal(applied(), BUDGET);
    run(2, SAMPLE_PERIOD);
    assert_int_equal(demand.need, BUDGET);
}

static void short_pauses_soon_stop_releasing_cores(void **)
{
    unsigned late_changes = 0;
    for (int step = 0; step < 40; step++)
        late_changes += (run(4, 80 * MILLISECOND) + run(0, 200 * MILLISECOND)) * (step >= 10);
    assert_int_equal(late_changes, 0);
}

static void one_pause_of_a_second_ends_the_wariness(void **)
{
    for (int step = 0; step < 10; step++)
        run(step % 2 ? 0 : 4, (step % 2 ? 200 : 80) * MILLISECOND);
    run(0, SECOND);
    run(4, 80 * MILLISECOND);
    run(0, 280 * MILLISECOND);
    assert_int_equal(demand.need, 0);
}

static void a_member_that_cannot_use_more_is_offered_it_ever_more_rarely(void **)
{
    run(BUDGET, 40 * SECOND);
    assert_in_range(run(BUDGET, 32 * SECOND), 1, 4);
}

static void but_at_once_when_its_work_grows(void **)
{
    for (int step = 0; step < 10; step++) {
        run(CORES, 200 * MILLISECOND);
        assert_int_equal(applied(), CORES);
        run(1, SECOND);
        assert_int_equal(applied(), BUDGET);
    }
}

static void a_loan_ends_one_sample_after_the_work(void **)
{
    run(CORES, SECOND);
    run(1, SAMPLE_PERIOD);
    assert_int_equal(applied(), BUDGET);
}

static void but_outlasts_a_programs_serial_phases(void **state)
{
    for (unsigned serial = 1; serial < CORES; serial *= 3) {
        start(state);
        for (int step = 0; step < 20; step++) {
            run(CORES, 120 * MILLISECOND);
            run(serial, 120 * MILLISECOND);
            assert_true(step < 5 || applied() == CORES);
        }
    }
}

/* Returns the cores that a member with a home of BUDGET wants after that time. */
static unsigned spread_after(struct spread *spread, float used, float waiting, uint64_t time)
{
    for (uint64_t end = now + time; now < end;)
        spread_observe(spread, now += SAMPLE_PERIOD, used, waiting, BUDGET);
    return spread->cores;
}

static void a_member_spreads_at_once_when_it_waits_and_draws_back_to_what_it_uses(void **)
{
    struct spread spread = {};
    assert_int_equal(spread_after(&spread, 6.5F, 0.2F, 10 * SECOND), 0);
    assert_int_equal(spread_after(&spread, 6, 14, SAMPLE_PERIOD), 20);
    assert_int_equal(spread_after(&spread, 9, 0, SECOND), 9);
    assert_int_equal(spread_after(&spread, 5, 0, SECOND), 0);
}

static void one_that_waits_whenever_it_is_at_home_tries_that_ever_more_rarely(void **)
{
    struct spread spread = {};
    unsigned samples_at_home = 0;
    for (uint64_t end = now + 120 * SECOND; now < end;)
        samples_at_home += !spread_after(&spread, 1, spread.cores ? 0 : 1, SAMPLE_PERIOD);
    assert_in_range(samples_at_home, 5, 15);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_spinning_rank_lends_the_rest_and_has_it_back_after_one_sample, start),
        cmocka_unit_test_setup(short_pauses_soon_stop_releasing_cores, start),
        cmocka_unit_test_setup(one_pause_of_a_second_ends_the_wariness, start),
        cmocka_unit_test_setup(a_member_that_cannot_use_more_is_offered_it_ever_more_rarely, start),
        cmocka_unit_test_setup(but_at_once_when_its_work_grows, start),
        cmocka_unit_test_setup(a_loan_ends_one_sample_after_the_work, start),
        cmocka_unit_test_setup(but_outlasts_a_programs_serial_phases, start),
        cmocka_unit_test_setup(a_member_spreads_at_once_when_it_waits_and_draws_back_to_what_it_uses, start),
        cmocka_unit_test_setup(one_that_waits_whenever_it_is_at_home_tries_that_ever_more_rarely, start),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

/* When a member's children give way, and when they stop doing so. */
#include "client/cli/run/precedence.h"

#include "common/sys/clock.h"
#include "tests/unit/unit.h"

/* 12 CPUs, a main thread that gets half of one, loaders that need 4, and 20 busy children. */
static const struct stretch CROWDED = {.cpus = 12,
                                       .use = 12,
                                       .loader_use = 2,
                                       .main_use = 0.5F,
                                       .main_wait = 0.5F,
                                       .own = 1,
                                       .loaders = 4,
                                       .side = 20,
                                       .side_team = 1,
                                       .has_loaders = true,
                                       .glances = 12,
                                       .launching = 12};

static uint64_t now = 100 * SECOND;

static struct order after(struct precedence *precedence, struct stretch stretch)
{
    stretch.ended_at = now += 250 * MILLISECOND;
    precedence_decide(precedence, &stretch);
    return precedence->order;
}

#define WITH(...)                                                                                            \
    __extension__({                                                                                          \
        struct stretch s = CROWDED;                                                                          \
        __VA_ARGS__;                                                                                         \
        s;                                                                                                   \
    })

static void assert_order(struct order order, unsigned loaders_cede, unsigned side_cedes, bool lowers_side)
{
    assert_int_equal(order.loaders_cede, loaders_cede);
    assert_int_equal(order.side_cedes, side_cedes);
    assert_int_equal(order.lowers_side, lowers_side);
}

static struct order first_order(struct stretch stretch)
{
    return after(&(struct precedence){}, stretch);
}

static void side_work_keeps_what_the_others_do_not_need(void **)
{
    assert_order(first_order(CROWDED), 0, 5, false);
    assert_order(first_order(WITH(s.own = 3)), 0, 7, false);
    assert_order(first_order(WITH(s.side_team = 9)), 0, 3, false);
    assert_order(first_order(WITH(s.loaders = 16, s.loader_use = 8)), 0, 11, false);
    assert_order(first_order(WITH(s.may_lower = true)), 1, 0, true);
}

static void loaders_cede_only_while_they_are_ahead(void **)
{
    assert_order(first_order(WITH(s.may_lower = true, s.launching = 6, s.loading = 6)), 0, 0, true);
    assert_order(first_order(WITH(s.side = 0, s.loaders = 14)), 1, 1, false);
    assert_order(first_order(WITH(s.side = 0, s.loaders = 14, s.launching = 6, s.loading = 6)), 0, 0, false);
}

static void nothing_yields_where_the_job_could_lose_by_it(void **)
{
    const struct stretch cases[] = {
        WITH(s.main_use = 1, s.main_wait = 0.01F),                /* nothing holds it up */
        WITH(s.launching = 6),                                    /* it waits for its side work */
        WITH(s.loader_use = 0, s.loaders = 0),                    /* it spins until that has ended */
        WITH(s.use = 9),                                          /* strangers share its CPUs */
        WITH(s.cpus = 2, s.use = 2, s.side = 1, s.loaders = 1),   /* side work could not catch up */
        WITH(s.side_team = 20, s.may_lower = true),               /* its threads may spin on each other */
        WITH(s.glances = 0, s.launching = 0, s.may_lower = true), /* it has not been watched yet */
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_order(first_order(cases[i]), 0, 0, false);
}

static unsigned stretches_until_ordered(struct precedence *precedence)
{
    unsigned count = 1;
    while (!after(precedence, CROWDED).side_cedes && count < 1000)
        count++;
    return count;
}

static void an_order_that_costs_cpu_time_ends_and_is_tried_ever_more_rarely(void **)
{
    struct precedence precedence = {};
    after(&precedence, CROWDED);
    const unsigned pauses[] = {4, 16, 64, 256, 256};
    for (size_t i = 0; i < sizeof pauses / sizeof *pauses; i++) {
        assert_order(after(&precedence, WITH(s.use = 11)), 0, 5, false);
        assert_order(after(&precedence, WITH(s.use = 11)), 0, 0, false);
        assert_int_equal(stretches_until_ordered(&precedence), pauses[i]);
    }
    /* One that has served for a while clears the record. */
    for (int i = 0; i < 10; i++)
        assert_order(after(&precedence, WITH(s.main_wait = 0)), 0, 5, false);
    precedence_withdraw(&precedence, now);
    assert_true(order_is_empty(&precedence.order));
    assert_int_equal(stretches_until_ordered(&precedence), 1);
}

static void an_order_ends_with_the_side_work_or_the_steps(void **)
{
    struct precedence precedence = {};
    after(&precedence, CROWDED);
    assert_order(after(&precedence, WITH(s.side = 0, s.use = 5)), 0, 0, false);
    assert_int_equal(stretches_until_ordered(&precedence), 1);
    after(&precedence, CROWDED);
    struct stretch stalled = WITH(s.loader_use = 0, s.loaders = 0);
    assert_order(after(&precedence, stalled), 0, 1, false);
    assert_order(after(&precedence, stalled), 0, 0, false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(side_work_keeps_what_the_others_do_not_need),
        cmocka_unit_test(loaders_cede_only_while_they_are_ahead),
        cmocka_unit_test(nothing_yields_where_the_job_could_lose_by_it),
        cmocka_unit_test(an_order_that_costs_cpu_time_ends_and_is_tried_ever_more_rarely),
        cmocka_unit_test(an_order_ends_with_the_side_work_or_the_steps),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

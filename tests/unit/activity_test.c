/* From samples to loans, for a measured member that is alone on a node without SMT. */
#include "daemon/policy/activity.h"
#include "tests/unit/made_up.h"
#include "tests/unit/unit.h"

enum { CORES = 16, BUDGET = CORES / 2 };

static struct activity activity = {.threads = BUDGET};
static struct policy policy;
static uint64_t now = SECOND;

/* The member keeps its threads busy, and its children `beside` more. Returns its next count. */
static unsigned sample(unsigned beside)
{
    activity_report(&activity, &(struct report){REPORT_APPLIED, .applied = activity.threads}, now);
    now += SAMPLE_PERIOD;
    activity_sample(&activity, policy.grants,
                    &(struct measurement){now, SAMPLE_PERIOD, (float)(activity.threads + beside)});
    struct usage usage = activity_usage(&activity, policy.grants, false);
    policy_lend(&policy, &(struct load){&usage});
    return activity.threads = BUDGET + policy.grants->lent.count;
}

static void a_waking_child_costs_a_borrower_one_core_of_its_own_home(void **)
{
    const struct claim claim = {.device = 0, .scope = -1};
    policy_budget(&policy, made_up_node((struct shape){1, CORES, 1, 1}), &claim, 1, nullptr, 0);
    demand_start(&activity.demand, now);
    for (int round = 0; round < 10; round++) {
        for (int quiet = 0; quiet < 50; quiet++)
            sample(0);
        assert_int_equal(sample(0), CORES);
        assert_int_equal(sample(1), CORES - 1);
    }
    policy_clear(&policy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_waking_child_costs_a_borrower_one_core_of_its_own_home),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

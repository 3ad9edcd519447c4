#include "tests/unit/invariants.h"

#include "common/rules/formula.h"

static bool is_under(const struct claim *claim, const struct limit *limit)
{
    for (unsigned i = 0; i < claim->limit_count; i++)
        if (claim->limits[i].key == limit->key)
            return true;
    return false;
}

/* Everyone gets one thread, whatever the limit, so budgets of 1 are left out. So are members that rest. */
static unsigned budgets_under(const struct policy *policy, const struct limit *limit)
{
    unsigned sum = 0;
    for (unsigned i = 0; i < policy->count; i++)
        if (policy->grants[i].budget > 1 && !policy->grants[i].resting && is_under(&policy->claims[i], limit))
            sum += policy->grants[i].budget;
    return sum;
}

const char *broken_budget_rule(const struct policy *policy)
{
    for (unsigned i = 0; i < policy->count; i++) {
        const struct claim *claim = &policy->claims[i];
        const struct grant *grant = &policy->grants[i];
        if (!grant->budget)
            return "a budget is at least 1";
        if (claim->ceiling && !claim->pinned && grant->budget > claim->ceiling)
            return "nobody gets more than the user's count";
        if (grant->budget > grant->available && !claim->ceiling)
            return "only the user's count raises a budget";
        if (grant->cores.count && !grant->resting &&
            grant->budget > node_count_cpus(policy->node, grant->cores, claim->allowed))
            return "a member's own cores have a CPU for each thread of its budget";
        if (grant->guaranteed != (claim->running ? claim->running : grant->budget))
            return "a member is guaranteed its budget, or its fixed count";
        for (unsigned k = 0; k < claim->limit_count; k++)
            if (budgets_under(policy, &claim->limits[k]) > claim->limits[k].threads)
                return "a limit caps the sum of the budgets under it";
    }
    return nullptr;
}

unsigned mark_needed_cores(const struct policy *policy, const struct load *load, bool needed[MAX_CPUS])
{
    unsigned count = 0;
    memset(needed, 0, policy->node->core_count);
    for (unsigned i = 0; i < policy->count; i++) {
        struct core_list home = policy->grants[i].cores;
        for (unsigned k = 0; k < smaller(load->usages[i].need, home.count); k++) {
            count += !needed[home.cores[k]];
            needed[home.cores[k]] = true;
        }
    }
    return count;
}

static unsigned threads_under(const struct policy *policy, const struct load *load, const struct limit *limit)
{
    unsigned sum = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        const struct grant *grant = &policy->grants[i];
        if (is_under(&policy->claims[i], limit))
            sum += grant->lent.count ? grant->budget + grant->lent.count
                                     : smaller(load->usages[i].need, grant->guaranteed);
    }
    return sum;
}

static const char *broken_borrower_rule(const struct policy *policy, const struct load *load, unsigned index)
{
    const struct claim *claim = &policy->claims[index];
    unsigned threads = policy->grants[index].budget + policy->grants[index].lent.count;
    if (!policy->node->lending)
        return "nothing is lent where lending is off";
    if (claim->running)
        return "a fixed or pinned member borrows no threads";
    if (threads > load->usages[index].demand)
        return "nobody is lent more than it can use";
    if (claim->ceiling && threads > claim->ceiling)
        return "a loan stays below the user's count";
    for (unsigned k = 0; k < claim->limit_count; k++)
        if (threads_under(policy, load, &claim->limits[k]) > claim->limits[k].threads)
            return "a loan stays within every limit";
    return nullptr;
}

const char *broken_lending_rule(const struct policy *policy, const struct load *load)
{
    bool taken[MAX_CPUS];
    unsigned needed = mark_needed_cores(policy, load, taken), lent = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        struct core_list spread = policy->grants[i].spread;
        for (unsigned k = 0; k < spread.count; k++, needed++) {
            if (taken[spread.cores[k]])
                return "one member at most spreads onto a core, and only while its owner does not need it";
            taken[spread.cores[k]] = true;
        }
    }
    for (unsigned i = 0; i < policy->count; i++) {
        struct core_list loan = policy->grants[i].lent;
        const char *broken = loan.count ? broken_borrower_rule(policy, load, i) : nullptr;
        if (broken)
            return broken;
        for (unsigned k = 0; k < loan.count; k++, lent++) {
            if (taken[loan.cores[k]])
                return "a core is lent once, and only while its owner does not need it";
            if (!core_cpus_within(&policy->node->cores[loan.cores[k]], policy->claims[i].allowed))
                return "a lent core is one that the borrower may run on";
            taken[loan.cores[k]] = true;
        }
    }
    if (lent && needed + lent + load->outside > policy->node->core_count)
        return "load from outside counts as busy";
    return nullptr;
}

const char *broken_placement_rule(const struct policy *policy, const struct load *load)
{
    const struct node *node = policy->node;
    struct cpuset needed = {};
    for (unsigned i = 0; i < policy->count; i++) {
        struct core_list own = policy->grants[i].cores;
        node_add_cpus(node, (struct core_list){own.cores, smaller(load->usages[i].need, own.count)}, nullptr,
                      &needed);
    }
    for (unsigned i = 0; i < policy->count; i++) {
        const struct cpuset *allowed =
            policy->claims[i].allowed ? policy->claims[i].allowed : &policy->node->cpus;
        const struct grant *grant = &policy->grants[i];
        struct placement placement;
        policy_place(policy, i, &placement);
        if (!cpuset_contains(allowed, &placement.cpus))
            return "nobody is bound outside what it was allowed";
        if (!cpuset_contains(&placement.cpus, &placement.steady) ||
            !cpuset_contains(&placement.steady, &placement.base))
            return "loans and idle cores only add to a member's CPUs";
        if (!cpuset_count(&placement.base))
            return "everyone has somewhere to run";

        struct cpuset idle = policy->vacant, own = {}, beyond = placement.cpus;
        cpuset_and(&idle, allowed);
        if (cpuset_count(&placement.base) < grant->guaranteed && !cpuset_contains(&placement.base, &idle))
            return "nobody is bound to fewer CPUs than it has threads while a core is vacant";
        node_add_cpus(node, grant->cores, allowed, &own);
        cpuset_subtract(&beyond, &own);
        if ((grant->cores.count || cpuset_count(&idle)) && cpuset_intersects(&beyond, &needed))
            return "beyond its own cores, nobody runs on one that its owner needs";
        if (grant->lent.count && grant->cores.count >= grant->budget &&
            cpuset_count(&placement.cpus) < grant->budget + grant->lent.count)
            return "a borrower has a CPU for each thread";
    }
    return nullptr;
}

#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/steps.h"

enum { SCRATCH_ARRAYS = sizeof((struct policy *)0)->scratch / sizeof(unsigned *) };

void policy_clear(struct policy *policy)
{
    free(policy->grants);
    free(policy->fair_order);
    free(policy->limited);
    free(policy->groups);
    free(policy->home_cores);
    free(policy->own_cores);
    free(policy->lent_cores);
    for (unsigned i = 0; i < SCRATCH_ARRAYS; i++)
        free(policy->scratch[i]);
    *policy = (struct policy){};
}

static void reserve(struct policy *policy, unsigned count)
{
    if (policy->grants && count <= policy->capacity)
        return;
    policy_clear(policy);
    size_t capacity = policy->capacity = count + count / 2 + 16;
    policy->grants = NEW(struct grant, capacity);
    policy->fair_order = NEW(unsigned, capacity);
    policy->limited = NEW(unsigned, capacity *MAX_LIMITS);
    policy->groups = NEW(struct limit_group, capacity * MAX_LIMITS);
    policy->lent_cores = NEW(uint16_t, MAX_CPUS);
    for (unsigned i = 0; i < SCRATCH_ARRAYS; i++)
        policy->scratch[i] = NEW(unsigned, capacity);
}

static int by_user_and_job(const void *a, const void *b, void *claims)
{
    const struct claim *first = (struct claim *)claims + *(const unsigned *)a;
    const struct claim *second = (struct claim *)claims + *(const unsigned *)b;
    if (first->uid != second->uid)
        return compare(first->uid, second->uid);
    return first->job != second->job ? compare(first->job, second->job)
                                     : compare(first->order, second->order);
}

void policy_budget(struct policy *policy, const struct node *node, const struct claim *claims, unsigned count,
                   const struct scope *scopes, unsigned scope_count)
{
    reserve(policy, count);
    policy->node = node;
    policy->claims = claims;
    policy->count = count;

    /* Each scope, the node's spare shares and each confinement can give out every core once. */
    size_t partitions = scope_count * 2 + 1;
    for (unsigned i = 0; i < count; i++) {
        policy->fair_order[i] = i;
        partitions += claims[i].allowed != nullptr;
    }
    RESERVE(policy->home_cores, policy->home_capacity,
            partitions * (node->core_count + 2 * node->device_count + 2));
    policy->home_used = 0;
    qsort_r(policy->fair_order, count, sizeof *policy->fair_order, by_user_and_job, (void *)claims);

    split_shares(policy, scopes, scope_count);
    apply_limits(policy);
    confine_homes(policy);
    honour_users_counts(policy);
    separate_homes(policy, scopes);
    for (unsigned i = 0; i < count; i++) {
        struct grant *grant = &policy->grants[i];
        grant->guaranteed = claims[i].running ? claims[i].running : grant->budget;
        grant->home = grant->homeless ? (struct core_list){} : grant->cores;
    }
}

/* Adds cores from `idle` until the set has a CPU for each thread. It starts behind the member's own, so that
 * two members seldom pick the same. */
static void widen(const struct policy *policy, unsigned index, const struct cpuset *idle, unsigned threads,
                  struct cpuset *set)
{
    const struct node *node = policy->node;
    const struct cpuset *allowed = policy->claims[index].allowed;
    struct core_list own = policy->grants[index].cores;
    unsigned cpus = cpuset_count(set);
    if (cpus >= threads)
        return;
    uint16_t order[MAX_DOMAINS];
    order_domains_for(policy, index, order);
    for (unsigned i = 0; i < node->domain_count && cpus < threads; i++) {
        const struct domain *domain = &node->domains[order[i]];
        unsigned from = own.count && !i ? own.cores[0] - domain->first_core : 0;
        for (unsigned k = 0; k < domain->core_count && cpus < threads; k++) {
            uint16_t core = domain->first_core + (from + k) % domain->core_count;
            if (cpuset_has(idle, node->cores[core].cpus[0]) && !core_cpus_within(&node->cores[core], set)) {
                cpus += core_cpus_within(&node->cores[core], allowed);
                node_add_cpus(node, (struct core_list){&core, 1}, allowed, set);
            }
        }
    }
}

/* Threads that spin for each other crawl on fewer CPUs than there are of them. So a member gets a CPU for
 * each thread as far as idle cores go, but never a core that its owner needs. */
void policy_place(const struct policy *policy, unsigned index, struct placement *placement)
{
    const struct node *node = policy->node;
    const struct cpuset *allowed = policy->claims[index].allowed;
    const struct grant *grant = &policy->grants[index];
    /* No core is nearer than another to a member without a home, which would have them all without allot. */
    placement->base = grant->home.count ? (struct cpuset){} : policy->vacant;
    if (allowed)
        cpuset_and(&placement->base, allowed);
    node_add_cpus(node, grant->cores, allowed, &placement->base);
    if (grant->cores.count < grant->guaranteed) {
        widen(policy, index, &policy->vacant, grant->guaranteed, &placement->base);
        /* It enters the unused part of a busy home only once it has outgrown its own cores. */
        if (grant->spread.count || !grant->cores.count)
            widen(policy, index, &policy->free, grant->guaranteed, &placement->base);
    }
    if (!grant->cores.count && !cpuset_count(&placement->base))
        placement->base = allowed ? *allowed : node->cpus;

    placement->steady = placement->base;
    node_add_cpus(node, grant->spread, allowed, &placement->steady);
    placement->cpus = placement->steady;
    node_add_cpus(node, grant->lent, allowed, &placement->cpus);
    if (grant->lent_for_long)
        placement->steady = placement->cpus;
}

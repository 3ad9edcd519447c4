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
    free(policy->lent_cores);
    for (unsigned i = 0; i < SCRATCH_ARRAYS; i++)
        free(policy->scratch[i]);
    *policy = (struct policy){0};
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

    /* Each scope, the node's spare shares and each confinement can deal out every core once. */
    size_t dealings = scope_count * 2 + 1;
    for (unsigned i = 0; i < count; i++) {
        policy->fair_order[i] = i;
        dealings += claims[i].allowed != NULL;
    }
    RESERVE(policy->home_cores, policy->home_capacity,
            dealings * (node->core_count + 2 * node->device_count + 2));
    policy->home_used = 0;
    qsort_r(policy->fair_order, count, sizeof *policy->fair_order, by_user_and_job, (void *)claims);

    split_shares(policy, scopes, scope_count);
    apply_limits(policy);
    for (unsigned i = 0; i < count; i++) {
        const struct claim *claim = &claims[i];
        struct grant *grant = &policy->grants[i];
        unsigned most = claim->pinned ? claim->running : claim->ceiling;
        grant->budget = most ? smaller(grant->available, most) : grant->available;
        grant->guaranteed = claim->running ? claim->running : grant->budget;
    }
    confine_homes(policy);
}

/* A member is never bound to fewer CPUs than it has threads, so a home that is too small takes in the cores
 * that follow it, nearest domain first. */
static void widen(const struct node *node, const struct claim *claim, const struct grant *grant,
                  unsigned threads, struct cpuset *set)
{
    const struct core *start = &node->cores[grant->home.cores[0]];
    uint16_t order[MAX_DOMAINS];
    node_order_domains(node, node->domains[start->domain].distance, order);
    unsigned cpus = cpuset_count(set);
    for (unsigned i = 0; i < node->domain_count && cpus < threads; i++) {
        const struct domain *domain = &node->domains[order[i]];
        struct core_list device_home =
            node->homes[claim->device > 0 && node->device_count ? claim->device : 0];
        unsigned from = excess(smaller(device_home.cores[0], grant->home.cores[0]), domain->first_core);
        for (unsigned k = 0; k < domain->core_count && cpus < threads; k++) {
            uint16_t core = domain->first_core + (from + k) % domain->core_count;
            cpus += excess(core_cpus_within(&node->cores[core], claim->allowed),
                           core_cpus_within(&node->cores[core], set));
            node_add_cpus(node, (struct core_list){&core, 1}, claim->allowed, set);
        }
    }
}

void policy_place(const struct policy *policy, unsigned index, struct placement *placement)
{
    const struct claim *claim = &policy->claims[index];
    const struct grant *grant = &policy->grants[index];
    placement->base = (struct cpuset){0};
    node_add_cpus(policy->node, grant->home, claim->allowed, &placement->base);
    if (!grant->home.count)
        placement->base = claim->allowed ? *claim->allowed : policy->node->cpus;
    else if (grant->home.count < grant->guaranteed)
        widen(policy->node, claim, grant, grant->guaranteed, &placement->base);

    placement->steady = policy->free;
    if (claim->allowed)
        cpuset_and(&placement->steady, claim->allowed);
    cpuset_or(&placement->steady, &placement->base);
    placement->cpus = placement->steady;
    node_add_cpus(policy->node, grant->lent, claim->allowed, &placement->cpus);
    /* A lent core may be one that the widened home had already. */
    if (grant->lent.count && grant->home.count && grant->home.count < grant->guaranteed)
        widen(policy->node, claim, grant, grant->guaranteed + grant->lent.count, &placement->cpus);
}

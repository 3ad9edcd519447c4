/* The steps of policy_budget(), in order. */
#pragma once

#include "common/rules/formula.h"
#include "daemon/policy/fair.h"

/* Sets each grant's formula and home from its device's share. */
void split_shares(struct policy *policy, const struct scope *scopes, unsigned scope_count);

/* Fills in the limit groups, and lowers the budgets to fit them. */
void apply_limits(struct policy *policy);

/* Moves the homes of confined members into what they are allowed. */
void confine_homes(struct policy *policy);

/* Gives a member the user's own count where that fits its home and its limits. */
void honour_users_counts(struct policy *policy);

/* Sets each grant's cores, so that members have none in common, and lowers budgets that those do not hold. */
void separate_homes(struct policy *policy, const struct scope *scopes);

/* What a member gets if the shares in `sum` are split `ways` ways. */
static inline unsigned threads_each(const struct node *node, const struct arithmetic *sum, uint64_t ways)
{
    return sum->per_core ? formula(sum->cores, sum->devices, 1, sum->shares, ways)
                         : formula(sum->processors, sum->devices, node->divisor, sum->shares, ways);
}

/* Room for `count` more cores of homes. */
static inline uint16_t *take_home_room(struct policy *policy, size_t count)
{
    policy->home_used += count;
    return policy->home_cores + policy->home_used - count;
}

/* `count` of `parts` parts, from part `from` on. Slices overlap only where cores are fewer than parts. */
static inline struct core_list slice(struct core_list whole, unsigned from, unsigned count, unsigned parts)
{
    if (!whole.count)
        return whole;
    unsigned first = whole.count * from / parts, end = whole.count * (from + count) / parts;
    return (struct core_list){whole.cores + first, at_least_one(end - first)};
}

static inline struct claim_list group_claims(const struct policy *policy, const struct limit_group *group)
{
    return (struct claim_list){policy->limited + group->first, group->count};
}

/* Writes the domains' indices, nearest to a member's cores first. */
static inline void order_domains_for(const struct policy *policy, unsigned index, uint16_t order[MAX_DOMAINS])
{
    const struct node *node = policy->node;
    struct core_list own = policy->grants[index].cores;
    node_order_domains(node,
                       own.count ? node->domains[node->cores[own.cores[0]].domain].distance
                                 : node_distances(node, policy->claims[index].device),
                       order);
}

static inline int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

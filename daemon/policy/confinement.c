/* What affinity, cpusets, quotas and caps do to budgets and homes. */
#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/partition.h"
#include "daemon/policy/steps.h"

/* One claim's part in a group. `position` is its place in the fair order. */
struct membership {
    uint64_t key;
    unsigned threads, position;
};

static int by_key(const void *a, const void *b)
{
    const struct membership *first = a, *second = b;
    return first->key != second->key ? compare(first->key, second->key)
                                     : compare(first->position, second->position);
}

static int tightest_first(const void *a, const void *b)
{
    const struct limit_group *first = a, *second = b;
    return first->threads != second->threads ? compare(first->threads, second->threads)
                                             : compare(first->first, second->first);
}

/* Sorts memberships into groups with equal keys. Returns how many there are. */
static unsigned form_groups(const struct policy *policy, struct membership *memberships, unsigned count,
                            unsigned *indices, struct limit_group *groups)
{
    unsigned formed = 0;
    qsort(memberships, count, sizeof *memberships, by_key);
    for (unsigned i = 0; i < count; i++) {
        if (!i || memberships[i].key != memberships[i - 1].key)
            groups[formed++] = (struct limit_group){.first = i, .threads = memberships[i].threads};
        groups[formed - 1].count++;
        /* Members notice a changed limit one by one; the tighter reading holds meanwhile. */
        groups[formed - 1].threads = smaller(groups[formed - 1].threads, memberships[i].threads);
        indices[i] = policy->fair_order[memberships[i].position];
    }
    return formed;
}

static int limit_with_key(const struct claim *claim, uint64_t key)
{
    unsigned i = 0;
    while (i + 1 < claim->limit_count && claim->limits[i].key != key)
        i++;
    return (int)i;
}

void apply_limits(struct policy *policy)
{
    unsigned count = 0, *amounts = policy->scratch[0];
    for (unsigned i = 0; i < policy->count; i++) {
        count += policy->claims[i].limit_count;
        amounts[i] = policy->grants[i].available;
    }
    struct membership *memberships = NEW(struct membership, count), *next = memberships;
    for (unsigned position = 0; position < policy->count; position++) {
        const struct claim *claim = &policy->claims[policy->fair_order[position]];
        for (unsigned i = 0; i < claim->limit_count; i++)
            *next++ = (struct membership){claim->limits[i].key, claim->limits[i].threads, position};
    }
    policy->group_count = form_groups(policy, memberships, count, policy->limited, policy->groups);
    qsort(policy->groups, policy->group_count, sizeof *policy->groups, tightest_first);

    for (const struct limit_group *group = policy->groups; group < policy->groups + policy->group_count;
         group++) {
        struct claim_list list = group_claims(policy, group);
        fair_split(policy->claims, list, amounts, group->threads, false);
        for (unsigned i = 0; i < list.count; i++) {
            unsigned index = list.indices[i];
            struct grant *grant = &policy->grants[index];
            amounts[index] = at_least_one(amounts[index]);
            if (amounts[index] < grant->available)
                grant->arithmetic.limit =
                    limit_with_key(&policy->claims[index], memberships[group->first].key);
            grant->available = amounts[index];
        }
    }
    free(memberships);
}

static unsigned cpus_within(const struct node *node, struct core_list list, const struct cpuset *allowed)
{
    unsigned cpus = 0;
    for (unsigned i = 0; i < list.count; i++)
        cpus += core_cpus_within(&node->cores[list.cores[i]], allowed);
    return cpus;
}

/* Keeps the homes that the devices gave, less what is not allowed, if each still holds its member's budget.
 */
static bool trim_homes(struct policy *policy, struct claim_list list, const struct cpuset *allowed)
{
    const struct node *node = policy->node;
    size_t room = 0;
    for (unsigned i = 0; i < list.count; i++) {
        const struct grant *grant = &policy->grants[list.indices[i]];
        if (cpus_within(node, grant->home, allowed) < grant->budget)
            return false;
        room += grant->home.count;
    }
    if (room > node->core_count + 2 * list.count)
        return false;
    for (unsigned i = 0; i < list.count; i++) {
        struct core_list *home = &policy->grants[list.indices[i]].home;
        uint16_t *cores = take_home_room(policy, home->count);
        struct core_list kept = {cores, 0};
        for (unsigned k = 0; k < home->count; k++)
            if (core_cpus_within(&node->cores[home->cores[k]], allowed))
                cores[kept.count++] = home->cores[k];
        *home = kept;
    }
    return true;
}

/* One user's members on one device. They are dealt cores together, so joining again wins no more of them. */
struct party {
    unsigned budgets, seated;
};

/* Notes each claim's party in `party_of`, by its place in the list. Returns how many parties there are. */
static unsigned form_parties(const struct policy *policy, struct claim_list list, unsigned *party_of,
                             struct party *parties, struct taker *takers)
{
    unsigned count = 0;
    while (list.count) {
        struct claim_list users_claims = fair_take(policy->claims, &list, BY_USER);
        unsigned on_device[1 + MAX_DEVICES] = {0}; /* one more than the party's index */
        for (unsigned i = 0; i < users_claims.count; i++) {
            int device = policy->claims[users_claims.indices[i]].device;
            const struct grant *grant = &policy->grants[users_claims.indices[i]];
            const struct arithmetic *sum = &grant->arithmetic;
            unsigned *known = &on_device[device < 0 ? 0 : 1 + device];
            *known = *known ? *known : ++count;
            unsigned party = *party_of++ = *known - 1;
            unsigned users_part =
                formula(sum->processors, sum->devices, policy->node->divisor, sum->shares, sum->users);
            parties[party].budgets += grant->budget;
            takers[party] = (struct taker){node_distances(policy->node, device),
                                           smaller(parties[party].budgets, users_part)};
        }
    }
    return count;
}

static void deal_allowed_cores(struct policy *policy, struct claim_list list, const struct cpuset *allowed)
{
    struct taker *takers = NEW(struct taker, list.count);
    struct party *parties = NEW(struct party, list.count);
    unsigned *party_of = policy->scratch[1], count = form_parties(policy, list, party_of, parties, takers);
    policy->home_used += partition(policy->node, allowed, takers, count, take_home_room(policy, 0));
    for (unsigned i = 0; i < list.count; i++) {
        struct grant *grant = &policy->grants[list.indices[i]];
        struct party *party = &parties[party_of[i]];
        grant->home =
            slice(takers[party_of[i]].home, party->seated, grant->budget, at_least_one(party->budgets));
        party->seated += grant->budget;
    }
    free(parties);
    free(takers);
}

void confine_homes(struct policy *policy)
{
    struct membership *memberships = must(malloc((policy->count + 1) * sizeof *memberships));
    unsigned count = 0, *indices = policy->scratch[0];
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position];
        if (policy->claims[index].allowed && policy->grants[index].home.count)
            memberships[count++] =
                (struct membership){.key = policy->claims[index].allowed_key, .position = position};
    }
    struct limit_group *groups = NEW(struct limit_group, count);
    unsigned group_count = form_groups(policy, memberships, count, indices, groups);
    for (unsigned i = 0; i < group_count; i++) {
        struct claim_list list = {indices + groups[i].first, groups[i].count};
        const struct cpuset *allowed = policy->claims[list.indices[0]].allowed;
        if (!trim_homes(policy, list, allowed))
            deal_allowed_cores(policy, list, allowed);
    }
    free(groups);
    free(memberships);
}

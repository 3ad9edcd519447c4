/* What affinity, cpusets, quotas and caps do to budgets and homes. */
#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/partition.h"
#include "daemon/policy/steps.h"

/* One claim's part in a group. `position` is its place in the fair order. */
struct group_entry {
    uint64_t key;
    unsigned threads, position;
};

static int by_key(const void *a, const void *b)
{
    const struct group_entry *first = a, *second = b;
    return first->key != second->key ? compare(first->key, second->key)
                                     : compare(first->position, second->position);
}

static int tightest_first(const void *a, const void *b)
{
    const struct limit_group *first = a, *second = b;
    return first->threads != second->threads ? compare(first->threads, second->threads)
                                             : compare(first->first, second->first);
}

/* Sorts entries into groups with equal keys. Returns how many there are. */
static unsigned form_groups(const struct policy *policy, struct group_entry *entries, unsigned count,
                            unsigned *indices, struct limit_group *groups)
{
    unsigned formed = 0;
    qsort(entries, count, sizeof *entries, by_key);
    for (unsigned i = 0; i < count; i++) {
        if (!i || entries[i].key != entries[i - 1].key)
            groups[formed++] = (struct limit_group){.first = i, .threads = entries[i].threads};
        groups[formed - 1].count++;
        /* Members notice a changed limit one by one; the tighter reading holds meanwhile. */
        groups[formed - 1].threads = smaller(groups[formed - 1].threads, entries[i].threads);
        indices[i] = policy->fair_order[entries[i].position];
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

/* Lowers either the members that work, as if the others were absent, or those that rest, as if all worked. */
static void lower_to_limits(struct policy *policy, const struct group_entry *entries, bool resting)
{
    unsigned *amounts = policy->scratch[0];
    for (unsigned i = 0; i < policy->count; i++)
        amounts[i] = resting || !policy->grants[i].resting ? policy->grants[i].available : 0;
    for (const struct limit_group *group = policy->groups; group < policy->groups + policy->group_count;
         group++) {
        struct claim_list list = group_claims(policy, group);
        fair_split(policy->claims, list, amounts, group->threads, false);
        for (unsigned i = 0; i < list.count; i++) {
            unsigned index = list.indices[i];
            struct grant *grant = &policy->grants[index];
            if (grant->resting != resting)
                continue;
            amounts[index] = at_least_one(amounts[index]);
            if (amounts[index] < grant->available)
                grant->arithmetic.limit = limit_with_key(&policy->claims[index], entries[group->first].key);
            grant->available = amounts[index];
        }
    }
}

void apply_limits(struct policy *policy)
{
    unsigned count = 0;
    bool any_rests = false;
    for (unsigned i = 0; i < policy->count; i++) {
        count += policy->claims[i].limit_count;
        any_rests |= policy->grants[i].resting;
    }
    struct group_entry *entries = NEW(struct group_entry, count), *next = entries;
    for (unsigned position = 0; position < policy->count; position++) {
        const struct claim *claim = &policy->claims[policy->fair_order[position]];
        for (unsigned i = 0; i < claim->limit_count; i++)
            *next++ = (struct group_entry){claim->limits[i].key, claim->limits[i].threads, position};
    }
    policy->group_count = form_groups(policy, entries, count, policy->limited, policy->groups);
    qsort(policy->groups, policy->group_count, sizeof *policy->groups, tightest_first);
    if (any_rests)
        lower_to_limits(policy, entries, true);
    lower_to_limits(policy, entries, false);
    free(entries);

    for (unsigned i = 0; i < policy->count; i++) {
        const struct claim *claim = &policy->claims[i];
        unsigned available = policy->grants[i].available,
                 most = claim->pinned ? claim->running : claim->ceiling;
        policy->grants[i].budget = most ? smaller(available, most) : available;
    }
}

static bool users_count_fits(const struct policy *policy, unsigned index)
{
    const struct claim *claim = &policy->claims[index];
    const struct grant *grant = &policy->grants[index];
    /* Whichever device it picks, it will have no more than that one's home. */
    if (grant->homeless && claim->ceiling > grant->arithmetic.processors / grant->arithmetic.devices)
        return false;
    return claim->ceiling <= node_count_cpus(policy->node, grant->home, claim->allowed);
}

/* Only what the budgets leave of a limit is given out here, so one user's count lowers nobody's budget. */
void honour_users_counts(struct policy *policy)
{
    unsigned *further = policy->scratch[0];
    bool any = false;
    for (unsigned i = 0; i < policy->count; i++) {
        further[i] =
            policy->claims[i].pinned ? 0 : excess(policy->claims[i].ceiling, policy->grants[i].budget);
        further[i] = further[i] && users_count_fits(policy, i) ? further[i] : 0;
        any |= further[i] > 0;
    }
    for (const struct limit_group *group = policy->groups;
         any && group < policy->groups + policy->group_count; group++) {
        struct claim_list list = group_claims(policy, group);
        unsigned left = group->threads;
        for (unsigned i = 0; i < list.count; i++) {
            const struct grant *grant = &policy->grants[list.indices[i]];
            left = excess(left, grant->resting && !further[list.indices[i]] ? 0 : grant->budget);
        }
        fair_split(policy->claims, list, further, left, false);
    }
    for (unsigned i = 0; i < policy->count; i++)
        policy->grants[i].budget += further[i];
}

static bool allowed_part_suffices(const struct policy *policy, unsigned index)
{
    const struct claim *claim = &policy->claims[index];
    const struct grant *grant = &policy->grants[index];
    unsigned cores = 0, cpus = node_count_cpus(policy->node, grant->home, claim->allowed);
    for (unsigned i = 0; i < grant->home.count && grant->arithmetic.per_core; i++)
        cores += core_cpus_within(&policy->node->cores[grant->home.cores[i]], claim->allowed) > 0;
    /* A scheduler's task may run a thread on each of the CPUs that it was given. */
    if (claim->scope >= 0 && cpus < claim->ceiling && claim->ceiling <= cpuset_count(claim->allowed))
        return false;
    return (grant->arithmetic.per_core ? cores : cpus) >= grant->budget;
}

/* Keeps the homes that the devices gave, less what is not allowed, if that suffices for every member. */
static bool trim_homes(struct policy *policy, struct claim_list list, const struct cpuset *allowed)
{
    const struct node *node = policy->node;
    size_t room = 0;
    for (unsigned i = 0; i < list.count; i++) {
        if (!allowed_part_suffices(policy, list.indices[i]))
            return false;
        room += policy->grants[list.indices[i]].home.count;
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

/* One user's members on one device. They get their cores together, so joining again wins no more of them. */
struct bundle {
    unsigned budgets, given;
};

/* Notes each claim's bundle in `bundle_of`, by its place in the list. Returns how many bundles there are. */
static unsigned form_bundles(const struct policy *policy, struct claim_list list, unsigned *bundle_of,
                             struct bundle *bundles, struct recipient *recipients)
{
    unsigned count = 0;
    while (list.count) {
        struct claim_list users_claims = fair_take(policy->claims, &list, BY_USER);
        unsigned on_device[1 + MAX_DEVICES] = {}; /* one more than the bundle's index */
        for (unsigned i = 0; i < users_claims.count; i++) {
            int device = policy->claims[users_claims.indices[i]].device;
            const struct grant *grant = &policy->grants[users_claims.indices[i]];
            const struct arithmetic *sum = &grant->arithmetic;
            unsigned *known = &on_device[device < 0 ? 0 : 1 + device];
            *known = *known ? *known : ++count;
            unsigned bundle = *bundle_of++ = *known - 1;
            unsigned users_part = threads_each(policy->node, sum, sum->users);
            bundles[bundle].budgets += grant->budget;
            recipients[bundle] = (struct recipient){node_distances(policy->node, device),
                                                    smaller(bundles[bundle].budgets, users_part)};
        }
    }
    return count;
}

static void partition_allowed_cores(struct policy *policy, struct claim_list list,
                                    const struct cpuset *allowed)
{
    struct recipient *recipients = NEW(struct recipient, list.count);
    struct bundle *bundles = NEW(struct bundle, list.count);
    unsigned *bundle_of = policy->scratch[1],
             count = form_bundles(policy, list, bundle_of, bundles, recipients);
    policy->home_used += partition(policy->node, allowed, recipients, count, take_home_room(policy, 0));
    for (unsigned i = 0; i < list.count; i++) {
        struct grant *grant = &policy->grants[list.indices[i]];
        struct bundle *bundle = &bundles[bundle_of[i]];
        grant->home =
            slice(recipients[bundle_of[i]].home, bundle->given, grant->budget, at_least_one(bundle->budgets));
        bundle->given += grant->budget;
    }
    free(bundles);
    free(recipients);
}

void confine_homes(struct policy *policy)
{
    struct group_entry *entries = must(malloc((policy->count + 1) * sizeof *entries));
    unsigned count = 0, *indices = policy->scratch[0];
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position];
        /* Those that rest form a group apart, so that they take nothing from those that work. */
        uint64_t key = policy->claims[index].allowed_key * 2 + policy->grants[index].resting;
        if (policy->claims[index].allowed && policy->grants[index].home.count)
            entries[count++] = (struct group_entry){.key = key, .position = position};
    }
    struct limit_group *groups = NEW(struct limit_group, count);
    unsigned group_count = form_groups(policy, entries, count, indices, groups);
    for (unsigned i = 0; i < group_count; i++) {
        struct claim_list list = {indices + groups[i].first, groups[i].count};
        const struct cpuset *allowed = policy->claims[list.indices[0]].allowed;
        if (!trim_homes(policy, list, allowed))
            partition_allowed_cores(policy, list, allowed);
    }
    free(groups);
    free(entries);
}

/* Who splits which share and which home. */
#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/partition.h"
#include "daemon/policy/steps.h"

enum { DEVICELESS = MAX_DEVICES, BUCKETS };

/* The node, or a scope within it. */
struct territory {
    unsigned processors, device_count;
    const bool *devices; /* NULL: all of the node's */
    struct core_list homes[MAX_DEVICES];
};

static void split(struct policy *policy, struct claim_list list, struct arithmetic sum, struct core_list home)
{
    const struct claim *claims = policy->claims;
    sum.users = fair_count(claims, list, BY_USER);
    for (unsigned user = 0; list.count; user++) {
        struct claim_list users_claims = fair_take(claims, &list, BY_USER);
        struct core_list users_home = slice(home, user, 1, sum.users);
        sum.jobs = fair_count(claims, users_claims, BY_JOB);
        for (unsigned job = 0; users_claims.count; job++) {
            struct claim_list members = fair_take(claims, &users_claims, BY_JOB);
            struct core_list jobs_home = slice(users_home, job, 1, sum.jobs);
            sum.members = members.count;
            sum.formula = formula(sum.processors, sum.devices, policy->node->divisor, sum.shares,
                                  (uint64_t)sum.users * sum.jobs * sum.members);
            for (unsigned i = 0; i < members.count; i++)
                policy->grants[members.indices[i]] =
                    (struct grant){.available = sum.formula,
                                   .home = slice(jobs_home, i, 1, members.count),
                                   .arithmetic = sum};
        }
    }
}

static bool has_device(const struct territory *territory, unsigned device)
{
    return !territory->devices || territory->devices[device];
}

static void split_spare_shares(struct policy *policy, const struct territory *territory,
                               struct claim_list list, const bool *held, struct arithmetic sum)
{
    const struct node *node = policy->node;
    uint16_t *cores = take_home_room(policy, node->core_count + 2 * node->device_count);
    struct core_list spare = {cores, 0};
    bool listed[MAX_CPUS] = {false}; /* homes overlap where cores are fewer than devices */
    unsigned shares = 0;
    for (unsigned device = 0; device < node->device_count; device++) {
        if (held[device] || !has_device(territory, device))
            continue;
        shares++;
        for (unsigned i = 0; i < territory->homes[device].count; i++) {
            uint16_t core = territory->homes[device].cores[i];
            if (!listed[core])
                cores[spare.count++] = core;
            listed[core] = true;
        }
    }
    sum.shares = at_least_one(shares);
    split(policy, list, sum, spare);

    /* One that can see devices may start a rank on any of them, and the ranks inherit its count. */
    for (unsigned i = 0; i < list.count; i++) {
        struct grant *grant = &policy->grants[list.indices[i]];
        if (policy->claims[list.indices[i]].device != NO_DEVICE) {
            grant->available =
                smaller(grant->available, formula(sum.processors, sum.devices, node->divisor, 1, 1));
            grant->arithmetic.formula = grant->available;
            grant->home = (struct core_list){0};
        }
    }
}

/* A stable counting sort. Bucket b ends up as sorted[starts[b]] up to sorted[starts[b + 1]]. */
static void sort_into_buckets(struct claim_list list, const unsigned *bucket_of, unsigned buckets,
                              unsigned *starts, unsigned *sorted)
{
    memset(starts, 0, (buckets + 2) * sizeof *starts);
    for (unsigned i = 0; i < list.count; i++)
        starts[bucket_of[list.indices[i]] + 2]++;
    for (unsigned bucket = 2; bucket <= buckets; bucket++)
        starts[bucket] += starts[bucket - 1];
    for (unsigned i = 0; i < list.count; i++)
        sorted[starts[bucket_of[list.indices[i]] + 1]++] = list.indices[i];
}

static struct claim_list bucket_claims(const unsigned *sorted, const unsigned *starts, unsigned bucket)
{
    return (struct claim_list){sorted + starts[bucket], starts[bucket + 1] - starts[bucket]};
}

static void split_territory(struct policy *policy, const struct territory *territory, struct claim_list list,
                            bool *held)
{
    struct arithmetic sum = {territory->processors, territory->device_count, .shares = 1, .limit = -1};
    if (!territory->device_count) {
        split(policy, list, sum, territory->homes[0]);
        return;
    }
    unsigned *bucket_of = policy->scratch[1], *sorted = policy->scratch[2], starts[BUCKETS + 2];
    for (unsigned i = 0; i < list.count; i++) {
        int device = policy->claims[list.indices[i]].device;
        bucket_of[list.indices[i]] = device >= 0 && has_device(territory, device) ? device : DEVICELESS;
    }
    sort_into_buckets(list, bucket_of, BUCKETS, starts, sorted);
    for (unsigned device = 0; device < policy->node->device_count; device++) {
        struct claim_list holders = bucket_claims(sorted, starts, device);
        held[device] |= holders.count > 0;
        split(policy, holders, sum, territory->homes[device]);
    }
    if (bucket_claims(sorted, starts, DEVICELESS).count)
        split_spare_shares(policy, territory, bucket_claims(sorted, starts, DEVICELESS), held, sum);
}

static void survey_scope(struct policy *policy, const struct scope *scope, struct territory *territory)
{
    const struct node *node = policy->node;
    struct taker takers[MAX_DEVICES] = {{node_distances(node, NO_DEVICE), 1}};
    *territory = (struct territory){.processors = scope->processors, .devices = scope->devices};
    for (unsigned device = 0; device < node->device_count; device++)
        if (scope->devices[device])
            takers[territory->device_count++] = (struct taker){node_distances(node, (int)device), 1};

    /* A scheduler may give a number of CPUs without saying which. Devices then keep their usual homes. */
    if (cpuset_count(&scope->cpus) > scope->processors) {
        if (territory->device_count)
            memcpy(territory->homes, node->homes, sizeof territory->homes);
        return;
    }
    partition(node, &scope->cpus, takers, at_least_one(territory->device_count),
              take_home_room(policy, node->core_count + 2 * node->device_count + 2));
    territory->homes[0] = takers[0].home;
    for (unsigned device = 0, next = 0; device < node->device_count; device++)
        if (scope->devices[device])
            territory->homes[device] = takers[next++].home;
}

void split_shares(struct policy *policy, const struct scope *scopes, unsigned scope_count)
{
    const struct node *node = policy->node;
    unsigned *sorted = policy->scratch[0], *bucket_of = policy->scratch[1],
             *starts = NEW(unsigned, scope_count + 3);
    for (unsigned i = 0; i < policy->count; i++)
        bucket_of[i] = policy->claims[i].scope + 1;
    sort_into_buckets((struct claim_list){policy->fair_order, policy->count}, bucket_of, scope_count + 1,
                      starts, sorted);

    struct territory territory;
    bool held[MAX_DEVICES] = {false};
    for (unsigned scope = 0; scope < scope_count; scope++) {
        struct claim_list inside = bucket_claims(sorted, starts, scope + 1);
        if (!inside.count)
            continue;
        survey_scope(policy, &scopes[scope], &territory);
        split_territory(policy, &territory, inside, (bool[MAX_DEVICES]){false});
        for (unsigned device = 0; device < node->device_count; device++)
            held[device] |= scopes[scope].devices[device];
    }
    territory = (struct territory){node->processors, node->device_count};
    memcpy(territory.homes, node->homes, sizeof territory.homes);
    split_territory(policy, &territory, bucket_claims(sorted, starts, 0), held);
    free(starts);
}

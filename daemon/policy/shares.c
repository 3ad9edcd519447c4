/* Who splits which share and which home. */
#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/partition.h"
#include "daemon/policy/steps.h"

enum { DEVICELESS = MAX_DEVICES, BUCKETS };

/* The node, or a scope within it. */
struct region {
    unsigned processors, cores, device_count;
    unsigned awaited_devices; /* those of them whose tasks have not arrived */
    const bool *devices;      /* null: all of the node's */
    struct core_list homes[MAX_DEVICES];
};

static void apply_formula(const struct node *node, const struct claim *claim, bool on_device,
                          struct grant *grant)
{
    struct arithmetic *sum = &grant->arithmetic;
    grant->homeless = !on_device && sum->devices && claim->device != NO_DEVICE;
    sum->per_core = !on_device && !grant->homeless && !node->divisor_for_all;
    sum->formula = threads_each(node, sum, (uint64_t)sum->users * sum->jobs * sum->members);
    /* One that can see devices may start a rank on any of them, and the ranks inherit its count. */
    if (grant->homeless)
        sum->formula = smaller(sum->formula, formula(sum->processors, sum->devices, node->divisor, 1, 1));
    grant->available = sum->formula;
}

static void split(struct policy *policy, struct claim_list list, struct arithmetic sum, struct core_list home,
                  bool on_device)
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
            for (unsigned i = 0; i < members.count; i++) {
                struct grant *grant = &policy->grants[members.indices[i]];
                *grant = (struct grant){.home = slice(jobs_home, i, 1, members.count), .arithmetic = sum};
                apply_formula(policy->node, &claims[members.indices[i]], on_device, grant);
            }
        }
    }
}

static bool all_rest(const struct policy *policy, struct claim_list list)
{
    for (unsigned i = 0; i < list.count; i++)
        if (!policy->claims[list.indices[i]].resting)
            return false;
    return true;
}

/* The jobs that work split the cores as if they were alone. One that rests keeps the budget that it would
 * have if all were at work, so its count is never too large when it wakes. */
static void split_without_devices(struct policy *policy, struct claim_list list, struct arithmetic sum,
                                  struct core_list home)
{
    split(policy, list, sum, home, false);
    unsigned *working = policy->scratch[3], count = 0;
    for (struct claim_list rest = list; rest.count;) {
        struct claim_list job = fair_take(policy->claims, &rest, BY_JOB);
        bool rests = all_rest(policy, job);
        for (unsigned i = 0; i < job.count; i++) {
            policy->grants[job.indices[i]].resting = rests;
            if (!rests)
                working[count++] = job.indices[i];
        }
    }
    if (count < list.count)
        split(policy, (struct claim_list){working, count}, sum, home, false);
}

static bool has_device(const struct region *region, unsigned device)
{
    return !region->devices || region->devices[device];
}

static void split_spare_shares(struct policy *policy, const struct region *region, struct claim_list list,
                               const bool *held, struct arithmetic sum)
{
    const struct node *node = policy->node;
    uint16_t *cores = take_home_room(policy, node->core_count + 2 * node->device_count);
    struct core_list spare = {cores, 0};
    bool listed[MAX_CPUS] = {false}; /* homes overlap where cores are fewer than devices */
    unsigned shares = region->awaited_devices;
    for (unsigned device = 0; device < node->device_count; device++) {
        if (held[device] || !has_device(region, device))
            continue;
        shares++;
        for (unsigned i = 0; i < region->homes[device].count; i++) {
            uint16_t core = region->homes[device].cores[i];
            if (!listed[core])
                cores[spare.count++] = core;
            listed[core] = true;
        }
    }
    sum.shares = at_least_one(shares);
    split_without_devices(policy, list, sum, spare);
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

static void split_region(struct policy *policy, const struct region *region, struct claim_list list,
                         bool *held)
{
    struct arithmetic sum = {region->processors, region->device_count, region->cores, .shares = 1,
                             .limit = -1};
    if (!region->device_count) {
        split_without_devices(policy, list, sum, region->homes[0]);
        return;
    }
    unsigned *bucket_of = policy->scratch[1], *sorted = policy->scratch[2], starts[BUCKETS + 2];
    for (unsigned i = 0; i < list.count; i++) {
        int device = policy->claims[list.indices[i]].device;
        bucket_of[list.indices[i]] = device >= 0 && has_device(region, device) ? device : DEVICELESS;
    }
    sort_into_buckets(list, bucket_of, BUCKETS, starts, sorted);
    for (unsigned device = 0; device < policy->node->device_count; device++) {
        struct claim_list holders = bucket_claims(sorted, starts, device);
        held[device] |= holders.count > 0;
        split(policy, holders, sum, region->homes[device], true);
    }
    if (bucket_claims(sorted, starts, DEVICELESS).count)
        split_spare_shares(policy, region, bucket_claims(sorted, starts, DEVICELESS), held, sum);
}

static void describe_scope(struct policy *policy, const struct scope *scope, struct region *region)
{
    const struct node *node = policy->node;
    struct recipient recipients[MAX_DEVICES] = {{node_distances(node, NO_DEVICE), 1}};
    *region = (struct region){.processors = scope->processors, .devices = scope->devices};
    for (unsigned device = 0; device < node->device_count; device++)
        if (scope->devices[device])
            recipients[region->device_count++] = (struct recipient){node_distances(node, (int)device), 1};

    /* Tasks that have not arrived yet are taken to have the same kind of CPUs as those that have. */
    unsigned cores = 0;
    for (unsigned core = 0; core < node->core_count; core++)
        cores += core_cpus_within(&node->cores[core], &scope->cpus) > 0;
    region->cores = scope->processors * cores / at_least_one(cpuset_count(&scope->cpus));

    partition(node, &scope->cpus, recipients, at_least_one(region->device_count),
              take_home_room(policy, node->core_count + 2 * node->device_count + 2));
    region->homes[0] = recipients[0].home;
    for (unsigned device = 0, next = 0; device < node->device_count; device++)
        if (scope->devices[device])
            region->homes[device] = recipients[next++].home;
    region->awaited_devices = excess(scope->device_count, region->device_count);
    region->device_count += region->awaited_devices;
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

    struct region region;
    bool held[MAX_DEVICES] = {false};
    for (unsigned scope = 0; scope < scope_count; scope++) {
        struct claim_list inside = bucket_claims(sorted, starts, scope + 1);
        if (!inside.count)
            continue;
        describe_scope(policy, &scopes[scope], &region);
        split_region(policy, &region, inside, (bool[MAX_DEVICES]){false});
        for (unsigned device = 0; device < node->device_count; device++)
            held[device] |= scopes[scope].devices[device];
    }
    region = (struct region){node->processors, node->core_count, node->device_count};
    memcpy(region.homes, node->homes, sizeof region.homes);
    split_region(policy, &region, bucket_claims(sorted, starts, 0), held);
    free(starts);
}

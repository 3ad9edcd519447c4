/* Makes the homes disjoint. The earlier steps give each member the home that it would like, and those can
 * collide: a mask or a scheduler's CPUs may cover another device's home, a device may have more members than
 * cores, and a member without a device has no cores at all when every device is held.
 *
 * Each member first keeps the cores that nobody has taken before it. Those that are short then add one core
 * at a time, by turns: a core that nobody owns, else one from the member that has the most. */
#include <limits.h>

#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/steps.h"

enum { NOBODY = -1 };

/* The order in which members keep their cores. */
enum precedence { SCHEDULED, UNCONFINED, CONFINED, RESTING, PRECEDENCES };

/* What a member could take from others. Each is a core, or NOBODY. */
struct candidates {
    int same_user, other_user; /* a core of the member that has the most */
    int scheduled; /* the same among the cores that it should keep off; an unowned one comes first */
};

struct owners {
    struct policy *policy;
    int of_core[MAX_CPUS];   /* a claim, or NOBODY */
    bool shared[MAX_CPUS];   /* another member runs there too, so the core stays with its owner */
    struct cpuset scheduled; /* the CPUs of all scopes, which other members keep off */
    unsigned *has_lost;      /* by claim: whether it has given up a core and got none in its place */
    unsigned unowned;        /* cores */
    const struct claim
        *last_searcher; /* the last one without a core to look for one, until a core changes hands */
    struct candidates last_found;
    unsigned housed; /* members that own a core */
};

static enum precedence precedence_of(const struct policy *policy, unsigned index)
{
    const struct claim *claim = &policy->claims[index];
    if (policy->grants[index].resting)
        return RESTING;
    return claim->scope >= 0 ? SCHEDULED : claim->allowed ? CONFINED : UNCONFINED;
}

static bool is_allowed(const struct owners *owners, unsigned index, unsigned core)
{
    return core_cpus_within(&owners->policy->node->cores[core], owners->policy->claims[index].allowed);
}

static bool may_own(const struct owners *owners, unsigned index, unsigned core)
{
    return is_allowed(owners, index, core) &&
           (owners->policy->claims[index].scope >= 0 ||
            !core_cpus_within(&owners->policy->node->cores[core], &owners->scheduled));
}

static uint16_t *cores_of(const struct policy *policy, unsigned index)
{
    return policy->own_cores + (policy->grants[index].cores.cores - policy->own_cores);
}

static void append(struct policy *policy, unsigned index, unsigned core)
{
    cores_of(policy, index)[policy->grants[index].cores.count++] = core;
}

static void give(struct owners *owners, unsigned index, unsigned core)
{
    struct policy *policy = owners->policy;
    int last_owner = owners->of_core[core];
    owners->last_searcher = nullptr;
    if (last_owner == NOBODY) {
        owners->unowned--;
    } else {
        uint16_t *cores = cores_of(policy, last_owner);
        unsigned left = --policy->grants[last_owner].cores.count, at = 0;
        while (cores[at] != core)
            at++;
        memmove(cores + at, cores + at + 1, (left - at) * sizeof *cores);
        owners->housed -= !left;
    }
    owners->housed += !policy->grants[index].cores.count;
    owners->of_core[core] = (int)index;
    append(policy, index, core);
}

/* A scheduler may give the CPUs of one core to different tasks of a job. */
static bool has_other_cpus_of(const struct owners *owners, unsigned index, unsigned core)
{
    const struct claim *claim = &owners->policy->claims[index];
    const struct core *shared = &owners->policy->node->cores[core];
    const struct claim *owner =
        owners->of_core[core] >= 0 ? &owners->policy->claims[owners->of_core[core]] : nullptr;
    if (!owner || owners->shared[core] || claim->scope < 0 || owner->scope != claim->scope ||
        !claim->allowed || !owner->allowed)
        return false;
    for (unsigned i = 0; i < shared->cpu_count; i++)
        if (cpuset_has(claim->allowed, shared->cpus[i]) && cpuset_has(owner->allowed, shared->cpus[i]))
            return false;
    return true;
}

static void keep_unowned(struct owners *owners, unsigned index)
{
    struct policy *policy = owners->policy;
    struct core_list home = policy->grants[index].home;
    for (const uint16_t *core = home.cores; home.count && core < home.cores + home.count; core++) {
        if (owners->of_core[*core] == NOBODY && may_own(owners, index, *core)) {
            give(owners, index, *core);
        } else if (has_other_cpus_of(owners, index, *core)) {
            owners->shared[*core] = true;
            append(policy, index, *core);
        }
    }
}

/* The unowned core that is nearest to a member's device, or NOBODY. */
static int nearest_unowned(const struct owners *owners, unsigned index)
{
    const struct node *node = owners->policy->node;
    const uint8_t *distance = node_distances(node, owners->policy->claims[index].device);
    int nearest = NOBODY;
    for (unsigned core = 0; owners->unowned && core < node->core_count; core++)
        if (owners->of_core[core] == NOBODY && may_own(owners, index, core) &&
            (nearest == NOBODY || distance[node->cores[core].domain] < distance[node->cores[nearest].domain]))
            nearest = (int)core;
    return nearest;
}

/* How many cores the owner of this one has, as a measure of how well it can be spared. */
static unsigned owners_count(const struct owners *owners, int core)
{
    if (core == NOBODY || owners->shared[core])
        return 0;
    return owners->of_core[core] == NOBODY ? UINT_MAX
                                           : owners->policy->grants[owners->of_core[core]].cores.count;
}

static bool is_other_users(const struct owners *owners, unsigned index, int core)
{
    int owner = core == NOBODY ? NOBODY : owners->of_core[core];
    return owner >= 0 && owners->policy->claims[owner].uid != owners->policy->claims[index].uid;
}

static struct candidates find_candidates(const struct owners *owners, unsigned index)
{
    struct candidates found = {NOBODY, NOBODY, NOBODY};
    for (int core = (int)owners->policy->node->core_count; core--;) {
        int owner = owners->of_core[core];
        if (owner == (int)index || !is_allowed(owners, index, core))
            continue;
        int *best = !may_own(owners, index, core)         ? &found.scheduled
                    : is_other_users(owners, index, core) ? &found.other_user
                                                          : &found.same_user;
        if (*best == NOBODY || owners_count(owners, core) > owners_count(owners, *best))
            *best = core;
    }
    return found;
}

/* Takes a core if its owner has two more than the taker, or can have an unowned core in its place. */
static bool take_from_owner(struct owners *owners, unsigned index, int core)
{
    if (core == NOBODY || owners->shared[core])
        return false;
    int owner = owners->of_core[core],
        replacement = owner == NOBODY ? NOBODY : nearest_unowned(owners, owner);
    if (replacement == NOBODY && owners_count(owners, core) < owners->policy->grants[index].cores.count + 2)
        return false;
    give(owners, index, core);
    if (replacement != NOBODY)
        give(owners, owner, replacement);
    else if (owner != NOBODY)
        owners->has_lost[owner] = true;
    return true;
}

/* Whether a member has too few cores for its budget. One that had no home to begin with makes do with a CPU
 * for each thread, since all that it gets comes out of other homes. */
static bool is_short(const struct policy *policy, unsigned index)
{
    const struct grant *grant = &policy->grants[index];
    return grant->home.count
               ? grant->cores.count < smaller(grant->home.count, grant->budget)
               : node_count_cpus(policy->node, grant->cores, policy->claims[index].allowed) < grant->budget;
}

/* Returns whether the member got a further core. */
static bool grow(struct owners *owners, unsigned index)
{
    struct policy *policy = owners->policy;
    struct grant *grant = &policy->grants[index];
    bool short_of_cores = is_short(policy, index);
    if (!short_of_cores && grant->cores.count >= grant->home.count)
        return false;
    /* In a crowd, one member after another would search all cores with the same result. */
    const struct claim *claim = &policy->claims[index],
                       *last = grant->cores.count ? nullptr : owners->last_searcher;
    bool repeats = last && last->uid == claim->uid && last->allowed_key == claim->allowed_key &&
                   last->scope == claim->scope;
    int unowned = repeats ? NOBODY : nearest_unowned(owners, index);
    if (unowned != NOBODY) {
        give(owners, index, unowned);
        return true;
    }
    if (!short_of_cores || owners->housed == policy->node->core_count)
        return false;
    struct candidates found = owners->last_found =
        repeats ? owners->last_found : find_candidates(owners, index);
    owners->last_searcher = grant->cores.count ? nullptr : claim;
    if (take_from_owner(owners, index, found.same_user))
        return true;
    int liked = grant->home.count ? grant->home.cores[0] : NOBODY;
    bool crowds = liked != NOBODY && owners->of_core[liked] >= 0 && owners->of_core[liked] != (int)index &&
                  !is_other_users(owners, index, liked);
    /* A user whose members outnumber its part of the cores crowds only that part, or starting many would be a
     * way to take other users'. For the same reason, a member does not pass a loss on to them. */
    bool entitled = (found.same_user == NOBODY || (grant->budget > 1 && !crowds)) && !owners->has_lost[index];
    if (entitled && take_from_owner(owners, index, found.other_user))
        return true;
    if (grant->cores.count)
        return false;
    if ((entitled || !is_other_users(owners, index, found.scheduled)) &&
        take_from_owner(owners, index, found.scheduled))
        return true;
    if (found.same_user == NOBODY)
        return false;
    /* It shares that core, and does not own it. */
    int core = crowds ? liked : found.same_user;
    owners->shared[core] = true;
    append(policy, index, core);
    return false;
}

static void grow_by_turns(struct owners *owners)
{
    struct policy *policy = owners->policy;
    unsigned *growing = policy->scratch[0], count = 0;
    for (unsigned position = 0; position < policy->count; position++)
        if (!policy->grants[policy->fair_order[position]].resting)
            growing[count++] = policy->fair_order[position];
    for (unsigned still = 0; count; count = still, still = 0)
        for (unsigned i = 0; i < count; i++)
            if (grow(owners, growing[i]))
                growing[still++] = growing[i];
}

static void fit_budget(struct policy *policy, unsigned index)
{
    const struct claim *claim = &policy->claims[index];
    struct grant *grant = &policy->grants[index];
    unsigned cpus = node_count_cpus(policy->node, grant->cores, claim->allowed);
    bool narrowed = grant->home.count && (claim->allowed || grant->cores.count < grant->home.count);
    unsigned room = grant->arithmetic.per_core && narrowed ? grant->cores.count : cpus;
    /* The user's own count needs only a CPU for each thread. */
    bool is_users = claim->ceiling && (claim->ceiling <= cpus || grant->budget > grant->available);
    grant->budget = smaller(grant->budget, is_users ? cpus : room);
    if (room < grant->available)
        grant->available = grant->arithmetic.room = room;
}

void separate_homes(struct policy *policy, const struct scope *scopes)
{
    const struct node *node = policy->node;
    struct owners owners; /* not cleared, since it is large */
    owners.policy = policy;
    owners.scheduled = (struct cpuset){};
    owners.unowned = node->core_count;
    owners.housed = 0;
    owners.last_searcher = nullptr;
    memset(owners.shared, 0, node->core_count);
    owners.has_lost = memset(policy->scratch[1], 0, policy->count * sizeof *owners.has_lost);
    for (unsigned core = 0; core < node->core_count; core++)
        owners.of_core[core] = NOBODY;

    size_t room = 0;
    for (unsigned i = 0; i < policy->count; i++)
        room += larger(policy->grants[i].home.count, policy->grants[i].budget);
    RESERVE(policy->own_cores, policy->own_capacity, room);
    for (unsigned i = policy->count; i--;) {
        room -= larger(policy->grants[i].home.count, policy->grants[i].budget);
        policy->grants[i].cores = (struct core_list){policy->own_cores + room, 0};
        if (policy->claims[i].scope >= 0)
            cpuset_or(&owners.scheduled, &scopes[policy->claims[i].scope].cpus);
    }

    for (enum precedence turn = 0; turn < PRECEDENCES; turn++) {
        if (turn == RESTING)
            grow_by_turns(&owners);
        for (unsigned position = 0; position < policy->count; position++)
            if (precedence_of(policy, policy->fair_order[position]) == turn)
                keep_unowned(&owners, policy->fair_order[position]);
    }
    for (unsigned i = 0; i < policy->count; i++) {
        struct grant *grant = &policy->grants[i];
        if (grant->resting)
            continue;
        /* There are more members than cores, so it shares the core that it would like. */
        if (!grant->cores.count && grant->home.count)
            append(policy, i, grant->home.cores[0]);
        if (grant->cores.count)
            fit_budget(policy, i);
    }
}

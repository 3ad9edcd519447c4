/* Who may use the idle cores. Cores go, in this order, to their owners, to members that have outgrown their
 * own cores, to load from outside, and to owners that can use more threads than their budget. What is left is
 * lent, one thread a core. Nothing here touches a budget. */
#include "common/rules/formula.h"
#include "daemon/policy/steps.h"

/* In the order in which cores are given away. */
enum core_state {
    VACANT, /* in no busy member's home */
    UNUSED, /* in a busy member's home, but not needed for a while */
    IDLE,   /* not needed at this moment */
    TAKEN,
};
enum purpose { SPREAD, LOAN };
enum { NOBODY = -1, MAX_ROUNDS = 4 };

/* One run of policy_lend(). */
struct pass {
    struct policy *policy;
    const struct usage *usages;
    enum purpose purpose; /* of the cores that are being given out now */
    unsigned idle;
    unsigned *wanted; /* further cores, by claim */
    uint8_t state[MAX_CPUS];
    int given_to[MAX_CPUS]; /* by core: the claim that has got it for the present purpose */
    uint16_t idle_in_domain[MAX_DOMAINS];
    uint16_t given[MAX_CPUS]; /* cores, in the order in which they were given */
    unsigned given_count;
};

static unsigned granted(const struct grant *grant)
{
    return grant->guaranteed + grant->lent.count;
}

static struct claim_list everyone(const struct policy *policy)
{
    return (struct claim_list){policy->fair_order, policy->count};
}

static struct core_list *given_cores(const struct pass *pass, unsigned index)
{
    struct grant *grant = &pass->policy->grants[index];
    return pass->purpose == LOAN ? &grant->lent : &grant->spread;
}

static void take(struct pass *pass, unsigned core, int index)
{
    pass->state[core] = TAKEN;
    pass->given_to[core] = index;
    pass->idle--;
    pass->idle_in_domain[pass->policy->node->cores[core].domain]--;
    if (index != NOBODY) {
        given_cores(pass, index)->count++;
        pass->wanted[index]--;
        pass->given[pass->given_count++] = core;
    }
}

/* Takes up to `count` cores for a claim, nearest first. Returns how many it found. */
static unsigned take_nearest(struct pass *pass, unsigned index, unsigned count, enum core_state busiest)
{
    const struct node *node = pass->policy->node;
    const struct cpuset *allowed = pass->policy->claims[index].allowed;
    uint16_t order[MAX_DOMAINS];
    order_domains_for(pass->policy, index, order);
    unsigned found = 0;
    for (unsigned i = 0; i < node->domain_count && found < count; i++) {
        const struct domain *domain = &node->domains[order[i]];
        unsigned end = domain->first_core + domain->core_count;
        for (unsigned core = domain->first_core;
             core < end && found < count && pass->idle_in_domain[order[i]]; core++) {
            if (pass->state[core] <= busiest && core_cpus_within(&node->cores[core], allowed)) {
                take(pass, core, (int)index);
                found++;
            }
        }
    }
    return found;
}

/* Shares the idle cores out fairly. Returns whether someone could not reach its part, which is then there for
 * the others. */
static bool share_idle_cores(struct pass *pass)
{
    const struct policy *policy = pass->policy;
    unsigned *offered = policy->scratch[1];
    memcpy(offered, pass->wanted, policy->count * sizeof *offered);
    fair_split(policy->claims, everyone(policy), offered, pass->idle, true);

    bool some_refused = false;
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position], left = offered[index];
        if (left && pass->purpose == SPREAD)
            left -= take_nearest(pass, index, left, VACANT);
        if (left)
            left -= take_nearest(pass, index, left,
                                 pass->purpose == LOAN && !pass->usages[index].slow ? IDLE : UNUSED);
        if (left) {
            pass->wanted[index] = 0;
            some_refused = true;
        }
    }
    return some_refused && pass->idle;
}

/* Writes each claim's list of the cores that it has got for the present purpose. */
static void list_given_cores(struct pass *pass, uint16_t *storage)
{
    struct policy *policy = pass->policy;
    unsigned *next = policy->scratch[1], used = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        given_cores(pass, i)->cores = storage + used;
        next[i] = used;
        used += given_cores(pass, i)->count;
    }
    for (unsigned core = 0; core < policy->node->core_count; core++) {
        // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): mark_owners_cores() set each
        if (pass->given_to[core] != NOBODY)
            storage[next[pass->given_to[core]]++] = core;
        pass->given_to[core] = NOBODY;
    }
}

static void mark_owners_cores(struct pass *pass)
{
    struct policy *policy = pass->policy;
    const struct node *node = policy->node;
    memset(pass->state, VACANT, node->core_count);
    for (unsigned i = 0; i < policy->count; i++) {
        struct grant *grant = &policy->grants[i];
        const struct usage *usage = &pass->usages[i];
        unsigned need = node->lending ? usage->need : larger(usage->need, grant->home.count);
        /* A loan comes on top of the budget, so a borrower needs cores for the whole of that. */
        if (usage->demand > grant->budget)
            need = larger(need, grant->budget);
        unsigned lately = larger(need, usage->lasting);
        for (unsigned k = 0; lately && k < grant->cores.count; k++) {
            enum core_state state = k < need ? TAKEN : k < lately ? IDLE : grant->homeless ? VACANT : UNUSED;
            pass->state[grant->cores.cores[k]] = larger(pass->state[grant->cores.cores[k]], state);
        }
        grant->lent = grant->spread = (struct core_list){};
        grant->lent_for_long = usage->slow;
    }
    policy->free = policy->vacant = (struct cpuset){};
    memset(pass->idle_in_domain, 0, sizeof pass->idle_in_domain);
    for (unsigned core = 0; core < node->core_count; core++) {
        if (pass->state[core] <= UNUSED)
            node_add_cpus(node, (struct core_list){&(uint16_t){core}, 1}, nullptr,
                          pass->state[core] == VACANT ? &policy->vacant : &policy->free);
        pass->given_to[core] = NOBODY;
        pass->idle += pass->state[core] != TAKEN;
        pass->idle_in_domain[node->cores[core].domain] += pass->state[core] != TAKEN;
    }
    cpuset_or(&policy->free, &policy->vacant);
}

/* Threads that run anyway come before threads that a loan would add. */
static void spread_members(struct pass *pass)
{
    struct policy *policy = pass->policy;
    bool any = false;
    for (unsigned i = 0; i < policy->count; i++) {
        const struct grant *grant = &policy->grants[i];
        const struct usage *usage = &pass->usages[i];
        unsigned housed = grant->cores.count ? larger(grant->cores.count, grant->budget) : 0;
        /* A borrower has no estimate of its spread, so what it needs beside its loan stands in. */
        bool by_need = usage->demand > grant->budget || !grant->cores.count;
        pass->wanted[i] = by_need ? excess(usage->need, housed) : excess(usage->spread, grant->cores.count);
        any |= pass->wanted[i] > 0;
    }
    for (int round = 0; any && round < MAX_ROUNDS && share_idle_cores(pass); round++)
        ;
    if (pass->given_count)
        list_given_cores(pass, policy->lent_cores);
}

/* The kernel says how much load is foreign but not where, so the busiest idle cores stand for it. */
static void mark_outside_load(struct pass *pass, const struct load *load)
{
    static const float thresholds[] = {0.75F, 0.25F, 0};
    unsigned left = load->outside;
    for (size_t i = 0; i < 3; i++) {
        for (unsigned core = pass->policy->node->core_count; core-- && left;) {
            if (pass->state[core] != TAKEN &&
                (load->core_busy ? load->core_busy[core] : 0) >= thresholds[i]) {
                take(pass, core, NOBODY);
                left--;
            }
        }
    }
}

/* What each member could use, within its ceiling and its limits. Returns whether anyone wants anything. */
static bool find_wanted_loans(struct pass *pass)
{
    const struct policy *policy = pass->policy;
    bool any = false;
    for (unsigned i = 0; i < policy->count; i++) {
        const struct claim *claim = &policy->claims[i];
        unsigned most = smaller(claim->ceiling ? claim->ceiling : MAX_THREADS, policy->node->core_count);
        pass->wanted[i] =
            claim->running ? 0 : excess(smaller(pass->usages[i].demand, most), policy->grants[i].budget);
        any |= pass->wanted[i] > 0;
    }
    for (const struct limit_group *group = policy->groups;
         any && group < policy->groups + policy->group_count; group++) {
        struct claim_list list = group_claims(policy, group);
        unsigned used = 0;
        /* A member that is idle leaves its part of the limit to the others. */
        for (unsigned i = 0; i < list.count; i++) {
            unsigned index = list.indices[i];
            const struct usage *usage = &pass->usages[index];
            used += pass->wanted[index] ? policy->grants[index].budget
                                        : smaller(usage->need, policy->grants[index].guaranteed);
        }
        fair_split(policy->claims, list, pass->wanted, excess(group->threads, used), true);
    }
    return any;
}

static void lend_own_homes(struct pass *pass)
{
    const struct policy *policy = pass->policy;
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position];
        struct core_list home = policy->grants[index].cores;
        for (unsigned k = 0; k < home.count && pass->wanted[index]; k++)
            if (pass->state[home.cores[k]] != TAKEN)
                take(pass, home.cores[k], (int)index);
    }
}

/* A core passes from one borrower to the next only once the first has really let go of it, so new loans are
 * cut by as much as is still held. This comes last: if it swayed who is due what, loans would flap. */
static void withhold_unshed(struct pass *pass, unsigned first_shared_loan)
{
    const struct policy *policy = pass->policy;
    unsigned *growth = pass->wanted, *kept = policy->scratch[1], held = 0, grown = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        /* One that waits cannot shed until it wakes, but neither does it run those threads. */
        if (pass->usages[i].need >= policy->grants[i].budget)
            held += excess(pass->usages[i].applied, granted(&policy->grants[i]));
        growth[i] = 0;
    }
    if (held <= pass->idle)
        return;
    for (unsigned loan = first_shared_loan; loan < pass->given_count; loan++) {
        unsigned index = pass->given_to[pass->given[loan]];
        bool is_new = pass->usages[index].applied + growth[index] < granted(&policy->grants[index]);
        growth[index] += is_new;
        grown += is_new;
    }
    memcpy(kept, growth, policy->count * sizeof *kept);
    fair_split(policy->claims, everyone(policy), kept, excess(grown + pass->idle, held), true);
    for (unsigned loan = pass->given_count; loan-- > first_shared_loan;) {
        int *borrower = &pass->given_to[pass->given[loan]];
        if (growth[*borrower] > kept[*borrower]) {
            growth[*borrower]--;
            policy->grants[*borrower].lent.count--;
            *borrower = NOBODY;
        }
    }
}

void policy_lend(struct policy *policy, const struct load *load)
{
    struct pass pass; /* not cleared: it is large, and this is the path that a loan waits on */
    pass.policy = policy;
    pass.usages = load->usages;
    pass.wanted = policy->scratch[0];
    pass.idle = pass.given_count = 0;
    mark_owners_cores(&pass);
    if (!pass.idle)
        return;
    pass.purpose = SPREAD;
    spread_members(&pass);
    if (!policy->node->lending || !find_wanted_loans(&pass))
        return;
    uint16_t *storage = policy->lent_cores + pass.given_count;
    pass.purpose = LOAN;
    mark_outside_load(&pass, load);
    lend_own_homes(&pass);
    unsigned first_shared_loan = pass.given_count;
    for (int round = 0; round < MAX_ROUNDS && share_idle_cores(&pass); round++)
        ;
    withhold_unshed(&pass, first_shared_loan);
    list_given_cores(&pass, storage);
}

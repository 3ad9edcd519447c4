/* Lending. Cores are spoken for in this order: by their owners, by members that overflow their homes, by load
 * from outside, and by owners that can use more threads than their budget. What is left is lent, one thread a
 * core. Nothing here touches a budget. */
#include "common/rules/formula.h"
#include "daemon/policy/steps.h"

enum core_state { LONG_IDLE, IDLE, TAKEN };
enum { NOBODY = -1, MAX_ROUNDS = 4 };

struct market {
    struct policy *policy;
    const struct usage *usages;
    unsigned idle;
    unsigned *wanted; /* further threads, by claim */
    uint8_t state[MAX_CPUS];
    int borrower[MAX_CPUS];
    uint16_t idle_in_domain[MAX_DOMAINS];
    uint16_t loans[MAX_CPUS]; /* cores, in the order in which they were lent */
    unsigned loan_count;
};

static unsigned granted(const struct grant *grant)
{
    return grant->guaranteed + grant->lent.count;
}

static struct claim_list everyone(const struct policy *policy)
{
    return (struct claim_list){policy->fair_order, policy->count};
}

static void take(struct market *market, unsigned core, int borrower)
{
    market->state[core] = TAKEN;
    market->borrower[core] = borrower;
    market->idle--;
    market->idle_in_domain[market->policy->node->cores[core].domain]--;
    if (borrower != NOBODY) {
        market->policy->grants[borrower].lent.count++;
        market->wanted[borrower]--;
        market->loans[market->loan_count++] = core;
    }
}

/* Takes up to `count` idle cores for a claim, nearest first. Returns how many it found. */
static unsigned take_nearest(struct market *market, unsigned index, unsigned count, bool as_loan)
{
    const struct node *node = market->policy->node;
    const struct claim *claim = &market->policy->claims[index];
    struct core_list home = market->policy->grants[index].home;
    enum core_state busiest = as_loan && !market->usages[index].slow ? IDLE : LONG_IDLE;
    uint16_t order[MAX_DOMAINS];
    node_order_domains(node,
                       home.count ? node->domains[node->cores[home.cores[0]].domain].distance
                                  : node_distances(node, claim->device),
                       order);
    unsigned found = 0;
    for (unsigned i = 0; i < node->domain_count && found < count; i++) {
        const struct domain *domain = &node->domains[order[i]];
        unsigned end = domain->first_core + domain->core_count;
        for (unsigned core = domain->first_core;
             core < end && found < count && market->idle_in_domain[order[i]]; core++) {
            if (market->state[core] <= busiest && core_cpus_within(&node->cores[core], claim->allowed)) {
                take(market, core, as_loan ? (int)index : NOBODY);
                found++;
            }
        }
    }
    return found;
}

static void seat_owners(struct market *market)
{
    struct policy *policy = market->policy;
    const struct node *node = policy->node;
    memset(market->state, LONG_IDLE, node->core_count);
    for (unsigned i = 0; i < policy->count; i++) {
        struct core_list home = policy->grants[i].home;
        unsigned need = node->lending ? market->usages[i].need : home.count;
        /* A loan comes on top of the budget, so a borrower's budget has to be seated whole. */
        if (market->usages[i].demand > policy->grants[i].budget)
            need = larger(need, policy->grants[i].budget);
        for (unsigned k = 0; k < smaller(larger(need, market->usages[i].lasting), home.count); k++)
            market->state[home.cores[k]] = larger(market->state[home.cores[k]], k < need ? TAKEN : IDLE);
        policy->grants[i].lent = (struct core_list){0};
    }
    policy->free = (struct cpuset){0};
    memset(market->idle_in_domain, 0, sizeof market->idle_in_domain);
    for (unsigned core = 0; core < node->core_count; core++) {
        if (market->state[core] == LONG_IDLE)
            node_add_cpus(node, (struct core_list){&(uint16_t){core}, 1}, NULL, &policy->free);
        market->borrower[core] = NOBODY;
        market->idle += market->state[core] != TAKEN;
        market->idle_in_domain[node->cores[core].domain] += market->state[core] != TAKEN;
    }
}

static void seat_overflow(struct market *market)
{
    const struct policy *policy = market->policy;
    for (unsigned position = 0; position < policy->count && market->idle; position++) {
        unsigned index = policy->fair_order[position];
        const struct grant *grant = &policy->grants[index];
        unsigned housed = grant->home.count ? larger(grant->home.count, grant->budget) : 0;
        if (market->usages[index].need > housed)
            take_nearest(market, index, market->usages[index].need - housed, false);
    }
}

/* The kernel says how much load is foreign but not where, so the busiest idle cores stand for it. */
static void seat_outside_load(struct market *market, const struct load *load)
{
    static const float thresholds[] = {0.75F, 0.25F, 0};
    unsigned left = load->outside;
    for (size_t i = 0; i < 3; i++) {
        for (unsigned core = market->policy->node->core_count; core-- && left;) {
            if (market->state[core] != TAKEN &&
                (load->core_busy ? load->core_busy[core] : 0) >= thresholds[i]) {
                take(market, core, NOBODY);
                left--;
            }
        }
    }
}

/* What each member could use, within its ceiling and its limits. Returns whether anyone wants anything. */
static bool gather_wants(struct market *market)
{
    const struct policy *policy = market->policy;
    bool any = false;
    for (unsigned i = 0; i < policy->count; i++) {
        const struct claim *claim = &policy->claims[i];
        unsigned most = smaller(claim->ceiling ? claim->ceiling : MAX_THREADS, policy->node->core_count);
        market->wanted[i] =
            claim->running ? 0 : excess(smaller(market->usages[i].demand, most), policy->grants[i].budget);
        any |= market->wanted[i] > 0;
    }
    for (const struct limit_group *group = policy->groups;
         any && group < policy->groups + policy->group_count; group++) {
        struct claim_list list = group_claims(policy, group);
        unsigned used = 0;
        /* A member that is idle leaves its part of the limit to the others. */
        for (unsigned i = 0; i < list.count; i++) {
            unsigned index = list.indices[i];
            const struct usage *usage = &market->usages[index];
            used += market->wanted[index] ? policy->grants[index].budget
                                          : smaller(usage->need, policy->grants[index].guaranteed);
        }
        fair_split(policy->claims, list, market->wanted, excess(group->threads, used), true);
    }
    return any;
}

static void lend_own_homes(struct market *market)
{
    const struct policy *policy = market->policy;
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position];
        struct core_list home = policy->grants[index].home;
        for (unsigned k = 0; k < home.count && market->wanted[index]; k++)
            if (market->state[home.cores[k]] != TAKEN)
                take(market, home.cores[k], (int)index);
    }
}

/* Returns whether a borrower could not reach its part, which is then there for the others. */
static bool lend_round(struct market *market)
{
    const struct policy *policy = market->policy;
    unsigned *offered = policy->scratch[1];
    memcpy(offered, market->wanted, policy->count * sizeof *offered);
    fair_split(policy->claims, everyone(policy), offered, market->idle, true);

    bool some_refused = false;
    for (unsigned position = 0; position < policy->count; position++) {
        unsigned index = policy->fair_order[position];
        if (offered[index] && take_nearest(market, index, offered[index], true) < offered[index]) {
            market->wanted[index] = 0;
            some_refused = true;
        }
    }
    return some_refused && market->idle;
}

/* A core passes from one borrower to the next only once the first has really let go of it, so new loans are
 * cut by as much as is still held. This comes last: if it swayed who is due what, loans would flap. */
static void withhold_unshed(struct market *market, unsigned first_shared_loan)
{
    const struct policy *policy = market->policy;
    unsigned *growth = market->wanted, *kept = policy->scratch[1], held = 0, grown = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        /* One that waits cannot shed until it wakes, but neither does it run those threads. */
        if (market->usages[i].need >= policy->grants[i].budget)
            held += excess(market->usages[i].applied, granted(&policy->grants[i]));
        growth[i] = 0;
    }
    if (held <= market->idle)
        return;
    for (unsigned loan = first_shared_loan; loan < market->loan_count; loan++) {
        unsigned index = market->borrower[market->loans[loan]];
        bool is_new = market->usages[index].applied + growth[index] < granted(&policy->grants[index]);
        growth[index] += is_new;
        grown += is_new;
    }
    memcpy(kept, growth, policy->count * sizeof *kept);
    fair_split(policy->claims, everyone(policy), kept, excess(grown + market->idle, held), true);
    for (unsigned loan = market->loan_count; loan-- > first_shared_loan;) {
        int *borrower = &market->borrower[market->loans[loan]];
        if (growth[*borrower] > kept[*borrower]) {
            growth[*borrower]--;
            policy->grants[*borrower].lent.count--;
            *borrower = NOBODY;
        }
    }
}

static void list_lent_cores(struct market *market)
{
    struct policy *policy = market->policy;
    unsigned *next = policy->scratch[1], used = 0;
    for (unsigned i = 0; i < policy->count; i++) {
        policy->grants[i].lent.cores = policy->lent_cores + used;
        next[i] = used;
        used += policy->grants[i].lent.count;
    }
    for (unsigned core = 0; core < policy->node->core_count; core++)
        if (market->borrower[core] != NOBODY)
            policy->lent_cores[next[market->borrower[core]]++] = core;
}

void policy_lend(struct policy *policy, const struct load *load)
{
    struct market market; /* not cleared: it is large, and this is the path that a loan waits on */
    market.policy = policy;
    market.usages = load->usages;
    market.wanted = policy->scratch[0];
    market.idle = market.loan_count = 0;
    seat_owners(&market);
    if (!policy->node->lending || !market.idle || !gather_wants(&market))
        return;
    seat_overflow(&market);
    seat_outside_load(&market, load);
    lend_own_homes(&market);
    unsigned first_shared_loan = market.loan_count;
    for (int round = 0; round < MAX_ROUNDS && lend_round(&market); round++)
        ;
    withhold_unshed(&market, first_shared_loan);
    list_lent_cores(&market);
}

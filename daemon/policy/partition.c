#include "daemon/policy/partition.h"

#include <limits.h>

#include "common/rules/formula.h"

/* The cores still to be dealt: domain d has cores[next[d]] up to cores[end[d]]. */
struct stock {
    unsigned domains;
    const uint16_t *cores;
    uint16_t next[MAX_DOMAINS], end[MAX_DOMAINS];
};

struct hand {
    struct taker *taker;
    uint16_t *cores;
    uint16_t quota, due;
};

static int domain_at(const struct stock *stock, const uint16_t *next, const struct hand *hand,
                     unsigned distance)
{
    for (unsigned domain = 0; domain < stock->domains; domain++)
        if (next[domain] < stock->end[domain] && hand->taker->distance[domain] == distance)
            return (int)domain;
    return -1;
}

/* The shortest distance at which anyone can still be served, or UINT_MAX. */
static unsigned nearest_tier(const struct stock *stock, const struct hand *hands, unsigned count)
{
    unsigned nearest = UINT_MAX;
    for (const struct hand *hand = hands; hand < hands + count && nearest; hand++)
        for (unsigned domain = 0; domain < stock->domains && hand->taker->home.count < hand->quota; domain++)
            if (stock->next[domain] < stock->end[domain])
                nearest = smaller(nearest, hand->taker->distance[domain]);
    return nearest;
}

/* Counts turn by turn, so that scarce near cores are shared evenly. Then hands them out in runs, so that a
 * home's cores are neighbours and share caches. */
static void deal_tier(struct stock *stock, struct hand *hands, unsigned count, unsigned distance)
{
    uint16_t counted[MAX_DOMAINS];
    memcpy(counted, stock->next, stock->domains * sizeof *counted);
    for (bool dealt = true; dealt;) {
        dealt = false;
        for (struct hand *hand = hands; hand < hands + count; hand++) {
            bool wants = hand->taker->home.count + hand->due < hand->quota;
            int domain = wants ? domain_at(stock, counted, hand, distance) : -1;
            if (domain >= 0) {
                counted[domain]++;
                hand->due++;
                dealt = true;
            }
        }
    }
    for (struct hand *hand = hands; hand < hands + count; hand++) {
        for (int domain; hand->due && (domain = domain_at(stock, stock->next, hand, distance)) >= 0;
             hand->due--)
            hand->cores[hand->taker->home.count++] = stock->cores[stock->next[domain]++];
        hand->due = 0;
    }
}

static bool prefers_some_domain(const struct stock *stock, const struct hand *hand)
{
    return stock->domains > 1 &&
           memcmp(hand->taker->distance, hand->taker->distance + 1, stock->domains - 1) != 0;
}

static void deal_nearest_first(struct stock *stock, struct hand *hands, unsigned count)
{
    for (unsigned distance; (distance = nearest_tier(stock, hands, count)) != UINT_MAX;)
        deal_tier(stock, hands, count, distance);
}

/* A taker to which all cores are alike is served last, or it would take the ones that are local to another.
 */
static void deal(struct stock *stock, struct hand *hands, unsigned count)
{
    unsigned choosy = 0;
    for (unsigned i = 0; i < count; i++) {
        if (prefers_some_domain(stock, &hands[i])) {
            struct hand displaced = hands[choosy];
            hands[choosy++] = hands[i];
            hands[i] = displaced;
        }
    }
    deal_nearest_first(stock, hands, choosy);
    deal_nearest_first(stock, hands + choosy, count - choosy);
}

/* One core each, and the rest by weight. */
static void set_quotas(struct hand *hands, unsigned count, unsigned cores, uint16_t *storage)
{
    uint64_t total = 0, passed = 0;
    for (unsigned i = 0; i < count; i++)
        total += hands[i].taker->weight - 1;
    unsigned given = 0;
    for (unsigned i = 0; i < count; i++) {
        passed += total ? hands[i].taker->weight - 1 : 1;
        unsigned end = i + 1 + passed * (cores - count) / (total ? total : count);
        hands[i].quota = end - given;
        hands[i].cores = storage + given;
        hands[i].taker->home = (struct core_list){hands[i].cores, 0};
        given = end;
    }
}

unsigned partition(const struct node *node, const struct cpuset *allowed, struct taker *takers,
                   unsigned count, uint16_t *storage)
{
    uint16_t cores[MAX_CPUS];
    struct stock whole = {.domains = node->domain_count, .cores = cores};
    unsigned total = 0;
    for (unsigned index = 0; index < node->domain_count; index++) {
        const struct domain *domain = &node->domains[index];
        whole.next[index] = total;
        for (unsigned core = domain->first_core; core < domain->first_core + domain->core_count; core++)
            if (core_cpus_within(&node->cores[core], allowed))
                cores[total++] = core;
        whole.end[index] = total;
    }
    for (unsigned i = 0; i < count; i++)
        takers[i].home = (struct core_list){0};

    /* Where cores are too few, deal them all again to each of several batches. A batch takes every nth taker,
     * so that it spans the devices. */
    unsigned batches = total ? (count + total - 1) / total : 0;
    for (unsigned batch = 0; batch < batches; batch++) {
        struct hand hands[MAX_CPUS];
        struct stock stock = whole;
        unsigned seated = 0;
        for (unsigned i = batch; i < count; i += batches)
            hands[seated++] = (struct hand){.taker = &takers[i]};
        set_quotas(hands, seated, total, storage + batch * total);
        deal(&stock, hands, seated);
    }
    return batches * total;
}

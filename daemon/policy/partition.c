#include "daemon/policy/partition.h"

#include <limits.h>

#include "common/rules/formula.h"

/* The cores that nobody has yet: domain d has cores[next[d]] up to cores[end[d]]. */
struct remaining {
    unsigned domains;
    const uint16_t *cores;
    uint16_t next[MAX_DOMAINS], end[MAX_DOMAINS];
};

/* One recipient's cores while they are being chosen. */
struct portion {
    struct recipient *recipient;
    uint16_t *cores;
    uint16_t size; /* how many cores it will have */
    uint16_t due;  /* how many of those it gets at the present distance */
};

/* A domain at that distance which still has cores, or -1. */
static int domain_at(const struct remaining *remaining, const uint16_t *next, const struct portion *portion,
                     unsigned distance)
{
    for (unsigned domain = 0; domain < remaining->domains; domain++)
        if (next[domain] < remaining->end[domain] && portion->recipient->distance[domain] == distance)
            return (int)domain;
    return -1;
}

/* The shortest distance at which anyone can still be served, or UINT_MAX. */
static unsigned shortest_distance(const struct remaining *remaining, const struct portion *portions,
                                  unsigned count)
{
    unsigned nearest = UINT_MAX;
    for (const struct portion *portion = portions; portion < portions + count && nearest; portion++)
        for (unsigned domain = 0;
             domain < remaining->domains && portion->recipient->home.count < portion->size; domain++)
            if (remaining->next[domain] < remaining->end[domain])
                nearest = smaller(nearest, portion->recipient->distance[domain]);
    return nearest;
}

/* Counts turn by turn, so that scarce near cores are shared evenly. Then gives them out in runs, so that a
 * home's cores are neighbours and share caches. */
static void assign_at_distance(struct remaining *remaining, struct portion *portions, unsigned count,
                               unsigned distance)
{
    uint16_t next_uncounted[MAX_DOMAINS];
    memcpy(next_uncounted, remaining->next, remaining->domains * sizeof *next_uncounted);
    for (bool progress = true; progress;) {
        progress = false;
        for (struct portion *portion = portions; portion < portions + count; portion++) {
            bool wants = portion->recipient->home.count + portion->due < portion->size;
            int domain = wants ? domain_at(remaining, next_uncounted, portion, distance) : -1;
            if (domain >= 0) {
                next_uncounted[domain]++;
                portion->due++;
                progress = true;
            }
        }
    }
    for (struct portion *portion = portions; portion < portions + count; portion++) {
        for (int domain;
             portion->due && (domain = domain_at(remaining, remaining->next, portion, distance)) >= 0;
             portion->due--)
            portion->cores[portion->recipient->home.count++] = remaining->cores[remaining->next[domain]++];
        portion->due = 0;
    }
}

static bool prefers_some_domain(const struct remaining *remaining, const struct portion *portion)
{
    return remaining->domains > 1 && memcmp(portion->recipient->distance, portion->recipient->distance + 1,
                                            remaining->domains - 1) != 0;
}

static void assign_nearest_first(struct remaining *remaining, struct portion *portions, unsigned count)
{
    for (unsigned distance; (distance = shortest_distance(remaining, portions, count)) != UINT_MAX;)
        assign_at_distance(remaining, portions, count, distance);
}

/* A recipient to which all cores are alike is served last, or it would take the ones that are local to
 * another.
 */
static void assign(struct remaining *remaining, struct portion *portions, unsigned count)
{
    unsigned with_preference = 0;
    for (unsigned i = 0; i < count; i++) {
        if (prefers_some_domain(remaining, &portions[i])) {
            struct portion displaced = portions[with_preference];
            portions[with_preference++] = portions[i];
            portions[i] = displaced;
        }
    }
    assign_nearest_first(remaining, portions, with_preference);
    assign_nearest_first(remaining, portions + with_preference, count - with_preference);
}

/* Everyone gets one core, and the rest go by weight. */
static void set_sizes(struct portion *portions, unsigned count, unsigned cores, uint16_t *storage)
{
    uint64_t total = 0, passed = 0;
    for (unsigned i = 0; i < count; i++)
        total += portions[i].recipient->weight - 1;
    unsigned given = 0;
    for (unsigned i = 0; i < count; i++) {
        passed += total ? portions[i].recipient->weight - 1 : 1;
        unsigned end = i + 1 + passed * (cores - count) / (total ? total : count);
        portions[i].size = end - given;
        portions[i].cores = storage + given;
        portions[i].recipient->home = (struct core_list){portions[i].cores, 0};
        given = end;
    }
}

unsigned partition(const struct node *node, const struct cpuset *allowed, struct recipient *recipients,
                   unsigned count, uint16_t *storage)
{
    uint16_t cores[MAX_CPUS];
    struct remaining all = {.domains = node->domain_count, .cores = cores};
    unsigned total = 0;
    for (unsigned index = 0; index < node->domain_count; index++) {
        const struct domain *domain = &node->domains[index];
        all.next[index] = total;
        for (unsigned core = domain->first_core; core < domain->first_core + domain->core_count; core++)
            if (core_cpus_within(&node->cores[core], allowed))
                cores[total++] = core;
        all.end[index] = total;
    }
    for (unsigned i = 0; i < count; i++)
        recipients[i].home = (struct core_list){};

    /* Where cores are too few, give them all again to each of several batches. A batch takes every nth
     * recipient, so that it spans the devices. */
    unsigned batches = total ? (count + total - 1) / total : 0;
    for (unsigned batch = 0; batch < batches; batch++) {
        struct portion portions[MAX_CPUS];
        struct remaining remaining = all;
        unsigned in_batch = 0;
        for (unsigned i = batch; i < count; i += batches)
            portions[in_batch++] = (struct portion){.recipient = &recipients[i]};
        set_sizes(portions, in_batch, total, storage + batch * total);
        assign(&remaining, portions, in_batch);
    }
    return batches * total;
}

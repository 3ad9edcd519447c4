#include "daemon/policy/node.h"

#include "common/rules/formula.h"
#include "daemon/policy/partition.h"

void node_assign_homes(struct node *node)
{
    struct recipient recipients[MAX_DEVICES];
    unsigned count = at_least_one(node->device_count);
    for (unsigned i = 0; i < count; i++)
        recipients[i] = (struct recipient){.distance = node_distances(node, (int)i), .weight = 1};
    partition(node, nullptr, recipients, count, node->home_cores);
    for (unsigned i = 0; i < count; i++)
        node->homes[i] = recipients[i].home;
}

const uint8_t *node_distances(const struct node *node, int device)
{
    static const uint8_t equally_near[MAX_DOMAINS];
    return device >= 0 && (unsigned)device < node->device_count ? node->device_distance[device]
                                                                : equally_near;
}

unsigned node_count_cpus(const struct node *node, struct core_list list, const struct cpuset *allowed)
{
    unsigned cpus = 0;
    for (unsigned i = 0; i < list.count; i++)
        cpus += core_cpus_within(&node->cores[list.cores[i]], allowed);
    return cpus;
}

void node_add_cpus(const struct node *node, struct core_list list, const struct cpuset *allowed,
                   struct cpuset *set)
{
    for (unsigned i = 0; i < list.count; i++) {
        const struct core *core = &node->cores[list.cores[i]];
        for (unsigned k = 0; k < core->cpu_count; k++)
            if (!allowed || cpuset_has(allowed, core->cpus[k]))
                cpuset_add(set, core->cpus[k]);
    }
}

void node_order_domains(const struct node *node, const uint8_t *distance, uint16_t order[MAX_DOMAINS])
{
    for (unsigned domain = 0; domain < node->domain_count; domain++) {
        unsigned at = domain;
        for (; at && distance[order[at - 1]] > distance[domain]; at--)
            order[at] = order[at - 1];
        order[at] = domain;
    }
}

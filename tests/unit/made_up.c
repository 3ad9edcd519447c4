#include "tests/unit/made_up.h"

#include "common/rules/formula.h"

unsigned random_below(uint64_t *seed, unsigned bound)
{
    uint64_t mixed = *seed += UINT64_C(0x9e3779b97f4a7c15); /* SplitMix64 */
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return (mixed >> 32) * bound >> 32;
}

struct node *made_up_node(struct shape shape)
{
    static struct node node;
    memset(&node, 0, sizeof node);
    node.divisor = DEFAULT_DIVISOR;
    node.lending = true;
    node.domain_count = shape.domains;
    node.core_count = shape.domains * shape.cores_each;
    node.processors = node.core_count * shape.threads_each;
    node.device_count = shape.devices;
    for (unsigned cpu = 0; cpu < node.processors; cpu++) {
        struct core *core = &node.cores[cpu % node.core_count];
        core->cpus[core->cpu_count++] = cpu;
        core->domain = cpu % node.core_count / shape.cores_each;
        cpuset_add(&node.cpus, cpu);
    }
    for (unsigned from = 0; from < shape.domains; from++) {
        node.domains[from] = (struct domain){(int)from, from * shape.cores_each, shape.cores_each};
        for (unsigned to = 0; to < shape.domains; to++)
            node.domains[from].distance[to] = from == to ? 0 : from / 2 == to / 2 ? 2 : 11;
    }
    for (unsigned device = 0; device < shape.devices; device++)
        memcpy(node.device_distance[device], node.domains[device * shape.domains / shape.devices].distance,
               MAX_DOMAINS);
    node_assign_homes(&node);
    return &node;
}

void confine_claim(struct claim *claim, const struct cpuset *allowed, uint64_t key)
{
    claim->allowed = allowed;
    claim->allowed_key = key;
    claim->limits[claim->limit_count++] = (struct limit){key, cpuset_count(allowed), LIMIT_AFFINITY};
}

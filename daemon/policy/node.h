/* The node as the policy sees it. */
#pragma once

#include "common/rules/devices.h"
#include "common/sys/cpuset.h"

enum { MAX_CORE_CPUS = 8, MAX_DOMAINS = 256 };

struct core {
    uint16_t cpus[MAX_CORE_CPUS];
    uint16_t cpu_count;
    uint16_t domain;
};

/* The cores of one NUMA node that have the same devices near them. */
struct domain {
    int numa;
    unsigned first_core, core_count;
    uint8_t distance[MAX_DOMAINS]; /* to each domain; 0 to itself */
};

/* Indices of cores, nearest first. */
struct core_list {
    const uint16_t *cores;
    unsigned count;
};

struct node {
    unsigned divisor;
    bool divisor_for_all; /* the admin has set it, so it applies to members without a device too */
    bool lending;

    struct cpuset cpus; /* online and not reserved */
    unsigned processors, core_count, domain_count, device_count;
    struct core cores[MAX_CPUS]; /* domain by domain */
    struct domain domains[MAX_DOMAINS];
    struct device devices[MAX_DEVICES];
    int device_numa[MAX_DEVICES]; /* its one local NUMA node, or -1 */
    uint8_t device_distance[MAX_DEVICES][MAX_DOMAINS];

    /* Filled in by node_assign_homes(). Without accelerators, homes[0] is every core. */
    struct core_list homes[MAX_DEVICES];
    uint16_t home_cores[MAX_CPUS + MAX_DEVICES * 2];
};

/* Partitions the cores among the devices. */
void node_assign_homes(struct node *node);

/* How far each domain is from a device. Without one, all are equally near. */
const uint8_t *node_distances(const struct node *node, int device);

/* How many of a core's CPUs are in `allowed`, which may be null for all. */
static inline unsigned core_cpus_within(const struct core *core, const struct cpuset *allowed)
{
    unsigned count = allowed ? 0 : core->cpu_count;
    for (unsigned i = 0; allowed && i < core->cpu_count; i++)
        count += cpuset_has(allowed, core->cpus[i]);
    return count;
}

/* The same for several cores. */
unsigned node_count_cpus(const struct node *node, struct core_list list, const struct cpuset *allowed);

/* Adds those of the cores' CPUs that are in `allowed`. */
void node_add_cpus(const struct node *node, struct core_list list, const struct cpuset *allowed,
                   struct cpuset *set);

/* Writes the domains' indices, nearest first. */
void node_order_domains(const struct node *node, const uint8_t *distance, uint16_t order[MAX_DOMAINS]);

/* The node's accelerators: where they sit, and what processes call them. */
#pragma once

#include <hwloc.h>

#include "daemon/config.h"
#include "daemon/policy/node.h"

enum { NUMA_OF_LOCAL_CPUS = -2 };

/* Adds the devices in `topology`, or this machine's if that is null, and sets the CPUs that are local to each
 * where they are known. A device's NUMA node is left as NUMA_OF_LOCAL_CPUS, unless it has no such CPUs. False
 * if there are too many. */
bool discover_devices(struct node *node, struct cpuset *local, hwloc_topology_t topology,
                      const struct config *config);

/* Reads the UUIDs and minor numbers that this machine's drivers have and the node still lacks. That can wake
 * a card, so it waits until a request needs them. */
void discover_names(struct node *node);

/* The part of that for NVIDIA's cards, from a directory like /proc/driver/nvidia/gpus. */
void discover_nvidia_names(struct node *node, const char *directory);

/* Sets the place of each AMD card, from a directory like /sys/class/kfd/kfd/topology/nodes, which may be
 * null. */
void discover_amd_order(struct node *node, const char *kfd_directory);

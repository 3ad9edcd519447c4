/* NUMA nodes, by the kernel's numbers. */
#pragma once

#include "common/sys/cpuset.h"

enum { NO_NUMA_NODE = -1 };

/* Writes every CPU of the nodes that `cpus` lies on. Without NUMA, that is no CPU. */
void numa_enclose(const struct cpuset *cpus, struct cpuset *nodes_cpus);

/* Has the calling thread, and whatever it starts from now on, take memory from `node` while that has any.
 * NO_NUMA_NODE undoes it. A policy that anyone but this function has set stands. */
void numa_prefer(int node);

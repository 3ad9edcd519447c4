#include "common/sys/numa.h"

#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/* numactl and libnuma leave this flag out, so it tells allot's preference from the user's, also in a child.
 */
enum { OWN_POLICY = MPOL_PREFERRED | MPOL_F_STATIC_NODES, MAX_NODES = 1024 };

void numa_enclose(const struct cpuset *cpus, struct cpuset *nodes_cpus)
{
    struct cpuset nodes, its_cpus;
    *nodes_cpus = (struct cpuset){};
    if (cpuset_read_file(&nodes, "/sys/devices/system/node/has_cpu") < 0)
        return;
    CPUSET_FOREACH(node, &nodes) {
        char path[64];
        sprintf(path, "/sys/devices/system/node/node%d/cpulist", node);
        if (cpuset_read_file(&its_cpus, path) == 0 && cpuset_intersects(&its_cpus, cpus))
            cpuset_or(nodes_cpus, &its_cpus);
    }
}

/* Containers often refuse both calls. The kernel's default, the node that a thread runs on, then serves. */
void numa_prefer(int node)
{
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) < 0 ||
        (policy != MPOL_DEFAULT && policy != OWN_POLICY))
        return;
    struct cpuset nodes = {};
    if (node >= 0 && node < MAX_NODES) {
        cpuset_add(&nodes, node);
        if (syscall(SYS_set_mempolicy, OWN_POLICY, nodes.words, MAX_NODES + 1) == 0)
            return;
    }
    if (policy == OWN_POLICY)
        syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

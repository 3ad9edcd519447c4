/* The node, and what is needed to read processes on the machine that the daemon really runs on. The two
 * differ when the node comes from a topology file. */
#pragma once

#include "common/sys/cgroup.h"
#include "daemon/config.h"
#include "daemon/policy/policy.h"

struct machine {
    const char *config_path, *topology_path; /* either may be null */
    struct config config;
    struct node *node;
    struct cpuset online;
    struct cgroup_mounts mounts;
};

/* Reads the config file and then the node. On failure nothing changes. */
bool machine_load(struct machine *machine, char error[ERROR_SIZE]);

/* Reads the node again if CPUs have come or gone, and says whether it did. */
bool machine_follow_hotplug(struct machine *machine);

/* What holds a process back, whatever allot grants it. */
struct confinement {
    struct cpuset allowed; /* meaningful if `allowed_key` is not 0 */
    uint64_t allowed_key;
    bool own_cpuset; /* a cgroup keeps it off some CPUs */
    struct limit limits[MAX_QUOTAS + 2];
    unsigned limit_count;
};

/* False, and no limits, if the process has ended. */
bool machine_read_cgroups(const struct machine *machine, pid_t pid, struct cgroup_limits *cgroups);

/* Whether an affinity keeps a process off CPUs that its cgroups would allow. */
bool machine_affinity_confines(const struct machine *machine, const struct cgroup_limits *cgroups,
                               const struct cpuset *affinity);

/* An empty `affinity` is none. */
void machine_confine(const struct machine *machine, const struct cgroup_limits *cgroups,
                     const struct cpuset *affinity, struct confinement *confinement);

/* Which of the node's devices a request can see. */
void machine_resolve_devices(struct machine *machine, const struct request *request,
                             struct visibility *visibility);

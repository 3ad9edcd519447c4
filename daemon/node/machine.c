#include "daemon/node/machine.h"

#include <stdlib.h>

#include "common/sys/file.h"
#include "common/sys/text.h"
#include "daemon/log.h"
#include "daemon/node/discovery.h"
#include "daemon/node/topology.h"
#include "proto/request.h"

static bool load_node(struct machine *machine, const struct config *config, char *error)
{
    cpuset_online(&machine->online);
    struct node *node = topology_load(machine->topology_path, config, error);
    if (!node)
        return false;
    free(machine->node);
    machine->node = node;
    machine->config = *config;
    cgroup_find_mounts(&machine->mounts);
    return true;
}

bool machine_load(struct machine *machine, char error[ERROR_SIZE])
{
    struct config config;
    return config_load(&config, machine->config_path, error) && load_node(machine, &config, error);
}

bool machine_follow_hotplug(struct machine *machine)
{
    struct cpuset online;
    char error[ERROR_SIZE];
    if (machine->topology_path || cpuset_online(&online) < 0 || cpuset_equal(&online, &machine->online))
        return false;
    bool loaded = load_node(machine, &machine->config, error);
    if (loaded)
        log_line(LOG_INFO, "CPUs came or went: %u processors now", machine->node->processors);
    else
        log_line(LOG_WARNING, "CPUs came or went, but %s", error);
    return loaded;
}

bool machine_read_cgroups(const struct machine *machine, pid_t pid, struct cgroup_limits *cgroups)
{
    char membership[8192];
    ssize_t length = file_read(membership, sizeof membership, "/proc/%d/cgroup", pid);
    cgroup_read_limits(cgroups, &machine->mounts, membership);
    cpuset_and(&cgroups->cpus, &machine->online);
    if (cpuset_equal(&cgroups->cpus, &machine->online))
        cgroups->cpus = (struct cpuset){};
    return length > 0;
}

bool machine_affinity_confines(const struct machine *machine, const struct cgroup_limits *cgroups,
                               const struct cpuset *affinity)
{
    const struct cpuset *widest = cpuset_count(&cgroups->cpus) ? &cgroups->cpus : &machine->online;
    if (!cpuset_count(affinity))
        return false;
    return machine->topology_path ? !cpuset_equal(affinity, widest) : !cpuset_contains(affinity, widest);
}

static void add_cpu_limit(const struct machine *machine, struct confinement *confinement,
                          const struct cpuset *cpus, enum limit_kind kind)
{
    struct cpuset usable = *cpus;
    cpuset_and(&usable, &machine->node->cpus);
    /* A process that is kept on reserved CPUs has nowhere else to go. */
    confinement->allowed = cpuset_count(&usable) ? usable : *cpus;
    uint64_t key = 0;
    CPUSET_FOREACH(cpu, &confinement->allowed)
        key = text_hash(key, &cpu, sizeof cpu);
    if ((key | 1) != confinement->allowed_key)
        confinement->limits[confinement->limit_count++] =
            (struct limit){key | 1, cpuset_count(&confinement->allowed), kind};
    confinement->allowed_key = key | 1;
}

void machine_confine(const struct machine *machine, const struct cgroup_limits *cgroups,
                     const struct cpuset *affinity, struct confinement *confinement)
{
    memset(confinement, 0, sizeof *confinement); /* padding too: confinements are compared as bytes */
    confinement->own_cpuset = cpuset_count(&cgroups->cpus) > 0;
    if (confinement->own_cpuset)
        add_cpu_limit(machine, confinement, &cgroups->cpus, LIMIT_CPUSET);
    struct cpuset cpus = *affinity;
    if (confinement->own_cpuset)
        cpuset_and(&cpus, &cgroups->cpus);
    if (!machine->topology_path)
        cpuset_and(&cpus, &machine->online);
    /* The kernel drops an affinity that a cpuset or hot-unplug has left empty. */
    if (cpuset_count(&cpus))
        add_cpu_limit(machine, confinement, &cpus, LIMIT_AFFINITY);
    for (const struct cgroup_quota *quota = cgroups->quotas; quota < cgroups->quotas + cgroups->quota_count;
         quota++)
        confinement->limits[confinement->limit_count++] =
            (struct limit){text_hash(0, cgroups->quota_directory, quota->directory_length),
                           quota->millicpus / 1000, LIMIT_QUOTA};
}

static bool opens_all_real_devices(const struct request *request)
{
    struct request own = EMPTY_REQUEST;
    visible_gather_device_nodes(&own);
    size_t length = own.device_nodes.length;
    bool same = own.lists_device_nodes && length == request->device_nodes.length &&
                (!length || memcmp(own.device_nodes.text, request->device_nodes.text, length) == 0);
    request_clear(&own);
    return same;
}

void machine_resolve_devices(struct machine *machine, const struct request *request,
                             struct visibility *visibility)
{
    struct request on_node = *request;
    /* A client that can open all of the real machine's devices can open all of the file's. */
    if (machine->topology_path && request->lists_device_nodes && opens_all_real_devices(request))
        on_node.lists_device_nodes = false;
    else if (!machine->topology_path && visible_needs_names(request, machine->node->device_count))
        discover_names(machine->node);
    visible_resolve(visibility, machine->node->devices, machine->node->device_count, &on_node);
}

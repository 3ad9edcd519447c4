/* A budget without a ledger. It cannot know of other jobs, so it assumes that every device has one. */
#include <argz.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/membership/join.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/cgroup.h"
#include "common/sys/file.h"

/* A container that hides the PCI bus and shows one device is most often one eighth of a node. */
enum { ASSUMED_DEVICES = 8 };

struct view {
    unsigned devices; /* the node's */
    unsigned seen, given;
    bool scheduled;
};

static struct view view_devices(const struct request *request)
{
    struct device *devices = malloc(MAX_DEVICES * sizeof *devices);
    int count = devices ? devices_scan(devices, PCI_DIRECTORY, nullptr, 0) : -1;
    struct view view = {};
    if (count > 0) {
        struct visibility visibility;
        visible_resolve(&visibility, devices, smaller(count, MAX_DEVICES), request);
        view =
            (struct view){count, visibility.seen.count,
                          larger(visibility.given.count, visibility.scheduled_count), visibility.scheduled};
    } else if (count < 0) {
        unsigned listed = visible_listed(request),
                 nodes = argz_count(request->device_nodes.text, request->device_nodes.length);
        view.seen = listed ? listed : nodes;
        view.devices = larger(view.seen == 1 ? ASSUMED_DEVICES : view.seen, nodes);
    }
    free(devices);
    return view;
}

static unsigned quota(void)
{
    struct cgroup_mounts mounts;
    struct cgroup_limits *limits = calloc(1, sizeof *limits); /* the caller's stack may be small */
    char *membership = file_load(nullptr, "/proc/self/cgroup");
    cgroup_find_mounts(&mounts);
    if (membership && limits)
        cgroup_read_limits(limits, &mounts, membership);
    unsigned cpus =
        limits && limits->quota_count ? limits->quotas[limits->quota_count - 1].millicpus / 1000 : MAX_CPUS;
    free(membership);
    free(limits);
    return cpus;
}

static unsigned affinity_count(const struct cpuset *affinity)
{
    return cpuset_count(affinity) ? cpuset_count(affinity) : MAX_CPUS;
}

static unsigned count_cores(const struct cpuset *cpus)
{
    struct cpuset counted = {}, siblings;
    unsigned cores = 0;
    CPUSET_FOREACH(cpu, cpus) {
        char path[96];
        if (cpuset_has(&counted, cpu))
            continue;
        cores++;
        sprintf(path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        if (cpuset_read_file(&siblings, path) == 0)
            cpuset_or(&counted, &siblings);
    }
    return cores;
}

void join_fallback(const struct request *request, struct admission *admission)
{
    struct identity identity;
    identity_read(&identity, request);
    struct view view = view_devices(request);
    struct cpuset node = request->affinity;
    cpuset_online(&node);
    const struct cpuset *own_cpus = cpuset_count(&request->affinity) ? &request->affinity : &node;
    unsigned online = at_least_one(cpuset_count(&node)), processors = online, devices = view.devices;
    if (identity.slurm_cpus && !cpuset_contains(own_cpus, &node) && (view.scheduled || !devices)) {
        processors = smaller(identity.slurm_cpus, online);
        devices = view.given;
    }

    unsigned started = request->ranks;
    if (view.seen && request->rank_per_device)
        started = view.seen;
    unsigned ranks = at_least_one(started) * at_least_one(identity.ranks);
    /* Where its ranks are unknown, there may be one for each device that it sees. */
    if (!started && identity.rank < 0 && (request->script || request->guessed))
        ranks = at_least_one(view.seen);
    bool device_each = identity.ranks && !identity.shares_devices;
    unsigned spread = view.seen ? view.seen : at_least_one(devices);
    unsigned per_device = device_each && devices ? at_least_one(started) : (ranks + spread - 1) / spread;

    unsigned cpus = affinity_count(&request->affinity);
    bool cpus_each = identity.ranks && cpus < affinity_count(&request->launcher.affinity);
    unsigned share = formula(processors, devices, DEFAULT_DIVISOR, 1, per_device);
    /* Without a device it gets a thread for each core of its part. */
    if (!view.seen) {
        cpus = count_cores(own_cpus);
        share = formula(processors * cpus / at_least_one(cpuset_count(own_cpus)), devices, 1, 1, per_device);
    }
    unsigned confined = smaller(cpus / (cpus_each ? at_least_one(started) : ranks), quota() / ranks);
    unsigned budget = smaller(share, at_least_one(confined));

    bool unknown_ranks = !view.devices && ranks == 1 && !started && request->script;
    unsigned own = identity.pin ? identity.pin : smaller(identity.ceiling, MAX_THREADS);
    admission->threads = own ? own : unknown_ranks ? 0 : budget;
    admission->available = budget;
    admission->processors = smaller(online, MAX_CPUS);
}

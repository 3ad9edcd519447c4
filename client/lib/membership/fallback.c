/* A budget without a ledger. It cannot know of other jobs, so it assumes that every device has one. */
#include <stdlib.h>
#include <unistd.h>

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

static struct view view_devices(const json_t *request)
{
    struct device *devices = malloc(MAX_DEVICES * sizeof *devices);
    int count = devices ? devices_scan(devices, PCI_DIRECTORY, NULL, 0) : -1;
    struct view view = {0};
    if (count > 0) {
        struct visibility visibility;
        visible_resolve(&visibility, devices, smaller(count, MAX_DEVICES), request);
        view = (struct view){count, visibility.seen.count, visibility.given.count, visibility.scheduled};
    } else if (count < 0) {
        unsigned listed = visible_listed(request),
                 nodes = json_array_size(json_object_get(request, "device_nodes"));
        view.seen = listed ? listed : nodes;
        view.devices = larger(view.seen == 1 ? ASSUMED_DEVICES : view.seen, nodes);
    }
    free(devices);
    return view;
}

static unsigned quota(void)
{
    struct cgroup_mounts mounts;
    struct cgroup_limits limits = {0};
    char *membership = file_load(NULL, "/proc/self/cgroup");
    cgroup_find_mounts(&mounts);
    if (membership)
        cgroup_read_limits(&limits, &mounts, membership);
    free(membership);
    return limits.quota_count ? limits.quotas[limits.quota_count - 1].millicpus / 1000 : MAX_CPUS;
}

static unsigned affinity_count(const json_t *facts)
{
    struct cpuset affinity;
    const char *text = json_string_value(json_object_get(facts, "affinity"));
    return text && cpuset_parse(&affinity, text) == 0 ? cpuset_count(&affinity) : MAX_CPUS;
}

void join_fallback(const json_t *request, struct admission *admission)
{
    struct identity identity;
    identity_read(&identity, request);
    struct view view = view_devices(request);
    unsigned online = at_least_one(sysconf(_SC_NPROCESSORS_ONLN)), processors = online,
             devices = view.devices;
    if (identity.slurm_cpus && (view.scheduled || !devices)) {
        processors = smaller(identity.slurm_cpus, online);
        devices = view.given;
    }

    unsigned started = json_integer_value(json_object_get(request, "ranks"));
    if (view.seen && json_is_true(json_object_get(request, "rank_per_device")))
        started = view.seen;
    unsigned ranks = at_least_one(started) * at_least_one(identity.ranks);
    const char *single = visible_single_variable(request);
    bool device_each = identity.ranks && single && !identity_inherits(request, single);
    unsigned spread = view.seen ? view.seen : at_least_one(devices);
    unsigned per_device = device_each && devices ? at_least_one(started) : (ranks + spread - 1) / spread;

    unsigned cpus = affinity_count(request);
    bool cpus_each = identity.ranks && cpus < affinity_count(json_object_get(request, "launcher"));
    unsigned confined = smaller(cpus / (cpus_each ? at_least_one(started) : ranks), quota() / ranks);
    unsigned budget =
        smaller(formula(processors, devices, DEFAULT_DIVISOR, 1, per_device), at_least_one(confined));

    bool unknown_ranks =
        !view.devices && ranks == 1 && !started && json_is_true(json_object_get(request, "script"));
    unsigned own = identity.pin ? identity.pin : smaller(identity.ceiling, MAX_THREADS);
    admission->threads = own ? own : unknown_ranks ? 0 : budget;
    admission->available = budget;
    admission->processors = smaller(online, MAX_CPUS);
}

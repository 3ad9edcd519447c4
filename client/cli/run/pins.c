#include "client/cli/run/pins.h"

#include <stdlib.h>

#include "common/rules/affinity.h"
#include "common/sys/cgroup.h"
#include "common/sys/file.h"
#include "common/sys/numa.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

enum origin { NOT_OF_POOL, POOL_WORKER, STARTED_BY_TASK };

/* A worker's name ends in its own id, as its PID namespace numbers it. Under liballot 0.1 it has none. */
static enum origin origin_of(pid_t thread)
{
    char name[32];
    struct process_status status;
    file_read(name, sizeof name, "/proc/%d/task/%d/comm", thread, thread);
    if (!text_starts_with(name, "allot-w:"))
        return strcmp(name, "allot-worker\n") == 0 ? POOL_WORKER : NOT_OF_POOL;
    long id = text_number(name + strlen("allot-w:"), INT32_MAX);
    return id == thread ||
                   (process_read_status(thread, &status) == 0 && status.pids[status.namespaces - 1] == id)
               ? POOL_WORKER
               : STARTED_BY_TASK;
}

bool is_pool_worker(pid_t thread)
{
    return origin_of(thread) == POOL_WORKER;
}

static void read_widest(pid_t pid, struct cpuset *widest)
{
    static struct cgroup_mounts mounts;
    static bool has_mounts;
    if (!has_mounts)
        cgroup_find_mounts(&mounts);
    has_mounts = true;
    struct cgroup_limits limits;
    char *membership = file_load(nullptr, "/proc/%d/cgroup", pid);
    cgroup_read_limits(&limits, &mounts, membership ? membership : "");
    free(membership);
    cpuset_online(widest);
    if (cpuset_intersects(&limits.cpus, widest))
        cpuset_and(widest, &limits.cpus);
}

/* Whether `mask` is what is left of `whole` within `bounds`. */
static bool is_cut_of(const struct cpuset *mask, const struct cpuset *whole, const struct cpuset *bounds)
{
    struct cpuset cut = *whole;
    cpuset_and(&cut, bounds);
    return cpuset_equal(mask, &cut);
}

static bool is_evidence(const struct evidence *evidence, const struct given *given)
{
    return given != evidence->ungiven && (!evidence->member || given->member == evidence->member);
}

/* Whether `mask` is what is left within `bounds` of a mask that is no pin. */
static bool derives_from_allots(const struct evidence *evidence, const struct cpuset *mask,
                                const struct cpuset *bounds)
{
    FOREACH_GIVEN(given, evidence->history)
    if (is_evidence(evidence, given) && is_cut_of(mask, &given->mask, bounds))
        return true;
    return cpuset_equal(mask, bounds) || is_cut_of(mask, evidence->affinity, bounds);
}

/* A worker runs on its member's mask plus loans that the helper never sees, and hands that down. */
static bool comes_from_pool(const struct evidence *evidence, pid_t thread, const struct cpuset *mask)
{
    FOREACH_GIVEN(given, evidence->history)
    if (is_evidence(evidence, given) && cpuset_contains(mask, &given->mask))
        return origin_of(thread) != NOT_OF_POOL;
    return false;
}

static enum pin_kind classify(struct evidence *evidence, pid_t pid, pid_t thread, const struct cpuset *mask,
                              struct cpuset *nodes)
{
    /* The kernel trims a mask to the cpuset, when it is set and whenever the cpuset changes. */
    if (!cpuset_count(&evidence->widest))
        read_widest(pid, &evidence->widest);
    if (derives_from_allots(evidence, mask, &evidence->widest) || comes_from_pool(evidence, thread, mask))
        return PIN_NONE;
    numa_enclose(mask, nodes);
    struct cpuset bounds = *nodes;
    cpuset_and(&bounds, &evidence->widest);
    if (derives_from_allots(evidence, mask, &bounds))
        return PIN_NODES;
    return openmp_may_have_pinned(pid) ? PIN_OPENMP : PIN_EXACT;
}

static void forget_ended(struct pins *pins)
{
    struct cpuset mask;
    for (unsigned i = pins->count; i--;)
        if (cpuset_get_affinity(pins->pins[i].thread, &mask) < 0)
            pins->pins[i] = pins->pins[--pins->count];
}

static struct pin *remember(struct pins *pins, const struct pin *pin)
{
    if (pins->count == pins->capacity) {
        forget_ended(pins);
        pins->capacity = 2 * pins->count + 8;
        pins->pins = reallocarray(pins->pins, pins->capacity, sizeof *pin);
        if (!pins->pins)
            _Exit(EXIT_FAILURE);
    }
    pins->pins[pins->count] = *pin;
    return &pins->pins[pins->count++];
}

struct pin *pins_judge(struct pins *pins, struct evidence *evidence, pid_t pid, const struct mark *mark,
                       pid_t thread, const struct cpuset *mask)
{
    uint32_t hash = mark_hash(mask);
    for (unsigned i = pins->count; i--;) {
        if (pins->pins[i].thread != thread)
            continue;
        if (pins->pins[i].mask == hash)
            return &pins->pins[i];
        pins->pins[i] = pins->pins[--pins->count];
    }
    /* A member that has just moved itself has written its mark before its mask. */
    struct mark latest;
    if (hash == mark->mask || (mark_read(pid, &latest) && hash == latest.mask))
        return nullptr;
    struct pin pin = {thread, .mask = hash};
    pin.kind = classify(evidence, pid, thread, mask, &pin.nodes);
    return pin.kind == PIN_NONE ? nullptr : remember(pins, &pin);
}

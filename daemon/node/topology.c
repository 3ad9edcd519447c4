#include "daemon/node/topology.h"

#include <errno.h>
#include <hwloc.h>
#include <stdio.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/file.h"
#include "daemon/log.h"
#include "daemon/memory.h"
#include "daemon/node/discovery.h"

/* Before 2.5, hwloc may move this thread while it surveys the CPUs, and moves it back. */
#if HWLOC_API_VERSION < 0x20500
#define HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING 0
#endif

/* Where firmware gives no distances. They are on its scale, less the 10 that means "local". */
enum { SAME_NUMA = 1, SAME_PACKAGE = 2, OTHER_PACKAGE = 11 };

struct found_core {
    struct core core;
    hwloc_obj_t object, numa;
    bool near[MAX_DEVICES]; /* whether each device is local to it */
    unsigned domain, kind;
    float place;
};

static hwloc_obj_t numa_of(hwloc_topology_t topology, hwloc_obj_t object)
{
    hwloc_obj_t best = nullptr;
    for (hwloc_obj_t numa = nullptr; (numa = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, numa));)
        if (hwloc_bitmap_intersects(numa->cpuset, object->cpuset) &&
            (!best || hwloc_bitmap_weight(numa->cpuset) < hwloc_bitmap_weight(best->cpuset)))
            best = numa;
    return best ? best : hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, 0);
}

/* hwloc also tells apart cores that differ only a little in frequency, which is not worth a scattered home.
 */
static unsigned kind_of(hwloc_topology_t topology, hwloc_obj_t object)
{
    struct hwloc_info_s *infos;
    unsigned count = 0;
    int kind = hwloc_cpukinds_get_by_cpuset(topology, object->cpuset, 0);
    if (kind >= 0)
        hwloc_cpukinds_get_info(topology, kind, nullptr, nullptr, &count, &infos, 0);
    for (unsigned i = 0; i < count; i++)
        if (strcmp(infos[i].name, "CoreType") == 0)
            return strcmp(infos[i].value, "IntelAtom") == 0;
    return 0;
}

static unsigned find_cores(hwloc_topology_t topology, const struct config *config, struct found_core *found)
{
    unsigned count = 0;
    for (hwloc_obj_t cpu = nullptr; (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu));) {
        if (cpu->os_index >= MAX_CPUS || cpuset_has(&config->reserved, cpu->os_index))
            continue;
        hwloc_obj_t object = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
        object = object ? object : cpu;
        if (!count || found[count - 1].object != object || found[count - 1].core.cpu_count == MAX_CORE_CPUS)
            found[count++] = (struct found_core){
                .object = object, .numa = numa_of(topology, object), .kind = kind_of(topology, object)};
        struct core *core = &found[count - 1].core;
        core->cpus[core->cpu_count++] = cpu->os_index;
    }
    return count;
}

/* Firmware may tie a device to part of a NUMA node, such as the cores behind one cache. */
static void find_domains(struct found_core *found, unsigned count, const struct cpuset *local,
                         unsigned devices)
{
    for (unsigned i = 0; i < count; i++) {
        for (unsigned device = 0; device < devices; device++)
            found[i].near[device] = core_cpus_within(&found[i].core, &local[device]) > 0;
        unsigned like = 0;
        while (found[like].numa != found[i].numa || memcmp(found[like].near, found[i].near, devices) != 0)
            like++;
        found[i].domain = found[i].numa->logical_index * MAX_CPUS + like;
    }
}

static int by_domain_and_place(const void *a, const void *b)
{
    const struct found_core *first = a, *second = b;
    if (first->domain != second->domain)
        return first->domain > second->domain ? 1 : -1;
    if (first->place != second->place)
        return first->place > second->place ? 1 : -1;
    return (int)first->kind - (int)second->kind;
}

/* Homes are runs of this order. Spreading each kind of core evenly through it gives all ranks the same mix,
 * and a job is as slow as its slowest rank. */
static void order_cores(struct found_core *found, unsigned count)
{
    unsigned total[2] = {}, passed[2] = {};
    for (unsigned i = 0; i < count; i++)
        total[found[i].kind]++;
    for (unsigned i = 0; i < count; i++)
        found[i].place = (float)passed[found[i].kind]++ / (float)total[found[i].kind];
    qsort(found, count, sizeof *found, by_domain_and_place);
}

static uint8_t distance_between(hwloc_topology_t topology, struct hwloc_distances_s *matrix,
                                const struct found_core *from, const struct found_core *to)
{
    hwloc_uint64_t there, back;
    if (from->numa == to->numa)
        return from == to ? 0 : SAME_NUMA;
    if (matrix && hwloc_distances_obj_pair_values(matrix, from->numa, to->numa, &there, &back) == 0)
        return larger(smaller(excess(there, 10), UINT8_MAX), SAME_PACKAGE);
    return hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, from->object) ==
                   hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, to->object)
               ? SAME_PACKAGE
               : OTHER_PACKAGE;
}

static void add_cores(struct node *node, hwloc_topology_t topology, const struct found_core *found,
                      unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        if ((!i || found[i].domain != found[i - 1].domain) && node->domain_count < MAX_DOMAINS)
            node->domains[node->domain_count++] =
                (struct domain){.numa = (int)found[i].numa->os_index, .first_core = i};
        node->domains[node->domain_count - 1].core_count++;
        node->cores[i] = found[i].core;
        node->cores[i].domain = node->domain_count - 1;
        node_add_cpus(node, (struct core_list){&(uint16_t){i}, 1}, nullptr, &node->cpus);
    }
    node->core_count = count;
    node->processors = cpuset_count(&node->cpus);

    struct hwloc_distances_s *matrix = nullptr;
    unsigned matrices = 1;
    hwloc_distances_get_by_type(topology, HWLOC_OBJ_NUMANODE, &matrices, &matrix,
                                HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
    for (struct domain *from = node->domains; from < node->domains + node->domain_count; from++)
        for (unsigned to = 0; to < node->domain_count; to++)
            from->distance[to] = distance_between(topology, matrix, &found[from->first_core],
                                                  &found[node->domains[to].first_core]);
    if (matrix)
        hwloc_distances_release(topology, matrix);
}

/* A device is as far from a domain as the nearest of its local domains is. With none, all are equally near.
 */
static void place_device(struct node *node, unsigned device, const struct found_core *found)
{
    uint8_t *distance = node->device_distance[device];
    bool first = true;
    for (const struct domain *domain = node->domains; domain < node->domains + node->domain_count; domain++) {
        if (!found[domain->first_core].near[device])
            continue;
        for (unsigned to = 0; to < node->domain_count; to++)
            distance[to] = first ? domain->distance[to] : smaller(distance[to], domain->distance[to]);
        first = false;
    }
}

/* The one NUMA node of the CPUs that are local to a device, or -1. Reserved CPUs count here: they do not move
 * a device. */
static int numa_of_device(hwloc_topology_t topology, const struct cpuset *local)
{
    hwloc_obj_t found = nullptr;
    for (hwloc_obj_t cpu = nullptr; (cpu = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu));) {
        if (cpu->os_index >= MAX_CPUS || !cpuset_has(local, cpu->os_index))
            continue;
        hwloc_obj_t numa = numa_of(topology, cpu);
        if (found && numa != found)
            return -1;
        found = numa;
    }
    return found ? (int)found->os_index : -1;
}

/* hwloc does not say why it refuses a file, and a newer format is the one cause that is not damage. */
static void explain_refusal(const char *xml, char *error)
{
    char head[8192];
    file_read(head, sizeof head, "%s", xml);
    const char *tag = strstr(head, "<topology"), *version = tag ? strstr(tag, "version=") : nullptr;
    long major = version ? strtol(version + strlen("version=") + 1, nullptr, 10) : 0;
    if (major > HWLOC_VERSION_MAJOR)
        snprintf(error, ERROR_SIZE,
                 "%s is in the format of hwloc %ld.0, which hwloc " HWLOC_VERSION
                 " cannot read; write one with the `lstopo FILE.xml` of hwloc %d",
                 xml, major, HWLOC_VERSION_MAJOR);
    else
        snprintf(error, ERROR_SIZE,
                 "%s is not a topology that hwloc can read; write one with `lstopo FILE.xml`", xml);
}

/* This is no error: one file may serve nodes of several sizes, and a CPU may be offline for a while. */
static void warn_of_missing_cpus(hwloc_topology_t topology, const struct cpuset *reserved)
{
    struct cpuset missing = {};
    char text[CPUSET_TEXT_SIZE];
    CPUSET_FOREACH(cpu, reserved)
        if (!hwloc_bitmap_isset(hwloc_topology_get_topology_cpuset(topology), cpu))
            cpuset_add(&missing, cpu);
    if (cpuset_count(&missing))
        log_line(LOG_WARNING, "the setting `reserved` names CPUs that this node lacks or has offline: %s",
                 cpuset_format(&missing, text));
}

static bool read_topology(hwloc_topology_t topology, const char *xml, char *error)
{
    /* The node is the whole machine, whatever this process's own cpuset. */
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                           HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    /* hwloc's own PCI discovery reads config space, which wakes cards, so it is used for files only. */
    if (xml)
        hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (xml && access(xml, R_OK) < 0)
        snprintf(error, ERROR_SIZE, "%s: %s", xml, strerror(errno));
    else if (xml && (hwloc_topology_set_xml(topology, xml) < 0 || hwloc_topology_load(topology) < 0))
        explain_refusal(xml, error);
    else if (!xml && hwloc_topology_load(topology) < 0)
        snprintf(error, ERROR_SIZE, "cannot read this machine's topology: %s", strerror(errno));
    else if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU) <= 0)
        snprintf(error, ERROR_SIZE, "%s lists no cores or CPUs; write a whole one with `lstopo FILE.xml`",
                 xml);
    else if (hwloc_bitmap_last(hwloc_topology_get_topology_cpuset(topology)) >= MAX_CPUS ||
             hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU) > MAX_CPUS)
        snprintf(error, ERROR_SIZE, "the node has more than %d CPUs, which is allot's limit", MAX_CPUS);
    else
        return true;
    return false;
}

static bool fill(struct node *node, hwloc_topology_t topology, bool live, const struct config *config,
                 char *error)
{
    struct found_core *found = NEW(struct found_core, hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU));
    struct cpuset *local = NEW(struct cpuset, MAX_DEVICES);
    unsigned count = find_cores(topology, config, found);
    bool filled = count && discover_devices(node, local, live ? nullptr : topology, config);
    if (filled) {
        find_domains(found, count, local, node->device_count);
        order_cores(found, count);
        add_cores(node, topology, found, count);
        for (unsigned device = 0; device < node->device_count; device++) {
            place_device(node, device, found);
            if (node->device_numa[device] == NUMA_OF_LOCAL_CPUS)
                node->device_numa[device] = numa_of_device(topology, &local[device]);
        }
    } else if (count) {
        snprintf(error, ERROR_SIZE, "the node has more than %d devices, which is allot's limit", MAX_DEVICES);
    } else {
        snprintf(error, ERROR_SIZE, "the setting `reserved` leaves no CPU for jobs");
    }
    free(local);
    free(found);
    return filled;
}

struct node *topology_load(const char *xml, const struct config *config, char error[ERROR_SIZE])
{
    hwloc_topology_t topology;
    /* Its plugins load vendor libraries. A file needs one of them, the full XML parser. */
    if (!xml)
        setenv("HWLOC_PLUGINS_PATH", "", true);
    setenv("HWLOC_HIDE_ERRORS", "2", false);
    if (hwloc_topology_init(&topology) < 0)
        abort();
    struct node *node = NEW(struct node, 1);
    node->divisor = config->divisor;
    node->divisor_for_all = config->divisor_set;
    node->lending = config->lending;
    if (read_topology(topology, xml, error) && fill(node, topology, !xml, config, error)) {
        node_assign_homes(node);
        warn_of_missing_cpus(topology, &config->reserved);
    } else {
        free(node);
        node = nullptr;
    }
    hwloc_topology_destroy(topology);
    return node;
}

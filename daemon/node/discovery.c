#include "daemon/node/discovery.h"

#include <errno.h>
#include <glob.h>
#include <hwloc/glibc-sched.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/file.h"
#include "common/sys/text.h"
#include "daemon/memory.h"

static void read_names_from_file(struct device *device, hwloc_obj_t function)
{
    const char *prefix = vendors[device->vendor].node_prefix;
    for (hwloc_obj_t child = function->io_first_child; child; child = child->next_sibling) {
        const char *nvidia = hwloc_obj_get_info_by_name(child, "NVIDIAUUID");
        const char *amd = hwloc_obj_get_info_by_name(child, "AMDUUID");
        if (nvidia || amd)
            snprintf(device->id, sizeof device->id, nvidia ? "%s" : "GPU-%s", nvidia ? nvidia : amd);
        if (*prefix && child->name && text_starts_with(child->name, prefix))
            text_copy_inert(device->node, sizeof device->node, child->name);
    }
}

static unsigned discover_in_file(struct node *node, struct cpuset *local, hwloc_topology_t topology,
                                 const struct config *config)
{
    size_t count = 0;
    struct pci_function *functions =
        NEW(struct pci_function, hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PCI_DEVICE));
    for (hwloc_obj_t object = nullptr; (object = hwloc_get_next_pcidev(topology, object)); count++) {
        const struct hwloc_pcidev_attr_s *pci = &object->attr->pcidev;
        functions[count] =
            (struct pci_function){.vendor = pci->vendor_id, .model = pci->device_id, .class = pci->class_id};
        sprintf(functions[count].address, "%04x:%02x:%02x.%x", pci->domain, pci->bus, pci->dev, pci->func);
    }
    unsigned found =
        devices_select(node->devices, functions, count, config->further_ids, config->further_count);
    free(functions);

    for (unsigned i = 0; i < smaller(found, MAX_DEVICES); i++) {
        hwloc_obj_t function = hwloc_get_pcidev_by_busidstring(topology, node->devices[i].pci.address);
        if (!function)
            continue;
        hwloc_obj_t near = hwloc_get_non_io_ancestor_obj(topology, function);
        if (hwloc_bitmap_iszero(near->cpuset))
            node->device_numa[i] =
                hwloc_bitmap_weight(near->nodeset) == 1 ? hwloc_bitmap_first(near->nodeset) : -1;
        while (near->parent && hwloc_bitmap_iszero(near->cpuset))
            near = near->parent;
        hwloc_cpuset_to_glibc_sched_affinity(topology, near->cpuset, (cpu_set_t *)&local[i], sizeof local[i]);
        read_names_from_file(&node->devices[i], function);
    }
    return found;
}

static unsigned discover_live(struct node *node, struct cpuset *local, const struct config *config)
{
    int found = devices_scan(node->devices, PCI_DIRECTORY, config->further_ids, config->further_count);
    for (int i = 0; i < found && i < MAX_DEVICES; i++) {
        struct device *device = &node->devices[i];
        const struct vendor_facts *vendor = &vendors[device->vendor];
        const struct pci_function pci = device->pci;
        char path[128];
        sprintf(path, PCI_DIRECTORY "/%s/local_cpulist", pci.address);
        cpuset_read_file(&local[i], path);
        if (!cpuset_count(&local[i])) {
            char numa[16];
            file_read(numa, sizeof numa, PCI_DIRECTORY "/%s/numa_node", pci.address);
            node->device_numa[i] = (int)text_number(numa, MAX_CPUS);
        }

        /* DRM and accel drivers list their nodes under the device. */
        glob_t nodes;
        sprintf(path, PCI_DIRECTORY "/%s/{drm,accel}/%s[0-9]*", pci.address,
                *vendor->node_prefix ? vendor->node_prefix : "accel");
        if (glob(path, GLOB_BRACE, nullptr, &nodes) == 0)
            text_copy_inert(device->node, sizeof device->node, strrchr(nodes.gl_pathv[0], '/') + 1);
        globfree(&nodes);
    }
    return found > 0 ? found : 0;
}

/* Until a driver says otherwise, a vendor's nodes are numbered in address order. */
static void number_nodes(struct node *node)
{
    enum { FIRST_RENDER_NODE = 128 };
    unsigned ordinals[VENDOR_COUNT] = {[AMD] = FIRST_RENDER_NODE, [INTEL] = FIRST_RENDER_NODE};
    for (struct device *device = node->devices; device < node->devices + node->device_count; device++) {
        unsigned ordinal = ordinals[device->vendor]++;
        if (!*device->node && *vendors[device->vendor].node_prefix)
            snprintf(device->node, sizeof device->node, "%s%u", vendors[device->vendor].node_prefix, ordinal);
    }
}

bool discover_devices(struct node *node, struct cpuset *local, hwloc_topology_t topology,
                      const struct config *config)
{
    for (unsigned i = 0; i < MAX_DEVICES; i++)
        node->device_numa[i] = NUMA_OF_LOCAL_CPUS;
    unsigned found =
        topology ? discover_in_file(node, local, topology, config) : discover_live(node, local, config);
    unsigned count = config->devices < 0 ? found : (unsigned)config->devices;
    if (count > MAX_DEVICES)
        return false;
    node->device_count = count;
    for (unsigned i = found; i < count; i++) {
        node->devices[i] = (struct device){.vendor = found ? node->devices[0].vendor : OTHER_VENDOR};
        node->devices[i].pci.model = node->devices[0].pci.model;
        sprintf(node->devices[i].pci.address, "device%u", i);
    }
    number_nodes(node);
    discover_amd_order(node, topology ? nullptr : "/sys/class/kfd/kfd/topology/nodes");
    return true;
}

static bool read_field(const char *text, const char *label, char *value, size_t size)
{
    const char *start = strstr(text, label);
    if (!start)
        return false;
    start += strlen(label);
    start += strspn(start, " \t");
    snprintf(value, size, "%.*s", (int)strcspn(start, "\n"), start);
    return *value && !strchr(value, '?'); /* an uninitialised card shows question marks */
}

static void read_nvidia_names(struct device *device, const char *directory)
{
    char text[2048], value[sizeof device->id];
    /* A container is shown only its own cards. The others must not keep a guessed number that one of those
     * has. */
    if (file_read(text, sizeof text, "%s/%s/information", directory, device->pci.address) == -ENOENT &&
        access(directory, F_OK) == 0)
        sprintf(device->node, "unlisted");
    if (read_field(text, "Device Minor:", value, sizeof value))
        snprintf(device->node, sizeof device->node, "nvidia%.10s", value);
    if (read_field(text, "GPU UUID:", value, sizeof value))
        sprintf(device->id, "%s", value);
}

void discover_nvidia_names(struct node *node, const char *directory)
{
    for (struct device *device = node->devices; device < node->devices + node->device_count; device++)
        if (device->vendor == NVIDIA && !*device->id)
            read_nvidia_names(device, directory);
}

void discover_names(struct node *node)
{
    discover_nvidia_names(node, "/proc/driver/nvidia/gpus");
    for (struct device *device = node->devices; device < node->devices + node->device_count; device++) {
        char text[64], value[sizeof device->id - 4];
        if (*device->id || (device->vendor != AMD && device->vendor != HABANA))
            continue;
        file_read(text, sizeof text, PCI_DIRECTORY "/%s/%s", device->pci.address,
                  device->vendor == AMD ? "unique_id" : "module_id");
        if (read_field(text, "", value, sizeof value))
            sprintf(device->id, device->vendor == AMD ? "GPU-%s" : "%s", value);
    }
}

static long kfd_property(const char *properties, const char *label)
{
    char value[24];
    return read_field(properties, label, value, sizeof value) ? text_number(value, INT_MAX) : -1;
}

/* Writes the place of each AMD card among KFD's nodes, from 1 on. Returns how many cards it found. */
static unsigned read_kfd_places(const struct node *node, const char *directory, uint16_t *places)
{
    unsigned found = 0;
    char properties[4096];
    for (unsigned number = 0; number < UINT16_MAX; number++) {
        if (file_read(properties, sizeof properties, "%s/%u/properties", directory, number) == -ENOENT)
            break;
        /* The location is the bus, slot and function. The partitions of one card differ in the function. */
        long location = kfd_property(properties, "\nlocation_id "),
             domain = kfd_property(properties, "\ndomain ");
        if (kfd_property(properties, "\nsimd_count ") <= 0 || location < 0)
            continue;
        char slot[48];
        sprintf(slot, "%04lx:%02lx:%02lx.", domain > 0 ? domain : 0, location >> 8, location >> 3 & 0x1f);
        for (unsigned i = 0; i < node->device_count; i++) {
            if (!places[i] && node->devices[i].vendor == AMD &&
                text_starts_with(node->devices[i].pci.address, slot)) {
                places[i] = number + 1;
                found++;
            }
        }
    }
    return found;
}

/* KFD hides a card from anyone who may not open it, as a sandboxed daemon may not. The render nodes then
 * stand in, since the driver numbers those in the same pass over the cards. */
void discover_amd_order(struct node *node, const char *kfd_directory)
{
    uint16_t places[MAX_DEVICES] = {};
    unsigned cards = 0;
    for (unsigned i = 0; i < node->device_count; i++)
        cards += node->devices[i].vendor == AMD;
    bool from_kfd = cards && kfd_directory && read_kfd_places(node, kfd_directory, places) == cards;
    for (unsigned i = 0; i < node->device_count; i++) {
        struct device *device = &node->devices[i];
        if (device->vendor == AMD)
            device->place =
                from_kfd ? places[i] : strtoul(device->node + strlen(vendors[AMD].node_prefix), nullptr, 10);
    }
}

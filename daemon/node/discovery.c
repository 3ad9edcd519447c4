#include "daemon/node/discovery.h"

#include <glob.h>
#include <hwloc/glibc-sched.h>
#include <stdio.h>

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
    for (hwloc_obj_t object = NULL; (object = hwloc_get_next_pcidev(topology, object)); count++) {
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
        char path[128];
        sprintf(path, PCI_DIRECTORY "/%s/local_cpulist", device->pci.address);
        cpuset_read_file(&local[i], path);
        if (!cpuset_count(&local[i])) {
            char numa[16];
            file_read(numa, sizeof numa, PCI_DIRECTORY "/%s/numa_node", device->pci.address);
            node->device_numa[i] = (int)text_number(numa, MAX_CPUS);
        }

        /* DRM and accel drivers list their nodes under the device. */
        glob_t nodes;
        sprintf(path, PCI_DIRECTORY "/%s/{drm,accel}/%s[0-9]*", device->pci.address,
                *vendor->node_prefix ? vendor->node_prefix : "accel");
        if (glob(path, GLOB_BRACE, NULL, &nodes) == 0)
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

void discover_names(struct node *node)
{
    for (struct device *device = node->devices; device < node->devices + node->device_count; device++) {
        char text[2048], value[sizeof device->id - 4];
        const char *address = device->pci.address;
        if (*device->id)
            continue;
        if (device->vendor == NVIDIA) {
            file_read(text, sizeof text, "/proc/driver/nvidia/gpus/%s/information", address);
            if (read_field(text, "Device Minor:", value, sizeof value))
                snprintf(device->node, sizeof device->node, "nvidia%.10s", value);
            if (read_field(text, "GPU UUID:", value, sizeof value))
                sprintf(device->id, "%s", value);
        } else if (device->vendor == AMD || device->vendor == HABANA) {
            file_read(text, sizeof text, PCI_DIRECTORY "/%s/%s", address,
                      device->vendor == AMD ? "unique_id" : "module_id");
            if (read_field(text, "", value, sizeof value))
                sprintf(device->id, device->vendor == AMD ? "GPU-%s" : "%s", value);
        }
    }
}

/* An index means nothing alone. It counts among one vendor's devices that the process may open, in the
 * vendor's order, as narrowed and reordered by each variable before it. */
#include "common/rules/visible.h"

#include <argz.h>
#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/sys/text.h"
#include "proto/request.h"

enum { ENTRY_SIZE = 96 };

/* In the order in which they apply. An alias is used only where the row before it is unset. */
static const struct filter {
    const char *name;
    enum vendor vendor;
    bool alias;
} filters[] = {
    {"CUDA_VISIBLE_DEVICES", NVIDIA},
    {"ROCR_VISIBLE_DEVICES", AMD},
    {"HIP_VISIBLE_DEVICES", AMD},
    {"CUDA_VISIBLE_DEVICES", AMD, true},
    {"ZE_AFFINITY_MASK", INTEL},
    {"HABANA_VISIBLE_MODULES", HABANA},
    {"HABANA_VISIBLE_DEVICES", HABANA, true},
    {"ASCEND_RT_VISIBLE_DEVICES", ASCEND},
    {"XPU_VISIBLE_DEVICES", KUNLUN},
    {"TPU_VISIBLE_CHIPS", TPU},
    {"CUDA_VISIBLE_DEVICES", OTHER_VENDOR},
};
enum { FILTER_COUNT = sizeof filters / sizeof *filters };

static const char selectors[][20] = {"FLAGS_selected_gpus", "FLAGS_selected_xpus", "FLAGS_selected_npus",
                                     "FLAGS_selected_ipus"};
static const char *const modifiers[] = {"CUDA_DEVICE_ORDER", "ZE_FLAT_DEVICE_HIERARCHY", "SLURM_STEP_GPUS",
                                        "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"};

struct resolver {
    const struct device *devices;
    const struct request *request;
    struct visibility *result;
};

bool visible_reads(const char *name)
{
    for (size_t i = 0; i < FILTER_COUNT; i++)
        if (filters[i].name[0] == name[0] && strcmp(filters[i].name, name) == 0)
            return true;
    for (size_t i = 0; i < sizeof selectors / sizeof *selectors; i++)
        if (selectors[i][0] == name[0] && strcmp(selectors[i], name) == 0)
            return true;
    for (size_t i = 0; i < sizeof modifiers / sizeof *modifiers; i++)
        if (modifiers[i][0] == name[0] && strcmp(modifiers[i], name) == 0)
            return true;
    return false;
}

bool visible_adopt(struct strings *variables, const struct strings *source)
{
    bool changed = false;
    FOREACH_STRING(assignment, source) {
        char name[NAME_SIZE];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(assignment, "="), assignment);
        const char *value = strchr(assignment, '=') + 1, *before = variables_get(variables, name);
        if (visible_reads(name) && (!before || strcmp(before, value) != 0)) {
            variables_set(variables, name, value);
            changed = true;
        }
    }
    return changed;
}

static unsigned entries_in(const char *list)
{
    if (!list ||
        !(isdigit((unsigned char)*list) || text_starts_with(list, "GPU-") || text_starts_with(list, "MIG-")))
        return 0;
    unsigned count = 1;
    while ((list = strchr(list, ',')) && *++list)
        count++;
    return count;
}

const char *visible_single_variable(const struct request *request)
{
    for (size_t i = 0; i < FILTER_COUNT; i++)
        if (entries_in(request_variable(request, filters[i].name)) == 1)
            return filters[i].name;
    return nullptr;
}

unsigned visible_listed(const struct request *request)
{
    unsigned fewest = 0;
    for (size_t i = 0; i < FILTER_COUNT; i++) {
        unsigned count = entries_in(request_variable(request, filters[i].name));
        fewest = count && (!fewest || count < fewest) ? count : fewest;
    }
    return fewest;
}

bool visible_needs_names(const struct request *request, unsigned count)
{
    for (size_t i = 0; i < FILTER_COUNT; i++) {
        const char *value = request_variable(request, filters[i].name);
        if (value && (strstr(value, "GPU-") || filters[i].vendor == HABANA))
            return true;
    }
    unsigned nvidia_nodes = 0;
    FOREACH_STRING(node, &request->device_nodes)
        nvidia_nodes += text_starts_with(node, vendors[NVIDIA].node_prefix);
    return nvidia_nodes && nvidia_nodes < count;
}

int visible_selected(const struct request *request, const char **variable)
{
    for (size_t i = 0; i < 4; i++) {
        long index = text_number(request_variable(request, selectors[i]), MAX_DEVICES);
        if (index >= 0) {
            *variable = selectors[i];
            return (int)index;
        }
    }
    return -1;
}

static void append(struct device_list *list, int device)
{
    if (list->count < MAX_DEVICES)
        list->devices[list->count++] = (int16_t)device;
}

static void insert_by_place(struct device_list *list, const struct device *devices, int device)
{
    unsigned at = list->count++;
    for (; at && devices[list->devices[at - 1]].place > devices[device].place; at--)
        list->devices[at] = list->devices[at - 1];
    list->devices[at] = (int16_t)device;
}

static bool holds(const struct device_list *list, int device)
{
    for (unsigned i = 0; i < list->count; i++)
        if (list->devices[i] == device)
            return true;
    return false;
}

static bool next_entry(const char **list, char entry[ENTRY_SIZE])
{
    if (!**list)
        return false;
    size_t length = strcspn(*list, ",");
    *stpncpy(entry, *list, length < ENTRY_SIZE ? length : ENTRY_SIZE - 1) = '\0';
    *list += length + ((*list)[length] == ',');
    return true;
}

/* As CUDA reads one: blanks before it and anything after it are ignored. */
static int by_index(const struct device_list *list, const char *entry)
{
    char *end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < (long)list->count ? list->devices[index] : NO_DEVICE;
}

static int doubt(const struct resolver *resolver, const char *reason)
{
    resolver->result->doubt = reason;
    return UNKNOWN_DEVICE;
}

static int by_uuid(const struct resolver *resolver, const struct device_list *list, const char *prefix)
{
    int match = NO_DEVICE;
    bool all_named = true;
    for (unsigned i = 0; i < list->count; i++) {
        const char *id = list->devices[i] >= 0 ? resolver->devices[list->devices[i]].id : "";
        all_named &= *id != '\0';
        if (strncasecmp(id, prefix, strcspn(prefix, "/ ")) != 0)
            continue;
        if (match != NO_DEVICE)
            return NO_DEVICE;
        match = list->devices[i];
    }
    if (match != NO_DEVICE || all_named)
        return match;
    return list->count == 1 ? list->devices[0] : doubt(resolver, "no device is known by that UUID");
}

static int by_entry(const struct resolver *resolver, const struct device_list *numbered,
                    const struct device_list *all, const char *entry)
{
    entry += strspn(entry, " ");
    if (text_starts_with(entry, "GPU-"))
        return by_uuid(resolver, all, entry);
    if (text_starts_with(entry, "MIG-GPU-"))
        return by_uuid(resolver, all, entry + strlen("MIG-"));
    if (text_starts_with(entry, "MIG-"))
        return all->count == 1 ? all->devices[0]
                               : doubt(resolver, "the parent of that MIG instance is unknown");
    return by_index(numbered, entry);
}

/* Habana's lists hold the node's own numbers, in a container too: module ids, or device node numbers. */
static int by_habana_number(const struct resolver *resolver, const struct device_list *all, const char *entry,
                            bool node)
{
    for (unsigned i = 0; i < all->count; i++) {
        const struct device *device = &resolver->devices[all->devices[i]];
        const char *name = node ? device->node + strcspn(device->node, "0123456789") : device->id;
        if (!*name)
            return by_index(all, entry);
        if (strcmp(name, entry) == 0)
            return all->devices[i];
    }
    return NO_DEVICE;
}

/* Level Zero keeps its own order, whatever the mask's. "1.0" is a tile of device 1. */
static struct device_list apply_mask(const struct device_list *numbered, const char *mask)
{
    bool chosen[MAX_DEVICES] = {false};
    for (char entry[ENTRY_SIZE]; next_entry(&mask, entry);)
        if (by_index(numbered, entry) != NO_DEVICE)
            chosen[strtol(entry, nullptr, 10)] = true;
    struct device_list kept = {};
    for (unsigned i = 0; i < numbered->count; i++)
        if (chosen[i])
            append(&kept, numbered->devices[i]);
    return kept;
}

static struct device_list apply_filter(const struct resolver *resolver, const struct filter *filter,
                                       const char *value, const struct device_list *numbered,
                                       const struct device_list *all)
{
    if (strcmp(value, "all") == 0 && (filter->vendor == KUNLUN || filter->vendor == HABANA))
        return *numbered;
    if (filter->vendor == INTEL)
        return *value ? apply_mask(numbered, value) : *numbered;

    struct device_list kept = {};
    for (char entry[ENTRY_SIZE]; next_entry(&value, entry);) {
        int device = filter->vendor == HABANA ? by_habana_number(resolver, all, entry, filter->alias)
                                              : by_entry(resolver, numbered, all, entry);
        if (filter->vendor == ASCEND &&
            (*entry == ' ' || (kept.count && device <= kept.devices[kept.count - 1])))
            break;
        if (device == NO_DEVICE)
            break;
        if (device >= 0 && holds(&kept, device) && !strstr(entry, "MIG-"))
            return filter->vendor == NVIDIA ? (struct device_list){} : kept;
        append(&kept, device);
        if (filter->vendor == ASCEND && strchr(entry, ' '))
            break;
    }
    return kept;
}

static bool variable_is(const struct request *request, const char *name, const char *expected)
{
    const char *value = request_variable(request, name);
    return value && strcmp(value, expected) == 0;
}

/* The vendor's own numbering, before any variable. */
static struct device_list number(const struct resolver *resolver, enum vendor vendor,
                                 const struct device_list *all)
{
    bool mixed = false;
    for (unsigned i = 1; i < all->count; i++)
        mixed |= resolver->devices[all->devices[i]].pci.model != resolver->devices[all->devices[0]].pci.model;
    bool fastest_first =
        vendor == NVIDIA && mixed && !variable_is(resolver->request, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    bool by_tile =
        vendor == INTEL && !variable_is(resolver->request, "ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE");

    struct device_list numbered = {};
    for (unsigned i = 0; i < all->count; i++) {
        uint16_t model = resolver->devices[all->devices[i]].pci.model;
        append(&numbered, fastest_first
                              ? doubt(resolver, "mixed card models, and CUDA_DEVICE_ORDER is not PCI_BUS_ID")
                              : all->devices[i]);
        if (by_tile && model >= 0x0bd0 && model <= 0x0bd8) /* the two-tile Max cards */
            append(&numbered, all->devices[i]);
    }
    return numbered;
}

/* Those whose node the process may open. */
static struct device_list openable(const struct resolver *resolver, enum vendor vendor,
                                   const struct device_list *all)
{
    if (!resolver->request->lists_device_nodes || !*vendors[vendor].node_prefix)
        return *all;
    struct device_list kept = {};
    for (unsigned i = 0; i < all->count; i++) {
        const char *name = resolver->devices[all->devices[i]].node;
        bool opens = !*name;
        FOREACH_STRING(node, &resolver->request->device_nodes)
            opens |= strcmp(node, name) == 0;
        if (opens)
            append(&kept, all->devices[i]);
    }
    return kept;
}

/* Slurm's own variables keep the node's numbers. */
static struct device_list scheduled(const struct resolver *resolver, const struct device_list *all)
{
    const char *list = request_variable(resolver->request, "SLURM_STEP_GPUS");
    list = list ? list : request_variable(resolver->request, "SLURM_JOB_GPUS");
    return list ? apply_mask(all, list) : (struct device_list){};
}

/* Applies the vendor's variables to `all`. Returns the last that was set. */
static const char *narrow(const struct resolver *resolver, enum vendor vendor, const struct device_list *all,
                          struct device_list *seen)
{
    const char *applied = nullptr, *previous = nullptr;
    *seen = number(resolver, vendor, all);
    for (const struct filter *filter = filters; filter < filters + FILTER_COUNT; filter++) {
        const char *value =
            filter->vendor == vendor ? request_variable(resolver->request, filter->name) : nullptr;
        if (value && !(filter->alias && previous)) {
            *seen = apply_filter(resolver, filter, value, seen, all);
            applied = filter->name;
        }
        previous = value;
    }
    return applied;
}

static bool within(const struct device_list *list, const struct device_list *whole)
{
    for (unsigned i = 0; i < list->count; i++)
        if (list->devices[i] >= 0 && !holds(whole, list->devices[i]))
            return false;
    return true;
}

/* A program runs on one maker's cards. On a node with several, that is a maker whose variable picks some,
 * else one whose variable hides all, else the one with the most cards. */
static unsigned likelihood(const char *variable, const struct device_list *seen)
{
    return variable ? MAX_DEVICES + 1 + (seen->count > 0) : seen->count;
}

static void resolve_vendor(const struct resolver *resolver, enum vendor vendor, const struct device_list *all)
{
    struct device_list allowed = openable(resolver, vendor, all), job = scheduled(resolver, all), seen;
    const char *variable = narrow(resolver, vendor, &allowed, &seen);
    /* NVIDIA makes its nodes on first use, so a variable outweighs their absence. */
    if (variable && !allowed.count) {
        allowed = *all;
        narrow(resolver, vendor, &allowed, &seen);
    }
    /* Numbers that point outside the Slurm job's devices have been renumbered to count within them. */
    if (job.count && allowed.count == all->count && !within(&seen, &job))
        narrow(resolver, vendor, &job, &seen);

    struct visibility *result = resolver->result;
    /* Device nodes are better evidence than Slurm's numbers, unless they show just this task's part. */
    const struct device_list *given = job.count && job.count != allowed.count ? &job : &allowed;
    for (unsigned i = 0; i < given->count; i++)
        append(&result->given, given->devices[i]);
    result->scheduled |= job.count > 0;

    if (likelihood(variable, &seen) > likelihood(result->variable, &result->seen)) {
        result->seen = seen;
        result->variable = variable;
    }
}

void visible_resolve(struct visibility *visibility, const struct device *devices, unsigned count,
                     const struct request *request)
{
    *visibility = (struct visibility){};
    struct resolver resolver = {devices, request, visibility};
    for (enum vendor vendor = 0; vendor < VENDOR_COUNT; vendor++) {
        struct device_list all = {};
        for (unsigned i = 0; i < count; i++)
            if (devices[i].vendor == vendor)
                insert_by_place(&all, devices, (int)i);
        if (all.count)
            resolve_vendor(&resolver, vendor, &all);
    }
    long stated = text_number(request_variable(request, "SLURM_GPUS_ON_NODE"), count);
    visibility->scheduled_count = visibility->scheduled && stated > 0 ? stated : 0;
}

int visible_device_of(const struct visibility *visibility, int rank)
{
    const struct device_list *seen = &visibility->seen;
    if (!seen->count)
        return NO_DEVICE;
    if (rank >= 0)
        return seen->devices[rank % seen->count];
    for (unsigned i = 1; i < seen->count; i++)
        if (seen->devices[i] != seen->devices[0])
            return UNKNOWN_DEVICE;
    return seen->devices[0];
}

int visible_picked(const struct visibility *visibility, const struct device *devices, unsigned count,
                   const struct request *request)
{
    for (unsigned i = 0; i < count; i++)
        if (strcasecmp(devices[i].pci.address, request->device) == 0)
            return (int)i;
    long index = text_number(request->device, MAX_DEVICES);
    return index >= 0 && index < visibility->seen.count ? visibility->seen.devices[index] : NO_DEVICE;
}

/* access() consults the device cgroup as open() would, but does not wake the card. A container may rename a
 * node, so the minor number gives the name. */
static void add_device_node(struct request *request, int directory, const char *name, const char *prefix)
{
    struct stat status;
    char by_minor[32];
    request->lists_device_nodes = true;
    if (faccessat(directory, name, R_OK | W_OK, 0) < 0 || fstatat(directory, name, &status, 0) < 0)
        return;
    snprintf(by_minor, sizeof by_minor, "%s%u", prefix, minor(status.st_rdev));
    argz_add(&request->device_nodes.text, &request->device_nodes.length,
             S_ISCHR(status.st_mode) ? by_minor : name);
}

void visible_gather_device_nodes(struct request *request)
{
    static const char directories[][12] = {"/dev", "/dev/dri", "/dev/accel"};
    for (size_t i = 0; i < sizeof directories / sizeof *directories; i++) {
        DIR *directory = opendir(directories[i]);
        if (!directory)
            continue;
        for (const struct dirent *entry; (entry = readdir(directory));) {
            for (const struct vendor_facts *vendor = vendors; *vendor->node_prefix; vendor++) {
                if (entry->d_name[0] == vendor->node_prefix[0] &&
                    text_starts_with(entry->d_name, vendor->node_prefix) &&
                    text_number(entry->d_name + strlen(vendor->node_prefix), 1 << 20) >= 0) {
                    add_device_node(request, dirfd(directory), entry->d_name, vendor->node_prefix);
                    break;
                }
            }
        }
        closedir(directory);
    }
}

#include "common/rules/devices.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"

enum { VGA = 0x0300, GRAPHICS_3D = 0x0302, DISPLAY = 0x0380, ACCELERATOR = 0x1200 };
enum { AMD_PROCESSOR_PARTS = 0x1022, ATI_ES1000 = 0x515e };

const struct vendor_facts vendors[VENDOR_COUNT] = {
    [NVIDIA] = {"NVIDIA", {0x10de}, {VGA, GRAPHICS_3D}, "nvidia"},
    [AMD] = {"AMD", {0x1002}, {VGA, DISPLAY, ACCELERATOR}, "renderD"},
    [INTEL] = {"Intel", {0x8086}, {VGA, DISPLAY}, "renderD"},
    [HABANA] = {"Habana", {0x1da3}, {ACCELERATOR}, "accel"},
    [ASCEND] = {"Ascend", {0x19e5}, {ACCELERATOR}, "davinci"},
    [KUNLUN] = {"Kunlun", {0x1d22, 0x2057}, {0}, "xpu", {0x3684, 0x3685}},
    [GRAPHCORE] = {"Graphcore", {0x1d95}, {ACCELERATOR}, "ipu"},
    [NEURON] = {"Neuron", {0x1d0f}, {0}, "neuron", {0x7064, 0x7065, 0x7066, 0x7067, 0x7164, 0x7264, 0x7364}},
    [TPU] = {"TPU", {0x1ae0}, {0}, "", {0x0027, 0x005e, 0x0062, 0x0063, 0x006f, 0x0076}},
    [OTHER_VENDOR] = {"other"},
};

static bool made_by(const struct pci_function *function, enum vendor vendor)
{
    const struct vendor_facts *facts = &vendors[vendor];
    if (!function->vendor || (function->vendor != facts->pci_ids[0] && function->vendor != facts->pci_ids[1]))
        return false;
    if (function->vendor == facts->pci_ids[1])
        return true;
    for (size_t i = 0; i < sizeof facts->models / sizeof *facts->models && facts->models[i]; i++)
        if (function->model == facts->models[i])
            return true;
    for (size_t i = 0; i < 3 && facts->classes[i]; i++)
        if (function->class == facts->classes[i])
            return true;
    return false;
}

/* Graphics that are part of the processor or of the management controller. */
static bool built_in(const struct pci_function *function, enum vendor vendor, const struct pci_function *all,
                     size_t count)
{
    if (vendor == INTEL)
        return text_starts_with(function->address, "0000:00:02.");
    if (vendor != AMD || function->class == ACCELERATOR)
        return false;
    size_t slot_length = strcspn(function->address, ".");
    for (size_t i = 0; i < count; i++)
        if (all[i].vendor == AMD_PROCESSOR_PARTS &&
            strncmp(all[i].address, function->address, slot_length) == 0)
            return true;
    return function->model == ATI_ES1000;
}

static int by_address(const void *a, const void *b)
{
    const char *first = ((const struct pci_function *)a)->address,
               *second = ((const struct pci_function *)b)->address;
    int longer = (int)strlen(first) - (int)strlen(second); /* a domain may have more than four digits */
    return longer ? longer : strcmp(first, second);
}

unsigned devices_select(struct device devices[MAX_DEVICES], struct pci_function *functions, size_t count,
                        const struct pci_id *further, size_t further_count)
{
    unsigned found = 0;
    if (count)
        qsort(functions, count, sizeof *functions, by_address);
    for (size_t i = 0; i < count; i++) {
        const struct pci_function *function = &functions[i];
        enum vendor vendor = 0;
        while (vendor < OTHER_VENDOR && !made_by(function, vendor))
            vendor++;
        bool counts = vendor < OTHER_VENDOR && !built_in(function, vendor, functions, count);
        for (size_t k = 0; k < further_count; k++)
            counts |= further[k].vendor == function->vendor &&
                      (further[k].model == ANY_MODEL || further[k].model == function->model);
        if (counts && found < MAX_DEVICES)
            devices[found] = (struct device){.pci = *function, .vendor = vendor};
        found += counts;
    }
    return found;
}

/* The kernel keeps these from enumeration, whereas reading `config` would wake a suspended card. */
static unsigned long read_id(const char *directory, const char *address, const char *name)
{
    char text[16];
    file_read(text, sizeof text, "%s/%s/%s", directory, address, name);
    return strtoul(text, nullptr, 16);
}

static bool is_virtual_function(const char *directory, const char *address)
{
    char text[16];
    return file_read(text, sizeof text, "%s/%s/physfn/vendor", directory, address) >= 0;
}

int devices_scan(struct device devices[MAX_DEVICES], const char *directory, const struct pci_id *further,
                 size_t further_count)
{
    struct dirent **entries;
    int total = scandir(directory, &entries, nullptr, nullptr);
    if (total < 0)
        return -errno;
    struct pci_function *functions = calloc(total + 1, sizeof *functions);
    size_t count = 0;
    for (int i = 0; i < total; i++) {
        const char *address = entries[i]->d_name;
        if (functions && *address != '.' && !is_virtual_function(directory, address)) {
            struct pci_function *function = &functions[count++];
            text_copy_inert(function->address, sizeof function->address, address);
            function->vendor = read_id(directory, address, "vendor");
            function->model = read_id(directory, address, "device");
            function->class = read_id(directory, address, "class") >> 8;
        }
        free(entries[i]);
    }
    free(entries);
    int found = functions ? (int)devices_select(devices, functions, count, further, further_count) : -ENOMEM;
    free(functions);
    return found;
}

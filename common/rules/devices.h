/* Which PCI functions are accelerators. Found from ids alone: no vendor library, and no card is woken. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MAX_DEVICES = 128, ANY_MODEL = -1 };

enum vendor {
    NVIDIA,
    AMD,
    INTEL,
    HABANA,
    ASCEND,
    KUNLUN,
    GRAPHCORE,
    NEURON,
    TPU,
    OTHER_VENDOR,
    VENDOR_COUNT
};

struct vendor_facts {
    char name[10];
    uint16_t pci_ids[2]; /* everything with the second is an accelerator */
    uint16_t classes[3];
    char node_prefix[8]; /* of its device nodes, as in /dev/nvidia0; empty if unknown */
    uint16_t models[7];  /* of the first id, where that has other products too and the class tells nothing */
};

extern const struct vendor_facts vendors[VENDOR_COUNT];

struct pci_function {
    char address[20]; /* "0000:18:00.0" */
    uint16_t vendor, model, class;
};

/* A further id that the admin counts as an accelerator. */
struct pci_id {
    uint16_t vendor;
    int32_t model;
};

struct device {
    struct pci_function pci;
    enum vendor vendor;
    /* The daemon fills these in where it can. */
    char id[48];    /* what variables call it other than by index: a UUID, or Habana's module id */
    char node[24];  /* its device node's name */
    uint16_t place; /* where its maker's numbering has it, if that is not by address: lowest first */
};

/* Picks the accelerators out of a machine's PCI functions, in address order. Returns how many there are,
 * which may be more than were stored. */
unsigned devices_select(struct device devices[MAX_DEVICES], struct pci_function *functions, size_t count,
                        const struct pci_id *further, size_t further_count);

/* The same for the functions in a directory like /sys/bus/pci/devices. -errno if it cannot be read. */
int devices_scan(struct device devices[MAX_DEVICES], const char *directory, const struct pci_id *further,
                 size_t further_count);

#define PCI_DIRECTORY "/sys/bus/pci/devices"

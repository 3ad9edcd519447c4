/* Which of the node's devices a process can see, in the order in which it numbers them. */
#pragma once

#include "common/rules/devices.h"
#include "proto/request.h"

enum { NO_DEVICE = -1, UNKNOWN_DEVICE = -2 };

struct device_list {
    unsigned count;
    int16_t devices[MAX_DEVICES]; /* indices into the node's devices, or UNKNOWN_DEVICE */
};

struct visibility {
    struct device_list seen;
    struct device_list given; /* what a scheduler or container left it, before its own variables */
    const char *variable;     /* the last one that narrowed `seen`, or null */
    const char *doubt;        /* why an entry is UNKNOWN_DEVICE */
    bool scheduled;           /* Slurm named the job's devices, and `given` is those */
    unsigned scheduled_count; /* the devices of all the job's tasks on this node, or 0 if unknown */
};

void visible_resolve(struct visibility *visibility, const struct device *devices, unsigned count,
                     const struct request *request);

/* The device that a rank (-1: a process that is none) works on, NO_DEVICE, or UNKNOWN_DEVICE. */
int visible_device_of(const struct visibility *visibility, int rank);

/* The index into `seen` that Paddle's launcher chose for this process, or -1. */
int visible_selected(const struct request *request, const char **variable);

/* Whether a variable bears on the above. */
bool visible_reads(const char *name);

/* Copies such variables from `source`, and returns whether that changed any. */
bool visible_adopt(struct strings *variables, const struct strings *source);

/* The device that a process says it has picked, by PCI address or by its index into `seen`. NO_DEVICE if it
 * has said nothing, or the node has no such device. */
int visible_picked(const struct visibility *visibility, const struct device *devices, unsigned count,
                   const struct request *request);

/* Lists in a request the accelerators' device nodes that the caller may open. */
void visible_gather_device_nodes(struct request *request);

/* The first visible-device variable that is set to exactly one entry, or null. */
const char *visible_single_variable(const struct request *request);

/* The entries in the shortest visible-device list, or 0 if no variable lists any. */
unsigned visible_listed(const struct request *request);

/* Whether resolving needs the devices' `id` or `node`, which are costly to read. */
bool visible_needs_names(const struct request *request, unsigned count);

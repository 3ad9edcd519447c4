/* Divides cores among devices, or among the members of one confinement. Each gets its nearest first. */
#pragma once

#include "daemon/policy/node.h"

struct recipient {
    const uint8_t *distance; /* to each domain */
    unsigned weight;         /* at least 1 */
    struct core_list home;   /* the result */
};

/* Gives every core that has a CPU in `allowed` (null: all) to one recipient, in proportion to their weights.
 * With fewer cores than recipients, each recipient still gets one. The homes point into `storage`, which
 * needs room for the node's cores plus twice the recipients. Returns how much of it was used. */
unsigned partition(const struct node *node, const struct cpuset *allowed, struct recipient *recipients,
                   unsigned count, uint16_t *storage);

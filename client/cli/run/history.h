/* The masks that a helper has given. A program may bring one back long afterwards: NCCL restores the mask
 * that it saved, and libomp the one that it was loaded under. The history is shared with the helper's guard.
 */
#pragma once

#include "common/sys/cpuset.h"

enum { HISTORY_LENGTH = 256 };

struct given {
    pid_t member;
    uint32_t hash;
    uint64_t used_at; /* on the history's own count */
    bool is_first;    /* the member started on it, so it is the last to be forgotten */
    struct cpuset mask;
    struct cpuset affinity; /* the member's own, from its user */
};

struct history {
    unsigned count;
    uint64_t uses;
    struct given entries[HISTORY_LENGTH];
};

#define FOREACH_GIVEN(each, history)                                                                         \
    for (struct given * (each) = (history)->entries; (each) < (history)->entries + (history)->count; (each)++)

/* null if there is no memory. */
struct history *history_new(void);

/* Returns the new entry, or null if the member has had that mask before. */
const struct given *history_add(struct history *history, pid_t member, const struct cpuset *mask,
                                const struct cpuset *affinity);

/* Lets the member's first mask age like the others. */
void history_end(struct history *history, pid_t member);

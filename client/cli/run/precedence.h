/* Decides when a member's children give way to what feeds its device. Pure; priorities.c supplies what it
 * sees.
 */
#pragma once

#include <stdint.h>

/* One stretch of a member's life, of a few tenths of a second. */
struct stretch {
    uint64_t ended_at;
    unsigned cpus;
    bool may_lower; /* a lowered priority could be raised again */

    /* In CPUs, over the stretch. */
    float use, loader_use, main_use, main_wait;
    /* Runnable threads at its end: the member's own, the loaders', side work's, and the most in one process
     * of that. */
    unsigned own, loaders, side, side_team;
    bool has_loaders;

    /* Glances at its threads: all, those at which a launching thread was runnable, and those at which only a
     * loader was. At the rest, the loop was waiting for something else. */
    unsigned glances, launching, loading;
};

/* All zero leaves everything as it is. */
struct order {
    unsigned loaders_cede, side_cedes; /* how many of the member's CPUs they stay off */
    bool lowers_side;                  /* side work runs only on CPUs that nothing else wants */
};

/* Start from {0}. */
struct precedence {
    struct order order;
    bool wants_glances;

    uint64_t since, resume_at, back_off;
    float use_before;
    unsigned doubts;
    uint64_t loaded_at, loading_gap; /* when the loaders last worked, and how long they had rested before */
};

static inline bool order_is_empty(const struct order *order)
{
    return !order->loaders_cede && !order->side_cedes && !order->lowers_side;
}

/* Whether a main thread waits for CPUs so much that its member is worth a closer look. */
bool precedence_is_called_for(float main_use, float main_wait);

void precedence_decide(struct precedence *precedence, const struct stretch *stretch);

/* Ends the order at once, since the loop may be waiting for side work. */
void precedence_withdraw(struct precedence *precedence, uint64_t now);

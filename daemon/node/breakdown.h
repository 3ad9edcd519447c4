/* Keeps account of where a member's time goes, since it joined and over the last few seconds. Pure. */
#pragma once

#include <stdint.h>

#include "proto/page.h"
#include "proto/work.h"

/* Start from {0}. */
struct breakdown {
    /* The totals now, and as they were at two earlier surveys. */
    struct account {
        struct work work;
        double reported_seconds; /* the time that the member's reports of loading cover */
    } now, earlier, earliest;

    uint64_t reported_at;
    uint32_t reported_wait_ms;
};

/* Adds what one survey found: totals since the survey before, and the workers that there are now. */
void breakdown_add(struct breakdown *breakdown, const struct work *found);

void breakdown_report(struct breakdown *breakdown, const struct loading *loading, uint64_t now);

/* The means over the last 2 to 5 seconds or so, and the totals. */
struct work breakdown_recent(const struct breakdown *breakdown);
struct work breakdown_total(const struct breakdown *breakdown);

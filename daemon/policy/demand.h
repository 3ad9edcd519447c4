/* Turns a member's measured load into a steady estimate of what it needs and could use. Pure: the caller
 * supplies the time. */
#pragma once

#include <stdint.h>

#include "common/sys/clock.h"

/* How often members are measured. An owner that wakes is noticed within two of these. */
constexpr uint64_t SAMPLE_PERIOD = 40 * MILLISECOND;

/* Below this many CPUs, a member is idle. */
constexpr float IDLE_LOAD = 0.05F;

struct sample {
    uint64_t now;
    float load;       /* threads running or waiting for a CPU, on average since the last sample */
    unsigned home;    /* cores */
    unsigned applied; /* the count of a member that can be resized, else 0 */
    unsigned loan;    /* the part of that which is borrowed */
};

struct demand {
    unsigned need;   /* cores, apart from its loan */
    unsigned busy;   /* the part of those that it has been seen to use */
    unsigned wanted; /* threads */

    uint64_t quiet_since, released_at, hold;
    unsigned quiet_peak;
    uint64_t slack_since, probe_after, backoff;
    uint64_t shed_at, loan_hold; /* when it last gave up a loan, and how long it may leave one idle */
    float last_load;
    bool filled_budget;
    unsigned filled;  /* the count that it last kept busy */
    unsigned plateau; /* the threads that it used when it last left a loan idle */
};

/* How many cores a member wants to run on, once its own are too few. Start from {0}. */
struct spread {
    unsigned cores; /* 0 while its own suffice */

    float usual_waiting;
    unsigned peak; /* the cores that it has used since `since` */
    uint64_t since, drew_back_at, hold;
};

/* `used` is in CPUs, `waiting` is in threads that wait for one, and `own` is in cores. */
void spread_observe(struct spread *spread, uint64_t now, float used, float waiting, unsigned own);

/* A newcomer is taken to need its whole home. */
void demand_start(struct demand *demand, uint64_t now);
void demand_observe(struct demand *demand, const struct sample *sample);

/* Measures one member from the kernel, children included.
 *
 * A sample reads the CPU clocks of the processes already known, and is cheap. A survey walks the process tree
 * and reads every thread's waiting time, and is not. */
#pragma once

#include "common/rules/roles.h"
#include "common/sys/process.h"
#include "daemon/node/breakdown.h"

struct metered {
    pid_t pid;
    uint64_t cpu, wait, reaped; /* as last read */
    uint64_t cpu_at_survey;
    enum role role;
};

/* Start from {0}. */
struct meter {
    struct metered *processes;
    unsigned count, capacity;

    uint64_t cpu, wait; /* totals, in nanoseconds */
    uint64_t surveyed_at, averaged_at, cpu_at_average;
    float use; /* in CPUs, between the last two calls of meter_average() */
    /* Between the last two surveys, in CPUs. `unseen` is the use by children too brief to be sampled. */
    float waiting, unseen;

    struct thread_times main_thread; /* at the last survey */
    struct breakdown breakdown;

    /* For whoever schedules the surveys. */
    uint64_t survey_due, survey_cost;
    pid_t last_pid_at_survey;
};

/* Returns the CPU time used since the last sample. */
uint64_t meter_sample(struct meter *meter);

void meter_average(struct meter *meter, uint64_t now);

/* Descendants for which `separate` is true are measured elsewhere, with all of theirs. */
void meter_survey(struct meter *meter, pid_t root, bool (*separate)(void *context, pid_t pid), void *context,
                  uint64_t now);

/* Starts on `root` alone, without the cost of a survey. */
void meter_start(struct meter *meter, pid_t root, uint64_t now);
void meter_clear(struct meter *meter);

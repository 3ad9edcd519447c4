/* What a member is doing: what it reports, what the kernel measures, and the usage that follows from the two.
 * Pure: the caller supplies the time and the measurements. */
#pragma once

#include "daemon/policy/demand.h"
#include "daemon/policy/policy.h"

/* Start from {0}, and call activity_start(). */
struct activity {
    struct report last_report;
    unsigned threads, loan; /* its grant, as of activity_granted() */
    bool no_loans;          /* it follows its budget, and does not borrow */
    struct demand demand;
    struct spread spread;

    uint64_t accounted_at;
    uint64_t pool_time;            /* thread time that its pool's reports explain, since the last sample */
    uint64_t applied_time;         /* its count, summed over the same time, if it resizes by hand */
    uint64_t active_at, worked_at; /* when its pool last had work, and when it last used a CPU */
    uint64_t reported_at;
    uint64_t exerted_at;   /* when it last did more than an idle program does to stay alive */
    uint64_t unshed_since; /* 0 while it runs no more than its grant */
    bool borrowed;         /* it has had a loan since the last sample */
    bool resting;          /* it has not exerted itself for seconds */
    bool pool_lately;      /* its pool has had work a moment ago */
    bool stalled;          /* its demand is not believed, since it has stopped working or reporting */
    bool barred;           /* it gets no new loan, since it has not shed the last one */
    double loan_seconds, saturated_seconds;
};

/* One sample of a member and its workers. */
struct measurement {
    uint64_t now, elapsed;
    float used, waiting; /* CPUs in use, and threads waiting for one */
};

void activity_start(struct activity *activity, uint64_t now);
void activity_granted(struct activity *activity, unsigned threads, unsigned loan, uint64_t now);

/* Returns false if the report says nothing new. */
bool activity_report(struct activity *activity, const struct report *report, uint64_t now);

/* `grant` is null for a launcher. */
void activity_sample(struct activity *activity, const struct grant *grant,
                     const struct measurement *measured);

/* For a reserved rank, `activity` is that of the process that declared it. */
struct usage activity_usage(const struct activity *activity, const struct grant *grant, bool reserved);

bool usage_equal(const struct usage *a, const struct usage *b);

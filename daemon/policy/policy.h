/* The policy: pure functions of the node, the members and the load, with no clock, I/O or global.
 *
 * policy_budget() answers what each member is guaranteed, and runs when the members change. policy_lend()
 * says who may use the idle cores, and runs when the load changes. Neither depends on the order of the
 * claims. */
#pragma once

#include <sys/types.h>

#include "common/rules/visible.h"
#include "daemon/policy/node.h"
#include "proto/page.h"

enum limit_kind { LIMIT_AFFINITY, LIMIT_CPUSET, LIMIT_QUOTA, LIMIT_JOB_CAP, LIMIT_USER_CAP };
enum { MAX_LIMITS = 8 };

/* Caps the sum of the threads of all claims that have a limit with this key. */
struct limit {
    uint64_t key;
    unsigned threads;
    enum limit_kind kind;
};

/* The CPUs and devices that a scheduler or container gave a job: a node of its own. */
struct scope {
    struct cpuset cpus;
    unsigned processors;
    bool devices[MAX_DEVICES];
    unsigned device_count; /* with those of tasks that have not arrived, or 0 if that is unknown */
};

struct claim {
    uid_t uid;
    uint64_t job;
    uint64_t order; /* within the job; unique there */
    int device;     /* an index, NO_DEVICE or UNKNOWN_DEVICE */
    int scope;      /* an index, or -1 for the node itself */

    const struct cpuset *allowed; /* null: anywhere */
    uint64_t allowed_key;         /* the same for equal sets */
    struct limit limits[MAX_LIMITS];
    unsigned limit_count;

    unsigned
        ceiling; /* the user's count, or 0: its budget if that fits its home, and the limit of its loans */
    unsigned running; /* the count of a fixed or pinned member, or 0 */
    bool pinned;
    bool resting; /* it has done no work for seconds */
};

/* How a budget came about. */
struct arithmetic {
    unsigned processors, devices, cores; /* of its scope */
    bool per_core;   /* it drives no device, so it gets a thread for each core of its part */
    unsigned shares; /* that were split */
    unsigned users, jobs, members;
    unsigned formula; /* the result, before limits */
    int limit;        /* the claim's limit that lowered it last, or -1 */
    unsigned room;    /* the threads that its cores hold, if that lowered it, else 0 */
};

struct grant {
    unsigned available; /* the budget, were there no count of the user's */
    unsigned budget;
    unsigned guaranteed;     /* what it runs without a loan: the budget, or its fixed count */
    struct core_list cores;  /* those that are set aside for it */
    struct core_list home;   /* the same, or none if `homeless` */
    struct core_list spread; /* idle cores for the threads that its own cores do not hold */
    struct core_list lent;   /* one core for each lent thread */
    bool lent_for_long;      /* the loan lasts long enough for all its threads to be bound there */
    bool homeless;           /* its device is unknown, so no core is known to be near */
    bool resting;            /* it has no device and its whole job rests, so the others count without it */
    struct arithmetic arithmetic;
};

/* What a member is doing, in threads. */
struct usage {
    unsigned need;    /* what it keeps busy now, apart from its loan */
    unsigned lasting; /* the most it has needed lately */
    unsigned spread;  /* the cores that it wants to run on, if it has outgrown its own, else 0 */
    unsigned demand;  /* what it could use if lent more; 0 if it cannot be resized */
    unsigned applied; /* what it really runs */
    bool slow;        /* it resizes too slowly for cores that are only idle for the moment */
};

struct load {
    const struct usage *usages; /* one for each claim */
    unsigned outside;           /* CPUs that other processes keep busy */
    const float *core_busy;     /* from 0 to 1, to tell where that is; may be null */
};

/* The claims that share one limit, in fair order. */
struct limit_group {
    unsigned first, count; /* in `limited` */
    unsigned threads;
};

/* The inputs, the results, and memory that is reused from pass to pass. Start from {0}. */
struct policy {
    const struct node *node;
    const struct claim *claims;
    unsigned count;

    struct grant *grants; /* one for each claim */
    struct cpuset free;   /* the CPUs of cores that no owner has needed for a while */
    struct cpuset vacant; /* those of them that are in no busy member's home */

    unsigned *fair_order; /* the claims by user, then job, then order */
    unsigned *limited;
    struct limit_group *groups; /* tightest first */
    unsigned group_count;
    uint16_t *home_cores, *own_cores, *lent_cores;
    unsigned *scratch[4];
    size_t capacity, home_capacity, home_used, own_capacity;
};

/* The node and the claims must outlive the results. */
void policy_budget(struct policy *policy, const struct node *node, const struct claim *claims, unsigned count,
                   const struct scope *scopes, unsigned scope_count);
void policy_lend(struct policy *policy, const struct load *load);

/* Where a claim may run, after policy_lend(). CPU sets are large, so they are built only for those who ask.
 */
void policy_place(const struct policy *policy, unsigned index, struct placement *placement);

void policy_clear(struct policy *policy);

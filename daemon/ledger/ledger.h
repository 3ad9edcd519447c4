/* The ledger: the processes that have joined, the jobs that they form, and the members that follow from them.
 *
 * A process is a member unless it is a launcher or has handed its place to a descendant. A job has one more
 * member for each declared rank that has not started. Members and their grants are derived afresh from the
 * records after any change, so a restarted daemon arrives at the same ones. */
#pragma once

#include <stdlib.h>

#include "common/rules/identity.h"
#include "daemon/ledger/store.h"
#include "daemon/ledger/users.h"
#include "daemon/node/machine.h"
#include "daemon/node/masks.h"
#include "daemon/node/meter.h"
#include "daemon/policy/activity.h"

enum { BUCKETS = 1024, MAX_ANCESTORS = 32 };

/* What a process's request and terms mean on this node. */
struct facts {
    struct identity identity;
    struct visibility visibility;
    int device;              /* an index, NO_DEVICE or UNKNOWN_DEVICE */
    bool picked;             /* the process named that device itself */
    const char *selected_by; /* the variable with which its launcher chose that device, or null */
    unsigned starts;         /* ranks; above 0 it is a launcher */
};

struct process {
    pid_t pid;
    uid_t uid;
    struct user *user;
    struct request request; /* its latest, as it came */
    struct record record;
    struct stored stored;

    struct facts facts;
    struct confinement confinement;
    pid_t ancestors[MAX_ANCESTORS]; /* when it entered, nearest first */
    unsigned ancestor_count;

    struct job *job;
    TAILQ_ENTRY(process) in_job;
    LIST_ENTRY(process) in_bucket;

    /* Derived with the members. */
    struct process *parent; /* its nearest ancestor in the ledger */
    bool has_descendants, has_inner_job;
    int member; /* its index, or -1 */

    struct meter meter;
    struct masks masks;
    struct activity activity;
    struct published {
        unsigned budget, report_kind;
        bool announced; /* watchers know it as a member */
    } published;
    struct watch *watch; /* the monitor's handles */
};

struct job {
    uint64_t id;
    uid_t uid;
    char name[NAME_SIZE];
    uint64_t claimed[MAX_RANKS / 64]; /* the slots of declared ranks that have started */
    uint32_t arrivals;
    TAILQ_HEAD(, process) processes; /* its launch first, then oldest first */
    TAILQ_ENTRY(job) in_ledger;
    LIST_ENTRY(job) in_bucket;

    unsigned first_member, members, reserved;
    bool moved; /* its helper has not been told of a change yet */
};

struct member {
    struct process *process; /* for a reserved rank, the one that declared it */
    int rank;
    bool reserved;
};

struct cap {
    uint64_t job; /* 0 for a user's cap */
    uid_t uid;
    unsigned threads;
};

/* The results of the policy. Member i has claims[i], usages[i] and policy.grants[i]. */
struct roster {
    struct member *members;
    struct claim *claims;
    struct usage *usages;
    unsigned count, capacity;
    struct policy policy;
    uint64_t expires_at; /* when the next reservation lapses, or 0 */
};

/* How much of the roster is out of date. */
enum change { CHANGE_NONE, CHANGE_LOAD, CHANGE_MEMBERS };

struct ledger {
    struct machine machine;
    struct store store;
    struct users users;
    TAILQ_HEAD(, job) jobs;
    LIST_HEAD(, job) jobs_by_id[BUCKETS];
    LIST_HEAD(, process) processes_by_pid[BUCKETS];
    unsigned process_count, members_per_user;
    struct cap *caps;
    unsigned cap_count, cap_capacity;
    struct outside_load {
        float cpus;
        unsigned cores;
        const float *core_busy;
    } outside;

    struct roster roster; /* valid after ledger_update(), until the next change */
    enum change change;
    bool unpublished;
};

#define FOREACH_PROCESS(each, ledger)                                                                        \
    for (struct process * (each) = ledger_first(ledger); (each); (each) = ledger_next(each))

void ledger_init(struct ledger *ledger);

/* Frees everything, and leaves the files for the next daemon. */
void ledger_clear(struct ledger *ledger);

/* Notes a change. Only ledger_update(), in members.h, acts on it. */
static inline void ledger_changed(struct ledger *ledger, enum change change)
{
    ledger->change = change > ledger->change ? change : ledger->change;
}

struct process *ledger_find(const struct ledger *ledger, pid_t pid);
struct process *ledger_first(const struct ledger *ledger);
struct process *ledger_next(const struct process *process);

/* Two users' jobs may have one id only if they are from a stored ledger or a guess, so ANY_USER takes either.
 */
#define ANY_USER ((uid_t) - 1)
struct job *ledger_find_job(const struct ledger *ledger, uint64_t id, uid_t uid);

/* The nearest of a process's ancestors that is in the ledger for the same user, or null. */
struct process *ledger_find_parent(const struct ledger *ledger, const struct process *process);

/* Enters a process in the job that its record names, and takes it out again. */
void ledger_insert(struct ledger *ledger, struct process *process);
void ledger_extract(struct ledger *ledger, struct process *process);

/* Brings the process's file up to date with its record. */
void process_save(struct process *process);

/* Frees a process that is not in the ledger, and whose files are closed. */
void process_free(struct process *process);

static inline struct grant_page *page_of(const struct process *process)
{
    return &process->stored.file->page;
}

static inline const struct grant *grant_of(const struct ledger *ledger, const struct process *process)
{
    return process->member >= 0 ? &ledger->roster.policy.grants[process->member] : nullptr;
}

/* Whether its count follows its grant. */
static inline bool process_follows(const struct process *process)
{
    return process->record.attached && process->activity.last_report.kind != REPORT_FIXED;
}

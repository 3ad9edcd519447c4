/* The ledger: the processes that have joined, the jobs that they form, and the seats that the policy sees.
 *
 * A process is counted, and has a seat, unless it is a launcher or has handed its place to a descendant. A
 * job has one more seat for each declared rank that no process has claimed yet. All of this is derived from
 * the stored records, so a restarted daemon arrives at the same seats. */
#pragma once

#include <stdlib.h>
#include <sys/queue.h>

#include "daemon/ledger/store.h"
#include "daemon/node/machine.h"
#include "daemon/node/meter.h"
#include "daemon/policy/demand.h"

enum request_kind { KIND_LIBRARY, KIND_RUN, KIND_FOUND };
enum { NAME_SIZE = 64, PID_BUCKETS = 1024 };

/* What a request means on this node. */
struct facts {
    enum request_kind kind;
    struct identity identity;
    struct visibility visibility;
    int selected; /* an index into the visible devices that its launcher chose, or -1 */
    const char *selected_by;
    unsigned starts; /* ranks; above 0 it is a launcher */
    bool script, elastic, unbound;
    bool shares_devices, shares_affinity; /* with the other ranks of its launcher */
};

/* What the monitor has seen of a process. */
struct activity {
    struct meter meter;
    struct demand demand;
    uint64_t survey_due, survey_cost;
    pid_t last_pid_at_survey;
    uint64_t accounted_at, pool_time; /* thread time that its pool has owned up to since the last sample */
    uint64_t active_at, worked_at;    /* when its pool last had work, and when it last used a CPU */
    uint64_t reported_at;
    uint64_t unshed_since; /* 0 while it runs no more than its grant */
    bool pool_lately, stalled, barred;
    double loan_seconds, saturated_seconds;
};

struct process {
    pid_t pid;
    uid_t uid;
    struct stored stored;
    json_t *request;
    struct facts facts;
    struct confinement confinement;

    struct job *job;
    struct process *parent;
    unsigned children;
    TAILQ_ENTRY(process) in_job;
    LIST_ENTRY(process) in_bucket;

    int seat;         /* or -1 */
    unsigned threads; /* as last published, with its loan */
    unsigned budget, loan;
    uint64_t steady_print, grant_print; /* fingerprints of what was last published */
    uint64_t placement_epoch;           /* the ledger's, at that time */
    bool announced;
    char *view; /* its Member as JSON, until something in it changes */

    struct activity activity;
    struct watch *watch; /* the monitor's handles */
};

struct job {
    uint64_t id;
    uid_t uid;
    char name[NAME_SIZE];
    char *quoted_name;
    uint64_t claimed[MAX_RANKS / 64];
    TAILQ_HEAD(, process) processes; /* oldest first */
    TAILQ_ENTRY(job) in_ledger;
    LIST_ENTRY(job) in_bucket;
    unsigned first_seat, seats, reserved;
    bool moved;
};

struct seat {
    struct process *process; /* for a reserved rank, the one that declared it */
    int rank;
    bool reserved;
    /* Kept here so that a pass over many seats need not visit their processes. */
    bool scoped;                 /* a scheduler or container may have given it a node of its own */
    unsigned budget, home_cores; /* that its usage was derived from */
};

struct cap {
    uint64_t job; /* 0 for a user's cap */
    uid_t uid;
    unsigned threads;
};

enum member_event { MEMBER_JOINED, MEMBER_CHANGED, MEMBER_LEFT };

struct ledger {
    struct machine machine;
    struct store store;
    TAILQ_HEAD(job_list, job) jobs;
    LIST_HEAD(, job) jobs_by_id[PID_BUCKETS];
    LIST_HEAD(, process) processes_by_pid[PID_BUCKETS];
    unsigned process_count;
    uint64_t earliest_start; /* no process in the ledger is older, so a search for ancestors can stop there */
    struct cap *caps;
    unsigned cap_count, cap_capacity;

    /* Seat i has claims[i], usages[i] and policy.grants[i]. They hold while `stale` is false. */
    struct seat *seats;
    struct claim *claims;
    struct usage *usages;
    unsigned seat_count, seat_capacity;
    struct policy policy;
    bool stale;           /* members, limits or the node have changed */
    unsigned sound_seats; /* how many of the first seats no such change bears on */
    bool load_changed;    /* only the load has */
    bool unpublished;

    float outside_load;
    unsigned outside_cores;
    const float *core_busy;
    struct cpuset published_free;
    uint64_t placement_epoch; /* moves when something changes that bears on every member's CPUs */

    /* Called while the member still has its seat. May be NULL. */
    void (*on_event)(void *context, enum member_event event, struct process *process);
    void *context;
};

#define FOREACH_PROCESS(each, ledger)                                                                        \
    for (struct process * (each) = ledger_first(ledger); (each); (each) = ledger_next(each))

void ledger_init(struct ledger *ledger);

/* Call it when anything changes that a job's seats are derived from. NULL stands for every job. */
void ledger_mark_stale(struct ledger *ledger, const struct job *job);

struct process *ledger_find(const struct ledger *ledger, pid_t pid);
struct job *ledger_find_job(const struct ledger *ledger, uint64_t id, uid_t uid);
struct process *ledger_first(const struct ledger *ledger);
struct process *ledger_next(const struct process *process);

/* The nearest of `pid` and its ancestors that is in the ledger for this user, or NULL. */
struct process *ledger_find_ancestor(const struct ledger *ledger, pid_t pid, uid_t uid);

/* Enters a process in the job and under the parent that its record names. */
void ledger_insert(struct ledger *ledger, struct process *process);
void ledger_extract(struct ledger *ledger, struct process *process);

/* Frees a process that is not in the ledger, and whose files are closed. */
void process_free(struct process *process);

/* Frees everything, and leaves the records for the next daemon. */
void ledger_clear(struct ledger *ledger);

static inline struct record *record_of(const struct process *process)
{
    return process->stored.record;
}

static inline bool process_counted(const struct process *process)
{
    return record_of(process)->attached || (!process->facts.starts && !process->children);
}

static inline void process_forget_view(struct process *process)
{
    free(process->view);
    process->view = NULL;
}

static inline bool slot_claimed(const struct job *job, unsigned slot)
{
    return job->claimed[slot / 64] >> slot % 64 & 1;
}

/* The team: the threads that do pool work in this process, and the state that they share. All pools of a
 * process use one team.
 *
 * Workers are the library's threads, numbered from 1. A thread of the program is a caller while it does pool
 * work. With a grant of g, worker i may work while i <= g - callers, so the highest workers step back first
 * and the others keep their caches. The first caller to arrive is the lead. It is counted apart from the
 * other callers, so that only the last allowed worker reads the word that a lone caller keeps writing.
 *
 * Workers find their own work, except in a gang. Whoever has work publishes it and then looks for sleeping
 * workers. A worker marks itself asleep and then looks for work once more. At least one of the two sees the
 * other, provided that the atomics are sequentially consistent, as all in this folder are unless they say
 * otherwise. tests/pool/model checks this, and meson.build lists the folder's files from the bottom up. */
#pragma once

#include <pthread.h>
#include <sys/param.h>

#include "client/lib/member.h"

/* Aligned to two lines, since processors fetch them in pairs. */
#define OWN_CACHE_LINE alignas(128)

enum {
    MAX_WORKERS = MAX_THREADS,
    LOOP_SLOTS = 32, /* loops open at once; any more run on their callers alone */
    NO_CPU = -1,
};

enum worker_state { WORKER_FREE, WORKER_BUSY, WORKER_RESERVED, WORKER_IN_GANG };

/* The outcome of a worker's look for work. "Too late" means that another thread got there first. */
enum finding { FOUND_NOTHING, FOUND_TOO_LATE, FOUND_WORK };

/* The affinity that a worker or lane last gave itself, and what that was based on. */
struct binding {
    unsigned callback_serial;
    _Atomic uint64_t grant_version;
    _Atomic bool moved_by_waker;
    struct cpuset cpus;
};

struct worker {
    /* A gang's caller writes these while the worker is free or reserved. */
    OWN_CACHE_LINE _Atomic enum worker_state state;
    int gang_task;
    struct gang *gang;
    struct worker *next_reserved;

    OWN_CACHE_LINE unsigned id;
    pthread_t thread;
    _Atomic int cpu;       /* where it last woke or yielded */
    bool worked_elsewhere; /* its last work was not the lead's loop */
    bool worked_in_gang;   /* its last work was a gang's task */
    struct host_queue *last_queue;
    struct slot_memory {
        uint32_t tried_tag;        /* the last loop in which it tried its own part */
        uint64_t searched_version; /* the slot's version when it last found nothing to steal */
    } slots[LOOP_SLOTS];
    struct binding binding;
};

extern struct team {
    /* These are seldom written. */
    OWN_CACHE_LINE allot_member *member;
    _Atomic unsigned started; /* workers 1 to `started` exist */
    _Atomic unsigned other_callers;
    _Atomic unsigned active_pools;
    _Atomic unsigned slots_used;
    _Atomic bool parks_at_once; /* from allot_pool_deactivate() until a worker is next woken */
    _Atomic bool stopping;
    _Atomic unsigned polling_worker; /* it will wake by itself soon, and need not be woken for a task */

    OWN_CACHE_LINE _Atomic uint32_t awake[MAX_WORKERS / 32 + 1]; /* bit i - 1 for worker i; their futexes */
    OWN_CACHE_LINE _Atomic unsigned busy_elsewhere; /* workers busy with anything but the lead's loop */
    OWN_CACHE_LINE _Atomic uint32_t lead; /* counts arrivals and departures, so is odd while there is one */
    OWN_CACHE_LINE _Atomic bool waiter_runs_tasks; /* a thread of the program has lately waited for some */
    OWN_CACHE_LINE _Atomic int caller_cpu;         /* where a caller last woke a worker or yielded */
    struct {
        OWN_CACHE_LINE _Atomic bool open;
    } loops[LOOP_SLOTS]; /* one for each slot of loop.c; the first is the lead's */

    OWN_CACHE_LINE pthread_mutex_t lock; /* for starting threads, and the lists of queues and groups */
    void *(*worker_main)(void *worker);
    uint64_t retry_start_at;
    struct worker *workers[MAX_WORKERS + 1];
} team;

/* What the calling thread is in the middle of. */
extern thread_local struct thread_state {
    struct worker *worker; /* null on any other thread */
    bool counted;          /* against the grant, as a worker or a caller */
    unsigned loops, tasks; /* how deeply it is nested in each */
    struct runner *runner; /* the innermost; see host_queue.c */
} this_thread;

static inline bool thread_is_nested(void)
{
    return this_thread.loops || this_thread.tasks;
}

/* Not inline: with a copy in each of the workers' polls, short uneven loops measure 3% slower. */
unsigned team_grant(void);

/* The threads that the grant leaves for the lead and the workers. */
static inline int team_room(void)
{
    return (int)team_grant() - (int)atomic_load(&team.other_callers);
}

static inline bool team_allows(unsigned id)
{
    int room = team_room();
    return (int)id < room || ((int)id == room && !(atomic_load(&team.lead) & 1));
}

/* The highest worker that may work now, or 0. */
static inline unsigned team_allowed(void)
{
    int allowed = team_room() - (int)(atomic_load(&team.lead) & 1);
    return MAX(allowed, 0);
}

static inline bool team_has_caller(void)
{
    return atomic_load(&team.lead) & 1 || atomic_load(&team.other_callers);
}

static inline _Atomic uint32_t *awake_word(unsigned id)
{
    return &team.awake[(id - 1) / 32];
}

static inline uint32_t awake_bit(unsigned id)
{
    return UINT32_C(1) << (id - 1) % 32;
}

static inline bool team_is_awake(unsigned id)
{
    return atomic_load(awake_word(id)) & awake_bit(id);
}

/* A worker that has not been started counts as asleep. */
static inline unsigned team_lowest_asleep(void)
{
    unsigned base = 0;
    uint32_t asleep;
    while (!(asleep = ~atomic_load(&team.awake[base / 32])))
        base += 32;
    return base + __builtin_ctz(asleep) + 1;
}

unsigned team_count_awake(unsigned highest);
unsigned team_highest_awake(void);
bool team_has_open_loop(void);

/* A worker brackets its work with these, so that no gang reserves it meanwhile. False if one just has. */
bool worker_mark_busy(struct worker *worker, bool elsewhere);
void worker_mark_free(struct worker *worker, bool elsewhere);

static inline void atomic_raise(_Atomic unsigned *value, unsigned at_least)
{
    for (unsigned now = atomic_load(value); now < at_least;)
        if (atomic_compare_exchange_weak(value, &now, at_least))
            return;
}

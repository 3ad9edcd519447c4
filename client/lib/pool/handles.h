/* What lies behind the public handles. */
#pragma once

#include <sys/queue.h>

#include "client/lib/pool/countdown.h"
#include "client/lib/pool/demand.h"
#include "client/lib/pool/ring.h"

/* A pool is a handle on the team, with a cap and a profile of its own. */
struct allot_pool {
    _Atomic unsigned limit; /* from 1 to member_max_threads() */
    _Atomic bool active;
    allot_span_fn *profile;
    void *profile_arg;
    allot_queue *detached_loops;
};

struct allot_group {
    OWN_CACHE_LINE struct countdown unfinished;
    _Atomic bool lost_tasks;
    LIST_ENTRY(allot_group) link;
};

/* The start of a host queue or a lane. */
struct allot_queue {
    allot_pool *pool;
    bool is_lane;
    bool has_interpreter;
    _Atomic bool cancelled;
};

static inline unsigned pool_limit(const allot_pool *pool)
{
    return atomic_load(&pool->limit);
}

static inline unsigned pool_threads(const allot_pool *pool)
{
    unsigned grant = team_grant(), limit = pool_limit(pool);
    return MIN(grant, limit);
}

/* For work that was cut to fit the present grant: notes how many threads it could have used. */
static inline void pool_note_width(const allot_pool *pool, size_t width)
{
    if (pool)
        demand_note(MIN(width, pool_limit(pool)));
}

/* 0 while profiling is off. */
static inline uint64_t span_begin(const allot_pool *pool)
{
    return pool && pool->profile ? clock_now() : 0;
}

static inline void span_end(const allot_pool *pool, uint64_t began, const char *name, size_t items)
{
    if (began)
        pool->profile(pool->profile_arg, &(allot_span){name, items, began, clock_now()});
}

/* Runs a task, or drops it if the queue is cancelled. It does not count the task's group down. */
static inline void task_run(const allot_queue *queue, const struct task *task)
{
    if (atomic_load(&queue->cancelled)) {
        if (task->group)
            atomic_store(&task->group->lost_tasks, true);
        return;
    }
    uint64_t began = span_begin(queue->pool);
    task->fn(task->arg);
    span_end(queue->pool, began, task->name ? task->name : "task", 0);
}

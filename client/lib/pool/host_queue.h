/* Host queues: tasks that are run by the workers, and by the threads that wait for them. */
#pragma once

#include "client/lib/pool/handles.h"
#include "common/rules/queue_plan.h"

struct host_options {
    unsigned width; /* 0: the grant */
    bool planned;   /* the width is that of the plan for `place` */
    enum queue_place place;
    bool for_detached_loops; /* the program's own threads stay out */
};

/* null if there is no memory. */
allot_queue *host_queue_new(allot_pool *pool, struct host_options options);

unsigned host_queue_width(const allot_queue *queue);
void host_queues_follow_limit(const allot_pool *pool);
int host_queue_submit(allot_queue *queue, const struct task *task);

/* Runs tasks or waits until the queue is empty and idle. Returns a number that any work on it changes. */
uint64_t host_queue_settle(allot_queue *queue);

/* Keeps a settled queue for reuse, since workers may still be looking at it. */
void host_queue_retire(allot_queue *queue);

/* Wakes workers for queues that have tasks and room. Call it when a thread stops being available to them, or
 * when more workers become allowed. */
void host_queues_wake_workers(void);

/* The grant under which all tasks that are queued or running now could run. */
unsigned host_queues_demand(void);

/* Whether host_queues_work() would find something to do. */
bool host_queues_need(const struct worker *worker);
enum finding host_queues_work(struct worker *worker);

/* Runs what it can of the group's tasks. False if that was none. */
bool host_queues_run_group(allot_group *group);

/* Whether any queue has a task of the group. One that arrives after this look wakes the group's waiters. */
bool host_queues_hold(const allot_group *group);

/* Call these with no workers left. */
void host_queues_free(void);
void host_queues_reset_in_child(void);

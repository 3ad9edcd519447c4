/* Host queues: tasks that the workers run, with the help of those who wait for them. */
#pragma once

#include "client/lib/pool/queue.h"
#include "common/rules/queue_plan.h"

struct host_rules {
    unsigned width; /* 0: the grant */
    bool planned;   /* the width is that of the plan for `place` */
    enum queue_place place;
    bool for_detached_loops; /* the program's own threads stay out */
};

/* NULL if there is no memory. */
RARE allot_queue *host_queue_new(allot_pool *pool, struct host_rules rules);

unsigned host_queue_width(const allot_queue *queue);
RARE void host_queues_follow_limit(const allot_pool *pool);
int host_queue_submit(allot_queue *queue, const struct task *task);

/* Helps or waits until the queue is empty and idle. Returns a number that any work on it changes. */
RARE uint64_t host_queue_settle(allot_queue *queue);

/* Keeps a settled queue for reuse, since workers may still be looking at it. */
RARE void host_queue_retire(allot_queue *queue);

/* Wakes workers for queues that have tasks and room. Call it when a thread stops being available to them, or
 * when more workers become allowed. */
void host_queues_offer(void);

/* The grant under which all tasks that are queued or running now could run. */
RARE unsigned host_queues_demand(void);

/* Whether host_queues_help() would find something to do. */
bool host_queues_need(const struct worker *worker);
enum finding host_queues_help(struct worker *worker);

/* Runs what it can of the group's tasks. False if that was none. */
bool host_queues_help_group(allot_group *group);

/* Whether any queue has a task of the group. One that arrives after this look calls the group's helpers. */
bool host_queues_hold(const allot_group *group);

/* With no workers left. */
RARE void host_queues_free(void);
RARE void host_queues_reset_in_child(void);

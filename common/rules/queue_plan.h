/* The queues that an interpreter gets. The pool applies this plan, and `allot plan` prints it. */
#pragma once

#include <stddef.h>

enum queue_place { QUEUES_FOR_ACCELERATOR, QUEUES_FOR_CPU, QUEUES_FOR_SERIAL_RUN };

enum {
    QUEUE_HOST_MAX = 4,
    QUEUE_HOST_RESERVE = 2,   /* threads left for driving an accelerator */
    QUEUE_PREPARE_OPS = 1000, /* only larger programs repay a prepare lane */
};

/* How many tasks each queue runs at once. */
struct queue_plan {
    unsigned host, device, gc, prepare;
};

static inline struct queue_plan queue_plan(enum queue_place place, size_t ops, unsigned grant)
{
    unsigned reserve = place == QUEUES_FOR_ACCELERATOR ? QUEUE_HOST_RESERVE : 0;
    unsigned host = grant > reserve ? grant - reserve : 1;
    if (host > QUEUE_HOST_MAX)
        host = QUEUE_HOST_MAX;
    return (struct queue_plan){
        .host = place == QUEUES_FOR_SERIAL_RUN ? 0 : host,
        .device = place != QUEUES_FOR_CPU,
        .gc = 1,
        .prepare = ops > QUEUE_PREPARE_OPS,
    };
}

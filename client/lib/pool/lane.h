/* Lanes: queues that run their tasks in order, on a thread of their own. */
#pragma once

#include "client/lib/pool/handles.h"

/* null if there is no memory. */
allot_queue *lane_new(allot_pool *pool, const char *thread_name);

int lane_submit(allot_queue *queue, const struct task *task);

/* Waits until the lane is empty and idle. Returns how many tasks it has run. */
uint64_t lane_settle(allot_queue *queue);

void lane_free(allot_queue *queue);
void lanes_reset_in_child(void);

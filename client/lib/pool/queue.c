/* The public calls on queues and interpreters. */
#include <errno.h>
#include <stdlib.h>

#include "client/lib/pool/host_queue.h"
#include "client/lib/pool/lane.h"

enum { ROLES = ALLOT_PREPARE + 1 };

struct allot_interpreter {
    allot_queue *queues[ROLES];
};

int allot_queue_new(allot_pool *pool, unsigned width, allot_queue **queue)
{
    if (!pool || !queue)
        return -EINVAL;
    allot_queue *made = host_queue_new(pool, (struct host_options){.width = width});
    if (!made)
        return -ENOMEM;
    *queue = made;
    return 0;
}

unsigned allot_queue_width(const allot_queue *queue)
{
    return !queue ? 0 : queue->is_lane ? 1 : host_queue_width(queue);
}

int allot_submit(allot_queue *queue, allot_group *group, const char *name, allot_task_fn *fn, void *arg)
{
    if (!queue || !fn)
        return -EINVAL;
    struct task task = {fn, arg, group, name};
    return queue->is_lane ? lane_submit(queue, &task) : host_queue_submit(queue, &task);
}

bool allot_in_task(void)
{
    return this_thread.tasks > 0;
}

/* Waits for each queue in turn. Returns a number that any work on them changes. */
static uint64_t settle(allot_queue *const *queues, size_t count)
{
    uint64_t activity = 0;
    for (size_t i = 0; i < count; i++)
        if (queues[i])
            activity += queues[i]->is_lane ? lane_settle(queues[i]) : host_queue_settle(queues[i]);
    return activity;
}

static void shut_down(allot_queue *const *queues, size_t count, allot_shutdown shutdown)
{
    for (size_t i = 0; i < count; i++)
        if (queues[i] && shutdown == ALLOT_CANCEL)
            atomic_store(&queues[i]->cancelled, true);
    /* One queue's tasks may refill another that has settled already. */
    for (uint64_t activity = settle(queues, count), again; (again = settle(queues, count)) != activity;)
        activity = again;
    for (size_t i = 0; i < count; i++)
        if (queues[i])
            (queues[i]->is_lane ? lane_free : host_queue_retire)(queues[i]);
}

void allot_queue_free(allot_queue *queue, allot_shutdown shutdown)
{
    if (queue && !queue->has_interpreter)
        shut_down(&queue, 1, shutdown);
}

int allot_interpreter_new(allot_pool *pool, allot_place place, size_t ops, bool serial,
                          allot_interpreter **interpreter)
{
    if (!pool || !interpreter || (place != ALLOT_ON_CPU && place != ALLOT_ON_ACCELERATOR))
        return -EINVAL;
    allot_interpreter *made = calloc(1, sizeof *made);
    if (!made)
        return -ENOMEM;
    struct host_options options = {.planned = true,
                                   .place = place == ALLOT_ON_CPU ? QUEUES_FOR_CPU : QUEUES_FOR_ACCELERATOR};
    struct queue_plan plan = queue_plan(serial ? QUEUES_FOR_SERIAL_RUN : options.place, ops, 1);
    const unsigned widths[ROLES] = {plan.host, plan.device, plan.gc, plan.prepare};
    static const char *const thread_names[ROLES] = {nullptr, "allot-device", "allot-gc", "allot-prepare"};
    for (int role = 0; role < ROLES; role++) {
        if (widths[role] == 0)
            continue;
        made->queues[role] =
            role == ALLOT_HOST ? host_queue_new(pool, options) : lane_new(pool, thread_names[role]);
        if (!made->queues[role]) {
            allot_interpreter_free(made, ALLOT_DRAIN);
            return -ENOMEM;
        }
        made->queues[role]->has_interpreter = true;
    }
    *interpreter = made;
    return 0;
}

allot_queue *allot_interpreter_queue(const allot_interpreter *interpreter, allot_role role)
{
    return (unsigned)role < ROLES ? interpreter->queues[role] : nullptr;
}

void allot_interpreter_free(allot_interpreter *interpreter, allot_shutdown shutdown)
{
    if (interpreter)
        shut_down(interpreter->queues, ROLES, shutdown);
    free(interpreter);
}

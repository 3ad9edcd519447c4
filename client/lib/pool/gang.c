/* A gang's tasks may wait for each other, so each needs a thread before any starts. The caller first reserves
 * a free worker for each, starting new ones if it must, and only then assigns the tasks. */
#include "client/lib/pool/gang.h"

#include <errno.h>

#include "client/lib/pool/caller.h"
#include "client/lib/pool/float_mode.h"
#include "client/lib/pool/host_queue.h"

struct gang {
    OWN_CACHE_LINE allot_launch_fn *fn;
    void *arg;
    int tasks;
    uint32_t float_mode;
    _Atomic int result;
    struct countdown running;
};

static void run_task(struct gang *gang, int task)
{
    this_thread.loops++;
    keep_first_failure(&gang->result, gang->fn(task, gang->tasks, gang->arg));
    this_thread.loops--;
}

void gang_work(struct worker *worker)
{
    struct gang *gang = worker->gang;
    worker->worked_in_gang = true;
    atomic_fetch_add(&team.busy_elsewhere, 1);
    host_queues_wake_workers();
    uint32_t own_mode = float_mode_swap(gang->float_mode);
    run_task(gang, worker->gang_task);
    float_mode_swap(own_mode);
    worker_mark_free(worker, true);
    countdown_finish(&gang->running, 1);
}

/* Links `count` reserved workers through next_reserved. False, with none reserved, if there are too few. */
static bool reserve(int count, struct worker **first)
{
    struct worker **link = first;
    for (unsigned id = 1; count > 0 && id <= MAX_WORKERS && start_workers(id); id++) {
        struct worker *worker = team.workers[id];
        enum worker_state expected = WORKER_FREE;
        if (atomic_compare_exchange_strong(&worker->state, &expected, WORKER_RESERVED)) {
            *link = worker;
            link = &worker->next_reserved;
            count--;
        }
    }
    *link = nullptr;
    if (count == 0)
        return true;
    for (struct worker *worker = *first, *next; worker; worker = next) {
        next = worker->next_reserved;
        worker_mark_free(worker, false);
    }
    return false;
}

static void assign_tasks(struct gang *gang, struct worker *first)
{
    int task = 1;
    for (struct worker *worker = first, *next; worker; worker = next) {
        next = worker->next_reserved;
        worker->gang = gang;
        worker->gang_task = task++;
        atomic_store(&worker->state, WORKER_IN_GANG);
        wake_worker(worker->id);
    }
}

int allot_gang(allot_pool *pool, const char *name, int tasks, allot_launch_fn *fn, void *arg, int *result)
{
    if (!pool || tasks < 0 || tasks > MAX_THREADS)
        return -EINVAL;
    if (tasks == 0) {
        tasks = (int)pool_threads(pool);
        pool_note_width(pool, SIZE_MAX);
    }
    uint64_t began = span_begin(pool);
    struct gang gang = {fn, arg, tasks, float_mode_get(), .running = {(tasks - 1) * COUNTDOWN_ONE}};
    enum caller_role role = caller_enter(&this_thread);
    demand_note(tasks);
    struct worker *first;
    bool complete = reserve(tasks - 1, &first);
    if (complete) {
        assign_tasks(&gang, first);
        run_task(&gang, 0);
        countdown_wait(&gang.running);
    }
    if (caller_leave(&this_thread, role))
        host_queues_wake_workers();
    if (!complete)
        return -EAGAIN;
    span_end(pool, began, name ? name : "gang", tasks);
    if (result)
        *result = gang.result;
    return 0;
}

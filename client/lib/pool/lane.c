/* A lane's thread mostly waits for a device or for its next task, so it never spins. */
#include "client/lib/pool/lane.h"

#include <errno.h>
#include <stdlib.h>

#include "client/lib/pool/placement.h"
#include "client/lib/pool/wake.h"
#include "common/sys/thread.h"

struct lane {
    allot_queue queue;
    const char *thread_name;
    LIST_ENTRY(lane) link;

    pthread_mutex_t lock;
    pthread_cond_t filled, settled;
    struct ring tasks;
    uint64_t finished;
    pthread_t thread;
    bool has_thread, running, closing;
};

/* Under the team's lock. */
static LIST_HEAD(, lane) lanes;

static void init_locks(struct lane *lane)
{
    pthread_mutex_init(&lane->lock, nullptr);
    pthread_cond_init(&lane->filled, nullptr);
    pthread_cond_init(&lane->settled, nullptr);
}

allot_queue *lane_new(allot_pool *pool, const char *thread_name)
{
    struct lane *lane = malloc(sizeof *lane);
    if (!lane)
        return nullptr;
    *lane = (struct lane){{.pool = pool, .is_lane = true}, thread_name};
    init_locks(lane);
    pthread_mutex_lock(&team.lock);
    LIST_INSERT_HEAD(&lanes, lane, link);
    pthread_mutex_unlock(&team.lock);
    return &lane->queue;
}

/* Needs the lane's lock. `binding` is null when a submitter runs the tasks, for lack of a thread. */
static void run_all(struct lane *lane, struct binding *binding)
{
    lane->running = true;
    this_thread.tasks++;
    while (ring_count(&lane->tasks)) {
        struct task task = ring_take_oldest(&lane->tasks);
        pthread_mutex_unlock(&lane->lock);
        if (binding)
            binding_follow(binding);
        task_run(&lane->queue, &task);
        if (task.group)
            countdown_finish(&task.group->unfinished, 1);
        pthread_mutex_lock(&lane->lock);
        lane->finished++;
    }
    this_thread.tasks--;
    lane->running = false;
    pthread_cond_broadcast(&lane->settled);
}

static void *lane_main(void *arg)
{
    struct lane *lane = arg;
    struct binding binding = {};
    pthread_mutex_lock(&lane->lock);
    while (!lane->closing) {
        run_all(lane, &binding);
        pthread_cond_wait(&lane->filled, &lane->lock);
    }
    pthread_mutex_unlock(&lane->lock);
    return nullptr;
}

int lane_submit(allot_queue *queue, const struct task *task)
{
    struct lane *lane = (struct lane *)queue;
    pthread_mutex_lock(&lane->lock);
    bool pushed = ring_reserve(&lane->tasks, 1);
    if (pushed)
        ring_push(&lane->tasks, task);
    if (pushed && task->group)
        countdown_add(&task->group->unfinished, 1);
    if (!lane->has_thread && !lane->running) {
        lane->has_thread = thread_start(&lane->thread, lane->thread_name, lane_main, lane);
        if (!lane->has_thread)
            run_all(lane, nullptr);
    }
    pthread_cond_signal(&lane->filled);
    pthread_mutex_unlock(&lane->lock);
    return pushed ? 0 : -ENOMEM;
}

uint64_t lane_settle(allot_queue *queue)
{
    struct lane *lane = (struct lane *)queue;
    pthread_mutex_lock(&lane->lock);
    while (lane->running || ring_count(&lane->tasks))
        pthread_cond_wait(&lane->settled, &lane->lock);
    uint64_t finished = lane->finished;
    pthread_mutex_unlock(&lane->lock);
    return finished;
}

void lane_free(allot_queue *queue)
{
    struct lane *lane = (struct lane *)queue;
    pthread_mutex_lock(&lane->lock);
    lane->closing = true;
    pthread_cond_signal(&lane->filled);
    pthread_mutex_unlock(&lane->lock);
    if (lane->has_thread)
        pthread_join(lane->thread, nullptr);
    pthread_mutex_lock(&team.lock);
    LIST_REMOVE(lane, link);
    pthread_mutex_unlock(&team.lock);
    ring_clear(&lane->tasks);
    free(lane);
}

void lanes_reset_in_child(void)
{
    struct lane *lane;
    LIST_FOREACH(lane, &lanes, link) {
        init_locks(lane);
        ring_clear(&lane->tasks);
        lane->has_thread = lane->running = false;
    }
}

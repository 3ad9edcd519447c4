/* The public calls on pools, and the start and end of the team. */
#include <errno.h>
#include <stdlib.h>

#include "client/lib/pool/group.h"
#include "client/lib/pool/host_queue.h"
#include "client/lib/pool/lane.h"
#include "client/lib/pool/loop.h"
#include "client/lib/pool/placement.h"
#include "client/lib/pool/trace.h"
#include "client/lib/pool/wake.h"
#include "client/lib/pool/worker.h"

/* Held while the first pool sets the team up and the last takes it down. */
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned pools;

static void before_fork(void)
{
    pthread_mutex_lock(&pools_lock);
    pthread_mutex_lock(&team.lock);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&team.lock);
    pthread_mutex_unlock(&pools_lock);
}

static void after_fork_in_child(void)
{
    workers_reset_in_child();
    loops_reset();
    host_queues_reset_in_child();
    lanes_reset_in_child();
    groups_reset_in_child();
    demand_forget();
    placement_reset_in_child();
    trace_reset_in_child();
    after_fork();
}

static void set_up_process(void)
{
    pthread_mutex_init(&team.lock, nullptr);
    /* The layers that start threads lie below the code that those threads call. */
    team.worker_main = worker_main;
    demand_queues = (struct demand_queues){host_queues_demand, host_queues_wake_workers};
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

static int attach(allot_member *member)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_process);
    pthread_mutex_lock(&pools_lock);
    int error = pools == 0 ? trace_open() : 0;
    if (!error && pools++ == 0) {
        team.member = member;
        placement_begin();
    }
    pthread_mutex_unlock(&pools_lock);
    return error;
}

static void detach(void)
{
    pthread_mutex_lock(&pools_lock);
    if (--pools == 0) {
        demand_stop();
        stop_workers();
        demand_forget();
        loops_reset();
        host_queues_free();
        trace_flush();
    }
    pthread_mutex_unlock(&pools_lock);
}

int allot_pool_new(allot_member *member, allot_pool **pool)
{
    if (!member || !pool)
        return -EINVAL;
    allot_pool *made = calloc(1, sizeof *made);
    int error = made ? attach(member) : -ENOMEM;
    if (error) {
        free(made);
        return error;
    }
    made->limit = member_max_threads(member);
    made->profile = trace_is_open() ? trace_span : nullptr;
    made->detached_loops = host_queue_new(made, (struct host_options){.for_detached_loops = true});
    if (!made->detached_loops) {
        allot_pool_free(made);
        return -ENOMEM;
    }
    *pool = made;
    return 0;
}

void allot_pool_free(allot_pool *pool)
{
    if (!pool)
        return;
    allot_queue_free(pool->detached_loops, ALLOT_DRAIN);
    if (atomic_load(&pool->active))
        allot_pool_deactivate(pool);
    allot_pool_affinity(pool, nullptr, nullptr);
    detach();
    free(pool);
}

void allot_pool_limit(allot_pool *pool, unsigned threads)
{
    unsigned most = member_max_threads(team.member);
    atomic_store(&pool->limit, threads ? MIN(threads, most) : most);
    host_queues_follow_limit(pool);
}

unsigned allot_pool_threads(const allot_pool *pool)
{
    return pool ? pool_threads(pool) : 1;
}

unsigned allot_pool_workers(const allot_pool *pool)
{
    return pool ? member_max_threads(team.member) : 1;
}

void allot_pool_activate(allot_pool *pool)
{
    if (!atomic_exchange(&pool->active, true))
        atomic_fetch_add(&team.active_pools, 1);
    unsigned threads = allot_pool_threads(pool);
    for (unsigned id = 1; id < threads; id++)
        wake_worker(id);
    demand_note(pool_limit(pool));
}

void allot_pool_deactivate(allot_pool *pool)
{
    if (atomic_exchange(&pool->active, false))
        atomic_fetch_sub(&team.active_pools, 1);
    atomic_store(&team.parks_at_once, true);
    demand_note_deactivation();
}

void allot_pool_profile(allot_pool *pool, allot_span_fn *fn, void *arg)
{
    pool->profile = fn;
    pool->profile_arg = arg;
}

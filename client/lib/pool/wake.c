#include "client/lib/pool/wake.h"

#include <stdlib.h>

#include "client/lib/pool/placement.h"
#include "client/lib/pool/wait.h"
#include "common/sys/thread.h"

constexpr uint64_t START_RETRY_INTERVAL = 100 * MILLISECOND;

/* Needs the team's lock. A worker starts awake. */
static bool start_next_worker(void)
{
    unsigned id = atomic_load(&team.started) + 1;
    struct worker *worker = aligned_alloc(alignof(struct worker), sizeof *worker);
    if (!worker)
        return false;
    *worker = (struct worker){.id = id, .cpu = NO_CPU};
    uint32_t bit = awake_bit(id);
    atomic_fetch_or(awake_word(id), bit);
    if (!thread_start(&worker->thread, nullptr, team.worker_main, worker)) {
        atomic_fetch_and(awake_word(id), ~bit);
        free(worker);
        return false;
    }
    team.workers[id] = worker;
    atomic_store(&team.started, id);
    return true;
}

/* Whether it was this call that started worker `id`. */
static bool start_up_to(unsigned id)
{
    bool started = false;
    pthread_mutex_lock(&team.lock);
    while (atomic_load(&team.started) < id && !atomic_load(&team.stopping) &&
           clock_coarse() >= team.retry_start_at)
        if (!(started = start_next_worker()))
            team.retry_start_at = clock_coarse() + START_RETRY_INTERVAL;
    pthread_mutex_unlock(&team.lock);
    return started;
}

bool start_workers(unsigned id)
{
    return id <= atomic_load(&team.started) || start_up_to(id) || id <= atomic_load(&team.started);
}

bool wake_worker(unsigned id)
{
    if (atomic_load(&team.parks_at_once))
        atomic_store(&team.parks_at_once, false);
    if (id > atomic_load(&team.started) && start_up_to(id))
        return true;
    if (id > atomic_load(&team.started) || team_is_awake(id) ||
        atomic_fetch_or(awake_word(id), awake_bit(id)) & awake_bit(id))
        return false;
    placement_note_cpu();
    /* A worker that is stopping may be gone already. */
    if (!atomic_load(&team.stopping))
        placement_prepare_wake(team.workers[id]);
    wake_bits(awake_word(id), awake_bit(id));
    return true;
}

void wake_one_worker(unsigned highest)
{
    /* Another thread may get to the same sleeper first. */
    for (unsigned id; (id = team_lowest_asleep()) <= highest;)
        if (wake_worker(id) || id > atomic_load(&team.started))
            return;
}

static void forget_workers(void)
{
    for (unsigned id = 1; id <= team.started; id++)
        free(team.workers[id]);
    for (size_t word = 0; word < MAX_WORKERS / 32; word++)
        team.awake[word] = 0;
    team.started = 0;
    team.retry_start_at = 0;
}

void stop_workers(void)
{
    pthread_mutex_lock(&team.lock);
    atomic_store(&team.stopping, true);
    pthread_mutex_unlock(&team.lock);
    for (unsigned id = 1; id <= team.started; id++)
        wake_worker(id);
    for (unsigned id = 1; id <= team.started; id++)
        pthread_join(team.workers[id]->thread, nullptr);
    forget_workers();
    team.stopping = false;
}

void workers_reset_in_child(void)
{
    forget_workers();
    team.other_callers = 0;
    team.busy_elsewhere = 0;
    team.lead = 0;
    team.polling_worker = 0;
    this_thread = (struct thread_state){};
}

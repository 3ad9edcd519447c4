#include "client/lib/pool/worker.h"

#include <stdio.h>
#include <unistd.h>

#include "client/lib/pool/demand.h"
#include "client/lib/pool/gang.h"
#include "client/lib/pool/host_queue.h"
#include "client/lib/pool/loop.h"
#include "client/lib/pool/placement.h"
#include "client/lib/pool/wait.h"

/* An idle worker spins briefly, or for longer if that would have bridged its last gap. */
constexpr uint64_t BRIEF_SPIN = 100 * MICROSECOND;
constexpr uint64_t LONG_SPIN = 600 * MICROSECOND;

/* Work that is over sooner is not worth taking from another thread. */
constexpr uint64_t STEAL_DELAY = 300;

constexpr uint64_t NAP = 4 * MILLISECOND;
constexpr uint64_t POLL_INTERVAL = 200 * MICROSECOND;

enum { MOST_FINDINGS_PER_YIELD = 128, SHORT_LOOPS_PER_NAP = 20 };

static bool has_reason_to_wake(struct worker *worker)
{
    return atomic_load(&worker->state) == WORKER_IN_GANG || atomic_load(&team.stopping) ||
           (team_allows(worker->id) && loops_have_changed(worker)) || host_queues_need(worker);
}

static void park(struct worker *worker)
{
    _Atomic uint32_t *word = awake_word(worker->id);
    uint32_t bit = awake_bit(worker->id);
    atomic_fetch_and(word, ~bit);
    if (has_reason_to_wake(worker)) {
        atomic_fetch_or(word, bit);
        return;
    }
    /* A submitter may have relied on this worker just before the grant ruled it out. */
    host_queues_wake_workers();
    demand_note_parking();
    for (uint32_t bits; !((bits = atomic_load(word)) & bit);)
        sleep_on_bits(word, bits, bit, FOREVER);
    placement_after_waking();
}

/* The last allowed worker stands in for a caller. While a thread of the program alternates between submitting
 * tasks and running them, it needs that CPU itself. The worker should then neither spin nor be woken for each
 * batch, so it sleeps for a fixed time between looks. Returns whether it slept. */
static bool poll_instead_of_spinning(const struct worker *worker)
{
    if ((int)worker->id != team_room() || !atomic_load(&team.waiter_runs_tasks))
        return false;
    atomic_store(&team.waiter_runs_tasks, false);
    _Atomic uint32_t *word = awake_word(worker->id);
    uint32_t bit = awake_bit(worker->id);
    atomic_store(&team.polling_worker, worker->id);
    uint32_t bits = atomic_fetch_and(word, ~bit) & ~bit;
    sleep_on_bits(word, bits, bit, clock_now() + POLL_INTERVAL);
    atomic_fetch_or(word, bit);
    atomic_store(&team.polling_worker, 0);
    return true;
}

static enum finding find_work(struct worker *worker, bool allowed, bool may_steal)
{
    if (atomic_load(&worker->state) == WORKER_IN_GANG) {
        binding_follow(&worker->binding);
        gang_work(worker);
        return FOUND_WORK;
    }
    enum finding in_loops = allowed ? loops_work(worker, may_steal) : FOUND_NOTHING;
    enum finding in_queues = host_queues_work(worker);
    return MAX(in_loops, in_queues);
}

/* Yields, and returns whether another thread wanted the CPU. Sharing a short loop costs a tenth of its time,
 * which pays only on an idle CPU, so the worker then naps for as long as short loops and the contention last.
 * It stays marked awake, so that no caller pays for waking it. */
static bool give_way(const struct worker *worker)
{
    uint32_t loops = loops_started();
    if (timed_yield() < SLOW_YIELD)
        return false;
    for (uint32_t now; (now = loops_started()) - loops >= SHORT_LOOPS_PER_NAP && timed_yield() >= SLOW_YIELD;
         loops = now) {
        if (atomic_load(&worker->state) != WORKER_FREE || host_queues_need(worker))
            break;
        nap(NAP);
    }
    return true;
}

/* Threads inherit their creator's name. With the thread's id in it, the job's helper can tell a worker, which
 * places itself, from a thread that the program started inside a task. */
static void name_this_worker(void)
{
    char name[16];
    snprintf(name, sizeof name, "allot-w:%d", gettid());
    pthread_setname_np(pthread_self(), name);
}

void *worker_main(void *arg)
{
    struct worker *worker = arg;
    this_thread = (struct thread_state){worker, .counted = true};
    name_this_worker();
    placement_note_cpu();
    uint64_t spin_limit = BRIEF_SPIN, backoff = 0;
    unsigned findings = 0, findings_per_yield = MOST_FINDINGS_PER_YIELD;
    struct spin spin = {};
    while (!atomic_load(&team.stopping)) {
        bool allowed = team_allows(worker->id);
        enum finding finding = find_work(worker, allowed, spin.elapsed >= STEAL_DELAY);
        if (finding != FOUND_WORK && poll_instead_of_spinning(worker))
            continue;
        if (finding != FOUND_NOTHING) {
            backoff = finding == FOUND_WORK ? 0 : back_off(backoff);
            if (backoff)
                spin_for(backoff);
            /* A worker that always finds work yields too, less often while nobody else wants its CPU. */
            if (++findings > findings_per_yield) {
                findings = 0;
                findings_per_yield =
                    give_way(worker) ? 0 : MIN(2 * findings_per_yield + 1, MOST_FINDINGS_PER_YIELD);
            }
            spin = (struct spin){};
            continue;
        }
        /* The lead's loops never use the last worker, so it does not spin for the next one. */
        bool is_spare = (int)worker->id == team_room() && !worker->worked_elsewhere;
        uint64_t limit = spin_limit;
        if (atomic_load(&team.active_pools))
            limit = (int)worker->id < team_room() ? FOREVER : spin_limit;
        else if (atomic_load(&team.parks_at_once))
            limit = STEAL_DELAY + YIELD_INTERVAL;
        if (allowed && !is_spare && spin_within(&spin, limit))
            continue;
        park(worker);
        if (spin.elapsed >= spin_limit)
            spin_limit = clock_now() - spin.began < LONG_SPIN ? LONG_SPIN : BRIEF_SPIN;
        /* Whatever it woke for has waited long enough to be stolen. */
        spin = (struct spin){.elapsed = STEAL_DELAY};
    }
    return nullptr;
}

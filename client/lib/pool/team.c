#include "client/lib/pool/team.h"

struct team team;
thread_local struct thread_state this_thread;

unsigned team_grant(void)
{
    return member_threads(team.member);
}

unsigned team_count_awake(unsigned highest)
{
    unsigned count = 0;
    for (unsigned base = 0; base < highest; base += 32) {
        uint32_t bits = atomic_load(&team.awake[base / 32]);
        count += __builtin_popcount(highest - base < 32 ? bits << (32 - (highest - base)) : bits);
    }
    return count;
}

unsigned team_highest_awake(void)
{
    for (unsigned word = howmany(atomic_load(&team.started), 32); word > 0; word--) {
        uint32_t bits = atomic_load(&team.awake[word - 1]);
        if (bits)
            return word * 32 - __builtin_clz(bits);
    }
    return 0;
}

bool worker_mark_busy(struct worker *worker, bool elsewhere)
{
    enum worker_state expected = WORKER_FREE;
    if (!atomic_compare_exchange_strong(&worker->state, &expected, WORKER_BUSY))
        return false;
    worker->worked_elsewhere = elsewhere;
    worker->worked_in_gang = false;
    if (elsewhere)
        atomic_fetch_add(&team.busy_elsewhere, 1);
    return true;
}

void worker_mark_free(struct worker *worker, bool elsewhere)
{
    if (elsewhere)
        atomic_fetch_sub(&team.busy_elsewhere, 1);
    /* Release: the next gang's writes to this worker follow our reads of the last. */
    atomic_store_explicit(&worker->state, WORKER_FREE, memory_order_release);
}

bool team_has_open_loop(void)
{
    for (unsigned index = 0, used = atomic_load(&team.slots_used); index < used; index++)
        if (atomic_load(&team.loops[index].open))
            return true;
    return false;
}

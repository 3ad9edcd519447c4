#include "client/lib/pool/wait.h"

#include <limits.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/lib/pool/placement.h"

enum { SHARED_YIELDS_BEFORE_NAP = 3 };

uint64_t timed_yield(void)
{
    placement_note_cpu();
    uint64_t began = clock_now();
    sched_yield();
    uint64_t took = clock_now() - began;
    if (took > YIELD_INTERVAL)
        placement_leave_shared_cpu();
    return took;
}

void nap(uint64_t duration)
{
    struct timespec time = clock_timespec(duration);
    nanosleep(&time, nullptr);
}

/* The kernel looks for an idle CPU when a thread wakes, so the shortest of sleeps usually parts two threads
 * that keep yielding to each other. Unlike a worker's move, this serves any two threads. */
static void offer_cpu(void)
{
    static thread_local unsigned shared_yields;
    shared_yields = timed_yield() > YIELD_INTERVAL ? shared_yields + 1 : 0;
    if (shared_yields == SHARED_YIELDS_BEFORE_NAP) {
        shared_yields = 0;
        nap(YIELD_INTERVAL);
    }
}

bool spin_check_clock(struct spin *spin, uint64_t limit)
{
    uint64_t now = clock_now();
    if (!spin->began)
        spin->began = now;
    spin->elapsed = now - spin->began;
    if (spin->elapsed >= limit)
        return false;
    if (spin->elapsed - spin->yielded >= YIELD_INTERVAL) {
        spin->yielded = spin->elapsed;
        offer_cpu();
    }
    return true;
}

void spin_for(uint64_t duration)
{
    for (struct spin spin = {}; spin_within(&spin, duration);)
        continue;
}

void sleep_on_bits(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, uint64_t deadline)
{
    struct timespec time = clock_timespec(deadline);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, seen, deadline == FOREVER ? nullptr : &time, nullptr,
            bits);
}

void wake_bits(_Atomic uint32_t *word, uint32_t bits)
{
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, nullptr, nullptr, bits);
}

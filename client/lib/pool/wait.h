/* How the pool's threads wait: they spin for a bounded time, then sleep on a futex. */
#pragma once

#include <linux/futex.h>
#include <stdatomic.h>

#include "common/sys/clock.h"

constexpr uint64_t FOREVER = UINT64_MAX;

/* How long a thread spins for others to finish work that they have begun. */
constexpr uint64_t FINISH_SPIN = 300 * MICROSECOND;

/* A spinner offers its CPU this often, which is what keeps crowded cores productive. */
constexpr uint64_t YIELD_INTERVAL = 4 * MICROSECOND;

enum { PAUSES_PER_CLOCK_READ = 8 };

static inline void cpu_pause(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#endif
}

/* One wait in progress, which starts zeroed. The shortest waits never read the clock. */
struct spin {
    unsigned pauses;
    uint64_t began, elapsed, yielded;
};

bool spin_check_clock(struct spin *spin, uint64_t limit);

/* Waits a moment. False once the spin has lasted `limit`. */
static inline bool spin_within(struct spin *spin, uint64_t limit)
{
    cpu_pause();
    return ++spin->pauses % PAUSES_PER_CLOCK_READ || spin_check_clock(spin, limit);
}

/* Each look at another thread's work costs that thread a cache miss. After a look in vain the next comes
 * later, so that tiny loops and tasks run at the speed of one cache. */
static inline uint64_t back_off(uint64_t last)
{
    return last == 0 ? MICROSECOND : last < YIELD_INTERVAL ? 2 * last : last;
}

/* Waits without touching any shared cache line. */
void spin_for(uint64_t duration);

/* Lets other threads have this CPU. Returns how long that took. */
uint64_t timed_yield(void);

void nap(uint64_t duration);

/* Sleeps while `*word` is `seen`, until a wake-up that shares a bit with `bits`. May return early. */
void sleep_on_bits(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, uint64_t deadline);

/* Does not touch `*word`, so the memory may already be gone. */
void wake_bits(_Atomic uint32_t *word, uint32_t bits);

static inline void sleep_on(_Atomic uint32_t *word, uint32_t seen)
{
    sleep_on_bits(word, seen, FUTEX_BITSET_MATCH_ANY, FOREVER);
}

static inline void wake_all(_Atomic uint32_t *word)
{
    wake_bits(word, FUTEX_BITSET_MATCH_ANY);
}

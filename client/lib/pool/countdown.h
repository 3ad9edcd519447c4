/* A count of unfinished things that threads can wait for. It is one word, so the step that ends the count is
 * the last to touch it, and a waiter may free it at once. */
#pragma once

#include "client/lib/pool/wait.h"

enum {
    COUNTDOWN_SLEEPER = 1,     /* a thread sleeps until the count is zero */
    COUNTDOWN_WANTS_TASKS = 2, /* it also wants to be woken for a new task, which it could run */
    COUNTDOWN_FLAGS = 3,
    COUNTDOWN_ONE = 4,
};

struct countdown {
    _Atomic uint32_t word;
};

static inline unsigned countdown_left(struct countdown *countdown)
{
    return atomic_load(&countdown->word) / COUNTDOWN_ONE;
}

static inline void countdown_add(struct countdown *countdown, unsigned count)
{
    atomic_fetch_add(&countdown->word, count * COUNTDOWN_ONE);
}

static inline void countdown_finish(struct countdown *countdown, unsigned count)
{
    uint32_t word = atomic_load(&countdown->word), next;
    do
        next = word / COUNTDOWN_ONE == count ? 0 : word - count * COUNTDOWN_ONE;
    while (!atomic_compare_exchange_weak(&countdown->word, &word, next));
    if (next == 0 && word & COUNTDOWN_FLAGS)
        wake_all(&countdown->word);
}

/* Call it only while the count cannot reach zero, since the countdown might then be freed. */
static inline void countdown_announce_task(struct countdown *countdown)
{
    if (atomic_load(&countdown->word) & COUNTDOWN_WANTS_TASKS) {
        atomic_fetch_and(&countdown->word, ~(uint32_t)COUNTDOWN_WANTS_TASKS);
        wake_all(&countdown->word);
    }
}

/* Returns the word for countdown_sleep(). A thread that wants tasks looks for one between the two calls. */
static inline uint32_t countdown_prepare_sleep(struct countdown *countdown, uint32_t flags)
{
    return atomic_fetch_or(&countdown->word, flags) | flags;
}

static inline void countdown_sleep(struct countdown *countdown, uint32_t prepared)
{
    if (prepared >= COUNTDOWN_ONE)
        sleep_on(&countdown->word, prepared);
}

static inline void countdown_wait(struct countdown *countdown)
{
    for (struct spin spin = {}; countdown_left(countdown);)
        if (!spin_within(&spin, FINISH_SPIN))
            countdown_sleep(countdown, countdown_prepare_sleep(countdown, COUNTDOWN_SLEEPER));
}

/* What the pool's C tests share. cmocka's assertions work only on the main thread, so callbacks record what
 * they see and the test asserts afterwards. */
#pragma once

#include <allot.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/sys/clock.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* A broken pool hangs, and the test's timeout reports that. */
#define WAIT_UNTIL(condition)                                                                                \
    while (!(condition))                                                                                     \
    sched_yield()

static allot_member *member;
static allot_pool *pool;

static inline void open_pool(unsigned threads)
{
    assert_int_equal(allot_join(&(allot_request){sizeof(allot_request), .threads = threads}, &member), 0);
    assert_int_equal(allot_pool_new(member, &pool), 0);
    assert_int_equal(allot_pool_threads(pool), threads);
}

static inline int close_pool(void **)
{
    allot_pool_free(pool);
    allot_leave(member);
    pool = nullptr;
    member = nullptr;
    return 0;
}

static inline int open_stated_pool(void **state)
{
    open_pool(*(unsigned *)*state);
    return 0;
}

#define TEST(name) static void name([[maybe_unused]] void **state)
#define ON_THREADS(count, name)                                                                              \
    {                                                                                                        \
        #name " on " #count, name, open_stated_pool, close_pool, &(unsigned)                                 \
        {                                                                                                    \
            count                                                                                            \
        }                                                                                                    \
    }
#define ON_ANY_THREADS(name)                                                                                 \
    ON_THREADS(1, name), ON_THREADS(2, name), ON_THREADS(5, name), ON_THREADS(64, name)

/* The most threads that were between entering and leaving at once. */
struct gauge {
    _Atomic unsigned now, peak;
};

static inline void gauge_enter(struct gauge *gauge)
{
    unsigned now = ++gauge->now, peak = gauge->peak;
    while (peak < now && !atomic_compare_exchange_weak(&gauge->peak, &peak, now))
        continue;
}

/* Yields, so that threads overlap even on one CPU. */
static inline void gauge_pass(struct gauge *gauge)
{
    gauge_enter(gauge);
    sched_yield();
    gauge->now--;
}

struct meeting {
    _Atomic unsigned arrived;
    unsigned expected;
};

static inline void meet(struct meeting *meeting)
{
    meeting->arrived++;
    WAIT_UNTIL(meeting->arrived >= meeting->expected);
}

static inline void meet_in_loop(void *meeting, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end, (void)worker;
    meet(meeting);
}

static inline int meet_in_gang(int task, int tasks, void *meeting)
{
    (void)task, (void)tasks;
    meet(meeting);
    return 0;
}

/* Returns only if that many threads take part. */
static inline void use_threads(unsigned count)
{
    allot_for(pool, count, meet_in_loop, &(struct meeting){.expected = count});
}

static inline void count_task(void *counter)
{
    ++*(_Atomic unsigned *)counter;
}

static inline void count_items(void *counter, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    *(_Atomic size_t *)counter += end - begin;
}

static inline size_t items_run(const allot_loop *options, size_t n)
{
    _Atomic size_t count = 0;
    allot_for_with(pool, options, n, count_items, &count);
    return count;
}

/* A double-ended list of tasks that grows as needed. Its user does the locking. */
#pragma once

#include <allot.h>
#include <stdatomic.h>

enum { RING_FIRST_CAPACITY = 128, RING_PREFETCH_DISTANCE = 16 };

struct task {
    allot_task_fn *fn;
    void *arg;
    allot_group *group;
    const char *name;
};

/* Starts zeroed. */
struct ring {
    struct task *tasks;
    uint32_t capacity; /* 0 or a power of two */
    uint32_t head;
    _Atomic uint32_t count;
};

/* Relaxed: exact under the lock, and a hint without it. */
static inline uint32_t ring_count(const struct ring *ring)
{
    return atomic_load_explicit(&ring->count, memory_order_relaxed);
}

static inline void ring_set_count(struct ring *ring, uint32_t count)
{
    atomic_store_explicit(&ring->count, count, memory_order_relaxed);
}

/* 0 is the oldest. */
static inline struct task *ring_at(const struct ring *ring, uint32_t index)
{
    return &ring->tasks[(ring->head + index) & (ring->capacity - 1)];
}

bool ring_grow(struct ring *ring);

/* Makes room for up to RING_FIRST_CAPACITY more. False if there is no memory. */
static inline bool ring_reserve(struct ring *ring, uint32_t tasks)
{
    return ring->capacity - ring_count(ring) >= tasks || ring_grow(ring);
}

static inline void prefetch_for_writing(const void *address)
{
#if defined(__x86_64__)
    __asm__("prefetchw %0" : : "m"(*(const char *)address)); /* the builtin needs a -march for this */
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline void ring_push(struct ring *ring, const struct task *task)
{
    uint32_t count = ring_count(ring);
    *ring_at(ring, count) = *task;
    /* A thief read that memory last, and the next locked instruction would wait for its cache line. */
    prefetch_for_writing(ring_at(ring, count + RING_PREFETCH_DISTANCE));
    ring_set_count(ring, count + 1);
}

static inline struct task ring_take_oldest(struct ring *ring)
{
    struct task task = *ring_at(ring, 0);
    ring->head++;
    ring_set_count(ring, ring_count(ring) - 1);
    return task;
}

/* The newest task fills the gap. */
static inline struct task ring_take_at(struct ring *ring, uint32_t index)
{
    uint32_t last = ring_count(ring) - 1;
    struct task task = *ring_at(ring, index);
    if (index != last)
        *ring_at(ring, index) = *ring_at(ring, last);
    ring_set_count(ring, last);
    return task;
}

/* The index of the group's newest task, or -1. */
int ring_find(const struct ring *ring, const allot_group *group);

/* Drops the tasks and frees the memory. */
void ring_clear(struct ring *ring);

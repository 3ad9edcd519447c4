#include "client/lib/pool/ring.h"

#include <stdlib.h>

enum { MAX_CAPACITY = 1 << 28 };

bool ring_grow(struct ring *ring)
{
    uint32_t capacity = ring->capacity ? 2 * ring->capacity : RING_FIRST_CAPACITY;
    struct task *tasks = capacity <= MAX_CAPACITY ? reallocarray(nullptr, capacity, sizeof *tasks) : nullptr,
                *old = ring->tasks;
    if (!tasks)
        return false;
    for (uint32_t index = 0; index < ring_count(ring); index++)
        tasks[index] = *ring_at(ring, index);
    ring->tasks = tasks;
    ring->capacity = capacity;
    ring->head = 0;
    free(old);
    return true;
}

int ring_find(const struct ring *ring, const allot_group *group)
{
    int index = (int)ring_count(ring) - 1;
    while (index >= 0 && ring_at(ring, index)->group != group)
        index--;
    return index;
}

void ring_clear(struct ring *ring)
{
    free(ring->tasks);
    ring->tasks = nullptr;
    ring->capacity = 0;
    ring_set_count(ring, 0);
}

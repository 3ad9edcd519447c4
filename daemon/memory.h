/* The daemon ends when memory runs out: its state is on disk, so the next start loses nothing. */
#pragma once

#include <stdlib.h>

static inline void *must(void *allocated)
{
    if (!allocated)
        abort();
    return allocated;
}

/* Cleared, and never of zero size. */
static inline void *must_allocate(size_t count, size_t size)
{
    return must(calloc(count ? count : 1, size));
}

#define NEW(type, count) ((type *)must_allocate(count, sizeof(type)))

/* Makes room for `count` elements in `array`, which has room for `capacity`. New elements are not cleared. */
#define RESERVE(array, capacity, count)                                                                      \
    do {                                                                                                     \
        if (!(array) || (count) > (capacity)) {                                                              \
            (capacity) = (count) * 2 + 16;                                                                   \
            (array) = must(realloc(array, (capacity) * sizeof *(array)));                                    \
        }                                                                                                    \
    } while (0)

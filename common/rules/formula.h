/* The contract: processors / devices / 2. */
#pragma once

#include <stdint.h>

enum { DEFAULT_DIVISOR = 2 };

static inline unsigned at_least_one(uint64_t count)
{
    return count ? count : 1;
}

/* `shares` devices' worth of threads, split `ways` ways. It rounds down once, last, and never gives less than
 * 1. A node without accelerators is one device. */
static inline unsigned formula(unsigned processors, unsigned devices, unsigned divisor, unsigned shares,
                               uint64_t ways)
{
    return at_least_one((uint64_t)processors * shares / ((uint64_t)at_least_one(devices) * divisor * ways));
}

static inline unsigned smaller(unsigned a, unsigned b)
{
    return a < b ? a : b;
}

static inline unsigned larger(unsigned a, unsigned b)
{
    return a > b ? a : b;
}

/* a - b, or 0. */
static inline unsigned excess(unsigned a, unsigned b)
{
    return a > b ? a - b : 0;
}

/* Monotonic time in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

constexpr uint64_t MICROSECOND = 1000;
constexpr uint64_t MILLISECOND = 1'000'000;
constexpr uint64_t SECOND = 1'000'000'000;

/* 0 if the clock cannot be read, as happens to the CPU clock of a process that has ended. */
static inline uint64_t clock_read(clockid_t clock)
{
    struct timespec now;
    return clock_gettime(clock, &now) == 0 ? now.tv_sec * SECOND + now.tv_nsec : 0;
}

static inline uint64_t clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

/* The same clock as of the last scheduler tick, at a fifth of the cost. */
static inline uint64_t clock_coarse(void)
{
    return clock_read(CLOCK_MONOTONIC_COARSE);
}

static inline struct timespec clock_timespec(uint64_t nanoseconds)
{
    return (struct timespec){.tv_sec = nanoseconds / SECOND, .tv_nsec = nanoseconds % SECOND};
}

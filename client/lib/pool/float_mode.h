/* A thread's rounding and denormal modes. Workers adopt the caller's, or a result would depend on which
 * thread computed it. fegetenv() costs more than a whole small loop, and would bring in libm. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

/* The x87 control word, which fegetround() and long double use, above the SSE one. */
static inline uint32_t float_mode_get(void)
{
    const uint32_t exception_flags = 0x3f;
    uint16_t x87;
    __asm__ volatile("fnstcw %0" : "=m"(x87));
    return (uint32_t)x87 << 16 | (__builtin_ia32_stmxcsr() & 0xffff & ~exception_flags);
}

static inline void float_mode_set(uint32_t mode)
{
    uint16_t x87 = mode >> 16;
    __asm__ volatile("fldcw %0" : : "m"(x87));
    __builtin_ia32_ldmxcsr(mode & 0xffff);
}

#elif defined(__aarch64__)

static inline uint32_t float_mode_get(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_set(uint32_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode));
}

#else

static inline uint32_t float_mode_get(void)
{
    return 0;
}

static inline void float_mode_set([[maybe_unused]] uint32_t mode)
{
}

#endif

/* Returns the mode that the thread had. */
static inline uint32_t float_mode_swap(uint32_t mode)
{
    uint32_t before = float_mode_get();
    if (before != mode)
        float_mode_set(mode);
    return before;
}

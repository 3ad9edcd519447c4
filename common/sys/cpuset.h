/* A set of logical CPUs. Its size is fixed, so it can live in a shared page and be passed to the kernel. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

enum {
    MAX_CPUS = 4096,
    CPUSET_WORDS = MAX_CPUS / 64,
    CPUSET_TEXT_SIZE = MAX_CPUS * 4, /* the longest list, with its terminator */
};

struct cpuset {
    uint64_t words[CPUSET_WORDS];
};

#define CPUSET_FOREACH(cpu, set)                                                                             \
    for (int(cpu) = cpuset_next(set, 0); (cpu) >= 0; (cpu) = cpuset_next(set, (cpu) + 1))

static inline void cpuset_add(struct cpuset *set, unsigned cpu)
{
    set->words[cpu / 64] |= UINT64_C(1) << cpu % 64;
}

static inline bool cpuset_has(const struct cpuset *set, unsigned cpu)
{
    return set->words[cpu / 64] >> cpu % 64 & 1;
}

static inline bool cpuset_equal(const struct cpuset *a, const struct cpuset *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

void cpuset_or(struct cpuset *restrict set, const struct cpuset *restrict other);
void cpuset_and(struct cpuset *restrict set, const struct cpuset *restrict other);
void cpuset_subtract(struct cpuset *restrict set, const struct cpuset *restrict other);
bool cpuset_contains(const struct cpuset *set, const struct cpuset *part);
bool cpuset_intersects(const struct cpuset *a, const struct cpuset *b);
unsigned cpuset_count(const struct cpuset *set);

/* The first CPU at or above `from`, or -1. */
int cpuset_next(const struct cpuset *set, unsigned from);

/* Reads the kernel's list format, "0-3,8". Blanks around entries are allowed. Returns 0, -EINVAL, or -ERANGE
 * for a CPU past MAX_CPUS. */
int cpuset_parse(struct cpuset *set, const char *text);
char *cpuset_format(const struct cpuset *set, char text[CPUSET_TEXT_SIZE]);

/* These return 0 or -errno. Thread 0 is the caller. */
int cpuset_read_file(struct cpuset *set, const char *path);
int cpuset_online(struct cpuset *set);
int cpuset_get_affinity(pid_t thread, struct cpuset *set);
int cpuset_set_affinity(pid_t thread, const struct cpuset *set);

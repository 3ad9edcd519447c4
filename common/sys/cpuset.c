#include "common/sys/cpuset.h"

#include <ctype.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/sys/file.h"

void cpuset_or(struct cpuset *restrict set, const struct cpuset *restrict other)
{
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        set->words[i] |= other->words[i];
}

void cpuset_and(struct cpuset *restrict set, const struct cpuset *restrict other)
{
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        set->words[i] &= other->words[i];
}

void cpuset_subtract(struct cpuset *restrict set, const struct cpuset *restrict other)
{
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        set->words[i] &= ~other->words[i];
}

bool cpuset_contains(const struct cpuset *set, const struct cpuset *part)
{
    uint64_t missing = 0;
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        missing |= part->words[i] & ~set->words[i];
    return !missing;
}

bool cpuset_intersects(const struct cpuset *a, const struct cpuset *b)
{
    uint64_t common = 0;
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        common |= a->words[i] & b->words[i];
    return common;
}

unsigned cpuset_count(const struct cpuset *set)
{
    unsigned count = 0;
    for (unsigned i = 0; i < CPUSET_WORDS; i++)
        if (set->words[i])
            count += __builtin_popcountll(set->words[i]);
    return count;
}

int cpuset_next(const struct cpuset *set, unsigned from)
{
    for (; from < MAX_CPUS; from = (from | 63) + 1) {
        uint64_t rest = set->words[from / 64] >> from % 64;
        if (rest)
            return from + __builtin_ctzll(rest);
    }
    return -1;
}

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t\r\n");
}

static int parse_cpu(const char **text)
{
    char *end;
    if (!isdigit((unsigned char)**text))
        return -EINVAL;
    unsigned long cpu = strtoul(*text, &end, 10);
    *text = skip_blanks(end);
    return cpu < MAX_CPUS ? (int)cpu : -ERANGE;
}

int cpuset_parse(struct cpuset *set, const char *text)
{
    struct cpuset parsed = {};
    for (text = skip_blanks(text); *text; text = skip_blanks(text + (*text == ','))) {
        int first = parse_cpu(&text), last = first;
        if (first >= 0 && *text == '-') {
            text = skip_blanks(text + 1);
            last = parse_cpu(&text);
        }
        if (last < 0)
            return last;
        if (last < first || (*text && *text != ','))
            return -EINVAL;
        for (int cpu = first; cpu <= last; cpu++)
            cpuset_add(&parsed, cpu);
    }
    *set = parsed;
    return 0;
}

char *cpuset_format(const struct cpuset *set, char text[CPUSET_TEXT_SIZE])
{
    char *end = text;
    *end = '\0';
    CPUSET_FOREACH(cpu, set) {
        int first = cpu;
        while (cpu + 1 < MAX_CPUS && cpuset_has(set, cpu + 1))
            cpu++;
        end += sprintf(end, end == text ? "%d" : ",%d", first);
        if (cpu > first)
            end += sprintf(end, "-%d", cpu);
    }
    return text;
}

int cpuset_read_file(struct cpuset *set, const char *path)
{
    char *text = file_load(nullptr, "%s", path);
    int error = text ? cpuset_parse(set, text) : -errno;
    free(text);
    return error;
}

int cpuset_online(struct cpuset *set)
{
    return cpuset_read_file(set, "/sys/devices/system/cpu/online");
}

int cpuset_get_affinity(pid_t thread, struct cpuset *set)
{
    return sched_getaffinity(thread, sizeof *set, (cpu_set_t *)set) < 0 ? -errno : 0;
}

int cpuset_set_affinity(pid_t thread, const struct cpuset *set)
{
    return sched_setaffinity(thread, sizeof *set, (const cpu_set_t *)set) < 0 ? -errno : 0;
}

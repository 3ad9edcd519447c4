#include "client/cli/admin/findings.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/shared/cli.h"
#include "common/rules/affinity.h"
#include "common/rules/identity.h"
#include "common/sys/clock.h"
#include "common/sys/cpuset.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/text.h"
#include "proto/request.h"

enum { GLANCES = 10, GLANCE_MS = 25 };

[[gnu::format(printf, 3, 4)]] static void add(json_t *findings, const char *kind, const char *format, ...);

static void add(json_t *findings, const char *kind, const char *format, ...)
{
    char raw[1024], text[sizeof raw];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    json_array_append_new(
        findings, json_pack("{ss ss}", "kind", kind, "text", text_copy_inert(text, sizeof text, raw)));
}

void findings_of_member(json_t *findings, const struct member *member)
{
    char text[CONCERN_SIZE];
    for (enum concern concern = 0; concern < CONCERN_COUNT; concern++)
        if (member_has(member, concern))
            add(findings, concern_name(concern), "%s", concern_text(text, member, concern));
}

/* Counts runnable threads at several instants. The scheduler's own wait times would lag: it adds a wait only
 * when that wait ends. */
static void find_contention(json_t *findings, pid_t pid, int budget)
{
    uint64_t start = clock_now(), used = process_cpu_time(pid);
    struct pid_list threads = {};
    double runnable = 0;
    for (int glance = 0; glance < GLANCES; glance++) {
        threads.count = 0;
        process_list_threads(pid, &threads);
        struct process_stat stat;
        for (unsigned i = 0; i < threads.count; i++)
            if (process_read_stat(threads.pids[i], &stat) == 0 && stat.state == 'R')
                runnable += 1.0 / GLANCES;
        nanosleep(&(struct timespec){.tv_nsec = GLANCE_MS * MILLISECOND}, nullptr);
    }
    free(threads.pids);
    uint64_t used_now = process_cpu_time(pid);
    if (used_now < used)
        return; /* it has ended */
    double use = (double)(used_now - used) / (double)(clock_now() - start);

    if (runnable > budget + 0.5)
        add(findings, "threads", "it keeps %.0f of its %u threads busy, where its budget would be %d",
            runnable, threads.count, budget);
    if (runnable - use > 0.5 && use < 0.75 * runnable)
        add(findings, "waiting",
            "it asks for %.1f CPUs and gets %.1f, so its threads wait for one another or for "
            "other jobs",
            runnable, use);
}

static void find_counts(json_t *findings, const struct request *request, int budget)
{
    struct identity identity;
    identity_read(&identity, request);
    if (identity.launcher_default && budget > 1)
        add(findings, "launcher_default",
            "its launcher set OMP_NUM_THREADS=1, where it could run %d threads; start the launcher under "
            "'allot run'",
            budget);
    if (identity.ceiling > (unsigned)budget)
        add(findings, "count", "%s=%u asks for more threads than its budget of %d", identity.ceiling_variable,
            identity.ceiling, budget);
    if (identity.ignored_variable)
        add(findings, "count", "%s=%s is not a thread count", identity.ignored_variable,
            request_variable(request, identity.ignored_variable));
}

/* The part of its memory that is not on a NUMA node. numa_maps has a line for each mapping, with its pages on
 * each node, as "N0=12", and then their size. */
static double memory_away_from(pid_t pid, int numa)
{
    char *maps = file_load(nullptr, "/proc/%d/numa_maps", pid), *rest = maps;
    double near = 0, far = 0, near_pages = 0, far_pages = 0;
    for (char *word, *end; (word = strsep(&rest, " \n"));) {
        long node = word[0] == 'N' ? strtol(word + 1, &end, 10) : -1;
        if (node >= 0 && *end == '=') {
            *(node == numa ? &near_pages : &far_pages) += strtod(end + 1, nullptr);
        } else if (text_starts_with(word, "kernelpagesize_kB=")) {
            double size = strtod(strchr(word, '=') + 1, nullptr);
            near += near_pages * size;
            far += far_pages * size;
            near_pages = far_pages = 0;
        }
    }
    free(maps);
    return far > 0 ? far / (near + far) : 0;
}

static void find_distance(json_t *findings, pid_t pid, const char *address, const struct request *request)
{
    struct ledger ledger = {};
    ledger_load(&ledger, cli_call("Status", json_pack("{sb}", "cores", true)));
    int numa = -1;
    for (size_t i = 0; i < ledger.device_count; i++)
        if (strcmp(ledger.devices[i].address, address) == 0)
            numa = ledger.devices[i].numa;
    struct cpuset near = {}, far = {}, cpus;
    size_t i;
    json_t *core;
    json_array_foreach(ledger.cores, i, core)
        if (cpuset_parse(&cpus, field_text(core, "cpus")) == 0)
            cpuset_or(field_number(core, "numa") == numa ? &near : &far, &cpus);
    ledger_clear(&ledger);
    if (numa < 0 || !cpuset_count(&near))
        return; /* no place is better than another */

    char affinity[CPUSET_TEXT_SIZE];
    cpuset_format(&request->affinity, affinity);
    if (cpuset_intersects(&request->affinity, &far)) {
        if (cpuset_intersects(&request->affinity, &near))
            add(findings, "numa_unbound", "nothing keeps it on NUMA node %d, where its device %s is", numa,
                address);
        else
            add(findings, "numa_cpus", "its device %s is on NUMA node %d, and none of its CPUs (%s) is",
                address, numa, affinity);
    }
    double away = memory_away_from(pid, numa);
    if (away > 0.5)
        add(findings, "numa_memory", "%.0f%% of its memory is away from NUMA node %d, where its device is",
            100 * away, numa);
}

void findings_of_outsider(json_t *findings, pid_t pid, const struct member *member,
                          const struct request *request)
{
    find_contention(findings, pid, member->budget);
    find_counts(findings, request, member->budget);
    if (*member->address)
        find_distance(findings, pid, member->address, request);
}

/* These outrank OMP_NUM_THREADS, and the daemon does not read them. */
static bool overrides_count(const char *assignment, int budget)
{
    return (text_starts_with(assignment, "MKL_NUM_THREADS=") ||
            text_starts_with(assignment, "OPENBLAS_NUM_THREADS=")) &&
           text_number(strchr(assignment, '=') + 1, INT_MAX) > budget;
}

int findings_of_variables(json_t *findings, pid_t pid, int budget)
{
    size_t length;
    char *block = file_load(&length, "/proc/%d/environ", pid);
    if (!block)
        return -errno;
    for (size_t at = 0; at < length; at += strlen(block + at) + 1) {
        if (overrides_count(block + at, budget))
            add(findings, "count", "%s asks for more threads than its budget of %d", block + at, budget);
        if (openmp_binding_in(block + at) != OPENMP_FLOATS)
            add(findings, "binding",
                "%s makes OpenMP pin its threads, and processes that inherit it can all pick "
                "the same CPUs; unset it",
                block + at);
    }
    free(block);
    return 0;
}

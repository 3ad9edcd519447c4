#include "common/rules/openmpi.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/rules/affinity.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/rules/launchers.h"
#include "common/sys/file.h"
#include "common/sys/mark.h"
#include "common/sys/numa.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

enum { MAX_WRAPPERS = 8 };

/* `parts` ends with null. */
static bool mentions(const char *text, const char *const *parts)
{
    while (*parts && !strcasestr(text, *parts))
        parts++;
    return *parts;
}

#define MENTIONS(text, ...) mentions(text, (const char *const[]){__VA_ARGS__, nullptr})

struct settings {
    bool none, placed, to_core;
    unsigned cpus;
};

/* A setting is a flag or an MCA parameter, and comes as "NAME=VALUE" or as two words. */
static void read_setting(struct settings *settings, const char *word, const char *next)
{
    char name[64];
    size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : next;
    snprintf(name, sizeof name, "%.*s", (int)length, word);
    if (MENTIONS(name, "-bind-to", "binding_policy")) {
        settings->placed = true;
        settings->none = strncasecmp(value, "none", strlen("none")) == 0;
        settings->to_core = MENTIONS(value, "core", "hwthread");
    } else if (MENTIONS(name, "-map-by", "mapping_policy")) {
        const char *count = strcasestr(value, "pe=");
        settings->cpus = count ? strtoul(count + strlen("pe="), nullptr, 10) : 0;
        settings->placed |= count || MENTIONS(value, "pe-list", "file", "socket", "package", "numa", "cache");
    } else if (MENTIONS(name, "-cpus-per-proc", "-cpus-per-rank")) {
        settings->placed = true;
        settings->cpus = strtoul(value, nullptr, 10);
    } else {
        settings->placed |= MENTIONS(name, "-cpu-set", "-cpu-list", "rankfile") ||
                            text_is_one_of(name, "-rf -app --app -tune --tune");
    }
}

struct openmpi_binding openmpi_read_binding(const struct strings *words, const struct strings *variables)
{
    struct settings settings = {};
    FOREACH_STRING(variable, variables)
        if (text_starts_with(variable, "OMPI_MCA_") || text_starts_with(variable, "PRTE_MCA_"))
            read_setting(&settings, variable, "");
    FOREACH_STRING(word, words) {
        const char *next = word + strlen(word) + 1;
        read_setting(&settings, word, next < words->text + words->length ? next : "");
    }
    if (settings.none || !settings.placed)
        return (struct openmpi_binding){settings.none ? OPENMPI_NONE : OPENMPI_DEFAULT};
    return (struct openmpi_binding){OPENMPI_USERS, larger(settings.cpus, settings.to_core)};
}

static struct strings load_strings(pid_t pid, const char *file)
{
    struct strings strings = {};
    strings.text = file_load(&strings.length, "/proc/%d/%s", pid, file);
    return strings;
}

static bool carries_rank(pid_t pid)
{
    struct strings variables = load_strings(pid, "environ");
    bool carries = variables_get(&variables, OPENMPI_RANK_VARIABLE) != nullptr;
    free(variables.text);
    return carries;
}

/* Climbs from `*rank` to the process that Open MPI has started. Returns that one's parent, or 0. */
static pid_t find_launcher(pid_t *rank)
{
    struct process_stat stat;
    for (int depth = 0; depth < MAX_WRAPPERS && process_read_stat(*rank, &stat) == 0; depth++) {
        if (!carries_rank(stat.parent))
            return stat.parent;
        *rank = stat.parent;
    }
    return 0;
}

/* On other hosts the launcher is a daemon of Open MPI's, which does not show what the user has asked for. */
static struct openmpi_binding binding_by(pid_t launcher)
{
    struct strings words = load_strings(launcher, "cmdline"), variables = load_strings(launcher, "environ");
    struct openmpi_binding binding = {OPENMPI_USERS};
    if (words.length && launch_read((char *[]){words.text, nullptr}).binds_ranks)
        binding = openmpi_read_binding(&words, &variables);
    free(words.text);
    free(variables.text);
    return binding;
}

/* The default is one core, or whole sockets or NUMA nodes. Any other mask is from a wrapper or the program.
 */
static bool has_default_shape(const struct cpuset *mask, pid_t launcher)
{
    char path[96];
    struct cpuset core = {}, nodes, allowed;
    sprintf(path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpuset_next(mask, 0));
    cpuset_read_file(&core, path);
    affinity_read_users(launcher, &allowed);
    allowed = affinity_as_mask(&allowed);
    numa_enclose(mask, &nodes);
    cpuset_and(&nodes, &allowed);
    return cpuset_contains(&core, mask) || cpuset_contains(mask, &nodes);
}

/* Each process then looks as if it had inherited its mask, and the mark that goes with it, from `launcher`.
 */
static void hand_down_mask(pid_t launcher, pid_t rank, const struct cpuset *bound)
{
    struct cpuset wide, mask;
    struct mark mark;
    if (cpuset_get_affinity(launcher, &wide) < 0)
        return;
    bool marked = mark_read(launcher, &mark);
    for (struct tree_walk walk = tree_walk_start(rank); tree_walk_next(&walk);) {
        tree_walk_enter(&walk);
        bool moved = false;
        for (unsigned i = 0; i < walk.threads.count; i++)
            if (cpuset_get_affinity(walk.threads.pids[i], &mask) == 0 && cpuset_equal(&mask, bound))
                moved |= cpuset_set_affinity(walk.threads.pids[i], &wide) == 0;
        if (moved && marked)
            mark_write(walk.pid, &mark);
    }
}

/* The count that allot has exported to a process that cannot ask for another, or 0. */
static unsigned imposed_count(pid_t pid, const struct strings *variables)
{
    long count = text_number(variables_get(variables, "OMP_NUM_THREADS"), INT_MAX);
    if (pid == getpid() || count < 0 ||
        count != text_number(variables_get(variables, EXPORTED_VARIABLE), INT_MAX) ||
        variables_get(variables, USER_COUNT_VARIABLE) || variables_get(variables, PIN_VARIABLE))
        return 0;
    struct strings words = load_strings(pid, "cmdline");
    bool asks = words.length && launch_read((char *[]){words.text, nullptr}).python &&
                !variables_get(variables, "ALLOT_STATIC");
    free(words.text);
    return asks ? 0 : count;
}

bool openmpi_unbind(pid_t pid)
{
    struct cpuset bound, launchers_mask;
    pid_t rank = pid, launcher = find_launcher(&rank);
    if (!launcher || affinity_read_users(rank, &bound) || !cpuset_count(&bound) ||
        cpuset_get_affinity(launcher, &launchers_mask) < 0 || cpuset_equal(&bound, &launchers_mask))
        return false;
    struct openmpi_binding binding = binding_by(launcher);
    if (binding.kind == OPENMPI_NONE)
        return false;
    struct strings variables = load_strings(pid, "environ");
    bool is_wanted = binding.kind == OPENMPI_USERS || !has_default_shape(&bound, launcher);
    bool stays = variables_get(&variables, NO_BIND_VARIABLE) ||
                 (is_wanted && cpuset_count(&bound) >= imposed_count(pid, &variables));
    free(variables.text);
    if (!stays)
        hand_down_mask(launcher, rank, &bound);
    return stays;
}

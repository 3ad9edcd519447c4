#include "common/rules/affinity.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/mark.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

static const char *value_if(const char *assignment, const char *name)
{
    return text_starts_with(assignment, name) ? assignment + strlen(name) : nullptr;
}

enum openmp_binding openmp_binding_in(const char *assignment)
{
    const char *value;
    if ((value = value_if(assignment, "OMP_PROC_BIND=")) && *value && !strcasestr(value, "false"))
        return OPENMP_PINS_WITHIN_MASK;
    if ((value = value_if(assignment, "OMP_PLACES=")) && *value)
        return isalpha((unsigned char)*value) ? OPENMP_PINS_WITHIN_MASK : OPENMP_PINS_TO_LIST;
    if ((value = value_if(assignment, "GOMP_CPU_AFFINITY=")) && *value)
        return OPENMP_PINS_TO_LIST;
    if (!(value = value_if(assignment, "KMP_AFFINITY=")))
        return OPENMP_FLOATS;
    /* Its other words, such as "verbose", only modify one of these. */
    static const char *const layouts[] = {"compact", "scatter", "balanced", "logical", "physical"};
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        if (strcasestr(value, layouts[i]))
            return OPENMP_PINS_WITHIN_MASK;
    return strcasestr(value, "explicit") ? OPENMP_PINS_TO_LIST : OPENMP_FLOATS;
}

static void take_strongest(enum openmp_binding *binding, const char *assignment)
{
    enum openmp_binding asked = openmp_binding_in(assignment);
    *binding = asked > *binding ? asked : *binding;
}

enum openmp_binding openmp_binding_of(pid_t pid)
{
    enum openmp_binding binding = OPENMP_FLOATS;
    size_t length = 0;
    char *block = pid ? file_load(&length, "/proc/%d/environ", pid) : nullptr;
    for (char **assignment = environ; !pid && assignment && *assignment; assignment++)
        take_strongest(&binding, *assignment);
    for (size_t at = 0; block && at < length; at += strlen(block + at) + 1)
        take_strongest(&binding, block + at);
    free(block);
    return binding;
}

static bool has_openmp(pid_t pid)
{
    char *maps = file_load(nullptr, "/proc/%d/maps", pid);
    bool found = maps && (strstr(maps, "/libgomp") || strstr(maps, "/libomp") || strstr(maps, "/libiomp"));
    free(maps);
    return found;
}

static pid_t parent_of(pid_t pid)
{
    struct process_stat stat;
    return !pid ? getppid() : process_read_stat(pid, &stat) == 0 ? stat.parent : 0;
}

bool openmp_may_have_pinned(pid_t pid)
{
    return openmp_binding_of(pid) == OPENMP_PINS_WITHIN_MASK &&
           (has_openmp(pid) || has_openmp(parent_of(pid)));
}

/* A launcher that loads OpenMP, as torchrun does, is pinned to one CPU by it, and so is every rank it starts.
 */
static bool inherits_openmps_pin(pid_t pid, const struct cpuset *mask)
{
    struct cpuset parents;
    pid_t parent = openmp_binding_of(pid) == OPENMP_PINS_WITHIN_MASK ? parent_of(pid) : 0;
    return parent && cpuset_get_affinity(parent, &parents) == 0 && cpuset_equal(mask, &parents) &&
           has_openmp(parent);
}

bool affinity_read_users(pid_t pid, struct cpuset *affinity)
{
    struct mark mark;
    if (cpuset_get_affinity(pid, affinity) < 0 || !mark_read(pid, &mark) ||
        (mark.mask != mark_hash(affinity) && !inherits_openmps_pin(pid, affinity)))
        return false;
    /* A helper stays on its job's affinity. Without that, the present mask at least lies within the user's.
     */
    pid_t helper = mark_find_helper(mark.helper);
    if ((!helper || cpuset_get_affinity(helper, affinity) < 0) && !mark.confined)
        *affinity = (struct cpuset){};
    return true;
}

struct cpuset affinity_as_mask(const struct cpuset *affinity)
{
    struct cpuset mask = *affinity;
    if (!cpuset_count(affinity))
        memset(&mask, 0xff, sizeof mask);
    return mask;
}

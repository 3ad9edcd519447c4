#include "client/python/native/variables.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rules/identity.h"

#define OPENMP_VARIABLE "OMP_NUM_THREADS"

enum { MOST_NAMES = 16 };

static const char *names[MOST_NAMES];
static unsigned name_count;
static bool started;
static unsigned exported;

unsigned variables_number(const char *name)
{
    const char *text = getenv(name);
    long number = text ? strtol(text, nullptr, 10) : 0;
    return number > 0 && number <= INT_MAX ? number : 0;
}

static void set(const char *name, unsigned value, bool may_add)
{
    char text[16];
    snprintf(text, sizeof text, "%u", value);
    const char *old = getenv(name);
    if (started && (old ? strcmp(old, text) != 0 : may_add))
        setenv(name, text, true);
}

void variables_replace(const char *name, unsigned value)
{
    set(name, value, false);
}

void variables_start(const char *list)
{
    static char words[256];
    char *rest = words;
    snprintf(words, sizeof words, "%s", list);
    while (rest && name_count < MOST_NAMES)
        names[name_count++] = strsep(&rest, " ");
    started = true;
}

static void export_if_ours(const char *name, unsigned threads, bool may_add)
{
    /* A program that saves and restores os.environ puts back the counts that it started with. */
    unsigned value = variables_number(name);
    if (!getenv(name) || (value && (value == exported || value == variables_number(EXPORTED_VARIABLE))))
        set(name, threads, may_add);
}

void variables_export(unsigned threads, unsigned openmp)
{
    bool first = !exported;
    for (unsigned i = 0; i < name_count; i++)
        export_if_ours(names[i], threads, first);
    export_if_ours("CINN_NUM_THREADS", threads, false);
    if (openmp)
        set(OPENMP_VARIABLE, openmp, first);
    set(EXPORTED_VARIABLE, threads, first);
    exported = threads;
}

void variables_lower_others(unsigned threads)
{
    static const char *const others[] = {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (variables_number(others[i]) > threads)
            variables_replace(others[i], threads);
}

int variables_present(unsigned users, int (*call)(void))
{
    if (!started)
        return call();
    if (!exported)
        variables_export(variables_number(EXPORTED_VARIABLE) ?: 1, 0);
    const char *text = getenv(OPENMP_VARIABLE);
    char *own = text ? strdup(text) : nullptr;
    /* The daemon takes OMP_NUM_THREADS for the user's unless it is the exported count. */
    set(OPENMP_VARIABLE, variables_number(EXPORTED_VARIABLE), true);
    if (users)
        set(USER_COUNT_VARIABLE, users, true);
    int result = call();
    if (own)
        setenv(OPENMP_VARIABLE, own, true);
    free(own);
    return result;
}

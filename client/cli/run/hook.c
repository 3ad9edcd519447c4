#include "client/cli/run/hook.h"

#include <argz.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/cli/shared/cli.h"
#include "common/rules/spin.h"

/* An enclosing job may have put the hook's folder on PYTHONPATH already. */
static void set_python_path(const char *hook, bool with_hook, export_fn *set)
{
    struct strings path = {};
    const char *given = getenv("PYTHONPATH");
    /* An empty entry stands for the working directory, so those are neither added nor dropped. */
    size_t length = strlen(hook);
    bool is_first = given && strncmp(given, hook, length) == 0 && (!given[length] || given[length] == ':');
    if (is_first == with_hook)
        return;
    const char *others = is_first ? given + length + (given[length] == ':') : given;
    if (with_hook)
        argz_add(&path.text, &path.length, hook);
    if (others && *others)
        argz_add(&path.text, &path.length, others);
    argz_stringify(path.text, path.length, ':');
    set("PYTHONPATH", path.text);
    free(path.text);
}

static void set_default(const char *name, const char *value, export_fn *set)
{
    if (!getenv(name))
        set(name, value);
}

/* Idle workers spin for 200 ms in libomp and about 100 ms in OpenBLAS. That wastes a lent
 * core just as its owner returns, and makes an idle member look busy. These bridge the gap between two
 * operations and little more. */
static void bound_spinning(export_fn *set)
{
    if (!getenv("OMP_WAIT_POLICY"))
        set_default("KMP_BLOCKTIME", "1", set);        /* milliseconds */
    set_default("OPENBLAS_THREAD_TIMEOUT", "20", set); /* 2^20 cycles */
}

static void set_flag(const char *name, bool on, export_fn *set)
{
    if (on || getenv(name))
        set(name, on ? "1" : nullptr);
}

/* The hook gives this to native ranks in place of their launcher's default of 1. Without devices, the count
 * of a program that has declared no ranks is for the whole job, and would be too large. */
static void set_rank_count(const struct request *request, unsigned threads, export_fn *set)
{
    char count[16];
    snprintf(count, sizeof count, "%u", threads);
    bool is_for_each =
        request->ranks || request->rank_per_device || request->script || request->device_nodes.length;
    if (threads && is_for_each)
        set("ALLOT_RANK_THREADS", count);
    else
        set_flag("ALLOT_RANK_THREADS", false, set);
}

void hook_apply(enum hook_mode mode, const struct request *request, unsigned threads, export_fn *set)
{
    char installed[PATH_MAX], directory[PATH_MAX];
    bool found = realpath(cli_installed_path(installed, "../libexec/allot/hook"), directory);
    if (found && !strchr(directory, ':'))
        set_python_path(directory, mode != HOOK_OFF, set);
    else if (mode != HOOK_OFF)
        cli_warn("Python programs keep their first count, since %s cannot go on PYTHONPATH: %s", installed,
                 found ? "install allot under a path without ':'" : "it is missing; reinstall allot");
    set_flag("ALLOT_STATIC", mode == HOOK_OFF, set);
    set_flag("ALLOT_ELASTIC", mode == HOOK_BORROWS, set);
    set_rank_count(request, threads, set);
    /* A Python of one job may start another job. */
    set_flag("ALLOT_PYTHON_PID", false, set);
    set_flag("ALLOT_TAKEN_PLACE", false, set);
    set_flag("ALLOT_DEFAULT_THREADS", false, set);
    if (!getenv(SPIN_VARIABLE) && !getenv("OMP_WAIT_POLICY")) {
        set(SPIN_VARIABLE, SHORT_SPIN);
        set(SPIN_MARK, "1");
    }
    if (mode == HOOK_BORROWS)
        bound_spinning(set);
}

/* `allot run --elastic`: the variables that make Python load client/python/elastic/sitecustomize.py. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/ledger.h"

static void set_variable(const char *name, const char *value, bool overwrite)
{
    if (setenv(name, value, overwrite) < 0)
        cli_fail(EXIT_ERROR, "cannot set %s: %s", name, strerror(errno));
}

static void load_hook_first(void)
{
    char installed[PATH_MAX], directory[PATH_MAX], *joined;
    if (!realpath(cli_installed_path(installed, "../libexec/allot/elastic"), directory))
        cli_fail(EXIT_ERROR, "--elastic needs %s: %s; reinstall allot", installed, strerror(errno));
    if (strchr(directory, ':'))
        cli_fail(EXIT_ERROR, "--elastic cannot put %s on PYTHONPATH; install allot under a path without ':'",
                 directory);
    /* An empty entry would add the working directory. */
    const char *others = getenv("PYTHONPATH");
    if (asprintf(&joined, "%s%s%s", directory, others && *others ? ":" : "", others ? others : "") < 0)
        cli_fail(EXIT_ERROR, "out of memory");
    set_variable("PYTHONPATH", joined, true);
    free(joined);
}

/* Idle workers spin for 3 ms in libgomp, 200 ms in libomp and about 100 ms in OpenBLAS. That wastes a lent
 * core just as its owner returns, and makes an idle member look busy. These bridge the gap between two
 * operations and little more. */
static void bound_spinning(void)
{
    if (!getenv("OMP_WAIT_POLICY")) {
        set_variable("GOMP_SPINCOUNT", "10000", false);
        set_variable("KMP_BLOCKTIME", "1", false); /* milliseconds */
    }
    set_variable("OPENBLAS_THREAD_TIMEOUT", "20", false); /* 2^20 cycles */
}

/* The daemon explains a launcher with one of the ranks that it has reserved. */
static void mark_launcher(void)
{
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    json_t *member = cli_own_member();
    if (strcmp(field_text(member, "mode"), "reserved") == 0)
        set_variable("ALLOT_LAUNCHER_PID", pid, true);
    json_decref(member);
}

void elastic_prepare(void)
{
    mark_launcher();
    load_hook_first();
    bound_spinning();
    unsetenv("ALLOT_ELASTIC_PID"); /* a resized program may start a job of its own */
}

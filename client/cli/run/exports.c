#include "client/cli/run/exports.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/cli/shared/cli.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "proto/request.h"

/* Only for libraries that ignore OMP_NUM_THREADS. MKL_NUM_THREADS and its like would outrank a count that the
 * script sets later. */
static const char *const further_counts[] = {
    "TF_NUM_INTRAOP_THREADS", "PJRT_NPROC",         "ORT_INTRA_OP_NUM_THREADS",
    "RAYON_NUM_THREADS",      "POLARS_MAX_THREADS", "OPENCV_FOR_THREADS_NUM",
};

static void remark(const struct request *request, const struct identity *identity,
                   const struct admission *admission)
{
    const char *variable = identity->ceiling_variable;
    if (identity->ignored_variable)
        cli_warn("ignoring %s=%s, which is not a thread count", identity->ignored_variable,
                 request_variable(request, identity->ignored_variable));
    if (!admission->threads || !variable || identity->pin || strcmp(variable, USER_COUNT_VARIABLE) == 0)
        return;
    if (identity->ceiling < admission->available)
        cli_warn("%s=%s holds each rank to %u of the %u threads available; unset it to use them all",
                 variable, request_variable(request, variable), admission->threads, admission->available);
    else if (identity->ceiling > admission->threads)
        cli_warn("%s=%s is above the budget and does not fit the home, so each rank gets %u; --threads N "
                 "pins a count",
                 variable, request_variable(request, variable), admission->threads);
}

static bool is_users(const char *name)
{
    const char *value = getenv(name), *exported = getenv(EXPORTED_VARIABLE);
    return value && *value && !(exported && strcmp(value, exported) == 0);
}

/* A count that an outer `allot run` or `allot env` exported was for one rank, and may now be too large. */
static void withdraw(const char *users_count, export_fn *set)
{
    if (!getenv(EXPORTED_VARIABLE))
        return;
    if (!is_users("OMP_NUM_THREADS"))
        set("OMP_NUM_THREADS", users_count);
    for (size_t i = 0; i < sizeof further_counts / sizeof *further_counts; i++)
        if (!is_users(further_counts[i]))
            set(further_counts[i], nullptr);
    set(EXPORTED_VARIABLE, nullptr);
}

void exports_apply(const struct request *request, const struct admission *admission, unsigned rank_cpus,
                   export_fn *set)
{
    struct identity identity;
    char count[16], ceiling[16];
    identity_read(&identity, request);
    remark(request, &identity, admission);
    if (identity.ignored_variable)
        set(identity.ignored_variable, nullptr);
    bool is_limited = rank_cpus && !identity.ceiling && !identity.pin;
    sprintf(count, "%u", is_limited ? smaller(admission->threads, rank_cpus) : admission->threads);
    sprintf(ceiling, "%u", identity.ceiling);
    if (!admission->threads) {
        withdraw(identity.ceiling ? ceiling : nullptr, set);
        return;
    }

    set("OMP_NUM_THREADS", count);
    if (getenv("CINN_NUM_THREADS"))
        set("CINN_NUM_THREADS", count);
    for (size_t i = 0; i < sizeof further_counts / sizeof *further_counts; i++)
        if (!is_users(further_counts[i]))
            set(further_counts[i], count);
    /* Left to itself, MKL lowers the count to the physical cores that it sees, and PyTorch follows it. */
    if (!getenv("MKL_DYNAMIC"))
        set("MKL_DYNAMIC", "FALSE");
    if (identity.pin)
        set(PIN_VARIABLE, count);
    if (identity.ceiling || getenv(USER_COUNT_VARIABLE))
        set(USER_COUNT_VARIABLE, identity.ceiling ? ceiling : nullptr);
    set(EXPORTED_VARIABLE, count);
}

#include "common/rules/identity.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "common/rules/launchers.h"
#include "common/rules/visible.h"
#include "common/sys/text.h"
#include "proto/page.h"
#include "proto/request.h"

static const char *const other_variables[] = {
    "CINN_NUM_THREADS", "OMP_NUM_THREADS",    PIN_VARIABLE,          EXPORTED_VARIABLE, USER_COUNT_VARIABLE,
    "SLURM_NODEID",     "SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK", "SLURM_TASK_PID",
};

bool variable_matters(const char *name)
{
    for (const struct launcher *launcher = launchers; launcher->rank; launcher++) {
        const char *names[] = {launcher->rank, launcher->sizes[0], launcher->sizes[1], launcher->ids[0],
                               launcher->ids[1]};
        for (size_t i = 0; i < sizeof names / sizeof *names; i++)
            if (names[i] && names[i][0] == name[0] && strcmp(names[i], name) == 0)
                return true;
    }
    for (size_t i = 0; i < sizeof other_variables / sizeof *other_variables; i++)
        if (other_variables[i][0] == name[0] && strcmp(other_variables[i], name) == 0)
            return true;
    return visible_reads(name);
}

bool identity_inherits(const struct request *request, const char *name)
{
    const char *own = request_variable(request, name);
    const char *launchers_value = variables_get(&request->launcher.environment, name);
    return own && launchers_value ? strcmp(own, launchers_value) == 0 : own == launchers_value;
}

static unsigned positive(long number)
{
    return number > 0 ? number : 0;
}

/* A plain number, or this node's entry in one of Slurm's lists: "4(x2),3". */
static unsigned local_size(const char *list, long node)
{
    while (list && *list) {
        char *rest;
        unsigned long size = strtoul(list, &rest, 10), nodes = 1;
        if (text_starts_with(rest, "(x")) {
            nodes = strtoul(rest + 2, &rest, 10);
            rest += *rest == ')';
        }
        bool whole_list = !*rest && nodes == 1;
        if (whole_list || (unsigned long)node < nodes)
            return size <= INT_MAX ? size : 0;
        node -= (long)nodes;
        list = *rest == ',' ? rest + 1 : nullptr;
    }
    return 0;
}

static uint64_t launch_of(const struct launcher *launcher, unsigned ranks, const struct request *request)
{
    uint64_t hash = text_hash(ranks, launcher->rank, strlen(launcher->rank));
    bool named = false;
    for (size_t i = 0; i < 2 && launcher->ids[i]; i++) {
        const char *id = request_variable(request, launcher->ids[i]);
        if (id)
            hash = text_hash(hash, id, strlen(id));
        named |= id != nullptr;
    }
    int64_t pid = request->launcher.pid;
    return (named ? hash : text_hash(hash, &pid, sizeof pid)) | 1;
}

static void read_rank(struct identity *identity, const struct request *request)
{
    long node = positive(text_number(request_variable(request, "SLURM_NODEID"), INT_MAX));
    for (const struct launcher *launcher = launchers; launcher->rank; launcher++) {
        long rank = text_number(request_variable(request, launcher->rank), INT_MAX);
        unsigned ranks = 0;
        for (size_t i = 0; i < 2 && launcher->sizes[i] && !ranks && rank >= 0; i++)
            ranks = local_size(request_variable(request, launcher->sizes[i]), node);
        if (rank < 0 || (launcher->starts_anything && rank == 0 && ranks <= 1))
            continue;
        identity->rank = (int)rank;
        identity->ranks = ranks;
        identity->rank_variable = launcher->rank;
        identity->launch = launch_of(launcher, ranks, request);
        return;
    }
    identity->rank = request->rank;
}

/* OMP_NUM_THREADS may list a count for each level of nesting; the first is the one that matters. */
static unsigned read_count(struct identity *identity, const struct request *request, const char *name,
                           long maximum)
{
    const char *value = request_variable(request, name);
    if (!value || !*value)
        return 0;
    char first[16] = "";
    size_t length = strcspn(value, ",");
    if (length < sizeof first)
        memcpy(first, value, length);
    unsigned count = positive(text_number(first, maximum));
    if (!count)
        identity->ignored_variable = name;
    return count;
}

static void read_ceiling(struct identity *identity, const struct request *request)
{
    static const char *const names[] = {"CINN_NUM_THREADS", "OMP_NUM_THREADS", USER_COUNT_VARIABLE};
    long exported = text_number(request_variable(request, EXPORTED_VARIABLE), MAX_THREADS);
    bool sets_default = false;
    for (const struct launcher *launcher = launchers; launcher->rank; launcher++)
        sets_default |= launcher->defaults_to_one && request_variable(request, launcher->defaults_to_one);
    /* The count that an export replaced holds for as long as that export does. */
    bool replaced = false;
    for (size_t i = 0; i < 2U + replaced && !identity->ceiling; i++) {
        unsigned count = read_count(identity, request, names[i], INT_MAX);
        if (i < 2 && count == exported) {
            replaced = true;
        } else if (i == 1 && count == 1 && sets_default && !identity_inherits(request, names[i])) {
            identity->launcher_default = true;
        } else if (count) {
            identity->ceiling = count;
            identity->ceiling_variable = names[i];
        }
    }
}

void identity_read(struct identity *identity, const struct request *request)
{
    *identity = (struct identity){};
    read_rank(identity, request);
    read_ceiling(identity, request);
    /* A rank that sees one device may share it with all its siblings, or have been handed its own. */
    const char *single = visible_single_variable(request);
    identity->shares_devices = !single || identity_inherits(request, single);
    identity->shares_affinity =
        !cpuset_count(&request->affinity) || cpuset_equal(&request->affinity, &request->launcher.affinity);
    identity->pin = request->threads;
    if (!identity->pin)
        identity->pin = read_count(identity, request, PIN_VARIABLE, MAX_THREADS);
    identity->slurm_job = text_number(request_variable(request, "SLURM_JOB_ID"), INT_MAX);
    identity->slurm_cpus = positive(text_number(request_variable(request, "SLURM_CPUS_ON_NODE"), MAX_CPUS));
    identity->slurm_task_cpus =
        positive(text_number(request_variable(request, "SLURM_CPUS_PER_TASK"), MAX_CPUS));
    identity->slurm_task = (pid_t)positive(text_number(request_variable(request, "SLURM_TASK_PID"), INT_MAX));
    identity->in_slurm_step = request_variable(request, "SLURM_STEP_ID") != nullptr;
}

uint64_t identity_job(const struct identity *identity, uid_t uid, unsigned starts)
{
    bool shared = identity->launch && (!starts || identity_runs_side_by_side(identity));
    return shared ? text_hash(identity->launch, &uid, sizeof uid) | 1 : 0;
}

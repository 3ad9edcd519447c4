#include "client/lib/membership/gather.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/rules/affinity.h"
#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

enum { MAX_WRAPPERS = 8 };

void gather_variable(struct strings *variables, const char *assignment)
{
    char name[32];
    size_t length = strcspn(assignment, "=");
    if (length >= sizeof name || !assignment[length])
        return;
    *(char *)mempcpy(name, assignment, length) = '\0';
    if (variable_matters(name))
        variables_set(variables, name, assignment + length + 1);
}

/* Returns the job that they name. */
static uint64_t read_variables(struct strings *variables, pid_t pid)
{
    struct strings block = {};
    block.text = pid ? file_load(&block.length, "/proc/%d/environ", pid) : nullptr;
    for (char **assignment = environ; !pid && assignment && *assignment; assignment++)
        gather_variable(variables, *assignment);
    FOREACH_STRING(assignment, &block)
        gather_variable(variables, assignment);
    uint64_t job = job_id_parse(pid ? variables_get(&block, JOB_VARIABLE) : getenv(JOB_VARIABLE));
    free(block.text);
    return job;
}

void gather_variables(struct request *request, pid_t pid)
{
    request->job = read_variables(&request->environment, pid);
}

/* Climbs past wrapper scripts, which carry the same rank. */
static void gather_launcher(struct request *request, pid_t pid)
{
    struct request_launcher *launcher = &request->launcher;
    struct identity identity;
    struct process_stat stat = {.parent = pid};
    identity_read(&identity, request);
    for (int depth = 0; identity.rank_variable && depth < MAX_WRAPPERS; depth++) {
        if (process_read_stat(stat.parent, &stat) < 0 || !stat.parent)
            return;
        free(launcher->environment.text);
        *launcher = (struct request_launcher){stat.parent};
        read_variables(&launcher->environment, launcher->pid);
        affinity_read_users(launcher->pid, &launcher->affinity);
        if (!identity_inherits(request, identity.rank_variable))
            return;
    }
}

void gather_process(struct request *request, pid_t pid)
{
    char *command = request->command;
    /* On a narrower mask, OpenMP would warn and drop the CPUs that the user has listed. */
    request->unbound = openmp_binding_of(pid) == OPENMP_PINS_TO_LIST;
    /* For another process this is what the caller may open: the same, within one job. */
    visible_gather_device_nodes(request);
    request->inherits_affinity = affinity_read_users(pid, &request->affinity);
    pid = pid ? pid : getpid();
    ssize_t length = file_read(command, sizeof request->command, "/proc/%d/cmdline", pid);
    for (ssize_t i = 0; i < length - 1; i++)
        if (!command[i])
            command[i] = ' ';
    text_copy_inert(command, sizeof request->command, command);
    gather_launcher(request, pid);
}

struct request gather_request(pid_t pid)
{
    struct request request = EMPTY_REQUEST;
    gather_variables(&request, pid);
    gather_process(&request, pid);
    return request;
}

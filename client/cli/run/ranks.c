/* Finds a job's ranks in its process tree, from what any process shows its own user: its command line and the
 * variables that it was started with. Whatever a rank starts is part of it, unless the rank is a launcher. */
#include <stdlib.h>

#include "client/cli/run/job.h"
#include "client/cli/run/programs.h"
#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/file.h"
#include "proto/request.h"

enum { MAX_ARGUMENTS = 64, MAX_DEPTH = 32 };

enum role {
    PROGRAM,
    STARTS_OTHERS, /* a shell or a launcher */
    SPAWNED,       /* by Python's multiprocessing: a loader, or a rank of mp.spawn */
    BYSTANDER,     /* a filter or a monitor, which inherits a script's exports as its rank does */
};

struct ancestor {
    pid_t pid;
    enum role role;
    const json_t *variables; /* of the nearest tracked process */
    unsigned depth;
};

static enum role role_of(pid_t pid)
{
    char line[4096], *argv[MAX_ARGUMENTS + 1];
    ssize_t length = file_read(line, sizeof line, "/proc/%d/cmdline", pid);
    size_t count = 0;
    for (ssize_t at = 0; at < length && count < MAX_ARGUMENTS; at += (ssize_t)strlen(line + at) + 1)
        argv[count++] = line + at;
    argv[count] = NULL;
    if (count && strcmp(argv[count - 1], "--multiprocessing-fork") == 0)
        return SPAWNED;
    if (count && program_is_bystander(argv[0]))
        return BYSTANDER;
    struct launch launch = launch_read(argv);
    return launch.known || launch.script ? STARTS_OTHERS : PROGRAM;
}

/* A program may set these variables for itself, and then its own subprocesses inherit them. So the child of a
 * plain program is a rank only where its variables speak of several. */
static bool is_rank(const json_t *variables, const struct ancestor *parent)
{
    struct identity own, above;
    identity_read(&own, variables);
    identity_read(&above, parent->variables);
    if (own.rank_variable && (own.rank_variable != above.rank_variable || own.rank != above.rank))
        return parent->role == STARTS_OTHERS || own.ranks > 1 || own.rank > 0;
    const char *single = visible_single_variable(variables),
               *inherited = single ? request_variable(parent->variables, single) : NULL;
    return parent->role == STARTS_OTHERS && single &&
           !(inherited && strcmp(inherited, request_variable(variables, single)) == 0);
}

static struct tracked *track_rank(struct job *job, pid_t pid, int rank)
{
    json_t *request = request_gather(pid);
    json_object_set_new(request, "kind", json_string("found"));
    if (rank >= 0)
        json_object_set_new(request, "rank", json_integer(rank));
    return job_track(job, pid, request);
}

static bool search(struct job *job, const struct ancestor *parent);

static bool examine(struct job *job, pid_t pid, const struct ancestor *parent)
{
    if (job_find(job, pid))
        return false;
    enum role role = role_of(pid);
    if (role == BYSTANDER)
        return false;
    /* mp.spawn marks its ranks in no way, so they are taken for ranks only on the word of --ranks. */
    if (role == SPAWNED)
        return !job->launch.known && job->spawned < job->launch.ranks &&
               track_rank(job, pid, (int)job->spawned++);
    json_t *variables = request_gather_variables(pid);
    bool found = is_rank(variables, parent)
                     ? track_rank(job, pid, -1) != NULL
                     : search(job, &(struct ancestor){pid, role, parent->variables, parent->depth + 1});
    json_decref(variables);
    return found;
}

static bool search(struct job *job, const struct ancestor *parent)
{
    struct pid_list threads = {0}, children = {0};
    bool found = false;
    if (parent->depth < MAX_DEPTH)
        process_list_threads(parent->pid, &threads);
    for (unsigned i = 0; i < threads.count; i++)
        thread_list_children(parent->pid, threads.pids[i], &children);
    for (unsigned i = 0; i < children.count; i++)
        found |= examine(job, children.pids[i], parent);
    free(threads.pids);
    free(children.pids);
    return found;
}

void job_follow_exec(struct job *job)
{
    struct tracked *first = job->tracked;
    if (first->pid != job->root || job->launch.known)
        return;
    json_t *variables = request_gather_variables(job->root);
    if (!json_equal(variables, job->root_variables) &&
        visible_adopt(first->request, json_object_get(variables, "environment")))
        json_object_set_new(first->request, "execed", json_true());
    json_decref(job->root_variables);
    job->root_variables = variables;
}

bool job_find_ranks(struct job *job)
{
    bool found = false;
    for (const struct tracked *tracked = job->tracked; tracked; tracked = tracked->next) {
        struct identity identity;
        identity_read(&identity, tracked->request);
        enum role role = role_of(tracked->pid);
        bool is_root = tracked->pid == job->root;
        if (is_root && job->launch.ranks)
            role = STARTS_OTHERS;
        if (role == STARTS_OTHERS || (is_root && identity.rank < 0))
            found |= search(job, &(struct ancestor){tracked->pid, role, tracked->request});
    }
    return found;
}

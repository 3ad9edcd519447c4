/* Finds the ranks that cannot say what they are: native programs, and Python without the hook. It goes by
 * what any process shows its own user, which is its command line and the variables that it was started with.
 * Whatever a rank starts is part of it, unless the rank is a launcher. */
#include <stdlib.h>

#include "client/cli/run/job.h"
#include "client/lib/membership/gather.h"
#include "common/rules/identity.h"
#include "common/rules/launchers.h"
#include "common/rules/openmpi.h"
#include "common/rules/visible.h"
#include "common/sys/file.h"

enum { MAX_ARGUMENTS = 64 };
constexpr uint64_t LEAST_WORK = 50 * MILLISECOND;

static bool starts_others(pid_t pid)
{
    char line[4096], *argv[MAX_ARGUMENTS + 1];
    ssize_t length = file_read(line, sizeof line, "/proc/%d/cmdline", pid);
    size_t count = 0;
    for (ssize_t at = 0; at < length && count < MAX_ARGUMENTS; at += (ssize_t)strlen(line + at) + 1)
        argv[count++] = line + at;
    argv[count] = nullptr;
    struct launch launch = launch_read(argv);
    return launch.launcher || launch.script;
}

/* A script's exports also reach its filters and monitors, such as tee. Those use next to no CPU. */
static bool does_work(pid_t pid)
{
    struct process_stat stat;
    uint64_t used = process_cpu_time(pid);
    return used >= LEAST_WORK && process_read_stat(pid, &stat) == 0 && used >= process_age(&stat) / 20;
}

/* Whether its parent gives each child a different value, as `CUDA_VISIBLE_DEVICES=$i ./train &` in a loop
 * does. */
static bool has_own_value(const struct tree_walk *walk, const char *name, const char *value)
{
    struct pid_list siblings = {};
    unsigned same = 0, different = 0;
    thread_list_children(walk->parent, walk->parent, &siblings);
    for (unsigned i = 0; i < siblings.count && same < 2; i++) {
        struct request sibling = EMPTY_REQUEST;
        gather_variables(&sibling, siblings.pids[i]);
        const char *its = request_variable(&sibling, name);
        same += its && strcmp(its, value) == 0;
        different += its && strcmp(its, value) != 0;
        request_clear(&sibling);
    }
    free(siblings.pids);
    return same == 1 && different;
}

/* A program may set these variables for itself, and then its own subprocesses inherit them. So the child of a
 * plain program is a rank only where its variables speak of several. */
static bool is_rank(const struct job *job, const struct tree_walk *walk, const struct request *own,
                    const struct request *above)
{
    struct identity identity, inherited;
    identity_read(&identity, own);
    identity_read(&inherited, above);
    bool declared = walk->parent == job->root && above->ranks;
    if (identity.rank_variable &&
        (identity.rank_variable != inherited.rank_variable || identity.rank != inherited.rank))
        return identity.ranks > 1 || identity.rank > 0 || declared || starts_others(walk->parent);
    const char *single = visible_single_variable(own),
               *device = single ? request_variable(own, single) : nullptr;
    if (!device || (request_variable(above, single) && strcmp(request_variable(above, single), device) == 0))
        return false;
    return (declared || starts_others(walk->parent)) &&
           (does_work(walk->pid) || has_own_value(walk, single, device));
}

static bool search_below(struct job *job, const struct tracked *top)
{
    bool found = false;
    for (struct tree_walk walk = tree_walk_start(top->pid); tree_walk_next(&walk);) {
        struct mark mark;
        if (walk.parent &&
            (job_find(job, walk.pid) || (mark_read(walk.pid, &mark) && job_is_foreign(job, &mark))))
            continue;
        struct request request = EMPTY_REQUEST;
        gather_variables(&request, walk.pid);
        request.placed = walk.parent && request_variable(&request, OPENMPI_RANK_VARIABLE) &&
                         !request_variable(&top->request, OPENMPI_RANK_VARIABLE) && openmpi_unbind(walk.pid);
        if (walk.parent && is_rank(job, &walk, &request, &top->request)) {
            request.kind = REQUEST_FOUND;
            gather_process(&request, walk.pid);
            found |= job_track(job, walk.pid, &request) != nullptr;
        } else {
            request_clear(&request);
            tree_walk_enter(&walk);
        }
    }
    return found;
}

bool job_find_ranks(struct job *job)
{
    bool found = false;
    for (const struct tracked *tracked = job->tracked; tracked; tracked = tracked->next) {
        struct identity identity;
        identity_read(&identity, &tracked->request);
        if ((tracked->pid == job->root && (identity.rank < 0 || tracked->request.ranks)) ||
            starts_others(tracked->pid))
            found |= search_below(job, tracked);
    }
    return found;
}

void job_follow_exec(struct job *job)
{
    struct tracked *first = job->tracked;
    struct request now = EMPTY_REQUEST;
    if (!first || first->pid != job->root)
        return;
    gather_variables(&now, job->root);
    const struct strings *before = &job->root_variables;
    if (now.environment.length && (now.environment.length != before->length ||
                                   memcmp(now.environment.text, before->text, before->length) != 0))
        first->request.execed |= visible_adopt(&first->request.environment, &now.environment);
    free(job->root_variables.text);
    job->root_variables = now.environment;
}

/* Binding from outside. New threads and children inherit a mask, so there is work only when it changes. */
#include <stdlib.h>

#include "client/cli/run/job.h"
#include "common/sys/file.h"
#include "common/sys/text.h"

/* A thread that starts during one pass may have inherited the old mask. */
enum { MAX_PASSES = 3 };

struct move {
    struct job *job;
    const struct tracked *tracked;
    struct cpuset target;
    struct pid_list pinned;
};

/* The kernel trims a mask to the cpuset, when it is set and whenever the cpuset changes. */
static bool matches(const struct move *move, const struct cpuset *mask, const struct cpuset *given)
{
    struct cpuset trimmed = *given;
    cpuset_and(&trimmed, &move->job->widest);
    return cpuset_equal(mask, given) || cpuset_equal(mask, &trimmed);
}

static bool is_pinned(const struct move *move, pid_t thread, const struct cpuset *mask)
{
    const struct job *job = move->job;
    if (cpuset_equal(mask, &job->widest) || cpuset_equal(mask, &job->original))
        return false;
    for (unsigned i = 0; i < job->pinned.count; i++)
        if (job->pinned.pids[i] == thread)
            return true;
    /* A rank starts on whatever mask the process that started it had. */
    bool first_move = !cpuset_count(&move->tracked->masks[1]);
    for (const struct tracked *tracked = job->tracked; tracked; tracked = tracked->next)
        if ((first_move || tracked == move->tracked) &&
            (matches(move, mask, &tracked->masks[0]) || matches(move, mask, &tracked->masks[1])))
            return false;
    return true;
}

/* liballot's workers follow loans too, faster than the helper could. */
static bool places_itself(pid_t pid, pid_t thread)
{
    char name[32];
    file_read(name, sizeof name, "/proc/%d/task/%d/comm", pid, thread);
    /* A thread that a task starts inherits its worker's name, so the name carries the worker's own id. */
    return text_starts_with(name, "allot-worker") ||
           (text_starts_with(name, "allot-w:") &&
            text_number(name + strlen("allot-w:"), INT32_MAX) == thread);
}

static bool move_thread(struct move *move, pid_t pid, pid_t thread)
{
    struct cpuset mask;
    if (cpuset_get_affinity(thread, &mask) < 0)
        return false;
    if (is_pinned(move, thread, &mask)) {
        pid_list_add(&move->pinned, thread);
        return false;
    }
    return !matches(move, &mask, &move->target) && !places_itself(pid, thread) &&
           cpuset_set_affinity(thread, &move->target) == 0;
}

static bool move_tree(struct move *move)
{
    bool moved = false;
    for (struct tree_walk walk = tree_walk_start(move->tracked->pid); tree_walk_next(&walk);) {
        if (walk.parent && job_find(move->job, walk.pid))
            continue;
        tree_walk_enter(&walk);
        for (unsigned i = 0; i < walk.threads.count; i++)
            moved |= move_thread(move, walk.pid, walk.threads.pids[i]);
    }
    return moved;
}

/* The helper's own mask may be one that another helper gave its parent, so it asks for everything and sees
 * what the kernel leaves. */
static void read_widest(struct job *job)
{
    struct cpuset everything;
    memset(&everything, 0xff, sizeof everything);
    cpuset_set_affinity(0, &everything);
    cpuset_get_affinity(0, &job->widest);
    cpuset_set_affinity(0, &job->original);
}

/* The helper of an enclosing job widens its tree when this job takes its place, and may do so late. */
static bool was_widened(const struct job *job, const struct tracked *tracked, const struct cpuset *target)
{
    struct cpuset mask;
    return tracked->pid == job->root && !cpuset_contains(target, &job->widest) &&
           cpuset_get_affinity(tracked->pid, &mask) == 0 && cpuset_equal(&mask, &job->widest);
}

/* False if it is to be left as it is. */
static bool choose_target(const struct job *job, const struct tracked *tracked, struct cpuset *target)
{
    struct placement placement;
    if (!tracked->page || !page_read_placement(tracked->page, &placement))
        return false;
    bool binds = page_has(tracked->page, PAGE_BINDS), ever_bound = false;
    *target = binds ? placement.steady : page_has(tracked->page, PAGE_ENDED) ? job->original : placement.base;
    for (const struct tracked *other = job->tracked; other; other = other->next)
        ever_bound |= cpuset_count(&other->masks[0]) > 0;
    return (binds || ever_bound) &&
           (!cpuset_equal(target, &tracked->masks[0]) || was_widened(job, tracked, target));
}

/* Adds the threads found pinned in this move, and forgets those that have ended. */
static void remember_pinned(struct job *job, const struct pid_list *found)
{
    struct pid_list kept = {0};
    struct cpuset mask;
    for (unsigned i = 0; i < job->pinned.count + found->count; i++) {
        pid_t thread = i < found->count ? found->pids[i] : job->pinned.pids[i - found->count];
        bool known = false;
        for (unsigned k = 0; k < kept.count; k++)
            known |= kept.pids[k] == thread;
        if (!known && cpuset_get_affinity(thread, &mask) == 0 && !cpuset_equal(&mask, &job->original))
            pid_list_add(&kept, thread);
    }
    free(job->pinned.pids);
    job->pinned = kept;
}

bool job_bind(struct job *job, struct tracked *tracked)
{
    struct move move = {job, tracked};
    if (!choose_target(job, tracked, &move.target))
        return false;
    read_widest(job);
    /* The first pass judges by the masks given before; the later ones must know the new one too. */
    bool moved = move_tree(&move), any_moved = moved;
    remember_pinned(job, &move.pinned);
    tracked->masks[1] = tracked->masks[0];
    tracked->masks[0] = move.target;
    for (int pass = 1; moved && pass < MAX_PASSES; pass++)
        moved = move_tree(&move);
    free(move.pinned.pids);
    return any_moved || !cpuset_equal(&tracked->masks[0], &tracked->masks[1]);
}

/* Binding from outside. New threads and children inherit a mask, so most of the work comes when it changes.
 *
 * A process is marked before it is bound, and what cannot be marked is not bound. So every mask of allot's
 * can be found again from its mark, by the helper (strays.c) or by its guard. */
#include <sched.h>
#include <stdlib.h>

#include "client/cli/run/job.h"
#include "client/cli/run/numactl.h"
#include "common/rules/affinity.h"

/* A thread that starts during one pass may have inherited the old mask. */
enum { MAX_PASSES = 3 };

struct move {
    struct job *job;
    struct evidence evidence;
    struct cpuset users, target; /* where threads may go at most, and where they are to go */
    struct mark mark;            /* for a process that follows */
    bool pool_places_itself;     /* liballot's workers follow loans too, faster than the helper could */
    bool moved;
};

/* False if the thread is to stay as it is. */
static bool choose_mask(const struct move *move, const struct pin *pin, struct cpuset *mask)
{
    if (pin && (pin->kind == PIN_EXACT || (pin->kind == PIN_OPENMP && cpuset_contains(&move->target, mask))))
        return false;
    *mask = move->target;
    if (pin && pin->kind == PIN_NODES) {
        *mask = cpuset_intersects(mask, &pin->nodes) ? *mask : move->users;
        cpuset_and(mask, &pin->nodes);
    }
    return true;
}

/* The mask is read again in case numactl has set it and started its program meanwhile. */
static bool is_being_placed(pid_t pid, const struct cpuset *had)
{
    struct cpuset now;
    return numactl_is_running_in(pid) || (cpuset_get_affinity(pid, &now) == 0 && !cpuset_equal(&now, had));
}

/* Returns what the process's mark is to say of the thread's mask, or 0 if that is not allot's to set. */
static uint32_t move_thread(struct move *move, pid_t pid, const struct mark *mark, pid_t thread)
{
    struct cpuset had, mask;
    if (cpuset_get_affinity(thread, &had) < 0)
        return 0;
    struct pin *pin = pins_judge(&move->job->pins, &move->evidence, pid, mark, thread, &had);
    mask = had;
    if (!choose_mask(move, pin, &mask))
        return 0;
    if (cpuset_equal(&mask, &had) || (move->pool_places_itself && is_pool_worker(thread)))
        return move->mark.mask;
    if (thread == pid && is_being_placed(pid, &had))
        return mark_hash(&had);
    if (cpuset_set_affinity(thread, &mask) < 0 || cpuset_get_affinity(thread, &mask) < 0)
        return move->mark.mask;
    move->moved |= !cpuset_equal(&mask, &had);
    if (pin && pin->kind == PIN_NODES)
        pin->mask = mark_hash(&mask);
    return move->mark.mask;
}

/* The mark says `lowered` from before a process is lowered until a later pass finds nothing left to raise,
 * since a thread that was starting meanwhile has inherited the low priority. */
static void move_process(struct move *move, pid_t pid, struct mark mark, const struct pid_list *threads)
{
    struct mark now = move->mark;
    now.mask = 0;
    for (unsigned i = 0; i < threads->count; i++) {
        uint32_t mask = move_thread(move, pid, &mark, threads->pids[i]);
        now.mask = now.mask ? now.mask : mask;
    }
    if (mark.lowered && !now.lowered && process_change_policy(pid, SCHED_IDLE, SCHED_OTHER))
        now.lowered = move->job->sweep_is_due = true;
    bool is_marked = (now.mask == mark.mask && now.helper == mark.helper && now.confined == mark.confined &&
                      now.lowered == mark.lowered) ||
                     mark_write(pid, &now);
    if (is_marked && move->mark.lowered)
        process_change_policy(pid, SCHED_OTHER, SCHED_IDLE);
}

/* Moves one of a member's processes, less whatever it has to yield to the others. */
static void move_yielding(struct move *move, const struct tracked *tracked, const struct tree_walk *walk,
                          struct mark mark)
{
    struct yield yield = priorities_yield(tracked->priorities, tracked->target, walk->pid);
    if (!yield.cpus && !yield.lowered) {
        move_process(move, walk->pid, mark, &walk->threads);
        return;
    }
    struct move part = *move;
    part.mark.lowered = yield.lowered;
    if (yield.cpus) {
        part.target = *yield.cpus;
        part.mark.mask = mark_hash(yield.cpus);
        const struct given *fresh =
            history_add(move->job->history, tracked->pid, yield.cpus, &tracked->affinity);
        part.evidence.ungiven = move->evidence.ungiven = fresh ? fresh : move->evidence.ungiven;
    }
    move_process(&part, walk->pid, mark, &walk->threads);
    move->moved = part.moved;
}

static void move_tree(struct move *move, const struct tracked *tracked)
{
    struct job *job = move->job;
    for (struct tree_walk walk = tree_walk_start(tracked->pid); tree_walk_next(&walk);) {
        struct mark mark;
        mark_read(walk.pid, &mark);
        if (job_is_foreign(job, &mark) || (walk.parent && job_find(job, walk.pid)))
            continue;
        tree_walk_enter(&walk);
        /* It may be the newcomer, which has just moved itself to its own home. */
        if (walk.parent && mark.mask != move->mark.mask && job_has_newcomers(job)) {
            job->sweep_is_due = true;
            continue;
        }
        if (mark.helper == MARK_ABANDONED) {
            mark.helper = job->helper;
            if (!mark_write(walk.pid, &mark))
                continue;
        }
        move_yielding(move, tracked, &walk, mark);
    }
}

/* What a member inherited or gave itself may come back, like any mask that the helper has given it. */
static void note_present_mask(struct job *job, const struct tracked *tracked, const struct cpuset *mask)
{
    struct mark mark;
    if (mark_read(tracked->pid, &mark) && mark.mask == mark_hash(mask))
        history_add(job->history, tracked->pid, mask, &tracked->affinity);
}

bool job_bind(struct job *job, struct tracked *tracked, bool sweeps)
{
    struct placement placement;
    struct cpuset main_mask;
    bool binds = tracked->page && page_has(tracked->page, PAGE_BINDS);
    if ((binds && !page_read_placement(tracked->page, &placement)) ||
        cpuset_get_affinity(tracked->pid, &main_mask) < 0)
        return false;
    uint32_t target = binds ? mark_hash(&placement.steady) : 0;
    bool changed = target != tracked->target;
    if (!changed && !sweeps && mark_hash(&main_mask) == tracked->main_mask)
        return false;
    note_present_mask(job, tracked, &main_mask);
    tracked->target = target;
    tracked->main_mask = mark_hash(&main_mask);
    if (!binds && !job->history->count)
        return changed;

    struct move move = {
        .job = job,
        .evidence = {job->history, tracked->pid},
        .users = affinity_as_mask(&tracked->affinity),
        .mark = {job->helper, target, cpuset_count(&tracked->affinity) > 0},
        .pool_places_itself = binds && page_has(tracked->page, PAGE_LENDS),
    };
    move.target = binds ? placement.steady : move.users;
    move.evidence.affinity = &move.users;
    if (binds)
        move.evidence.ungiven = history_add(job->history, tracked->pid, &move.target, &tracked->affinity);
    mark_set_moving(true);
    for (int pass = 0; pass < MAX_PASSES; pass++) {
        pid_t last_pid = process_last_pid(job->last_pid_file);
        move.moved = false;
        move_tree(&move, tracked);
        move.evidence.ungiven = nullptr;
        changed |= move.moved;
        if (!move.moved || process_last_pid(job->last_pid_file) == last_pid)
            break;
    }
    mark_set_moving(false);
    if (changed && cpuset_get_affinity(tracked->pid, &main_mask) == 0)
        tracked->main_mask = mark_hash(&main_mask);
    return changed;
}

/* The affinity of the member that a process had its mask from. */
static struct cpuset affinity_behind(const struct job *job, const struct mark *mark)
{
    const struct given *latest = nullptr;
    FOREACH_GIVEN(given, job->history)
    if (given->hash == mark->mask && cpuset_count(&given->affinity) &&
        (!latest || given->used_at > latest->used_at))
        latest = given;
    return !mark->confined ? (struct cpuset){} : latest ? latest->affinity : job->affinity;
}

void job_release(struct job *job, pid_t pid, const struct mark *mark, uint32_t helper)
{
    struct cpuset affinity = affinity_behind(job, mark);
    struct move move = {
        job, {job->history}, affinity_as_mask(&affinity), .mark = {helper, 0, mark->confined}};
    struct pid_list threads = {};
    move.target = move.users;
    move.evidence.affinity = &move.users;
    move.moved = true;
    for (int pass = 0; move.moved && pass < MAX_PASSES; pass++) {
        move.moved = false;
        threads.count = 0;
        /* Without a mask of allot's, whatever it has is its user's, even if a member once had the same. */
        if (mark->mask || mark->lowered)
            process_list_threads(pid, &threads);
        move_process(&move, pid, *mark, &threads);
    }
    free(threads.pids);
}

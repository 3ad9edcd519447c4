#include "client/lib/membership/own_mask.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/rules/affinity.h"
#include "common/sys/mark.h"
#include "common/sys/numa.h"
#include "common/sys/process.h"

/* Moves the threads whose mask has one of two hashes. Any other has been pinned, or is the helper's to judge.
 */
static bool move_threads(const struct pid_list *threads, uint32_t from, uint32_t or_from,
                         const struct cpuset *to)
{
    bool any = false;
    struct cpuset mask;
    for (unsigned i = 0; i < threads->count; i++)
        if (cpuset_get_affinity(threads->pids[i], &mask) == 0 &&
            (mark_hash(&mask) == from || mark_hash(&mask) == or_from))
            any |= cpuset_set_affinity(threads->pids[i], to) == 0;
    return any;
}

static bool is_all_it_may_use(const struct cpuset *mask, const struct admission *admission, pid_t helper)
{
    struct cpuset widest = admission->affinity;
    return (cpuset_count(&widest) || cpuset_get_affinity(helper, &widest) == 0) &&
           cpuset_equal(mask, &widest);
}

uint32_t own_mask_take(const struct admission *admission, const struct grant_page *page, bool is_inherited)
{
    struct mark mark;
    struct placement placement;
    struct cpuset mask;
    pid_t helper = mark_read(0, &mark) ? mark_find_helper(mark.helper) : 0;
    if (!helper)
        return 0;
    if (admission->guest)
        return mark.helper;
    numa_prefer(admission->numa);
    if (!page_has(page, PAGE_BINDS) || !page_read_placement(page, &placement) ||
        cpuset_get_affinity(0, &mask) < 0)
        return mark.helper;
    struct pid_list threads = {};
    process_list_threads(getpid(), &threads);
    uint32_t unpinned = is_inherited || is_all_it_may_use(&mask, admission, helper) ? mark_hash(&mask) : 0;
    /* The mark comes first, or a helper that looks in between would take the new mask for a pin. */
    struct mark taken = mark;
    taken.mask = mark_hash(&placement.steady);
    taken.confined = cpuset_count(&admission->affinity) > 0;
    if (mark_write(0, &taken) && !move_threads(&threads, mark.mask, unpinned, &placement.steady))
        mark_write(0, &mark);
    free(threads.pids);
    return mark.helper;
}

bool own_mask_return_if_orphaned(uint32_t helper, const struct cpuset *affinity)
{
    if (!mark_helper_has_ended(helper))
        return false;
    struct cpuset users = affinity_as_mask(affinity);
    for (struct tree_walk walk = tree_walk_start(getpid()); tree_walk_next(&walk);) {
        struct mark mark;
        if (!mark_read(walk.pid, &mark) || mark.helper != helper)
            continue;
        tree_walk_enter(&walk);
        move_threads(&walk.threads, mark.mask, 0, &users);
        if (mark.lowered)
            process_change_policy(walk.pid, SCHED_IDLE, SCHED_OTHER);
        mark_write(walk.pid, &(struct mark){MARK_ABANDONED});
    }
    return true;
}

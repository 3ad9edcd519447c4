#include "client/lib/pool/group.h"

#include <errno.h>
#include <stdlib.h>

#include "client/lib/pool/host_queue.h"

/* Under the team's lock. */
static LIST_HEAD(, allot_group) groups;

int allot_group_new(allot_pool *pool, allot_group **group)
{
    if (!pool || !group)
        return -EINVAL;
    allot_group *made = aligned_alloc(alignof(allot_group), sizeof *made);
    if (!made)
        return -ENOMEM;
    *made = (allot_group){};
    pthread_mutex_lock(&team.lock);
    LIST_INSERT_HEAD(&groups, made, link);
    pthread_mutex_unlock(&team.lock);
    *group = made;
    return 0;
}

void allot_group_free(allot_group *group)
{
    if (!group)
        return;
    pthread_mutex_lock(&team.lock);
    LIST_REMOVE(group, link);
    pthread_mutex_unlock(&team.lock);
    free(group);
}

int allot_group_wait(allot_group *group)
{
    struct countdown *unfinished = &group->unfinished;
    uint64_t look_at = 0, backoff = 0;
    for (struct spin spin = {}; countdown_left(unfinished);) {
        if (spin.elapsed >= look_at) {
            if (host_queues_run_group(group)) {
                spin = (struct spin){};
                look_at = backoff = 0;
                continue;
            }
            backoff = back_off(backoff);
            look_at = spin.elapsed + backoff;
        }
        /* A waiter that is not counted spins only on a CPU that the workers leave over. */
        bool has_cpu = this_thread.counted || (int)team_lowest_asleep() <= team_room();
        if (spin_within(&spin, has_cpu ? FINISH_SPIN : YIELD_INTERVAL / 2))
            continue;
        /* Every worker could be in a nested wait, so such a waiter must wake for new tasks. */
        bool is_needed = thread_is_nested();
        uint32_t prepared =
            countdown_prepare_sleep(unfinished, is_needed ? COUNTDOWN_FLAGS : COUNTDOWN_SLEEPER);
        if (!is_needed || !host_queues_hold(group))
            countdown_sleep(unfinished, prepared);
        look_at = 0;
    }
    return atomic_load(&group->lost_tasks) && atomic_exchange(&group->lost_tasks, false) ? -ECANCELED : 0;
}

void groups_reset_in_child(void)
{
    allot_group *group;
    LIST_FOREACH(group, &groups, link)
        if (atomic_exchange(&group->unfinished.word, 0) >= COUNTDOWN_ONE)
            group->lost_tasks = true;
}

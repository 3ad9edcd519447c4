#include "daemon/node/masks.h"

#include <stdlib.h>

#include "common/sys/mark.h"

enum { MAX_THREADS_READ = 4096 };

/* A container's first process has the job's helper below it. Only a process that would widen the member's
 * mask is asked for its mark, since that takes a read of /proc. */
static bool is_allots_own(pid_t pid, const struct cpuset *granted)
{
    struct cpuset mask;
    struct mark mark;
    return cpuset_get_affinity(pid, &mask) == 0 && !cpuset_contains(granted, &mask) &&
           mark_inspect(pid, &mark) && mark.helper == MARK_EXEMPT;
}

void masks_read(struct masks *masks, const struct meter *meter, const struct cpuset *granted)
{
    struct pid_list threads = {};
    for (unsigned i = 0; i < meter->count && threads.count < MAX_THREADS_READ; i++)
        if (!is_allots_own(meter->processes[i].pid, granted))
            process_list_threads(meter->processes[i].pid, &threads);
    masks->all = masks->outside = (struct cpuset){};
    for (unsigned i = 0; i < threads.count && i < MAX_THREADS_READ; i++) {
        struct cpuset mask;
        struct process_stat stat;
        if (cpuset_get_affinity(threads.pids[i], &mask) < 0)
            continue;
        masks->first = i ? masks->first : mark_hash(&mask);
        cpuset_or(&masks->all, &mask);
        if (meter->use > 0 && !cpuset_contains(granted, &mask) &&
            thread_read_stat(threads.pids[i], &stat) == 0 && stat.state == 'R' && stat.cpu < MAX_CPUS &&
            !cpuset_has(granted, stat.cpu))
            cpuset_add(&masks->outside, stat.cpu);
    }
    free(threads.pids);
}

/* In another PID namespace the helper's number means nothing here, so only its guard's word counts. */
void masks_check_helper(struct masks *masks, pid_t pid)
{
    struct mark mark;
    struct process_status status;
    masks->helper_is_gone =
        mark_inspect(pid, &mark) &&
        (mark.helper == MARK_ABANDONED || (!mark_find_helper(mark.helper) &&
                                           process_read_status(pid, &status) == 0 && status.namespaces == 1));
}

void masks_now(const struct masks *masks, pid_t pid, struct cpuset *mask)
{
    if (cpuset_get_affinity(pid, mask) < 0 || mark_hash(mask) == masks->first)
        *mask = masks->all;
}

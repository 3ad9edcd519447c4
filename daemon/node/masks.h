/* Where a member's threads really are, whatever its grant says. */
#pragma once

#include "common/sys/cpuset.h"
#include "daemon/node/meter.h"

/* Start from {0}. */
struct masks {
    uint64_t read_at;
    struct cpuset all;     /* the union of its threads' masks */
    struct cpuset outside; /* CPUs beyond its grant on which a thread was running */
    uint32_t first;        /* the hash of its first thread's mask */
    bool helper_is_gone;
};

/* Reads the threads of the processes that the meter's last survey found. */
void masks_read(struct masks *masks, const struct meter *meter, const struct cpuset *granted);

/* Looks whether the helper that the process's mark names is still there. */
void masks_check_helper(struct masks *masks, pid_t pid);

/* `all`, unless the process has been moved since: then its first thread's present mask. */
void masks_now(const struct masks *masks, pid_t pid, struct cpuset *mask);

/* Puts what feeds a member's device first: its launching threads, then its loaders, then side work. This file
 * watches, precedence.c decides, and the binder acts. */
#pragma once

#include "common/sys/cpuset.h"

struct job;
struct priorities; /* of one member */

/* Returns the time until it is due again. */
uint64_t job_keep_priorities(struct job *job);

/* What a child has to give up. `cpus` is null if it keeps all its member's. */
struct yield {
    const struct cpuset *cpus;
    bool lowered;
};

/* `target` is the hash of the member's CPUs. Like the next, it takes null. */
struct yield priorities_yield(const struct priorities *priorities, uint32_t target, pid_t pid);
void priorities_free(struct priorities *priorities);

/* A process's mark says which helper looks after its CPU mask, and which mask it was given.
 *
 * A mask travels through fork, exec, setsid and the death of every parent, so its mark has to travel the same
 * way. Variables do not: programs drop and overwrite them, and nobody can change them from outside. So the
 * mark is the soft value of RLIMIT_LOCKS, which Linux has ignored since 2.4.25. Every mark is above 2^62, so
 * it is still no limit to a program that reads it. */
#pragma once

#include "common/sys/cpuset.h"

#define HELPER_NAME "allot-helper"

enum {
    MARK_ABANDONED = 0,     /* its helper has died, and its mask has been given back */
    MARK_EXEMPT = 1U << 22, /* it is one of allot's own processes, which belong to no job */
};

struct mark {
    uint32_t helper; /* from mark_new_helper(), or one of the above */
    uint32_t mask;   /* mark_hash() of the mask that it was given, or 0 for none */
    bool confined;   /* its user has set an affinity, which that mask lies within */
    bool lowered;    /* allot has put it under SCHED_IDLE */
};

/* Names the calling process as a helper. */
uint32_t mark_new_helper(void);

/* The helper's pid, or 0 if it has ended or lives in another PID namespace. */
pid_t mark_find_helper(uint32_t helper);

/* For a helper that has been found before. It opens no descriptor, so a library's thread can call it at any
 * time. */
bool mark_helper_has_ended(uint32_t helper);

/* Never 0. */
uint32_t mark_hash(const struct cpuset *mask);

/* For the processes that the caller may move, where 0 is the caller. False if it has no mark, which reads as
 * {0}.
 */
bool mark_read(pid_t pid, struct mark *mark);

/* The same for any user's process, at the cost of reading /proc. */
bool mark_inspect(pid_t pid, struct mark *mark);

/* False if that is refused, or if somebody has set a limit of their own there. */
bool mark_write(pid_t pid, const struct mark *mark);

/* While a helper moves processes, a mask and its mark may disagree, and it may be about to set a mask that it
 * has just looked at. It shows that in its own mark, so that one of those processes can wait for the end. */
void mark_set_moving(bool moving);
void mark_await_move(void);

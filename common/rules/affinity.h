/* Who has set a process's CPU mask: its user, allot, or an OpenMP runtime. A pid of 0 is the caller. */
#pragma once

#include "common/sys/cpuset.h"

enum openmp_binding {
    OPENMP_FLOATS,
    /* It pins threads to the first CPUs of whatever mask it was loaded under. The user has asked that they
     * stay put, but has not said where. */
    OPENMP_PINS_WITHIN_MASK,
    /* The user has listed the CPUs, and the runtime drops those that are not in its mask. */
    OPENMP_PINS_TO_LIST,
};

/* What one "NAME=value" asks for, and what a process's variables do. */
enum openmp_binding openmp_binding_in(const char *assignment);
enum openmp_binding openmp_binding_of(pid_t pid);

/* Whether a narrow mask in this process may be the work of OPENMP_PINS_WITHIN_MASK, in it or in its parent.
 */
bool openmp_may_have_pinned(pid_t pid);

/* Reads the affinity that the user has given a process, which is empty for none. Returns true if the process
 * has inherited another mask in its place. The result is then its job's, and its member's may be narrower. */
bool affinity_read_users(pid_t pid, struct cpuset *affinity);

/* The mask that gives a thread all of that affinity back. */
struct cpuset affinity_as_mask(const struct cpuset *affinity);

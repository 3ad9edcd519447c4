/* The CPU limits that a process's cgroups and their ancestors put on it, under v1, v2 or both. */
#pragma once

#include <limits.h>

#include "common/sys/cpuset.h"

enum { MAX_QUOTAS = 4 };

struct cgroup_mount {
    char point[256]; /* empty if there is none */
    char root[256];  /* the cgroup that appears there */
    /* Where the mount begins above this process's cgroup namespace, the path down to that. Else empty. */
    char namespace_root[512];
};

struct cgroup_mounts {
    struct cgroup_mount cpu, cpuset, unified;
};

struct cgroup_limits {
    struct cpuset cpus; /* empty if no cpuset applies */
    /* Outermost first, each tighter than the one before. */
    struct cgroup_quota {
        unsigned millicpus;
        unsigned directory_length; /* the cgroup that sets it is this much of `quota_directory` */
    } quotas[MAX_QUOTAS];
    unsigned quota_count;
    char quota_directory[PATH_MAX];
};

/* From the text of /proc/self/mountinfo, which it overwrites, and of /proc/self/cgroup. */
void cgroup_parse_mounts(struct cgroup_mounts *mounts, char *mountinfo, const char *own_membership);
void cgroup_find_mounts(struct cgroup_mounts *mounts);

/* `membership` is the text of /proc/PID/cgroup. Whatever cannot be read is no limit. */
void cgroup_read_limits(struct cgroup_limits *limits, const struct cgroup_mounts *mounts,
                        const char *membership);

/* What the helper knows of its job. */
#pragma once

#include "client/cli/run/helper.h"
#include "common/sys/process.h"

/* The job's first process, a rank that the helper found, or a member that joined by itself. */
struct tracked {
    pid_t pid;
    int handle;
    bool joins_itself;
    struct request request;        /* for one that joins itself, only its variables */
    const struct grant_page *page; /* NULL until a daemon has answered */
    struct cpuset masks[2];        /* the last two that it was given, newest first; empty for none */
    struct tracked *next;
};

struct job {
    uint64_t id;
    struct tracked *tracked; /* in order of arrival, so the first process comes first while it lives */
    pid_t root;
    bool starts_daemon;
    uint32_t arrivals;             /* the pages' count, when the daemon last listed the job */
    struct strings root_variables; /* as the kernel showed them since the last exec */
    struct cpuset original;        /* the first process's affinity at launch */
    struct cpuset widest;          /* its cpuset, as of the last move */
    struct pid_list pinned;        /* threads that the program has placed itself */
};

struct tracked *job_find(const struct job *job, pid_t pid);

/* Takes over `request`. NULL if the process has ended. */
struct tracked *job_track(struct job *job, pid_t pid, struct request *request);

/* Follows a first process that has given itself devices by exec. Its request is then marked `execed`. */
void job_follow_exec(struct job *job);

/* Tracks the ranks that have appeared, and returns whether there were any. */
bool job_find_ranks(struct job *job);

/* Moves a process, its threads and its children to the CPUs that its page names, and returns whether those
 * had changed. */
bool job_bind(struct job *job, struct tracked *tracked);

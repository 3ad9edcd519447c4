/* What a request's variables say about a process: which rank it is, and what count its user asked for. */
#pragma once

#include "proto/request.h"

/* `allot run` leaves these beside the counts that it exports, so that those are not taken for the user's. */
#define EXPORTED_VARIABLE "ALLOT_EXPORTED_THREADS"
#define USER_COUNT_VARIABLE "ALLOT_USER_THREADS"
#define PIN_VARIABLE "ALLOT_NUM_THREADS"
/* Holds the id of the job that a process was started in. */
#define JOB_VARIABLE "ALLOT_JOB"

struct identity {
    int rank;                  /* on this node, or -1 */
    unsigned ranks;            /* that its launcher starts on this node, or 0 if unknown */
    const char *rank_variable; /* null if no variable gave the rank */
    uint64_t launch;           /* the same for the ranks of one launcher; 0 for a process that is no rank */
    bool shares_devices, shares_affinity; /* with the other ranks of its launcher */

    unsigned pin;     /* 0: none */
    unsigned ceiling; /* 0: none */
    const char *ceiling_variable;
    const char *ignored_variable; /* a count that is set to something unusable */
    bool launcher_default;        /* OMP_NUM_THREADS is a launcher's default of 1 */

    long slurm_job;           /* -1 outside Slurm */
    unsigned slurm_cpus;      /* the job's on this node, or 0 if unknown */
    unsigned slurm_task_cpus; /* those that the user has asked for each task, or 0 */
    pid_t slurm_task;         /* the process that Slurm started, or 0 */
    bool in_slurm_step;       /* srun has started it, and not the job's batch script */
};

void identity_read(struct identity *identity, const struct request *request);

/* Whether a variable bears on a process's identity or its devices. A request keeps no others. */
bool variable_matters(const char *name);

/* Whether a rank is one of several alike that its launcher starts on the same CPUs and devices. If each goes
 * on to start ranks, those are all one job. */
static inline bool identity_runs_side_by_side(const struct identity *identity)
{
    return identity->ranks > 1 && identity->shares_devices && identity->shares_affinity;
}

/* The id of the job that the ranks of one launcher form, for a process that `starts` that many ranks itself.
 * 0 if it is a job of its own. */
uint64_t identity_job(const struct identity *identity, uid_t uid, unsigned starts);

/* Whether a rank has a variable as its launcher had it, and so shares it with the other ranks. */
bool identity_inherits(const struct request *request, const char *name);

/* What a request's variables say about a process: which rank it is, and what count its user asked for. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_RANKS = 1024 };

/* `allot run` leaves these beside the counts that it exports, so that those are not taken for the user's. */
#define EXPORTED_VARIABLE "ALLOT_EXPORTED_THREADS"
#define USER_COUNT_VARIABLE "ALLOT_USER_THREADS"
#define PIN_VARIABLE "ALLOT_NUM_THREADS"

struct identity {
    int rank;                  /* on this node, or -1 */
    unsigned ranks;            /* that its launcher starts on this node, or 0 if unknown */
    const char *rank_variable; /* NULL if no variable gave the rank */
    uint64_t launch;           /* the same for the ranks of one launcher; 0 for a process that is no rank */

    unsigned pin;     /* 0: none */
    unsigned ceiling; /* 0: none */
    const char *ceiling_variable;
    const char *ignored_variable; /* a count that is set to something unusable */
    bool launcher_default;        /* OMP_NUM_THREADS is a launcher's default of 1 */

    long slurm_job;      /* -1 outside Slurm */
    unsigned slurm_cpus; /* the job's on this node, or 0 if unknown */
};

void identity_read(struct identity *identity, const json_t *request);

/* Whether a variable bears on identity_read(). */
bool identity_reads(const char *name);

/* Whether a rank has a variable as its launcher had it, and so shares it with the other ranks. */
bool identity_inherits(const json_t *request, const char *name);

/* Where a member's time goes: the interface's type Work. */
#pragma once

#include <jansson.h>

enum work_figure {
    WORK_MAIN,    /* CPU time of its main thread, */
    WORK_THREADS, /* of its other threads, */
    WORK_LOADERS, /* of its loaders' workers, */
    WORK_OTHERS,  /* and of its other children */
    WORK_MAIN_WAIT,
    WORK_LOADER_WAIT, /* these two are waits for a CPU */
    WORK_DATA_WAIT,   /* the training loop's wait for its batches */
    WORK_FIGURES,
};

struct work {
    double seconds;               /* that the figures cover; 0 if nothing has been measured yet */
    double figures[WORK_FIGURES]; /* totals in seconds, or their means */
    bool knows_data_wait;
    bool tuned; /* allot chooses the number of workers */
    unsigned workers, worker_starts;
};

/* Turns totals into means: CPUs in use, threads waiting, and the part of the time spent waiting for data. */
struct work work_means(struct work totals);

/* Work that covers no time is null, and the other way round. */
json_t *work_encode(const struct work *work);
struct work work_decode(const json_t *json);

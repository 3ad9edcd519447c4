/* The scheduler under every form of loop. */
#pragma once

#include "client/lib/pool/team.h"

struct loop {
    allot_range_fn *fn;
    void *arg;
    size_t n;
    size_t grain;     /* at least 1 */
    unsigned threads; /* at most; from 1 to member_max_threads() */
    bool one_by_one;  /* claim as little as possible at a time */
};

/* howmany(), safe up to SIZE_MAX. */
static inline size_t pieces(size_t n, size_t size)
{
    return n / size + (n % size != 0);
}

void loop_run(const struct loop *loop);

/* Has a worker run its own part of any new loop, and with `may_steal` steal from other parts too. */
enum finding loops_work(struct worker *worker, bool may_steal);

/* Whether loops_work() has anything left to look at. */
bool loops_have_changed(const struct worker *worker);

/* Rises by one with each loop. */
uint32_t loops_started(void);

/* Call it with no workers left: at the team's end, and in a forked child. */
void loops_reset(void);

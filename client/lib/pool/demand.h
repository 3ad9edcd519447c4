/* Tells the daemon how many threads the pools could use, so that it can lend cores to them and from them. */
#pragma once

#include "client/lib/pool/team.h"

/* The most that any work has asked for lately. 0 while idle. */
extern _Atomic unsigned demand_peak;

void demand_raise(unsigned threads);

/* Call it once the work shows as a caller or an awake worker, or the watcher could take the pool for idle. */
static inline void demand_note(unsigned threads)
{
    if (member_lends(team.member) &&
        MIN(threads, member_max_threads(team.member)) > atomic_load(&demand_peak))
        demand_raise(threads);
}

/* When the watcher will take the pool for idle, or 0. Each caller that leaves postpones it. */
extern _Atomic uint64_t demand_alarm;
void demand_postpone_alarm(void);

/* What the watcher calls in host_queue.c, which lies above this file. */
extern struct demand_queues {
    unsigned (*demand)(void);
    void (*wake_workers)(void);
} demand_queues;

void demand_note_parking(void);

/* The program says that it is done for now. */
void demand_note_deactivation(void);

void demand_stop(void);

/* Call it with no watcher or worker left: at the team's end, and in a forked child. */
void demand_forget(void);

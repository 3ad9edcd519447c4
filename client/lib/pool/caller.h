/* Counts a thread of the program against the grant while it does pool work. */
#pragma once

#include "client/lib/pool/demand.h"
#include "client/lib/pool/wake.h"

enum caller_role { CALLER_NESTED, CALLER_LEAD, CALLER_OTHER };

/* A thread that is counted already, such as a worker, is a nested caller. */
static inline enum caller_role caller_enter(struct thread_state *thread)
{
    if (thread->counted)
        return CALLER_NESTED;
    thread->counted = true;
    if (!(atomic_fetch_or(&team.lead, 1) & 1))
        return CALLER_LEAD;
    atomic_fetch_add(&team.other_callers, 1);
    return CALLER_OTHER;
}

/* Returns whether that made room for a worker, in which case host_queues_wake_workers() must follow. */
static inline bool caller_leave(struct thread_state *thread, enum caller_role role)
{
    if (role == CALLER_NESTED)
        return false;
    thread->counted = false;
    if (role == CALLER_LEAD)
        atomic_fetch_add(&team.lead, 1);
    else
        atomic_fetch_sub(&team.other_callers, 1);
    if (atomic_load(&demand_alarm))
        demand_postpone_alarm();
    /* A worker can take this thread's place in the other callers' loops. */
    if ((role == CALLER_OTHER || atomic_load(&team.other_callers)) && team_has_open_loop())
        wake_one_worker(team_allowed());
    return true;
}

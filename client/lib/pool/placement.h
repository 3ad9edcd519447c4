/* Where workers run: on the grant's CPUs, or wherever the program's affinity callback puts them. */
#pragma once

#include "client/lib/pool/team.h"

/* A yield this slow ran another thread, so the CPU is contended. */
constexpr uint64_t SLOW_YIELD = 200 * MICROSECOND;

extern _Atomic unsigned placement_callback_serial;

/* Call it when the first pool is made. */
void placement_begin(void);

void binding_apply(struct binding *binding);

/* A worker or lane calls this before its work, to follow a change of the grant or the callback. */
static inline void binding_follow(struct binding *binding)
{
    if (binding->grant_version != member_version(team.member) || binding->moved_by_waker ||
        binding->callback_serial != atomic_load(&placement_callback_serial))
        binding_apply(binding);
}

/* Before waking a worker that has slept through a change of the grant: moves it to the new CPUs, and off the
 * waker's. The kernel would often queue it behind the waker for milliseconds, next to an idle lent core. */
void placement_prepare_wake(struct worker *worker);

/* The kernel can keep two threads of the team on one CPU for milliseconds while another CPU is idle, even
 * though they yield and sleep. A gang then runs many times slower, as it needs every thread. So each thread
 * notes where it runs, and a gang's worker that shares a CPU moves to one that the team does not use. Loops
 * and tasks just go to whichever thread runs, and lose by such moves when processes share their CPUs. */
void placement_note_cpu(void);
void placement_leave_shared_cpu(void);
void placement_after_waking(void);

void placement_reset_in_child(void);

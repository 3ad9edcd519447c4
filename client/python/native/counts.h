/* Gives each runtime the count that the process aims at, unless the program has taken that count over. */
#pragma once

#include "client/python/native/runtimes.h"

enum { NOTE_SIZE = 256 };

/* What keeps counts from changing. _allot/native.py mirrors these. */
enum hold {
    HOLD_TORCH_COUNT, /* the program has set PyTorch's count */
    HOLD_LIMITS,      /* it has set counts with threadpoolctl */
    HOLD_COMPILED,
    HOLD_DETERMINISTIC,
    HOLD_SHARED_OPENMP,
    HOLD_KINDS,
};

struct aim {
    unsigned threads;
    unsigned budget;
    unsigned lifts; /* a launcher's default does not bind if it is at most this */
};

/* What the ledger is told. */
struct standing {
    unsigned threads; /* 0 if no runtime is loaded */
    bool fixed;
    char note[NOTE_SIZE];
};

/* Takes note that the newly published runtimes were loaded under `limits` while OMP_NUM_THREADS said
 * `exported`. */
void counts_adopt(struct limits limits, unsigned exported);

/* PyTorch is left alone until the guards that watch for torch.compile are in place. */
void counts_allow_torch(void);

unsigned counts_within(struct limits limits, unsigned threads, unsigned lifts);

/* Resizes every runtime for the calling thread, which must be between two operations. */
void counts_apply(const struct aim *aim);

/* Takes note of the runtimes' present counts, so that a count which the program sets later is left alone. */
void counts_remember(void);

/* Does what another thread can while the main one is not running Python. It resizes the runtimes that have
 * one count for all threads. If the process is idle, the others count as resized too, for the main thread
 * will apply the aim before its next operation. */
void counts_apply_for_main_thread(const struct aim *aim, bool idle);

/* From now on the runtimes that `hold` concerns stay at `threads`, or at what the program sets. `own_count`
 * is the count that it has given PyTorch, or 0. */
void counts_hold(enum hold hold, const char *reason, unsigned threads, unsigned own_count);
void counts_release(enum hold hold);
bool counts_are_held(void);

/* Whether there is a hold, or the program has set a count in a way that the guards cannot see. */
bool counts_are_programs(void);

/* A worker inherits its owner's holds, but not their counts. */
void counts_lower_holds(unsigned threads);

/* The process has a new device or rank, and with it a new budget. Holds move to that where they can. */
void counts_move_holds(unsigned budget);

/* A framework has given PyTorch its own default. That is a limit, and no hold. */
void counts_limit_torch(unsigned launchers);

/* Lowers every runtime to at most `threads` for the calling thread, and starts no thread in doing so. */
void counts_narrow(unsigned threads);

/* Runs the calling thread's runtimes on one thread, until it is called with false. Calls must not nest. */
void counts_use_one_thread(bool on);

/* Whether PyTorch's setter has been called by allot. */
bool counts_resized_torch(void);

void counts_before_fork(bool libgomp_can_offload);
void counts_in_forked_child(void);

void counts_describe(struct standing *standing);

/* Changes whenever a hold is taken or released. */
unsigned counts_hold_changes(void);

#include "client/python/native/counts.h"

#include <stdio.h>
#include <string.h>

#include "common/rules/formula.h"

static struct held {
    unsigned threads; /* 0: there is no such hold */
    char reason[NOTE_SIZE];
} holds[HOLD_KINDS];
static unsigned hold_changes, own_torch_count;

static bool torch_allowed, torch_resized;
static unsigned torch_default;
static bool safe_to_fork, libgomp_lost_threads;
static unsigned one_thread_users;

/* The count that each runtime was left with, or 0. If it has another now, the program has set that. */
static thread_local unsigned left_on_thread[MOST_RUNTIMES];
static unsigned left_for_all[MOST_RUNTIMES];
static bool overridden[MOST_RUNTIMES];

static unsigned *left_with(const struct runtime *runtime)
{
    return (runtime_is_per_thread(runtime) ? left_on_thread : left_for_all) + (runtime - runtimes);
}

static void forget_what_was_left(void)
{
    memset(left_on_thread, 0, sizeof left_on_thread);
    memset(left_for_all, 0, sizeof left_for_all);
    memset(overridden, 0, sizeof overridden);
}

static bool can_be_asked(const struct runtime *runtime)
{
    return runtime->kind != RUNTIME_OTHER && (runtime->kind != RUNTIME_TORCH || torch_allowed);
}

void counts_adopt(struct limits limits, unsigned exported)
{
    FOREACH_RUNTIME(runtime) {
        if (!runtime->count) {
            runtime->limits = limits;
            runtime->count = at_least_one(exported);
        }
    }
}

void counts_allow_torch(void)
{
    torch_allowed = true;
}

unsigned counts_within(struct limits limits, unsigned threads, unsigned lifts)
{
    if (limits.users)
        threads = smaller(threads, limits.users);
    return limits.launchers > lifts ? smaller(threads, limits.launchers) : threads;
}

static const struct held *hold_on(const struct runtime *runtime)
{
    for (enum hold hold = 0; hold < HOLD_KINDS; hold++) {
        bool concerns_all = hold == HOLD_LIMITS || hold == HOLD_DETERMINISTIC;
        if (holds[hold].threads && (concerns_all || runtime_is_per_thread(runtime)))
            return &holds[hold];
    }
    return nullptr;
}

static unsigned count_for(const struct runtime *runtime, const struct aim *aim, unsigned threads)
{
    const struct held *held = hold_on(runtime);
    if (libgomp_lost_threads && runtime_is_per_thread(runtime))
        return 1;
    return counts_within(runtime->limits, held ? held->threads : threads, aim->lifts);
}

static void look_at(struct runtime *runtime)
{
    runtime->count = runtime->get();
    runtime->largest = larger(runtime->largest, runtime->count);
    overridden[runtime - runtimes] = *left_with(runtime) && *left_with(runtime) != runtime->count;
}

/* PyTorch and MKL share their count, so they are left alone together. */
static bool is_programs(const struct runtime *runtime)
{
    FOREACH_RUNTIME(other) {
        bool together = other == runtime || (runtime_is_per_thread(other) && runtime_is_per_thread(runtime));
        if (together && (overridden[other - runtimes] || other->own_variable))
            return true;
    }
    return false;
}

static bool is_ours(const struct runtime *runtime)
{
    return can_be_asked(runtime) && !is_programs(runtime);
}

static void resize_torch(struct runtime *torch, const struct aim *aim)
{
    unsigned threads = count_for(torch, aim, aim->threads);
    if (threads != torch->count) {
        runtime_resize(torch, threads);
        torch_resized = true;
        torch_default = threads;
    }
    /* A thread that starts later can never be resized, so it must not inherit a loan. */
    unsigned lasting = own_torch_count ? own_torch_count : count_for(torch, aim, aim->budget);
    if (torch_default && torch_default != lasting) {
        torch_set_default(torch, lasting);
        torch_default = lasting;
    }
}

void counts_apply(const struct aim *aim)
{
    if (one_thread_users || runtimes_in_operation())
        return;
    FOREACH_RUNTIME(runtime)
        if (can_be_asked(runtime))
            look_at(runtime);
    struct runtime *torch = torch_allowed ? runtimes_torch() : nullptr;
    FOREACH_RUNTIME(runtime) {
        /* Where PyTorch is loaded, its setter serves MKL too. */
        if (!is_ours(runtime) || (torch && runtime->kind == RUNTIME_MKL))
            continue;
        unsigned threads = count_for(runtime, aim, aim->threads);
        if (runtime == torch)
            resize_torch(torch, aim);
        else if (threads != runtime->count)
            runtime_resize(runtime, threads);
    }
    FOREACH_RUNTIME(runtime) {
        if (!is_ours(runtime))
            continue;
        if (torch && runtime->kind == RUNTIME_MKL && runtime->get() != torch->get())
            runtime_resize(runtime, torch->get());
        *left_with(runtime) = runtime->get();
        look_at(runtime);
    }
}

void counts_remember(void)
{
    FOREACH_RUNTIME(runtime)
        if (can_be_asked(runtime) && !*left_with(runtime))
            *left_with(runtime) = runtime->get();
}

void counts_apply_for_main_thread(const struct aim *aim, bool idle)
{
    FOREACH_RUNTIME(runtime) {
        if (one_thread_users || !can_be_asked(runtime))
            continue;
        unsigned threads = count_for(runtime, aim, aim->threads);
        if (runtime_is_per_thread(runtime)) {
            if (idle && is_ours(runtime) && !hold_on(runtime))
                runtime->count = threads;
            continue;
        }
        look_at(runtime);
        /* Within the threads that it has started, OpenBLAS only stores the count, which is safe beside a
         * call. */
        threads = smaller(threads, runtime->largest);
        if (is_ours(runtime) && threads != runtime->count) {
            runtime_narrow(runtime, threads);
            *left_with(runtime) = runtime->count = threads;
        }
    }
}

void counts_hold(enum hold hold, const char *reason, unsigned threads, unsigned own_count)
{
    const struct runtime *torch = runtimes_torch();
    const struct held *earlier = holds[hold].threads ? &holds[hold] : torch ? hold_on(torch) : nullptr;
    if (hold == HOLD_TORCH_COUNT) {
        torch_default = own_torch_count = own_count;
    } else if (holds[hold].threads) {
        return;
    }
    holds[hold].threads = earlier ? earlier->threads : threads;
    snprintf(holds[hold].reason, sizeof holds[hold].reason, "%s", reason);
    hold_changes++;
}

void counts_release(enum hold hold)
{
    holds[hold].threads = 0;
    if (hold == HOLD_TORCH_COUNT)
        own_torch_count = 0;
    hold_changes++;
    forget_what_was_left();
}

bool counts_are_held(void)
{
    for (enum hold hold = 0; hold < HOLD_KINDS; hold++)
        if (holds[hold].threads)
            return true;
    return false;
}

bool counts_are_programs(void)
{
    FOREACH_RUNTIME(runtime)
        if (can_be_asked(runtime) && *left_with(runtime) && *left_with(runtime) != (unsigned)runtime->get())
            return true;
    return counts_are_held();
}

void counts_lower_holds(unsigned threads)
{
    for (enum hold hold = 0; hold < HOLD_KINDS; hold++)
        holds[hold].threads = smaller(holds[hold].threads, threads);
}

unsigned counts_hold_changes(void)
{
    return hold_changes;
}

void counts_move_holds(unsigned budget)
{
    /* The holds before these two stand for counts that the program chose, or has compiled for. */
    for (enum hold hold = HOLD_DETERMINISTIC; hold < HOLD_KINDS; hold++)
        if (holds[hold].threads)
            holds[hold].threads = budget;
}

void counts_limit_torch(unsigned launchers)
{
    FOREACH_RUNTIME(runtime)
        if (runtime_is_per_thread(runtime))
            runtime->limits.launchers = launchers;
    torch_default = launchers;
    memset(left_on_thread, 0, sizeof left_on_thread);
}

void counts_narrow(unsigned threads)
{
    FOREACH_RUNTIME(runtime)
        if (can_be_asked(runtime))
            runtime_narrow(runtime, smaller(libgomp_lost_threads ? 1 : threads, runtime->get()));
    forget_what_was_left();
}

void counts_use_one_thread(bool on)
{
    static thread_local unsigned before_on_thread[MOST_RUNTIMES];
    static unsigned before_for_all[MOST_RUNTIMES];
    bool outermost = on ? one_thread_users++ == 0 : --one_thread_users == 0;
    /* All are read before any is set, since PyTorch's count and MKL's move together. */
    for (int setting = !on; setting <= 1; setting++) {
        FOREACH_RUNTIME(runtime) {
            bool per_thread = runtime_is_per_thread(runtime);
            unsigned *before = (per_thread ? before_on_thread : before_for_all) + (runtime - runtimes);
            if (!can_be_asked(runtime) || !(per_thread || outermost))
                continue;
            if (!setting)
                *before = runtime->get();
            else if (*before)
                runtime_narrow(runtime, on ? 1 : *before);
        }
    }
}

bool counts_resized_torch(void)
{
    return torch_resized;
}

void counts_before_fork(bool libgomp_can_offload)
{
    bool had_threads = false;
    FOREACH_RUNTIME(runtime)
        if (runtime_is_per_thread(runtime))
            had_threads |= larger(runtime->largest,
                                  can_be_asked(runtime) ? (unsigned)runtime->get() : runtime->count) > 1;
    safe_to_fork = !libgomp_lost_threads && (!had_threads || runtimes_prepare_fork(libgomp_can_offload));
}

void counts_in_forked_child(void)
{
    libgomp_lost_threads = !safe_to_fork;
    safe_to_fork = false;
    one_thread_users = 0;
}

/* Why the runtime does not follow the grant. False if it does. */
static bool explain(const struct runtime *runtime, char note[NOTE_SIZE])
{
    const struct held *held = hold_on(runtime);
    if (!can_be_asked(runtime))
        snprintf(note, NOTE_SIZE, "%s cannot be resized and keeps its own count", runtime->name);
    else if (runtime->own_variable)
        snprintf(note, NOTE_SIZE, "%s sets %s's count", runtime->own_variable, runtime->name);
    else if (held)
        snprintf(note, NOTE_SIZE, "%s", held->reason);
    else if (is_programs(runtime))
        snprintf(note, NOTE_SIZE, "sets its own thread count for %s, from native code", runtime->name);
    else if (libgomp_lost_threads && runtime_is_per_thread(runtime))
        snprintf(note, NOTE_SIZE, "is a forked child, and this libgomp would hang with more than one thread");
    else
        return false;
    return true;
}

/* Where PyTorch is loaded, it does the work. Other libraries are mostly imported only in passing then, as
 * scikit-learn is for its metrics, so the ones that cannot be resized are named but not counted. */
void counts_describe(struct standing *standing)
{
    const struct runtime *torch = runtimes_torch();
    bool any_follows = false;
    *standing = (struct standing){.threads = own_torch_count};
    FOREACH_RUNTIME(runtime) {
        char note[NOTE_SIZE];
        bool still_loading = runtime == torch && !torch_allowed;
        bool part_of_torch = torch && runtime != torch && runtime->openmp.handle == torch->openmp.handle;
        if (still_loading || part_of_torch)
            continue;
        bool follows = !explain(runtime, note), counted = !torch || runtime->kind != RUNTIME_OTHER;
        bool fixes = !follows && runtime == torch;
        if (counted)
            standing->threads = larger(standing->threads, runtime->count);
        if (!follows && (!*standing->note || fixes))
            memcpy(standing->note, note, sizeof note);
        standing->fixed |= fixes;
        any_follows |= follows;
    }
    standing->fixed |= *standing->note && !any_follows;
}

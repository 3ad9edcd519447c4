/* A caller publishes its loop in a slot, one cache line that idle workers poll, under a tag that rises with
 * each loop. The items are cut into at most 65,535 units, and those into a part for each thread expected.
 *
 * A thread works on a loop by owning a part, whose number is the `worker` argument of its calls. The caller
 * owns part 0. Worker i tries part i first, so it meets the same data loop after loop. The owner claims units
 * from the front of its part. Once that is empty, it steals the back half of another part into its own.
 *
 * A part is one atomic word, which holds the loop's tag, whether it is owned, and the units left. A word with
 * an older tag stands for the part as the loop began, so starting a loop writes to no part.
 *
 * The loop is over when all parts are empty and only the caller's is owned. The caller empties the parts of
 * workers that never came, so it waits only for threads that hold items. Nothing marks the end, and a worker
 * may be looking at a loop that is long gone. That is safe, because slots outlive the workers, and a thread
 * reads the loop's body only after a successful claim, which keeps the loop open. */
#include "client/lib/pool/loop.h"

#include <stdlib.h>

#include "client/lib/pool/caller.h"
#include "client/lib/pool/float_mode.h"
#include "client/lib/pool/host_queue.h"
#include "client/lib/pool/placement.h"

enum {
    MAX_UNITS = 0xffff,
    MAX_PARTS = 0xfff,
    LAST_TAG = 0x7fffffff,
    FIRST_TAG = LAST_TAG - 1000, /* so that every test run crosses the wrap */
    FINELY_TIMED_UNITS = 16,     /* smaller claims are worth only the coarse clock, until one proves slow */
    UNTIMED_UNITS_PER_PART = 4,  /* too few for claims to grow */
    FIRST_CLAIM_DIVISOR = 64,
    CLAIM_GROWTH = 3,
};

/* Claims grow until one takes this long. It bounds the time to shed a loan. */
constexpr uint64_t CLAIM_DURATION = 50 * MICROSECOND;

/* How long the caller lets an owner finish before it steals. */
constexpr uint64_t CALLER_STEAL_DELAY = 100;

struct part_state {
    uint32_t tag;
    bool owned;
    unsigned begin, end;
};

struct part {
    OWN_CACHE_LINE _Atomic uint64_t word;
};

struct shape {
    uint64_t units : 16;
    uint64_t filled : 12; /* parts that start with units */
    uint64_t width : 12;  /* parts that may be in use; a thief raises it to get an empty one */
    uint64_t limit : 12;  /* the most that the width may become */
    uint64_t tag : 12;    /* the low bits of the loop's tag, to tell whose shape this is */
};

struct body {
    allot_range_fn *fn;
    void *arg;
    size_t n, unit; /* the items in all, and in a unit */
    uint32_t float_mode;
};

struct slot {
    OWN_CACHE_LINE _Atomic uint32_t tag; /* 0: no loop */
    _Atomic uint32_t steals; /* rises before a steal, and again if the thief's part can be stolen from */
    _Atomic struct shape shape;
    _Atomic uint32_t caller_asleep;
    _Atomic bool one_by_one;
    struct body body;

    OWN_CACHE_LINE struct part *parts; /* set before the first tag */
};

static_assert(offsetof(struct slot, body) + sizeof(struct body) <= 64, "a loop is published in one line");

/* Slot 0 is the lead's. */
static struct slot slots[LOOP_SLOTS];

/* One thread's view of one loop. */
struct participant {
    struct slot *slot;
    uint32_t tag;
    struct shape shape;
    unsigned part;
    unsigned claim;     /* the most units to take next */
    unsigned worker_id; /* 0 for the caller */
    uint64_t grant_version;
    bool met_slow_units;
};

static uint64_t pack(struct part_state state)
{
    return (uint64_t)state.tag << 33 | (uint64_t)state.owned << 32 | state.begin << 16 | state.end;
}

/* What a part's word means to this loop. Once a later loop has begun, every part looks owned and empty. */
static inline struct part_state unpack(const struct participant *self, unsigned part, uint64_t word)
{
    if (word >> 33 == self->tag)
        return (struct part_state){self->tag, word >> 32 & 1, word >> 16 & MAX_UNITS, word & MAX_UNITS};
    if (self->worker_id && atomic_load(&self->slot->tag) != self->tag)
        return (struct part_state){.owned = true};
    unsigned units = self->shape.units, filled = self->shape.filled;
    if (part >= filled)
        return (struct part_state){.tag = self->tag};
    return (struct part_state){self->tag, part == 0, howmany(part * units, filled),
                               howmany((part + 1) * units, filled)};
}

static _Atomic uint64_t *part_word(const struct participant *self, unsigned part)
{
    return &self->slot->parts[part].word;
}

static struct part_state read_part(const struct participant *self, unsigned part)
{
    return unpack(self, part, atomic_load(part_word(self, part)));
}

/* If so, the lowest workers are free, and worker i can be expected to take part i. */
static bool has_workers_to_itself(const struct participant *self)
{
    return self->slot == slots && !atomic_load(&team.busy_elsewhere);
}

/* The next part after `part` that has units, or -1. */
static int find_victim(const struct participant *self, unsigned part)
{
    unsigned width = atomic_load(&self->slot->shape).width;
    for (unsigned step = 1; step <= width; step++) {
        unsigned victim = (part + step) % width;
        struct part_state state = read_part(self, victim);
        if (state.begin < state.end)
            return victim;
    }
    return -1;
}

/* Wakes up to two workers if there are units and parts for them. Each of them does the same. */
static void wake_more_workers(const struct participant *self)
{
    unsigned allowed = team_allowed(),
             highest = has_workers_to_itself(self) ? MIN(allowed, self->shape.limit - 1U) : allowed;
    if (team_lowest_asleep() > highest || find_victim(self, self->part) < 0)
        return;
    unsigned width = atomic_load(&self->slot->shape).width,
             unowned = self->shape.limit - MIN(width, self->shape.limit);
    for (unsigned part = 1; part < width && unowned < 2; part++)
        unowned += !read_part(self, part).owned;
    for (unsigned woken = 0; woken < MIN(unowned, 2); woken++)
        wake_one_worker(highest);
}

/* The same, without reading other parts if possible: the parts form a binary tree, and each owner wakes the
 * workers of its two children. So no thread makes more than two system calls. */
static void wake_children(const struct participant *self)
{
    if (!has_workers_to_itself(self)) {
        wake_more_workers(self);
        return;
    }
    unsigned first = 2 * self->part + 1, end = MIN(first + 2, self->shape.filled);
    for (unsigned child = first; child < end; child++)
        if (!team_is_awake(child))
            wake_worker(child);
}

/* Takes the next units from the thread's own part. Never more than half, so that a thief finds some. */
static bool claim(struct participant *self, unsigned *begin, unsigned *end)
{
    _Atomic uint64_t *own = part_word(self, self->part);
    for (uint64_t word = atomic_load(own);;) {
        struct part_state state = unpack(self, self->part, word);
        if (state.begin == state.end)
            return false;
        *begin = state.begin;
        *end = state.begin += MIN(self->claim, (state.end - state.begin + 1) / 2);
        if (atomic_compare_exchange_weak(own, &word, pack(state)))
            return true;
    }
}

/* Runs claimed units, and sizes the next claim by how long they took. */
static void run_units(struct participant *self, unsigned begin, unsigned end)
{
    const struct body *body = &self->slot->body;
    unsigned count = end - begin;
    /* Relaxed: constant while the loop is open. */
    bool resizes =
        count == self->claim && !atomic_load_explicit(&self->slot->one_by_one, memory_order_relaxed);
    bool timed = resizes && self->shape.units > UNTIMED_UNITS_PER_PART * self->shape.filled;
    clockid_t clock =
        count >= FINELY_TIMED_UNITS || self->met_slow_units ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE;
    uint64_t began = timed ? clock_read(clock) : 0;
    body->fn(body->arg, begin * body->unit, end == self->shape.units ? body->n : end * body->unit,
             self->part);
    if (!resizes)
        return;
    uint64_t took = timed ? clock_read(clock) - began : 0;
    self->met_slow_units |= took > CLAIM_DURATION;
    self->claim = took < CLAIM_DURATION / CLAIM_GROWTH ? CLAIM_GROWTH * count
                  : took > CLAIM_DURATION              ? (count + 1) / 2
                                                       : count;
}

/* Between claims: the caller brings in workers for a new loan, and a worker learns whether to stay. */
static bool follow_grant(struct participant *self)
{
    if (self->worker_id)
        return team_allows(self->worker_id);
    uint64_t version = member_version(team.member);
    if (version != self->grant_version) {
        self->grant_version = version;
        wake_more_workers(self);
    }
    return true;
}

/* False if the grant made the worker stop before the part was empty. */
static bool run_own_part(struct participant *self)
{
    unsigned begin, end;
    if (!claim(self, &begin, &end))
        return true;
    uint32_t mode = self->slot->body.float_mode, own_mode = self->worker_id ? float_mode_swap(mode) : mode;
    bool allowed;
    do
        run_units(self, begin, end);
    while ((allowed = follow_grant(self)) && claim(self, &begin, &end));
    if (own_mode != mode)
        float_mode_set(own_mode);
    return allowed;
}

static unsigned first_claim(const struct participant *self)
{
    /* Relaxed: a stale value belongs to a loop in which nothing can be claimed. */
    if (atomic_load_explicit(&self->slot->one_by_one, memory_order_relaxed))
        return 1;
    return MIN(self->shape.units / (self->shape.filled * FIRST_CLAIM_DIVISOR) + 1, FINELY_TIMED_UNITS);
}

/* Moves units to the thread's own part, which is empty: half of an owned part, or all of an unowned one. */
static bool steal(struct participant *self, unsigned victim)
{
    _Atomic uint64_t *theirs = part_word(self, victim);
    uint64_t word = atomic_load(theirs);
    struct part_state left, taken;
    do {
        left = taken = unpack(self, victim, word);
        if (left.begin == left.end)
            return false;
        taken.begin = left.end = left.owned ? (left.begin + left.end) / 2 : left.begin;
        /* The caller's scan may have passed our part already, and would miss these units. This repeats it. */
        if (self->worker_id)
            atomic_fetch_add(&self->slot->steals, 1);
    } while (!atomic_compare_exchange_weak(theirs, &word, pack(left)));
    taken.owned = true;
    /* Release: orders a later thief after this steal. Nobody else writes an owned part that is empty. */
    atomic_store_explicit(part_word(self, self->part), pack(taken), memory_order_release);
    /* Somebody found these units slow, so start small again. */
    if (left.owned)
        self->claim = first_claim(self);
    if (taken.end - taken.begin > 1)
        atomic_fetch_add(&self->slot->steals, 1);
    /* Nobody woke the children of a part that was never owned, or the workers of a new loan. */
    if (self->worker_id)
        wake_more_workers(self);
    return true;
}

static bool acquire_part(struct participant *self, unsigned part, bool only_with_units)
{
    _Atomic uint64_t *own = part_word(self, part);
    /* The word is about to be written, so ask for its cache line in one trip rather than two. */
    uint64_t word = only_with_units ? atomic_fetch_add(own, 0) : atomic_load(own);
    struct part_state state = unpack(self, part, word);
    if (state.owned || (only_with_units && state.begin == state.end))
        return false;
    state.owned = true;
    self->part = part;
    self->claim = first_claim(self);
    return atomic_compare_exchange_strong(own, &word, pack(state));
}

static void release_part(const struct participant *self)
{
    _Atomic uint64_t *own = part_word(self, self->part);
    uint64_t word = atomic_load(own), owned = pack((struct part_state){.owned = true});
    while (word >> 33 == self->tag && !atomic_compare_exchange_weak(own, &word, word & ~owned))
        continue;
    if (atomic_load(&self->slot->caller_asleep) && atomic_exchange(&self->slot->caller_asleep, 0))
        wake_all(&self->slot->caller_asleep);
}

/* Acquires any unowned part, and adds one if all are owned. */
static bool acquire_any_part(struct participant *self)
{
    for (unsigned part = 1; part < self->shape.limit; part++) {
        struct shape shape = atomic_load(&self->slot->shape), wider;
        do {
            if (shape.tag != self->shape.tag)
                return false;
            wider = shape;
            wider.width = part + 1;
        } while (part >= shape.width && !atomic_compare_exchange_weak(&self->slot->shape, &shape, wider));
        if (acquire_part(self, part, false))
            return true;
    }
    return false;
}

/* Changes whenever there may be something new to steal. */
static uint64_t slot_version(struct slot *slot)
{
    uint64_t tag = atomic_load(&slot->tag);
    return tag << 32 | atomic_load(&slot->steals);
}

static enum finding participate(struct worker *worker, struct participant *self, bool as_thief)
{
    bool elsewhere = self->slot != slots, has_own_part = worker->id < self->shape.filled;
    if (!worker_mark_busy(worker, elsewhere))
        return FOUND_NOTHING;
    binding_follow(&worker->binding);
    bool has_part =
        (has_own_part && acquire_part(self, worker->id, !as_thief)) || (as_thief && acquire_any_part(self));
    if (has_part) {
        host_queues_wake_workers();
        (as_thief ? wake_more_workers : wake_children)(self);
        this_thread.loops++;
        for (int victim; run_own_part(self) && as_thief && (victim = find_victim(self, self->part)) >= 0;)
            steal(self, victim);
        this_thread.loops--;
    }
    /* Free first: a gang that the caller starts next should find this worker. */
    worker_mark_free(worker, elsewhere);
    if (has_part)
        release_part(self);
    return has_part ? FOUND_WORK : as_thief ? FOUND_NOTHING : FOUND_TOO_LATE;
}

/* A worker first does its own part and leaves. It steals only if the loop is still open a moment later, so
 * in an even loop no thread touches another's part until the caller's scan. */
static enum finding work_in_slot(struct worker *worker, unsigned index, bool may_steal)
{
    struct slot *slot = &slots[index];
    struct slot_memory *memory = &worker->slots[index];
    uint64_t version = slot_version(slot);
    if (version == memory->searched_version)
        return FOUND_NOTHING;
    struct participant self = {slot, version >> 32, atomic_load(&slot->shape), .worker_id = worker->id};
    bool is_open = self.tag && self.shape.tag == (self.tag & 0xfff);
    if (is_open && memory->tried_tag != self.tag) {
        memory->tried_tag = self.tag;
        if (worker->id < self.shape.filled)
            return participate(worker, &self, false);
    }
    if (!may_steal)
        return FOUND_NOTHING;
    enum finding finding = FOUND_NOTHING;
    bool is_spare = worker->id >= self.shape.limit && has_workers_to_itself(&self);
    if (is_open && !is_spare && find_victim(&self, worker->id) >= 0)
        finding = participate(worker, &self, true);
    if (finding == FOUND_NOTHING && atomic_load(&worker->state) == WORKER_FREE)
        memory->searched_version = version;
    return finding;
}

enum finding loops_work(struct worker *worker, bool may_steal)
{
    enum finding best = FOUND_NOTHING;
    for (unsigned index = 0, used = atomic_load(&team.slots_used); index < used && best != FOUND_WORK;
         index++) {
        enum finding finding = work_in_slot(worker, index, may_steal);
        best = MAX(best, finding);
        /* A stream of tiny loops in one slot must not keep the worker from a long one in another. */
        may_steal |= finding == FOUND_TOO_LATE;
    }
    return best;
}

bool loops_have_changed(const struct worker *worker)
{
    for (unsigned index = 0, used = atomic_load(&team.slots_used); index < used; index++)
        if (slot_version(&slots[index]) != worker->slots[index].searched_version)
            return true;
    return false;
}

enum progress { ALL_DONE, OTHERS_WORKING, CALLER_WORKED };

/* One pass of the caller over the other parts. */
static enum progress scan_parts(struct participant *self, bool may_steal)
{
    enum progress progress = ALL_DONE;
    uint32_t steals = atomic_load(&self->slot->steals);
    for (unsigned part = 1, width = atomic_load(&self->slot->shape).width; part < width; part++) {
        struct part_state state = read_part(self, part);
        if (state.begin < state.end && (may_steal || !state.owned)) {
            if (steal(self, part))
                run_own_part(self);
            progress = CALLER_WORKED;
        } else if (state.owned && progress == ALL_DONE) {
            progress = OTHERS_WORKING;
        }
    }
    return progress == ALL_DONE && atomic_load(&self->slot->steals) != steals ? CALLER_WORKED : progress;
}

static void wait_for_end(struct participant *self)
{
    struct spin spin = {};
    bool marked_asleep = false;
    for (enum progress progress;
         (progress = scan_parts(self, spin.elapsed >= CALLER_STEAL_DELAY)) != ALL_DONE;) {
        if (progress == CALLER_WORKED) {
            spin = (struct spin){};
        } else if (spin.elapsed < FINISH_SPIN) {
            spin_within(&spin, FINISH_SPIN);
        } else if (marked_asleep) {
            sleep_on(&self->slot->caller_asleep, 1);
            marked_asleep = false;
        } else {
            atomic_store(&self->slot->caller_asleep, 1);
            marked_asleep = true;
        }
    }
    if (marked_asleep)
        atomic_store(&self->slot->caller_asleep, 0);
}

static void clear_parts(struct slot *slot)
{
    for (unsigned part = 0; part < member_max_threads(team.member); part++)
        atomic_store(&slot->parts[part].word, 0);
}

static void release_slot(const struct slot *slot)
{
    /* Release: pairs with the exchange of the slot's next caller. */
    atomic_store_explicit(&team.loops[slot - slots].open, false, memory_order_release);
}

/* null if all are taken, or there is no memory. */
static struct slot *take_slot(enum caller_role role)
{
    unsigned index = 0;
    if (role == CALLER_LEAD) {
        /* Relaxed: being the lead excludes others, and publishing the loop orders this for its readers. */
        atomic_store_explicit(&team.loops[0].open, true, memory_order_relaxed);
    } else {
        do
            if (++index == LOOP_SLOTS)
                return nullptr;
        while (atomic_load(&team.loops[index].open) || atomic_exchange(&team.loops[index].open, true));
    }
    struct slot *slot = &slots[index];
    if (slot->parts)
        return slot;
    slot->parts = aligned_alloc(alignof(struct part), member_max_threads(team.member) * sizeof(struct part));
    if (!slot->parts) {
        release_slot(slot);
        return nullptr;
    }
    clear_parts(slot);
    atomic_raise(&team.slots_used, index + 1);
    return slot;
}

static uint32_t next_tag(struct slot *slot)
{
    uint32_t tag = atomic_load(&slot->tag);
    if (tag < LAST_TAG)
        return tag ? tag + 1 : FIRST_TAG;
    /* Tags will repeat, so no part may keep one. The last loop must look closed before its parts look new. */
    atomic_store(&slot->tag, 0);
    clear_parts(slot);
    return 1;
}

static void run_in_slot(struct slot *slot, const struct loop *loop, size_t grains, unsigned limit,
                        unsigned threads)
{
    size_t grains_per_unit = pieces(grains, MAX_UNITS);
    unsigned units = grains <= MAX_UNITS ? grains : pieces(grains, grains_per_unit);
    unsigned filled = MIN(limit, threads);
    struct participant self = {slot, next_tag(slot), .grant_version = member_version(team.member)};
    self.shape = (struct shape){units, filled, filled, limit, self.tag & 0xfff};

    /* Computed first, so that the stores follow each other before a polling worker takes the line back. */
    struct body body = {loop->fn, loop->arg, loop->n, grains_per_unit * loop->grain, float_mode_get()};
    slot->body = body;
    /* Relaxed: storing the tag publishes these. */
    atomic_store_explicit(&slot->one_by_one, loop->one_by_one, memory_order_relaxed);
    atomic_store_explicit(&slot->shape, self.shape, memory_order_relaxed);
    atomic_store(&slot->tag, self.tag);

    wake_children(&self);
    self.claim = first_claim(&self);
    run_own_part(&self);
    wait_for_end(&self);
    release_slot(slot);
}

void loop_run(const struct loop *loop)
{
    struct thread_state *thread = &this_thread;
    size_t grains = loop->grain == 1 ? loop->n : pieces(loop->n, loop->grain);
    unsigned limit = MIN(MIN(grains, loop->threads), MAX_PARTS);
    enum caller_role role = caller_enter(thread);
    unsigned in_use = role == CALLER_LEAD ? 0 : team.other_callers + team.busy_elsewhere;
    demand_note(limit + in_use);
    unsigned grant = team_grant(),
             others = role == CALLER_LEAD && !atomic_load(&team.other_callers) ? grant : team_allowed();
    bool is_serial = limit == 1 || (grant == 1 && !member_lends(team.member));
    struct slot *slot = is_serial ? nullptr : take_slot(role);
    thread->loops++;
    if (slot)
        run_in_slot(slot, loop, grains, limit, MIN(grant - 1, others) + 1);
    else
        loop->fn(loop->arg, 0, loop->n, 0);
    thread->loops--;
    if (caller_leave(thread, role))
        host_queues_wake_workers();
}

uint32_t loops_started(void)
{
    uint32_t sum = 0;
    for (unsigned index = 0, used = atomic_load(&team.slots_used); index < used; index++)
        sum += atomic_load(&slots[index].tag);
    return sum;
}

void loops_reset(void)
{
    for (struct slot *slot = slots; slot < slots + LOOP_SLOTS; slot++) {
        free(slot->parts);
        *slot = (struct slot){};
        release_slot(slot);
    }
    team.slots_used = 0;
}

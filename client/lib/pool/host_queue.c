/* A host queue is a set of work-stealing deques.
 *
 * Runners. A thread that is running a queue's tasks is a runner. It is either a worker, or a waiter that runs
 * tasks while it waits for them. A runner first takes a number that no other has. The queue's width limits
 * how many numbers are out, and so how many tasks run at once. A wait inside a task reuses the enclosing
 * runner's number. A waiter that must make progress when no number is free runs without one.
 *
 * Deques. Each number has a deque, into which that runner's tasks submit. All other threads submit to one
 * more deque, the inbox. A runner takes from its own deque, and when that is empty steals a batch from the
 * inbox or another runner. Each deque has a spin lock, which is nearly always in its owner's cache.
 *
 * No task is overlooked. Idle workers read only the flag `may_have_tasks`. Whoever adds a task sets it
 * afterwards. A runner that finds no task clears it, checks every deque under its lock, and sets it again if
 * one has a task. tests/pool/model/wake.pml checks this.
 *
 * A group's count is never too low. Changing it for each task would make all threads contend for one word, so
 * it is allowed to be too high, by a surplus that a runner or deque holds. A finished task adds one to its
 * runner's surplus, and a submitted task uses one up. The holder subtracts its surplus from the group as soon
 * as it no longer runs or holds a task of that group, so the count reaches zero with the last task.
 *
 * Queues outlive their handles. Workers walk the list of queues without a lock, so a freed queue is only
 * retired, and stays in the list for reuse until the workers have ended. */
#include "client/lib/pool/host_queue.h"

#include <errno.h>
#include <stdlib.h>

#include "client/lib/pool/caller.h"
#include "client/lib/pool/placement.h"

enum {
    BATCH = RING_FIRST_CAPACITY, /* the most tasks that one steal moves */
    BREADTH_FIRST_TASKS = 4 * BATCH,
    SURPLUS_STEP = 64,
    FAIRNESS_INTERVAL = 64,
    TASKS_PER_TURN = 4096, /* then a worker looks at other queues and loops */
    NO_NUMBER = -1,
    NO_PLAN = -1,
};

/* Moving tasks to another cache costs about this much. */
constexpr uint64_t STEAL_COST = MICROSECOND;

/* How much of a group's count stands for no unfinished task. */
struct surplus {
    allot_group *group;
    unsigned count;
};

struct deque {
    OWN_CACHE_LINE _Atomic bool locked;
    _Atomic uint32_t taken; /* counts the tasks taken singly, which shows thieves how fast the owner is */
    struct ring ring;
    struct surplus surplus; /* for submitters that have none; returned whenever a task leaves */
};

struct host_queue {
    OWN_CACHE_LINE allot_queue queue; /* read only by those who hold one of its tasks, or its handle */
    unsigned width_asked;
    bool retired; /* under the team's lock */

    /* Workers read the rest at any time, even while the queue is retired or being reused. */
    struct host_queue *next;
    _Atomic bool *number_taken;
    _Atomic unsigned numbers_used; /* the highest ever taken, plus one */
    _Atomic unsigned max_width;    /* the width under an unlimited grant */
    _Atomic int place;             /* an enum queue_place, or NO_PLAN */
    _Atomic bool for_detached_loops;

    OWN_CACHE_LINE _Atomic bool may_have_tasks;
    OWN_CACHE_LINE _Atomic unsigned numbers_out;
    struct countdown runners;
    _Atomic uint64_t activity; /* rises when a runner that has run a task stops */
    struct deque deques[];     /* the inbox, then one for each number */
};

struct runner {
    struct host_queue *host;
    allot_group *only;  /* the group whose tasks it may run, or null for any task */
    unsigned worker_id; /* 0 for a waiter, even one on a worker's thread */
    int number;
    bool owns_number;       /* as opposed to sharing the enclosing runner's, or having none */
    struct surplus surplus; /* in the group of the running task */
    unsigned ran;
    struct runner *outer; /* on the same thread */
};

static OWN_CACHE_LINE _Atomic(struct host_queue *) queues;

/* Not inlined, so that the uncontended lock stays a few instructions. */
[[gnu::noinline]] static void wait_for_lock(struct deque *deque)
{
    for (struct spin spin = {}; atomic_load(&deque->locked) || atomic_exchange(&deque->locked, true);)
        spin_within(&spin, FOREVER);
}

static inline void lock(struct deque *deque)
{
    if (atomic_exchange(&deque->locked, true))
        wait_for_lock(deque);
}

static void unlock(struct deque *deque)
{
    atomic_store_explicit(&deque->locked, false, memory_order_release);
}

/* NO_NUMBER gives the inbox. */
static struct deque *deque_of(struct host_queue *host, int number)
{
    return &host->deques[number + 1];
}

static unsigned deques_used(const struct host_queue *host)
{
    return atomic_load(&host->numbers_used) + 1;
}

static inline unsigned width_now(const struct host_queue *host)
{
    unsigned grant = team_grant(), max_width = atomic_load(&host->max_width);
    int place = atomic_load(&host->place);
    return MIN(place == NO_PLAN ? grant : queue_plan(place, 0, grant).host, max_width);
}

static int free_numbers(const struct host_queue *host)
{
    return (int)width_now(host) - (int)atomic_load(&host->numbers_out);
}

/* Takes no lock, and may miss a task that is being moved. */
static bool looks_empty(const struct host_queue *host)
{
    for (unsigned index = 0, used = deques_used(host); index < used; index++)
        if (ring_count(&host->deques[index].ring))
            return false;
    return true;
}

/* A null group matches any task. */
static bool has_task_of(struct host_queue *host, const allot_group *group)
{
    bool found = false;
    for (unsigned index = 0; !found && index < deques_used(host); index++) {
        struct deque *deque = &host->deques[index];
        lock(deque);
        found = group ? ring_find(&deque->ring, group) >= 0 : ring_count(&deque->ring) > 0;
        unlock(deque);
    }
    return found;
}

static void flag_tasks(struct host_queue *host)
{
    if (!atomic_load(&host->may_have_tasks))
        atomic_store(&host->may_have_tasks, true);
}

/* The first worker may always run tasks, or a program that never stops looping would starve them. */
static bool may_run_tasks(unsigned worker_id)
{
    return worker_id == 1 || team_allows(worker_id);
}

/* Leaves out a last worker that polls, since the program's waiter runs the tasks, unless it may not. */
static unsigned highest_to_wake(const struct host_queue *host, unsigned highest)
{
    return highest -
           (highest == atomic_load(&team.polling_worker) && !atomic_load(&host->for_detached_loops));
}

static void wake_unless_enough_are_idle(struct host_queue *host)
{
    unsigned allowed = team_allowed(), highest = highest_to_wake(host, MAX(allowed, 1));
    unsigned awake = team_count_awake(highest);
    int wanted;
    if (awake == highest || (wanted = free_numbers(host)) <= 0)
        return;
    /* An idle worker notices the task by itself. One that takes other work instead raises this count and
     * calls host_queues_wake_workers(). Writing to the count here makes sure that it then sees the task. */
    int idle = (int)awake - (int)atomic_fetch_add(&team.busy_elsewhere, 0);
    if (idle < wanted || atomic_load(&team.loops[0].open))
        wake_one_worker(highest);
}

static inline void wake_worker_for(struct host_queue *host)
{
    if (team_lowest_asleep() <= highest_to_wake(host, team_grant()))
        wake_unless_enough_are_idle(host);
}

void host_queues_wake_workers(void)
{
    for (struct host_queue *host = queues; host; host = host->next)
        if (atomic_load(&host->may_have_tasks) && !looks_empty(host))
            wake_worker_for(host);
}

/* The threads of the grant that the queue's plan keeps for driving an accelerator. */
static unsigned reserve_of(const struct host_queue *host)
{
    return atomic_load(&host->place) == QUEUES_FOR_ACCELERATOR ? QUEUE_HOST_RESERVE : 0;
}

unsigned host_queues_demand(void)
{
    unsigned demand = 0;
    for (struct host_queue *host = queues; host; host = host->next) {
        unsigned tasks = atomic_load(&host->numbers_out), max_width = atomic_load(&host->max_width);
        for (unsigned index = 0; index < deques_used(host) && tasks < max_width; index++)
            tasks += ring_count(&host->deques[index].ring);
        if (tasks)
            demand += MIN(tasks, max_width) + reserve_of(host);
    }
    return demand;
}

/* Counting reads lines that other threads write, so it is done only while it could raise the demand. */
static void note_backlog(const struct host_queue *host)
{
    unsigned most = atomic_load(&host->max_width) + reserve_of(host);
    if (member_lends(team.member) && atomic_load(&demand_peak) < most)
        demand_note(host_queues_demand());
}

/* Returns any surplus in another group to that group, and starts one in `group`, which may be null. */
static inline void switch_surplus(struct surplus *surplus, allot_group *group)
{
    if (surplus->group == group)
        return;
    if (surplus->count)
        countdown_finish(&surplus->group->unfinished, surplus->count);
    *surplus = (struct surplus){group, 0};
}

/* Counts a task that is certain to join the locked deque. */
static inline void count_in_group(struct deque *deque, allot_group *group)
{
    struct runner *runner = this_thread.runner;
    struct surplus *surplus = runner && runner->surplus.group == group ? &runner->surplus : &deque->surplus;
    switch_surplus(surplus, group);
    if (surplus->count == 0) {
        countdown_add(&group->unfinished, SURPLUS_STEP);
        surplus->count = SURPLUS_STEP;
    }
    surplus->count--;
}

/* The lock keeps the task from finishing, and so its group from being freed, while waiters are told of it. */
static inline void push_locked(struct deque *deque, const struct task *task)
{
    ring_push(&deque->ring, task);
    if (task->group)
        countdown_announce_task(&task->group->unfinished);
}

/* Takes the oldest task if asked to and the runner may run it, or else the newest that it may run. */
static inline bool take_locked(const struct runner *runner, struct deque *deque, bool oldest,
                               struct task *task)
{
    struct ring *ring = &deque->ring;
    uint32_t count = ring_count(ring);
    if (count == 0)
        return false;
    switch_surplus(&deque->surplus, nullptr);
    if (oldest && (!runner->only || ring_at(ring, 0)->group == runner->only)) {
        *task = ring_take_oldest(ring);
        return true;
    }
    int index = (int)count - 1;
    if (runner->only && ring_at(ring, index)->group != runner->only)
        index = ring_find(ring, runner->only);
    if (index >= 0)
        *task = ring_take_at(ring, index);
    return index >= 0;
}

static inline bool take(const struct runner *runner, struct deque *deque, bool oldest, struct task *task)
{
    if (ring_count(&deque->ring) == 0)
        return false;
    lock(deque);
    bool found = take_locked(runner, deque, oldest, task);
    /* Relaxed: written under the lock, and read only as a hint. */
    atomic_store_explicit(&deque->taken, deque->taken + found, memory_order_relaxed);
    unlock(deque);
    return found;
}

/* Watches a short deque for as long as a steal would take, and leaves it alone if its owner is about to empty
 * it. The pause also lets a submitter's tasks gather into a batch. */
static bool is_worth_stealing_from(const struct deque *victim)
{
    uint32_t taken = atomic_load(&victim->taken), count = ring_count(&victim->ring);
    if (count == 0 || count >= BATCH / 2)
        return count > 0;
    spin_for(STEAL_COST);
    return ring_count(&victim->ring) * 2 > atomic_load(&victim->taken) - taken;
}

/* Steals up to a batch: all of the inbox, or half of another deque. The first task is returned to be run, and
 * the rest go to the runner's own deque. */
static bool steal_from(struct runner *runner, struct deque *victim, struct task *first)
{
    struct deque *own = deque_of(runner->host, runner->number);
    bool is_inbox = victim == deque_of(runner->host, NO_NUMBER);
    /* A waiter does not pause at the inbox, since it has usually just filled that itself. */
    if ((runner->worker_id || !is_inbox) && !is_worth_stealing_from(victim))
        return false;
    if (runner->number == NO_NUMBER || ring_count(&victim->ring) < 2)
        return take(runner, victim, runner->number != NO_NUMBER, first);
    lock(MIN(own, victim));
    lock(MAX(own, victim));
    struct task batch[BATCH];
    unsigned count = 0, available = ring_count(&victim->ring);
    unsigned wanted =
        ring_reserve(&own->ring, BATCH) ? MIN(is_inbox ? available : (available + 1) / 2, BATCH) : 1;
    while (count < wanted && take_locked(runner, victim, true, &batch[count]))
        count++;
    unlock(victim);
    for (unsigned index = 1; index < count; index++)
        push_locked(own, &batch[index]);
    unlock(own);
    if (count)
        *first = batch[0];
    /* A runner that was checking the deques one by one may have missed the batch as it moved. */
    if (count > 1)
        flag_tasks(runner->host);
    return count > 0;
}

/* Tries the inbox, and then the other runners' deques, starting with the next number. */
static bool steal(struct runner *runner, struct task *task)
{
    struct host_queue *host = runner->host;
    int numbers = (int)atomic_load(&host->numbers_used);
    bool found = steal_from(runner, deque_of(host, NO_NUMBER), task);
    for (int step = 1; !found && step <= numbers; step++) {
        int victim = (runner->number + step) % numbers;
        found = victim != runner->number && steal_from(runner, deque_of(host, victim), task);
    }
    if (found) {
        note_backlog(host);
        host_queues_wake_workers();
    }
    return found;
}

static bool next_task(struct runner *runner, struct task *task)
{
    struct host_queue *host = runner->host;
    /* Each deque in turn has its oldest task run, or a task that resubmits itself could starve the others. */
    if (!runner->only && runner->ran % FAIRNESS_INTERVAL == FAIRNESS_INTERVAL - 1 &&
        take(runner, &host->deques[runner->ran / FAIRNESS_INTERVAL % deques_used(host)], true, task))
        return true;
    /* Oldest first keeps threads in separate regions of a graph. Newest first bounds a recursion's memory. */
    struct deque *own = deque_of(host, runner->number);
    if (runner->number != NO_NUMBER && take(runner, own, ring_count(&own->ring) <= BREADTH_FIRST_TASKS, task))
        return true;
    switch_surplus(&runner->surplus, nullptr);
    return steal(runner, task);
}

static bool may_go_on(const struct runner *runner)
{
    if (runner->owns_number && runner->number >= (int)width_now(runner->host))
        return false;
    return !runner->worker_id || (runner->ran < TASKS_PER_TURN && may_run_tasks(runner->worker_id));
}

static bool take_number(struct runner *runner)
{
    struct host_queue *host = runner->host;
    unsigned width = width_now(host), out = atomic_load(&host->numbers_out);
    do
        if (out >= width)
            return false;
    while (!atomic_compare_exchange_weak(&host->numbers_out, &out, out + 1));
    /* One below the width is free, unless the width has just grown and newer runners have taken those. */
    unsigned number = runner->worker_id % width, most = member_max_threads(team.member);
    for (unsigned tried = 1;
         atomic_load(&host->number_taken[number]) || atomic_exchange(&host->number_taken[number], true);
         tried++)
        number = (number + 1) % (tried < 2 * width ? width : most);
    atomic_raise(&host->numbers_used, number + 1);
    runner->number = (int)number;
    runner->owns_number = true;
    return true;
}

/* Runs tasks for as long as it can and may, and gives the number back. Returns whether it ran any. */
static bool run_tasks(struct runner *runner)
{
    struct host_queue *host = runner->host;
    struct thread_state *thread = &this_thread;
    countdown_add(&host->runners, 1);
    runner->outer = thread->runner;
    thread->runner = runner;
    thread->tasks++;
    for (struct task task; may_go_on(runner) && next_task(runner, &task); runner->ran++) {
        /* This thread is no longer idle, and a submitter may have relied on it for some other task. */
        if (runner->ran == 0)
            host_queues_wake_workers();
        switch_surplus(&runner->surplus, task.group);
        if (runner->worker_id)
            binding_follow(&thread->worker->binding);
        task_run(&host->queue, &task);
        runner->surplus.count += task.group != nullptr;
    }
    thread->tasks--;
    thread->runner = runner->outer;
    switch_surplus(&runner->surplus, nullptr);

    if (looks_empty(host)) {
        atomic_store(&host->may_have_tasks, false);
        if (has_task_of(host, nullptr))
            flag_tasks(host);
    }
    if (runner->owns_number) {
        atomic_store(&host->number_taken[runner->number], false);
        atomic_fetch_sub(&host->numbers_out, 1);
    }
    if (runner->ran)
        atomic_fetch_add(&host->activity, 1);
    countdown_finish(&host->runners, 1);
    return runner->ran > 0;
}

/* The first queue from `host` on that has tasks and a free number, if the worker may run tasks. */
static struct host_queue *find_queue(struct host_queue *host, const struct worker *worker)
{
    while (host &&
           !(atomic_load(&host->may_have_tasks) && may_run_tasks(worker->id) && free_numbers(host) > 0))
        host = host->next;
    return host;
}

bool host_queues_need(const struct worker *worker)
{
    return find_queue(queues, worker);
}

enum finding host_queues_work(struct worker *worker)
{
    struct host_queue *first = find_queue(queues, worker);
    if (!first || !worker_mark_busy(worker, true))
        return FOUND_NOTHING;
    /* Queues take turns: one that comes after the worker's last is preferred. */
    struct host_queue *later = worker->last_queue ? find_queue(worker->last_queue->next, worker) : nullptr;
    struct runner runner = {later ? later : first, .worker_id = worker->id};
    worker->last_queue = runner.host;
    bool ran = take_number(&runner) && run_tasks(&runner);
    worker_mark_free(worker, true);
    host_queues_wake_workers();
    return ran ? FOUND_WORK : FOUND_TOO_LATE;
}

/* This thread's innermost runner on the queue, or null. */
static struct runner *current_runner(const struct host_queue *host)
{
    struct runner *runner = this_thread.runner;
    while (runner && runner->host != host)
        runner = runner->outer;
    return runner;
}

static bool run_as_waiter(struct host_queue *host, allot_group *only, bool even_without_number)
{
    const struct runner *enclosing = current_runner(host);
    struct runner runner = {host, only, .number = enclosing ? enclosing->number : NO_NUMBER};
    if (!enclosing && !take_number(&runner) && !even_without_number)
        return false;
    enum caller_role role = caller_enter(&this_thread);
    bool ran = run_tasks(&runner);
    caller_leave(&this_thread, role);
    host_queues_wake_workers();
    return ran;
}

/* A waiter inside a task or loop always may, since every other thread could be waiting too. */
static bool waiter_may_run(const struct host_queue *host)
{
    return thread_is_nested() || (!atomic_load(&host->for_detached_loops) && free_numbers(host) > 0);
}

bool host_queues_run_group(allot_group *group)
{
    for (struct host_queue *host = queues; host; host = host->next) {
        if (!this_thread.counted && !atomic_load(&host->for_detached_loops) &&
            atomic_load(&host->may_have_tasks))
            atomic_store_explicit(&team.waiter_runs_tasks, true, memory_order_relaxed); /* a hint */
        if (waiter_may_run(host) && !looks_empty(host) && has_task_of(host, group) &&
            run_as_waiter(host, group, thread_is_nested()))
            return true;
    }
    return false;
}

bool host_queues_hold(const allot_group *group)
{
    for (struct host_queue *host = queues; host; host = host->next)
        if (has_task_of(host, group))
            return true;
    return false;
}

int host_queue_submit(allot_queue *queue, const struct task *task)
{
    struct host_queue *host = (struct host_queue *)queue;
    struct runner *runner = current_runner(host);
    struct deque *deque = deque_of(host, runner ? runner->number : NO_NUMBER);
    lock(deque);
    unsigned backlog = ring_count(&deque->ring) + 1;
    bool has_room = ring_reserve(&deque->ring, 1);
    if (has_room) {
        if (task->group)
            count_in_group(deque, task->group);
        push_locked(deque, task);
    }
    unlock(deque);
    if (!has_room)
        return -ENOMEM;
    flag_tasks(host);
    wake_worker_for(host);
    /* A long backlog is counted again only when it has doubled. */
    if (backlog <= QUEUE_HOST_MAX || powerof2(backlog))
        note_backlog(host);
    /* If no worker can be started, and no enclosing runner will get to the task, it runs here and now. */
    if (!atomic_load(&team.started) && !(runner && !runner->only) && !start_workers(1))
        while (run_as_waiter(host, nullptr, true))
            continue;
    return 0;
}

uint64_t host_queue_settle(allot_queue *queue)
{
    struct host_queue *host = (struct host_queue *)queue;
    for (;;) {
        uint64_t activity = atomic_load(&host->activity);
        bool has_tasks = has_task_of(host, nullptr);
        if (has_tasks && waiter_may_run(host) && run_as_waiter(host, nullptr, thread_is_nested()))
            continue;
        countdown_wait(&host->runners);
        /* A task that ran meanwhile may have submitted more. */
        if (atomic_load(&host->activity) != activity)
            continue;
        if (!has_tasks)
            return activity;
        /* The workers that will take the tasks are still busy with something else. */
        nap(FINISH_SPIN);
    }
}

unsigned host_queue_width(const allot_queue *queue)
{
    return width_now((const struct host_queue *)queue);
}

int allot_queue_worker(const allot_queue *queue)
{
    const struct runner *runner = current_runner((const struct host_queue *)queue);
    return runner ? runner->number : NO_NUMBER;
}

static void apply_limit(struct host_queue *host)
{
    unsigned limit = pool_limit(host->queue.pool);
    atomic_store(&host->max_width, host->width_asked ? MIN(host->width_asked, limit) : limit);
}

void host_queues_follow_limit(const allot_pool *pool)
{
    pthread_mutex_lock(&team.lock);
    for (struct host_queue *host = queues; host; host = host->next)
        if (!host->retired && host->queue.pool == pool)
            apply_limit(host);
    pthread_mutex_unlock(&team.lock);
    host_queues_wake_workers();
}

/* Needs the team's lock. */
static struct host_queue *reuse_or_allocate(void)
{
    for (struct host_queue *host = queues; host; host = host->next)
        if (host->retired)
            return host;
    size_t numbers = member_max_threads(team.member), alignment = alignof(struct host_queue);
    size_t size =
        sizeof(struct host_queue) + (numbers + 1) * sizeof(struct deque) + roundup(numbers, alignment);
    struct host_queue *host = aligned_alloc(alignment, size);
    if (!host)
        return nullptr;
    memset(host, 0, size);
    host->number_taken = (_Atomic bool *)&host->deques[numbers + 1];
    host->next = atomic_load(&queues);
    atomic_store(&queues, host);
    return host;
}

allot_queue *host_queue_new(allot_pool *pool, struct host_options options)
{
    pthread_mutex_lock(&team.lock);
    struct host_queue *host = reuse_or_allocate();
    if (host) {
        host->retired = false;
        host->queue = (allot_queue){.pool = pool};
        host->width_asked = options.planned ? QUEUE_HOST_MAX : options.width;
        atomic_store(&host->place, options.planned ? (int)options.place : NO_PLAN);
        atomic_store(&host->for_detached_loops, options.for_detached_loops);
        apply_limit(host);
    }
    pthread_mutex_unlock(&team.lock);
    return host ? &host->queue : nullptr;
}

static void clear_deques(struct host_queue *host)
{
    for (unsigned index = 0; index < deques_used(host); index++) {
        lock(&host->deques[index]);
        ring_clear(&host->deques[index].ring);
        unlock(&host->deques[index]);
    }
}

void host_queue_retire(allot_queue *queue)
{
    struct host_queue *host = (struct host_queue *)queue;
    clear_deques(host);
    pthread_mutex_lock(&team.lock);
    host->retired = true;
    pthread_mutex_unlock(&team.lock);
}

void host_queues_free(void)
{
    for (struct host_queue *host = atomic_exchange(&queues, nullptr), *next; host; host = next) {
        next = host->next;
        clear_deques(host);
        free(host);
    }
}

void host_queues_reset_in_child(void)
{
    for (struct host_queue *host = queues; host; host = host->next) {
        for (unsigned index = 0; index < deques_used(host); index++) {
            /* The lock's holder may have been in the middle of freeing the ring, so that is abandoned. */
            if (host->deques[index].locked)
                host->deques[index] = (struct deque){};
            host->deques[index].surplus = (struct surplus){};
            if (index > 0)
                host->number_taken[index - 1] = false;
        }
        clear_deques(host);
        host->may_have_tasks = false;
        host->numbers_out = 0;
        host->runners.word = 0;
    }
}

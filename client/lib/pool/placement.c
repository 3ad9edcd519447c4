#include "client/lib/pool/placement.h"

/* The least time between a worker's looks for a CPU of its own. Each move that it must undo doubles it. */
constexpr uint64_t LOOK_INTERVAL = 250 * MICROSECOND;

enum { MAX_DOUBLINGS = 9, YIELDS_AFTER_MOVE = 3 };

_Atomic unsigned placement_callback_serial;

/* Held through each call, so that a callback has ended by the time it is withdrawn. */
static pthread_mutex_t callback_lock = PTHREAD_MUTEX_INITIALIZER;

static struct affinity_callback {
    const allot_pool *pool;
    allot_affinity_fn *fn;
    void *arg;
} callback;

static _Atomic bool has_callback;
static struct cpuset cpus_at_start;

void placement_begin(void)
{
    cpuset_get_affinity(0, &cpus_at_start);
}

/* A thread inherits the affinity of its creator, which may have pinned itself since the pool was made. */
static bool inherited_too_few_cpus(void)
{
    struct cpuset cpus;
    return cpuset_get_affinity(0, &cpus) == 0 && cpuset_count(&cpus) < team_grant();
}

void binding_apply(struct binding *binding)
{
    if (atomic_exchange(&binding->moved_by_waker, false))
        binding->cpus = (struct cpuset){};
    bool is_first = binding->grant_version == 0;
    binding->grant_version = member_version(team.member);

    pthread_mutex_lock(&callback_lock);
    bool by_callback = callback.fn;
    unsigned serial = atomic_load(&placement_callback_serial);
    if (by_callback && this_thread.worker && binding->callback_serial != serial) {
        callback.fn(callback.arg, this_thread.worker->id);
        binding->cpus = (struct cpuset){};
    }
    binding->callback_serial = serial;
    pthread_mutex_unlock(&callback_lock);

    struct cpuset cpus = cpus_at_start;
    bool is_wanted =
        !by_callback && (member_cpus(team.member, &cpus) || (is_first && inherited_too_few_cpus()));
    if (is_wanted && !cpuset_equal(&cpus, &binding->cpus)) {
        /* Some containers refuse, and the worker then runs unbound. */
        cpuset_set_affinity(0, &cpus);
        binding->cpus = cpus;
    }
}

static void remove_cpu(struct cpuset *cpus, int cpu)
{
    if (cpu >= 0 && cpu < MAX_CPUS)
        cpus->words[cpu / 64] &= ~(UINT64_C(1) << cpu % 64);
}

void placement_prepare_wake(struct worker *worker)
{
    struct binding *binding = &worker->binding;
    struct cpuset cpus;
    if (binding->grant_version == member_version(team.member) || atomic_load(&has_callback) ||
        !member_cpus(team.member, &cpus))
        return;
    if (this_thread.counted)
        remove_cpu(&cpus, sched_getcpu());
    if (pthread_setaffinity_np(worker->thread, sizeof cpus, (const cpu_set_t *)&cpus) == 0)
        binding->moved_by_waker = true;
}

void placement_note_cpu(void)
{
    _Atomic int *noted = this_thread.worker ? &this_thread.worker->cpu : &team.caller_cpu;
    int cpu = sched_getcpu();
    if (this_thread.counted && atomic_load(noted) != cpu)
        atomic_store(noted, cpu);
}

/* Moves this thread to one of `targets`. Nothing tells beforehand whether that CPU is idle, so the thread
 * yields there, and comes back if it has to wait. Beside a busy thread, each wait would cost a time slice. */
static bool try_move(unsigned here, const struct cpuset *targets, const struct cpuset *allowed)
{
    if (cpuset_set_affinity(0, targets) < 0)
        return false;
    uint64_t arrived = clock_now();
    for (int yields = 0; yields < YIELDS_AFTER_MOVE && clock_now() - arrived < SLOW_YIELD; yields++)
        sched_yield();
    bool is_idle = clock_now() - arrived < SLOW_YIELD;
    if (!is_idle) {
        struct cpuset back = {};
        cpuset_add(&back, here);
        cpuset_set_affinity(0, &back);
    }
    cpuset_set_affinity(0, allowed);
    return is_idle;
}

void placement_leave_shared_cpu(void)
{
    static thread_local uint64_t next_look, doublings;
    struct worker *self = this_thread.worker;
    struct cpuset allowed;
    if (!self || !self->worked_in_gang || clock_now() < next_look || cpuset_get_affinity(0, &allowed) < 0)
        return;
    struct cpuset unused = allowed;
    if (team_has_caller())
        remove_cpu(&unused, atomic_load(&team.caller_cpu));
    for (unsigned id = 1, started = atomic_load(&team.started); id <= started; id++)
        if (id != self->id && team_is_awake(id))
            remove_cpu(&unused, atomic_load(&team.workers[id]->cpu));
    unsigned here = sched_getcpu();
    uint64_t interval = LOOK_INTERVAL;
    if (here < MAX_CPUS && !cpuset_has(&unused, here) && cpuset_count(&unused)) {
        /* Cleared first, or a worker that stays behind would move too. */
        atomic_store(&self->cpu, NO_CPU);
        doublings = try_move(here, &unused, &allowed) ? 0 : MIN(doublings + 1, MAX_DOUBLINGS);
        interval <<= doublings;
        placement_note_cpu();
    }
    next_look = clock_now() + interval;
}

void placement_after_waking(void)
{
    placement_note_cpu();
    if (atomic_load(&this_thread.worker->cpu) == atomic_load(&team.caller_cpu))
        placement_leave_shared_cpu();
}

void allot_pool_affinity(allot_pool *pool, allot_affinity_fn *fn, void *arg)
{
    pthread_mutex_lock(&callback_lock);
    if (fn || callback.pool == pool) {
        callback = (struct affinity_callback){fn ? pool : nullptr, fn, arg};
        has_callback = fn;
        atomic_fetch_add(&placement_callback_serial, 1);
    }
    if (fn)
        fn(arg, 0);
    pthread_mutex_unlock(&callback_lock);
}

void placement_reset_in_child(void)
{
    pthread_mutex_init(&callback_lock, nullptr);
}

/* New work raises the demand itself. Lowering it is left to the watcher, a thread that exists only under a
 * daemon that lends. The watcher also reports when a loan has been returned, and wakes a worker for a new
 * loan when every other thread is in the middle of an item. It waits in one of four ways:
 *
 * - After a change of the demand or the grant it ticks. A tick with no worker awake, in which no caller came
 *   or went, means that the pool is idle.
 * - While workers are awake the pool is busy. It looks once in a PEAK_WINDOW, and the last to park wakes it.
 * - While a caller works alone, ticks would cost that caller 4% of its CPU. So the watcher sets an alarm,
 *   which the caller keeps postponing.
 * - While the pool is idle it sleeps. */
#include "client/lib/pool/demand.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/lib/pool/wait.h"
#include "client/lib/pool/wake.h"
#include "common/sys/thread.h"

/* Ticks start short after a change, and double until the pool has caught up with it. */
constexpr uint64_t SHORT_TICK = 50 * MICROSECOND;
constexpr uint64_t LONG_TICK = 300 * MICROSECOND;
constexpr uint64_t LONGEST_TICK = 2 * MILLISECOND;

/* Early enough for an idle pool to be asleep within a millisecond. */
constexpr uint64_t ALARM = 750 * MICROSECOND;

/* The alarm is a timer that signals the watcher alone, since a program may close a timerfd and reuse its
 * number. Linux has no use for this signal, and the watcher blocks it and waits for it. */
#define ALARM_SIGNAL SIGSTKFLT

/* A demand stands at least this long before smaller work lowers it. */
constexpr uint64_t PEAK_WINDOW = 20 * MILLISECOND;

constexpr uint64_t TIMER_SLACK = 5 * MICROSECOND;

_Atomic unsigned demand_peak;
_Atomic uint64_t demand_alarm;
struct demand_queues demand_queues;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static _Atomic int alarm_timer = -1;
static _Atomic uint64_t alarm_version; /* of the grant, when the watcher began to wait for the alarm */

/* Written under the lock. */
static struct watcher {
    pthread_t thread;
    _Atomic bool started, stopping;
    _Atomic uint32_t demand; /* as last reported; the futex of an idle watcher */
    unsigned applied;        /* the threads in use, as last reported */
    bool unsent;             /* the last report did not get through */
    uint64_t reported_at, idle_since;
    uint64_t first_tick; /* LONG_TICK if the last idle spell was too short for a loan, to bound the reports */
} watcher;

static unsigned threads_applied(void)
{
    unsigned grant = team_grant(), highest = team_highest_awake();
    return MAX(grant, highest);
}

static void report(unsigned demand)
{
    atomic_store(&watcher.demand, demand);
    watcher.applied = demand ? threads_applied() : 1;
    watcher.unsent = member_lends(team.member) && !member_report(team.member, demand, watcher.applied);
    watcher.reported_at = clock_coarse();
}

/* Needs the lock. Work that starts meanwhile either is seen here or sees the peak gone. */
static void report_if_idle(uint32_t lead)
{
    unsigned peak = atomic_exchange(&demand_peak, 0);
    if (team_has_caller() || atomic_load(&team.active_pools) || atomic_load(&team.busy_elsewhere) ||
        atomic_load(&team.lead) != lead) {
        atomic_store(&demand_peak, peak);
    } else if (watcher.demand) {
        watcher.idle_since = clock_now();
        report(0);
    }
}

/* What the watcher carries from one look to the next. */
struct watch {
    uint64_t tick, window_ends, version;
    uint32_t lead, lead_at_window; /* team.lead at the last look, and when the window began */
    unsigned grant;                /* with `version`, the last for which workers have been woken */
};

static void review(struct watch *watch, bool waited_a_tick)
{
    uint32_t lead = atomic_load(&team.lead);
    if (waited_a_tick && lead == watch->lead && !team_highest_awake())
        report_if_idle(lead);
    watch->lead = lead;
    unsigned demand = watcher.demand;
    if (demand == 0)
        return;
    if (clock_now() >= watch->window_ends) {
        watch->window_ends = clock_now() + PEAK_WINDOW;
        /* Work that has been running since before the window stated its demand back then. */
        unsigned peak = atomic_exchange(&demand_peak, 0);
        if (peak && !(lead & 1 && lead == watch->lead_at_window))
            demand = peak;
        unsigned for_tasks = MIN(demand_queues.demand(), member_max_threads(team.member));
        demand = MAX(demand, for_tasks);
        watch->lead_at_window = lead;
    }
    /* Without a daemon to read them, renewals would only fill the FIFO. */
    bool renews =
        clock_coarse() - watcher.reported_at >= DEMAND_RENEWAL && page_leased(member_page(team.member));
    if (demand != watcher.demand || renews ||
        (waited_a_tick && (watcher.unsent || watcher.applied != threads_applied())))
        report(demand);
}

static void set_alarm(uint64_t time)
{
    atomic_store(&demand_alarm, time);
    syscall(SYS_timer_settime, alarm_timer, TIMER_ABSTIME,
            &(struct itimerspec){.it_value = clock_timespec(time)}, nullptr);
}

void demand_postpone_alarm(void)
{
    uint64_t now = clock_now();
    /* A new grant needs the watcher, so then the alarm is left to ring. */
    if (now + ALARM / 2 > atomic_load(&demand_alarm) && member_version(team.member) == alarm_version)
        set_alarm(now + ALARM);
}

/* Returns whether the alarm rang with the grant unchanged: no caller has left for half of its time. */
static bool wait_for_alarm(uint64_t version)
{
    alarm_version = version;
    if (!atomic_load(&demand_alarm))
        set_alarm(clock_now() + ALARM);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, ALARM_SIGNAL);
    bool rang = sigtimedwait(&signals, nullptr, &(struct timespec){.tv_nsec = PEAK_WINDOW}) > 0;
    /* The signal may be left over from an alarm that has been postponed since. */
    return rang && clock_now() >= atomic_load(&demand_alarm) && member_version(team.member) == version;
}

/* Waits for the next reason to look. Returns whether nothing but time has passed. */
static bool wait_for_next_look(struct watch *watch, bool is_reported, uint64_t first_tick)
{
    uint64_t version = member_version(team.member);
    unsigned grant = team_grant();
    /* The version shows a grant that fell and rose again between two looks, which parks workers too. */
    bool has_changed = grant != watch->grant || version != watch->version;
    bool is_settled = is_reported && !has_changed;
    bool has_workers = team_highest_awake() || atomic_load(&team.active_pools);
    if (is_settled && !has_workers && alarm_timer >= 0 && watch->tick > first_tick) {
        bool rang = wait_for_alarm(version);
        /* Callers came and went before the alarm, so only a present one counts. */
        watch->lead = atomic_load(&team.lead);
        return rang;
    }
    atomic_store(&demand_alarm, 0);
    uint64_t timeout = is_settled && has_workers ? PEAK_WINDOW : watch->tick, began = clock_now();
    page_wait(member_page(team.member), version, timeout);
    bool timed_out = clock_now() - began >= timeout;
    watch->tick = timed_out ? MIN(2 * watch->tick, LONGEST_TICK) : first_tick;
    /* A caller between two items wakes workers sooner, and knows which CPU to avoid, so it gets a tick. */
    if (timed_out && has_changed) {
        watch->grant = grant;
        watch->version = version;
        if (team_has_open_loop() || atomic_load(&team.active_pools))
            wake_one_worker(team_allowed());
        demand_queues.wake_workers();
    }
    return timed_out;
}

static void watch_while_busy(void)
{
    pthread_mutex_lock(&lock);
    uint32_t lead = atomic_load(&team.lead);
    struct watch watch = {watcher.first_tick, clock_now() + PEAK_WINDOW, 0, lead, lead, 1};
    while (watcher.demand && !watcher.stopping) {
        bool is_reported = watcher.applied == team_grant() && !watcher.unsent;
        uint64_t first_tick = watcher.first_tick;
        pthread_mutex_unlock(&lock);
        bool was_quiet = wait_for_next_look(&watch, is_reported, first_tick);
        pthread_mutex_lock(&lock);
        if (!watcher.stopping)
            review(&watch, was_quiet);
    }
    atomic_store(&demand_alarm, 0);
    pthread_mutex_unlock(&lock);
}

/* If the watcher is not asleep yet and misses this, it looks again within PEAK_WINDOW. */
static void wake_watcher(void)
{
    if (atomic_load(&demand_alarm))
        set_alarm(clock_now());
    page_wake(member_page(team.member));
}

static void *watcher_main(void *)
{
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = ALARM_SIGNAL, ._sigev_un._tid = gettid()};
    int timer = -1;
    syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer);
    alarm_timer = timer;
    while (!atomic_load(&watcher.stopping)) {
        sleep_on(&watcher.demand, 0);
        watch_while_busy();
    }
    syscall(SYS_timer_delete, atomic_exchange(&alarm_timer, -1));
    return nullptr;
}

void demand_raise(unsigned threads)
{
    threads = MIN(threads, member_max_threads(team.member));
    pthread_mutex_lock(&lock);
    atomic_raise(&demand_peak, threads);
    /* Without a watcher a demand would stand for ever, so the pool then keeps to its budget. */
    if (!watcher.started && !watcher.stopping)
        watcher.started = thread_start(&watcher.thread, "allot-demand", watcher_main, nullptr);
    bool was_idle = watcher.demand == 0;
    if (was_idle)
        watcher.first_tick = clock_now() - watcher.idle_since < LONG_TICK / 2 ? LONG_TICK : SHORT_TICK;
    if (watcher.started && threads > watcher.demand)
        report(threads);
    pthread_mutex_unlock(&lock);
    if (was_idle)
        wake_all(&watcher.demand);
}

void demand_note_parking(void)
{
    if (atomic_load(&watcher.demand) && !team_highest_awake())
        wake_watcher();
}

void demand_note_deactivation(void)
{
    if (!atomic_load(&watcher.demand))
        return;
    pthread_mutex_lock(&lock);
    report_if_idle(atomic_load(&team.lead));
    pthread_mutex_unlock(&lock);
    wake_watcher();
}

void demand_stop(void)
{
    pthread_mutex_lock(&lock);
    bool started = watcher.started;
    if (watcher.demand)
        report(0);
    watcher.stopping = true;
    watcher.demand = 1; /* keeps the watcher from going back to sleep */
    pthread_mutex_unlock(&lock);
    if (started) {
        wake_all(&watcher.demand);
        wake_watcher();
        pthread_join(watcher.thread, nullptr);
    }
}

void demand_forget(void)
{
    watcher = (struct watcher){};
    demand_peak = 0;
    demand_alarm = 0;
    pthread_mutex_init(&lock, nullptr);
}

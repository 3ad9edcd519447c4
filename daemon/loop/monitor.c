#include "daemon/loop/monitor.h"

#include <unistd.h>

#include "common/rules/formula.h"
#include "daemon/ledger/activity.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/caps.h"
#include "daemon/ledger/limits.h"
#include "daemon/ledger/seats.h"
#include "daemon/log.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"

#define SURVEY_PERIOD SECOND
#define AVERAGE_PERIOD (500 * MILLISECOND)
#define LOAD_PERIOD (200 * MILLISECOND)
/* Surveys stop for this sample once they have held up the loop for this long. */
#define SURVEY_SLICE (2 * MILLISECOND)
/* Routine surveys take at most this part of one CPU, however many threads the members have. */
enum { SURVEY_DUTY = 200 };
enum { FEW_SEATS = 16 };
enum { MAX_REPORTS_PER_SAMPLE = MAX_REPORTS_PER_SECOND * SAMPLE_PERIOD / SECOND };

struct watch {
    uv_poll_t end, reports;
    struct monitor *monitor;
    struct process *process;
    int pidfd;
    unsigned open_handles, reports_read;
};

static void on_closed(uv_handle_t *handle)
{
    struct watch *watch = handle->data;
    if (--watch->open_handles == 0)
        free(watch);
}

static void unfollow(struct process *process)
{
    struct watch *watch = process->watch;
    uv_close((uv_handle_t *)&watch->end, on_closed);
    uv_close((uv_handle_t *)&watch->reports, on_closed);
    close(watch->pidfd);
    process->watch = NULL;
}

void monitor_remove(struct monitor *monitor, struct process *process)
{
    struct ledger *ledger = monitor->ledger;
    meter_sample(&process->activity.meter);
    activity_account(process, clock_now());
    publish_departure(ledger, process);
    unfollow(process);
    ledger_extract(ledger, process);
    caps_forget_ended_jobs(ledger);
    store_remove(&ledger->store, &process->stored);
    process_free(process);
    if (!ledger->process_count) {
        uv_timer_stop(&monitor->sampler);
        ledger->outside_load = monitor->last_outside = 0;
        ledger->outside_cores = 0;
    }
}

void monitor_detach(struct monitor *monitor, struct process *process)
{
    if (process->facts.kind == KIND_LIBRARY) {
        monitor_remove(monitor, process);
        return;
    }
    record_of(process)->attached = false;
    record_of(process)->last_report = (struct report){0};
    ledger_mark_stale(monitor->ledger, process->job);
}

/* Returns whether there may be more to read. */
static bool read_reports(struct watch *watch)
{
    struct process *process = watch->process;
    struct ledger *ledger = watch->monitor->ledger;
    struct report reports[32];
    ssize_t length = read(process->stored.reports, reports, sizeof reports);
    uint64_t now = clock_now();
    for (ssize_t i = 0; i < length / (ssize_t)sizeof *reports; i++) {
        if (reports[i].kind == REPORT_LEAVE) {
            monitor_detach(watch->monitor, process);
            return false;
        }
        if (reports[i].kind >= REPORT_DEMAND && reports[i].kind <= REPORT_FIXED)
            ledger->load_changed |= activity_report(process, &reports[i], now);
        if (reports[i].kind == REPORT_FIXED)
            ledger_mark_stale(ledger, process->job);
    }
    if (++watch->reports_read >= MAX_REPORTS_PER_SAMPLE)
        uv_poll_stop(&watch->reports);
    return length == sizeof reports;
}

static void on_reports(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct ledger *ledger = ((struct watch *)handle->data)->monitor->ledger;
    read_reports(handle->data);
    /* A loan is waiting on this. With many members, a pass for each report would fall behind instead. */
    if (!ledger->stale && ledger->seat_count <= FEW_SEATS) {
        seats_grant(ledger);
        publish_counts(ledger, NULL);
    }
}

static void on_end(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct watch *watch = handle->data;
    monitor_remove(watch->monitor, watch->process);
}

struct process *monitor_catch_up(struct monitor *monitor, pid_t pid)
{
    struct process *process = ledger_find(monitor->ledger, pid);
    if (process && process_has_ended(process->watch->pidfd))
        monitor_remove(monitor, process);
    else
        for (int reads = 0; process && reads < MAX_REPORTS_PER_SAMPLE && read_reports(process->watch);
             reads++)
            ;
    return ledger_find(monitor->ledger, pid);
}

static bool is_in_ledger(void *ledger, pid_t pid)
{
    return ledger_find(ledger, pid) != NULL;
}

static void survey(struct ledger *ledger, struct process *process, pid_t last_pid)
{
    struct activity *activity = &process->activity;
    /* Its cost is CPU time: on a busy node, the time that passes is mostly other processes'. */
    uint64_t start = clock_now(), cpu_before = clock_read(CLOCK_THREAD_CPUTIME_ID);
    meter_survey(&activity->meter, process->pid, is_in_ledger, ledger, start);
    if (process_follow_limits(ledger, process))
        ledger_mark_stale(ledger, process->job);
    activity->survey_cost = clock_read(CLOCK_THREAD_CPUTIME_ID) - cpu_before;
    uint64_t pause = activity->survey_cost * ledger->process_count * SURVEY_DUTY;
    activity->survey_due = start + (pause > SURVEY_PERIOD ? pause : SURVEY_PERIOD);
    activity->last_pid_at_survey = last_pid;
}

/* An owner may wake by starting a child, which no sample sees until a survey has found it. */
static bool may_have_woken_by_fork(const struct process *process, const struct grant *grant, pid_t last_pid,
                                   uint64_t now)
{
    const struct activity *activity = &process->activity;
    return grant && activity->demand.need < grant->home.count && !activity->pool_lately &&
           last_pid != activity->last_pid_at_survey &&
           now - activity->meter.surveyed_at > activity->survey_cost * SURVEY_DUTY;
}

static void sample_process(struct monitor *monitor, struct process *process, pid_t last_pid, uint64_t now)
{
    struct ledger *ledger = monitor->ledger;
    const struct grant *grant = process->seat >= 0 ? &ledger->policy.grants[process->seat] : NULL;
    uint64_t cpu = meter_sample(&process->activity.meter);
    if ((now >= process->activity.survey_due ||
         (cpu && may_have_woken_by_fork(process, grant, last_pid, now))) &&
        clock_now() - now < SURVEY_SLICE) {
        survey(ledger, process, last_pid);
        cpu += meter_sample(&process->activity.meter);
    }
    if (now - process->activity.meter.averaged_at >= AVERAGE_PERIOD) {
        meter_average(&process->activity.meter, now);
        process_forget_view(process);
    }
    unsigned need = process->activity.demand.need;
    activity_sample(process, grant, cpu, now, now - monitor->sampled_at + 1);
    if (grant || process->job->reserved)
        monitor->members_cpu +=
            cpu + (uint64_t)(process->activity.meter.unseen * (float)(now - monitor->sampled_at));

    struct usage usage = grant ? activity_usage(&ledger->seats[process->seat], grant) : (struct usage){0};
    const struct usage *before = grant ? &ledger->usages[process->seat] : &usage;
    ledger->load_changed |= need != process->activity.demand.need || usage.need != before->need ||
                            usage.lasting != before->lasting || usage.demand != before->demand ||
                            usage.applied != before->applied;

    atomic_store_explicit(&record_of(process)->page.lease_ends, now + LEASE_TIME, memory_order_relaxed);
    if (process->watch->reports_read >= MAX_REPORTS_PER_SAMPLE)
        uv_poll_start(&process->watch->reports, UV_READABLE, on_reports);
    process->watch->reports_read = 0;
}

/* What the cores did, less what the members did. Two readings must agree, since both clocks move in ticks. */
static void measure_outside_load(struct monitor *monitor, uint64_t now)
{
    struct ledger *ledger = monitor->ledger;
    float members = (float)monitor->members_cpu / (float)(now - monitor->load.read_at);
    cpu_load_read(&monitor->load, ledger->machine.node, now);
    float outside = monitor->load.total > members ? monitor->load.total - members : 0;
    ledger->outside_load = outside < monitor->last_outside ? outside : monitor->last_outside;
    monitor->last_outside = outside;
    monitor->members_cpu = 0;
    float certain = ledger->outside_load + 0.7F - 0.02F * members;
    unsigned cores = certain > 0 ? (unsigned)certain : 0;
    ledger->load_changed |= cores != ledger->outside_cores;
    ledger->outside_cores = cores;
}

static void on_sample(uv_timer_t *timer)
{
    struct monitor *monitor = timer->data;
    struct ledger *ledger = monitor->ledger;
    uint64_t now = clock_now();
    if (now - monitor->hotplug_checked_at >= SURVEY_PERIOD) {
        monitor->hotplug_checked_at = now;
        if (machine_follow_hotplug(&ledger->machine))
            monitor_node_changed(monitor);
    }
    seats_grant(ledger);
    pid_t last_pid = process_last_pid(monitor->last_pid_file);
    FOREACH_PROCESS(process, ledger)
        sample_process(monitor, process, last_pid, now);
    monitor->sampled_at = now;
    if (now - monitor->load.read_at >= LOAD_PERIOD)
        measure_outside_load(monitor, now);
    publish_all(ledger);
}

void monitor_follow(struct monitor *monitor, struct process *process, int pidfd)
{
    uv_loop_t *loop = monitor->sampler.loop;
    uint64_t now = clock_now();
    struct watch *watch = process->watch = NEW(struct watch, 1);
    *watch = (struct watch){.monitor = monitor, .process = process, .pidfd = pidfd, .open_handles = 2};
    if (uv_poll_init(loop, &watch->end, pidfd) < 0 ||
        uv_poll_init(loop, &watch->reports, process->stored.reports) < 0)
        abort(); /* only for want of memory */
    watch->end.data = watch->reports.data = watch;
    uv_poll_start(&watch->end, UV_READABLE, on_end);
    uv_poll_start(&watch->reports, UV_READABLE, on_reports);
    activity_start(process, now);
    if (!uv_is_active((uv_handle_t *)&monitor->sampler)) {
        monitor->sampled_at = now;
        uv_timer_start(&monitor->sampler, on_sample, SAMPLE_PERIOD / MILLISECOND,
                       SAMPLE_PERIOD / MILLISECOND);
    }
}

void monitor_node_changed(struct monitor *monitor)
{
    struct ledger *ledger = monitor->ledger;
    FOREACH_PROCESS(process, ledger) {
        process_interpret(ledger, process);
        process_follow_limits(ledger, process);
        process_forget_view(process);
    }
    ledger->placement_epoch++;
    ledger_mark_stale(ledger, NULL);
}

static bool is_sane(const struct record *record)
{
    const struct report *report = &record->last_report;
    return record->pid > 0 && record->job && record->slot >= -1 && record->slot < MAX_RANKS &&
           record->running <= MAX_THREADS && report->kind <= REPORT_FIXED && report->demand <= MAX_THREADS &&
           report->applied <= MAX_THREADS && !report->reason[REASON_SIZE - 1];
}

/* Records come oldest first, so a parent is back before its children. */
static int restore_process(void *context, struct stored *stored, json_t *request)
{
    struct monitor *monitor = context;
    struct ledger *ledger = monitor->ledger;
    struct record *record = stored->record;
    if (!is_sane(record) || request_fault(request) || ledger_find(ledger, record->pid))
        return -EBADMSG;
    /* The start time is read after the pidfd is open, so it vouches for the process behind that. */
    struct process_stat stat;
    int pidfd = process_open(record->pid), error = pidfd < 0 ? pidfd : process_read_stat(record->pid, &stat);
    if (error || stat.started != record->started) {
        if (pidfd >= 0)
            close(pidfd);
        if (is_shortage(error))
            return error;
        store_remove(&ledger->store, stored);
        return 0;
    }
    struct process *process = process_new(ledger, record->pid, record->uid, request);
    process->stored = *stored;
    process_follow_limits(ledger, process);
    ledger_insert(ledger, process);
    record->parent = process->parent ? record->parent : 0;
    monitor_follow(monitor, process, pidfd);
    return 0;
}

void monitor_restore(struct monitor *monitor)
{
    struct ledger *ledger = monitor->ledger;
    store_restore(&ledger->store, restore_process, monitor);
    caps_restore(ledger);
    publish_all(ledger);
    if (ledger->process_count)
        log_line(LOG_INFO, "took back %u processes", ledger->process_count);
}

void monitor_init(struct monitor *monitor, uv_loop_t *loop, struct ledger *ledger)
{
    monitor->ledger = ledger;
    monitor->last_pid_file = process_open_last_pid();
    ledger->core_busy = monitor->load.core_busy;
    uv_timer_init(loop, &monitor->sampler);
    monitor->sampler.data = monitor;
}

void monitor_stop(struct monitor *monitor)
{
    FOREACH_PROCESS(process, monitor->ledger)
        unfollow(process);
    uv_close((uv_handle_t *)&monitor->sampler, NULL);
    close(monitor->last_pid_file);
}

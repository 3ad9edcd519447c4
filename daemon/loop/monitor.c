#include "daemon/loop/monitor.h"

#include <unistd.h>

#include "common/sys/process_handle.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/caps.h"
#include "daemon/ledger/restore.h"
#include "daemon/log.h"
#include "daemon/memory.h"

constexpr uint64_t CHECK_PERIOD = SECOND;
/* How often the daemon looks at the processes whose end cannot wake it. */
constexpr uint64_t END_CHECK_PERIOD = 100 * MILLISECOND;
enum { REPORTS_PER_READ = 32, READS_PER_FIFO = 65536 / sizeof(struct report) / REPORTS_PER_READ };

struct watch {
    uv_poll_t end, reports;
    struct monitor *monitor;
    struct process *process;
    int process_handle;
    bool end_wakes; /* `end` is in use */
    unsigned open_polls;
};

static void on_closed(uv_handle_t *handle)
{
    struct watch *watch = handle->data;
    if (--watch->open_polls == 0)
        free(watch);
}

/* Returns the process's handle. */
static int unwatch(struct process *process)
{
    struct watch *watch = process->watch;
    if (watch->end_wakes)
        uv_close((uv_handle_t *)&watch->end, on_closed);
    uv_close((uv_handle_t *)&watch->reports, on_closed);
    process->watch = nullptr;
    return watch->process_handle;
}

static void remove_process(struct monitor *monitor, struct process *process, bool may_return)
{
    struct ledger *ledger = monitor->ledger;
    meter_sample(&process->meter);
    activity_granted(&process->activity, process->activity.threads, 0, clock_now());
    publish_departure(&monitor->publisher, process);
    if (may_return)
        publish_replaced(process);
    close(unwatch(process));
    ledger_extract(ledger, process);
    caps_forget_ended_jobs(ledger);
    store_remove(&ledger->store, &process->stored);
    process_free(process);
    if (!ledger->process_count) {
        uv_timer_stop(&monitor->timer);
        sampler_rest(&monitor->sampler, ledger);
    }
}

void monitor_remove(struct monitor *monitor, struct process *process)
{
    remove_process(monitor, process, false);
}

void monitor_dismiss(struct monitor *monitor, struct process *process)
{
    remove_process(monitor, process, true);
}

void monitor_detach(struct monitor *monitor, struct process *process)
{
    if (process->record.terms.kind == REQUEST_LIBRARY) {
        monitor_remove(monitor, process);
        return;
    }
    process->record.attached = false;
    process->activity.last_report = (struct report){};
    process_interpret(monitor->ledger, process);
    ledger_changed(monitor->ledger, CHANGE_MEMBERS);
}

/* Returns true only if the process is still in the ledger and may have more to read. */
static bool read_reports(struct monitor *monitor, struct process *process)
{
    struct report reports[REPORTS_PER_READ];
    ssize_t length = read(process->stored.reports, reports, sizeof reports);
    uint64_t now = clock_now();
    for (ssize_t i = 0; i < length / (ssize_t)sizeof *reports; i++) {
        if (reports[i].kind == REPORT_LEAVE) {
            monitor_detach(monitor, process);
            return false;
        }
        if (reports[i].kind == REPORT_LOADING)
            breakdown_report(&process->meter.breakdown, &reports[i].loading, now);
        if (reports[i].kind >= REPORT_DEMAND && reports[i].kind <= REPORT_FIXED &&
            activity_report(&process->activity, &reports[i], now))
            ledger_changed(monitor->ledger, reports[i].kind == REPORT_FIXED ? CHANGE_MEMBERS : CHANGE_LOAD);
    }
    return length == sizeof reports;
}

/* A loan may be waiting on a report, so each is acted on at once. Once a user's reports have taken their
 * share of the daemon's time, they wait for the next sample, which takes them all together. */
static void on_reports(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct watch *watch = handle->data;
    struct monitor *monitor = watch->monitor;
    struct allowance *allowance = &watch->process->user->reports;
    uint64_t start = clock_now();
    if (!allowance_covers(allowance, ALLOWANCE_BURST, start)) {
        uv_poll_stop(handle);
        return;
    }
    read_reports(monitor, watch->process);
    publish_all(&monitor->publisher);
    /* The CPU clock would cost a system call, and this one also runs while the daemon is stopped. */
    uint64_t cost = (clock_now() - start) * REPORTS_SHARE;
    allowance_charge(allowance, cost < ALLOWANCE_BURST ? cost : ALLOWANCE_BURST, start);
}

static void on_end(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct watch *watch = handle->data;
    monitor_remove(watch->monitor, watch->process);
}

static void watch_process(struct monitor *monitor, struct process *process, int process_handle)
{
    uv_loop_t *loop = monitor->timer.loop;
    struct watch *watch = process->watch = NEW(struct watch, 1);
    *watch = (struct watch){.monitor = monitor, .process = process, .process_handle = process_handle};
    watch->end_wakes = process_wakes_pollers(process_handle);
    watch->open_polls = 1 + watch->end_wakes;
    monitor->looks_for_ends |= !watch->end_wakes;
    if ((watch->end_wakes && uv_poll_init(loop, &watch->end, process_handle) < 0) ||
        uv_poll_init(loop, &watch->reports, process->stored.reports) < 0)
        abort(); /* only for want of memory */
    watch->end.data = watch->reports.data = watch;
    if (watch->end_wakes)
        uv_poll_start(&watch->end, UV_READABLE, on_end);
    uv_poll_start(&watch->reports, UV_READABLE, on_reports);
}

/* A folder that someone has deleted is made again. The next checks write each process's files into it. */
static void keep_folder(struct ledger *ledger)
{
    if (!store_is_lost(&ledger->store))
        return;
    int error = store_open(&ledger->store, ledger->store.path);
    if (error)
        log_line(LOG_ERR, "the state folder %s is gone and cannot be made again: %s; restart allotd",
                 ledger->store.path, error == -EWOULDBLOCK ? "another allotd has it" : strerror(-error));
    else
        log_line(LOG_WARNING, "the state folder %s was deleted; making it again", ledger->store.path);
    caps_save(ledger);
}

static int create_files(struct ledger *ledger, struct process *process, struct stored *stored)
{
    int error = store_create(&ledger->store, stored);
    if (!error && (error = store_write_request(&ledger->store, stored, &process->record, &process->request)))
        store_remove(&ledger->store, stored);
    return error;
}

/* Whoever holds the page of a file that is gone is told to join again, and then gets the new one. */
static void keep_files(struct monitor *monitor, struct process *process)
{
    struct ledger *ledger = monitor->ledger;
    struct stored fresh;
    enum damage damage = store_check(&ledger->store, &process->stored, &process->record);
    if (damage == INTACT || (damage == GONE && create_files(ledger, process, &fresh) < 0))
        return;
    log_line(LOG_WARNING, "the stored state of process %d was %s; writing it again", process->pid,
             damage == GONE ? "deleted" : "cut short");
    if (damage == GONE) {
        caps_save(ledger); /* whatever took these files may have taken that one */
        int process_handle = unwatch(process);
        publish_replaced(process);
        store_remove(&ledger->store, &process->stored);
        process->stored = fresh;
        watch_process(monitor, process, process_handle);
    } else {
        store_write_request(&ledger->store, &process->stored, &process->record, &process->request);
    }
    stored_finish_join(&process->stored);
    ledger_changed(ledger, CHANGE_LOAD);
}

static void remove_if_ended(struct monitor *monitor, struct process *process)
{
    if (process && process_has_ended(process->watch->process_handle))
        monitor_remove(monitor, process);
}

/* Removes the processes that have ended and whose pids have gone to this one or its ancestors. */
static void forget_namesakes(struct monitor *monitor, pid_t pid)
{
    struct process_stat stat;
    for (unsigned depth = 0; pid > 0 && depth < MAX_ANCESTORS; depth++, pid = stat.parent) {
        remove_if_ended(monitor, ledger_find(monitor->ledger, pid));
        /* An end that wakes the daemon is not left unnoticed for long enough to be worth the walk. */
        if (!monitor->looks_for_ends || process_read_stat(pid, &stat) < 0)
            break;
    }
}

static void look_for_ends(struct monitor *monitor, uint64_t now)
{
    if (!monitor->looks_for_ends || now - monitor->ends_checked_at < END_CHECK_PERIOD)
        return;
    monitor->ends_checked_at = now;
    for (struct process *process = ledger_first(monitor->ledger), *next; process; process = next) {
        next = ledger_next(process);
        remove_if_ended(monitor, process);
    }
}

void monitor_catch_up(struct monitor *monitor)
{
    monitor_follow_hotplug(monitor);
    for (struct process *process = ledger_first(monitor->ledger), *next; process; process = next) {
        next = ledger_next(process);
        if (process_has_ended(process->watch->process_handle))
            monitor_remove(monitor, process);
        else
            read_reports(monitor, process);
    }
    publish_all(&monitor->publisher);
}

struct process *monitor_find_current(struct monitor *monitor, pid_t pid)
{
    forget_namesakes(monitor, pid);
    struct process *process = ledger_find(monitor->ledger, pid);
    for (unsigned reads = 0; process && reads <= READS_PER_FIFO && read_reports(monitor, process); reads++)
        ;
    if ((process = ledger_find(monitor->ledger, pid))) {
        keep_folder(monitor->ledger);
        keep_files(monitor, process);
    }
    return process;
}

static void on_timer(uv_timer_t *timer)
{
    struct monitor *monitor = timer->data;
    struct ledger *ledger = monitor->ledger;
    uint64_t now = clock_now();
    look_for_ends(monitor, now);
    bool checks = now - monitor->checked_at >= CHECK_PERIOD || page_has_faulted();
    if (checks) {
        monitor->checked_at = now;
        monitor_follow_hotplug(monitor);
        keep_folder(ledger);
    }
    for (struct process *process = ledger_first(ledger), *next; process; process = next) {
        next = ledger_next(process);
        if (checks)
            keep_files(monitor, process);
        atomic_store_explicit(&page_of(process)->lease_ends, page_time(now) + LEASE_TIME,
                              memory_order_relaxed);
        if (!uv_is_active((uv_handle_t *)&process->watch->reports)) {
            uv_poll_start(&process->watch->reports, UV_READABLE, on_reports);
            read_reports(monitor, process);
        }
    }
    if (ledger->roster.expires_at && now >= ledger->roster.expires_at)
        ledger_changed(ledger, CHANGE_MEMBERS);
    if (ledger->process_count)
        sampler_run(&monitor->sampler, ledger, now);
    publish_all(&monitor->publisher);
}

static void follow(void *context, struct process *process, int process_handle)
{
    struct monitor *monitor = context;
    uint64_t now = clock_now();
    watch_process(monitor, process, process_handle);
    meter_start(&process->meter, process->pid, now);
    activity_start(&process->activity, now);
    if (!uv_is_active((uv_handle_t *)&monitor->timer)) {
        monitor->sampler.sampled_at = now;
        uv_timer_start(&monitor->timer, on_timer, SAMPLE_PERIOD / MILLISECOND, SAMPLE_PERIOD / MILLISECOND);
    }
}

int monitor_admit(struct monitor *monitor, struct process *process, int process_handle)
{
    keep_folder(monitor->ledger);
    int error = create_files(monitor->ledger, process, &process->stored);
    if (error) {
        log_line(LOG_ERR, "cannot store process %d in %s: %s", process->pid, monitor->ledger->store.path,
                 strerror(-error));
        return error;
    }
    ledger_insert(monitor->ledger, process);
    follow(monitor, process, process_handle);
    return 0;
}

void monitor_node_changed(struct monitor *monitor)
{
    FOREACH_PROCESS(process, monitor->ledger) {
        process_interpret(monitor->ledger, process);
        process_follow_limits(monitor->ledger, process);
    }
    ledger_changed(monitor->ledger, CHANGE_MEMBERS);
}

void monitor_follow_hotplug(struct monitor *monitor)
{
    if (machine_follow_hotplug(&monitor->ledger->machine))
        monitor_node_changed(monitor);
}

void monitor_restore(struct monitor *monitor)
{
    ledger_restore(monitor->ledger, follow, monitor);
    publish_all(&monitor->publisher);
}

void monitor_init(struct monitor *monitor, uv_loop_t *loop, struct ledger *ledger)
{
    monitor->ledger = monitor->publisher.ledger = ledger;
    page_read_clock_offset();
    sampler_init(&monitor->sampler, ledger);
    uv_timer_init(loop, &monitor->timer);
    monitor->timer.data = monitor;
}

void monitor_stop(struct monitor *monitor)
{
    FOREACH_PROCESS(process, monitor->ledger)
        close(unwatch(process));
    uv_close((uv_handle_t *)&monitor->timer, nullptr);
    sampler_close(&monitor->sampler);
}

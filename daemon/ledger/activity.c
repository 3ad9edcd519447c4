#include "daemon/ledger/activity.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"

#define SHED_TIME SECOND
#define STALL_TIME SECOND
/* A pool's cores go to pools the moment it is idle, but to other members only after this long. */
#define POOL_LINGER (250 * MILLISECOND)

static const struct report *last_report(const struct process *process)
{
    return &record_of(process)->last_report;
}

static unsigned pool_demand(const struct process *process)
{
    return last_report(process)->kind == REPORT_DEMAND && !process->activity.stalled
               ? last_report(process)->demand
               : 0;
}

static unsigned applied_by_hand(const struct process *process)
{
    return last_report(process)->kind == REPORT_APPLIED ? at_least_one(last_report(process)->applied) : 0;
}

static unsigned applied(const struct process *process)
{
    return pool_demand(process) ? last_report(process)->applied : applied_by_hand(process);
}

void activity_start(struct process *process, uint64_t now)
{
    struct activity *activity = &process->activity;
    meter_start(&activity->meter, process->pid, now);
    demand_start(&activity->demand, now);
    activity->accounted_at = activity->worked_at = activity->reported_at = now;
}

void activity_account(struct process *process, uint64_t now)
{
    struct activity *activity = &process->activity;
    uint64_t elapsed = now > activity->accounted_at ? now - activity->accounted_at : 0;
    activity->accounted_at += elapsed;
    activity->loan_seconds += (double)(process->loan * elapsed) / SECOND;
    activity->pool_time +=
        smaller(pool_demand(process), larger(process->threads, applied(process))) * elapsed;
    if (pool_demand(process))
        activity->active_at = now;
}

bool activity_report(struct process *process, const struct report *report, uint64_t now)
{
    struct activity *activity = &process->activity;
    struct report *last = &record_of(process)->last_report;
    /* In a process that resizes by hand and has a pool too, the measured demand covers both. */
    if (report->kind < last->kind)
        return false;
    activity->reported_at = now;
    if (report->kind == REPORT_DEMAND && last->kind == REPORT_DEMAND && report->demand == last->demand &&
        report->applied == last->applied)
        return false;
    activity_account(process, now);
    if (report->kind == REPORT_DEMAND && !last->kind)
        activity->demand.need = 0;
    struct report checked = {report->kind, smaller(report->demand, MAX_THREADS),
                             smaller(report->applied, MAX_THREADS)};
    if (report->kind == REPORT_FIXED) {
        memcpy(checked.reason, report->reason, REASON_SIZE - 1);
        text_copy_inert(checked.reason, REASON_SIZE, checked.reason);
    }
    if (checked.demand != last->demand) {
        activity->stalled = false;
        activity->worked_at = now;
    }
    *last = checked;
    activity->pool_lately |= pool_demand(process) > 0;
    if (applied(process) <= process->threads) {
        activity->unshed_since = 0;
        activity->barred = false;
    }
    return true;
}

/* A pool says when it works, so only what it does not explain is measured: serial phases, loaders. CPU clocks
 * advance in scheduler ticks, hence the allowance. */
static float load_beside_pool(float used, float pool)
{
    float rest = pool > 0 ? used - 1.15F * pool - 0.1F : used;
    return rest > 0 ? rest : 0;
}

void activity_sample(struct process *process, const struct grant *grant, uint64_t cpu, uint64_t now,
                     uint64_t elapsed)
{
    struct activity *activity = &process->activity;
    activity_account(process, now);
    float used = (float)cpu / (float)elapsed + activity->meter.unseen;
    /* Waiting time is as old as the last survey, so it counts only as far as the member still runs. */
    float waiting = activity->meter.waiting < 8 * used ? activity->meter.waiting : 8 * used;

    struct sample sample = {now, used + waiting, grant ? grant->home.count : 0, applied_by_hand(process)};
    sample.loan = grant ? excess(sample.applied, grant->budget) : 0;
    if (process->threads && sample.load >= 0.85F * (float)process->threads)
        activity->saturated_seconds += (double)elapsed / SECOND;
    if (last_report(process)->kind == REPORT_DEMAND) {
        sample.load = load_beside_pool(used, (float)activity->pool_time / (float)elapsed);
        sample.home = 0;
    }
    demand_observe(&activity->demand, &sample);
    activity->pool_time = 0;
    activity->pool_lately = activity->active_at && now - activity->active_at < POOL_LINGER;

    /* A pool whose work blocks has no use for its demand, and one that falls silent cannot take it back. */
    if (used >= IDLE_LOAD)
        activity->worked_at = now;
    activity->stalled =
        now - activity->worked_at > STALL_TIME ||
        (last_report(process)->kind == REPORT_DEMAND && now - activity->reported_at > STALL_TIME);
    if (applied(process) <= process->threads)
        activity->unshed_since = 0;
    else if (!activity->unshed_since)
        activity->unshed_since = now;
    activity->barred = activity->unshed_since && now - activity->unshed_since > SHED_TIME;
}

struct usage activity_usage(const struct seat *seat, const struct grant *grant)
{
    const struct process *process = seat->process;
    const struct activity *activity = &process->activity;
    unsigned measured =
        activity->demand.need == UINT_MAX ? larger(grant->home.count, 1) : activity->demand.need;
    /* While its launcher's tree is busy, a rank may be at work without having been found. */
    if (seat->reserved)
        return (struct usage){.need = measured && grant->home.count ? grant->budget : 0};

    struct usage usage = {.need = measured, .applied = activity->stalled ? 0 : applied(process)};
    if (last_report(process)->kind == REPORT_DEMAND) {
        usage.demand = pool_demand(process);
        usage.need = larger(smaller(usage.demand, grant->budget), smaller(measured, 1)) + excess(measured, 1);
        usage.lasting = activity->pool_lately ? grant->budget : 0;
    } else if (applied_by_hand(process)) {
        usage.demand = activity->demand.wanted;
        usage.slow = true;
        /* Its home is the first thing that it is lent, so setting that aside would only keep it out. */
        if (usage.demand > grant->budget && !activity->barred)
            usage.need = activity->demand.busy;
    }
    if (activity->barred)
        usage.demand = 0;
    return usage;
}

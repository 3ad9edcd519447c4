#include "daemon/policy/activity.h"

#include <limits.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"

constexpr uint64_t SHED_TIME = SECOND;
constexpr uint64_t STALL_TIME = SECOND;
/* Long enough that a job's pauses, such as for a checkpoint, do not resize its neighbours. */
constexpr uint64_t REST_TIME = 5 * SECOND;
constexpr float RESTING_LOAD = 0.25F;
/* A pool's cores go to pools the moment it is idle, but to other members only after this long. */
constexpr uint64_t POOL_LINGER = 250 * MILLISECOND;

static unsigned pool_demand(const struct activity *activity)
{
    return activity->last_report.kind == REPORT_DEMAND && !activity->stalled ? activity->last_report.demand
                                                                             : 0;
}

static unsigned applied_by_hand(const struct activity *activity)
{
    return activity->last_report.kind == REPORT_APPLIED ? at_least_one(activity->last_report.applied) : 0;
}

static unsigned applied(const struct activity *activity)
{
    return pool_demand(activity) ? activity->last_report.applied : applied_by_hand(activity);
}

void activity_start(struct activity *activity, uint64_t now)
{
    demand_start(&activity->demand, now);
    activity->accounted_at = activity->worked_at = activity->reported_at = activity->exerted_at = now;
}

/* Adds the time since the last call to the totals, before a report or a grant changes their rates. */
static void account(struct activity *activity, uint64_t now)
{
    uint64_t elapsed = now > activity->accounted_at ? now - activity->accounted_at : 0;
    activity->accounted_at += elapsed;
    activity->loan_seconds += (double)(activity->loan * elapsed) / SECOND;
    activity->pool_time +=
        smaller(pool_demand(activity), larger(activity->threads, applied(activity))) * elapsed;
    activity->borrowed |= activity->loan > 0;
    activity->applied_time += applied_by_hand(activity) * elapsed;
    if (pool_demand(activity))
        activity->active_at = now;
}

void activity_granted(struct activity *activity, unsigned threads, unsigned loan, uint64_t now)
{
    account(activity, now);
    activity->threads = threads;
    activity->loan = loan;
}

bool activity_report(struct activity *activity, const struct report *report, uint64_t now)
{
    struct report *last = &activity->last_report;
    /* In a process that resizes by hand and has a pool too, the measured demand covers both. */
    if (report->kind < last->kind)
        return false;
    activity->reported_at = now;
    if (report->kind == REPORT_DEMAND && last->kind == REPORT_DEMAND && report->demand == last->demand &&
        report->applied == last->applied)
        return false;
    account(activity, now);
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
    activity->pool_lately |= pool_demand(activity) > 0;
    if (applied(activity) <= activity->threads) {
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

void activity_sample(struct activity *activity, const struct grant *grant, const struct measurement *measured)
{
    uint64_t now = measured->now, elapsed = measured->elapsed;
    float used = measured->used;
    account(activity, now);
    /* Waiting time is as old as the last survey, so it counts only as far as the member still runs. */
    float waiting = measured->waiting < 8 * used ? measured->waiting : 8 * used;

    struct sample sample = {now, used + waiting, grant ? grant->home.count : 0};
    /* The load is an average over the sample, so the count that it is compared with has to be one too. */
    if (applied_by_hand(activity))
        sample.applied = at_least_one((activity->applied_time + elapsed * 3 / 4) / elapsed);
    sample.loan = grant ? excess(sample.applied, grant->budget) : 0;
    if (activity->threads && sample.load >= 0.85F * (float)activity->threads)
        activity->saturated_seconds += (double)elapsed / SECOND;
    if (activity->last_report.kind == REPORT_DEMAND) {
        sample.load = load_beside_pool(used, (float)activity->pool_time / (float)elapsed);
        sample.home = 0;
    }
    demand_observe(&activity->demand, &sample);
    /* A loan comes with cores of its own. */
    if (grant && !activity->borrowed && !sample.loan)
        spread_observe(&activity->spread, now, used, waiting, grant->cores.count);
    else
        activity->spread = (struct spread){};
    if (used + waiting >= RESTING_LOAD || pool_demand(activity))
        activity->exerted_at = now;
    activity->resting = now - activity->exerted_at > REST_TIME;
    activity->pool_time = activity->applied_time = 0;
    activity->borrowed = false;
    activity->pool_lately = activity->active_at && now - activity->active_at < POOL_LINGER;

    /* A pool whose work blocks has no use for its demand, and one that falls silent cannot take it back. */
    if (used >= IDLE_LOAD)
        activity->worked_at = now;
    activity->stalled =
        now - activity->worked_at > STALL_TIME ||
        (activity->last_report.kind == REPORT_DEMAND && now - activity->reported_at > STALL_TIME);
    if (applied(activity) <= activity->threads)
        activity->unshed_since = 0;
    else if (!activity->unshed_since)
        activity->unshed_since = now;
    activity->barred = activity->unshed_since && now - activity->unshed_since > SHED_TIME;
}

struct usage activity_usage(const struct activity *activity, const struct grant *grant, bool reserved)
{
    unsigned measured =
        activity->demand.need == UINT_MAX ? larger(grant->home.count, 1) : activity->demand.need;
    /* While its launcher's tree is busy, a rank may be at work without having been found. */
    if (reserved)
        return (struct usage){.need = measured && grant->home.count ? grant->budget : 0};

    struct usage usage = {.need = measured,
                          .spread = activity->spread.cores,
                          .applied = activity->stalled ? 0 : applied(activity)};
    if (activity->last_report.kind == REPORT_DEMAND) {
        usage.demand = pool_demand(activity);
        usage.need = larger(smaller(usage.demand, grant->budget), smaller(measured, 1)) + excess(measured, 1);
        usage.lasting = activity->pool_lately ? grant->budget : 0;
    } else if (applied_by_hand(activity) && !activity->no_loans) {
        usage.demand = activity->demand.wanted;
        usage.slow = true;
        /* Its home is the first thing that it is lent, so setting that aside would only keep it out. */
        if (usage.demand > grant->budget && !activity->barred)
            usage.need = activity->demand.busy;
    }
    if (activity->barred || activity->no_loans)
        usage.demand = 0;
    return usage;
}

bool usage_equal(const struct usage *a, const struct usage *b)
{
    return a->need == b->need && a->lasting == b->lasting && a->spread == b->spread &&
           a->demand == b->demand && a->applied == b->applied;
}

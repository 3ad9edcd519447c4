#include "daemon/node/breakdown.h"

#include "common/rules/formula.h"

/* A training loop waits in bursts, so figures are taken over at least this many seconds where there are any.
 */
constexpr double SHORTEST_SPAN = 2;
/* Less than this is not shown at all. */
constexpr double LEAST_SECONDS = 0.5;

void breakdown_add(struct breakdown *breakdown, const struct work *found)
{
    struct work *totals = &breakdown->now.work;
    totals->seconds += found->seconds;
    for (int i = 0; i < WORK_FIGURES; i++)
        totals->figures[i] += found->figures[i];
    totals->worker_starts += found->worker_starts;
    /* The member knows better, since it can tell the loader that it waits for from any others. */
    if (!totals->knows_data_wait)
        totals->workers = found->workers;
    if (totals->seconds - breakdown->earlier.work.seconds >= SHORTEST_SPAN) {
        breakdown->earliest = breakdown->earlier;
        breakdown->earlier = breakdown->now;
    }
}

void breakdown_report(struct breakdown *breakdown, const struct loading *loading, uint64_t now)
{
    struct work *totals = &breakdown->now.work;
    /* The first report is only a starting point: its total may be older than this daemon. */
    if (totals->knows_data_wait) {
        breakdown->now.reported_seconds += (double)(now - breakdown->reported_at) / SECOND;
        totals->figures[WORK_DATA_WAIT] += excess(loading->waited_ms, breakdown->reported_wait_ms) / 1000.0;
    }
    breakdown->reported_at = now;
    breakdown->reported_wait_ms = loading->waited_ms;
    totals->knows_data_wait = true;
    totals->workers = smaller(loading->workers, MAX_THREADS);
    totals->tuned = loading->tuned != 0;
}

struct work breakdown_recent(const struct breakdown *breakdown)
{
    const struct account *since = &breakdown->earliest;
    struct work work = breakdown->now.work;
    work.seconds -= since->work.seconds;
    if (work.seconds < LEAST_SECONDS)
        return (struct work){};
    for (int i = 0; i < WORK_FIGURES; i++)
        work.figures[i] -= since->work.figures[i];
    work.worker_starts -= since->work.worker_starts;

    /* Reports do not come when surveys do, so the wait for data has a span of its own. */
    double waited = work.figures[WORK_DATA_WAIT];
    double reported = breakdown->now.reported_seconds - since->reported_seconds;
    work = work_means(work);
    work.knows_data_wait = reported >= LEAST_SECONDS;
    work.figures[WORK_DATA_WAIT] = !work.knows_data_wait ? 0 : waited < reported ? waited / reported : 1;
    return work;
}

struct work breakdown_total(const struct breakdown *breakdown)
{
    /* As of the last survey, which the latest reports may be ahead of. */
    struct work work = breakdown->now.work;
    if (work.figures[WORK_DATA_WAIT] > work.seconds)
        work.figures[WORK_DATA_WAIT] = work.seconds;
    return work.seconds < LEAST_SECONDS ? (struct work){} : work;
}

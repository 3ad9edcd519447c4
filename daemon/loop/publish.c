#include "daemon/loop/publish.h"

#include "daemon/ledger/members.h"

enum { WAKE_UPS_PER_SECOND = 1000 };
constexpr uint64_t WAKE_UP_BURST = 128 * SECOND / WAKE_UPS_PER_SECOND;

bool process_binds(const struct ledger *ledger, const struct process *process)
{
    return process->member >= 0 && !process->record.terms.unbound &&
           !TAILQ_FIRST(&process->job->processes)->record.terms.unbound && !ledger->machine.topology_path;
}

static void announce(const struct publisher *publisher, struct process *process, enum member_event event)
{
    process->published.announced = event != MEMBER_LEFT;
    if (publisher->on_event)
        publisher->on_event(publisher->context, event, process);
}

static uint32_t flags_of(const struct ledger *ledger, const struct process *process)
{
    if (process->member < 0)
        return 0;
    bool lends = ledger->machine.node->lending && !ledger->roster.claims[process->member].running;
    return PAGE_COUNTED | (process_binds(ledger, process) ? PAGE_BINDS : 0) | (lends ? PAGE_LENDS : 0);
}

/* A launcher stays on all the CPUs that it is allowed. */
static void place(const struct ledger *ledger, const struct process *process, struct placement *placement)
{
    if (process->member >= 0) {
        policy_place(&ledger->roster.policy, process->member, placement);
        return;
    }
    const struct confinement *confinement = &process->confinement;
    placement->base = confinement->allowed_key ? confinement->allowed : ledger->machine.node->cpus;
    placement->cpus = placement->steady = placement->base;
}

/* Writes a process's page if it differs from its grant. */
static void publish(const struct publisher *publisher, struct process *process)
{
    const struct ledger *ledger = publisher->ledger;
    struct grant_page *page = page_of(process);
    struct grant grant =
        process->member >= 0 ? *grant_of(ledger, process) : job_smallest_grant(ledger, process->job);
    unsigned threads = grant.guaranteed + grant.lent.count;
    uint32_t flags = flags_of(ledger, process);
    struct placement placement;
    place(ledger, process, &placement);

    const struct placement *before = page_placement(page);
    uint64_t word = page_word(page);
    bool moved = page->flags != flags || !cpuset_equal(&placement.steady, &before->steady) ||
                 !cpuset_equal(&placement.base, &before->base);
    if (!moved && word_threads(word) == threads && word_guaranteed(word) == grant.guaranteed &&
        cpuset_equal(&placement.cpus, &before->cpus) && process->activity.threads == threads &&
        process->published.budget == grant.budget &&
        process->published.report_kind == process->activity.last_report.kind)
        return;

    uint64_t now = clock_now();
    /* A busy pool keeps reading this cache line, so a needless store to it delays the grant. */
    if (page->flags != flags)
        atomic_store_explicit(&page->flags, flags, memory_order_relaxed);
    if (page->lease_ends < page_time(now) + LEASE_TIME / 2)
        atomic_store_explicit(&page->lease_ends, page_time(now) + LEASE_TIME, memory_order_relaxed);
    page_publish(page, threads, grant.guaranteed, &placement);

    activity_granted(&process->activity, threads, grant.lent.count, now);
    process->published.budget = grant.budget;
    process->published.report_kind = process->activity.last_report.kind;
    process->job->moved |= moved;
    if (process->member >= 0)
        announce(publisher, process, process->published.announced ? MEMBER_CHANGED : MEMBER_JOINED);
    else if (process->published.announced)
        announce(publisher, process, MEMBER_LEFT);
}

static void count_arrivals(struct job *job)
{
    struct process *process;
    TAILQ_FOREACH(process, &job->processes, in_job)
        if (page_of(process)->job_arrivals != job->arrivals)
            atomic_store_explicit(&page_of(process)->job_arrivals, job->arrivals, memory_order_relaxed);
}

void publish_counts(const struct publisher *publisher, struct process *process)
{
    const struct roster *roster = &publisher->ledger->roster;
    ledger_update(publisher->ledger);
    for (unsigned i = 0; i < roster->count; i++) {
        const struct grant *grant = &roster->policy.grants[i];
        if (!roster->members[i].reserved &&
            roster->members[i].process->activity.threads != grant->guaranteed + grant->lent.count)
            publish(publisher, roster->members[i].process);
    }
    if (!process)
        return;
    publish(publisher, process);
    /* A newcomer moves itself as soon as it has its reply, and its helper must not take that for a slip. */
    count_arrivals(process->job);
}

/* A helper sleeps on the page of the process that it was started for, and once that has ended, on any other.
 */
static void wake_helpers(struct job *job)
{
    struct process *process;
    bool has_launch = TAILQ_FIRST(&job->processes)->record.terms.kind == REQUEST_RUN;
    count_arrivals(job);
    TAILQ_FOREACH(process, &job->processes, in_job)
        if (process->record.terms.kind == REQUEST_RUN || (!has_launch && process->request.job))
            page_announce_move(page_of(process));
    job->moved = false;
}

/* On a crowded node one arrival moves hundreds of jobs, and all their helpers at once would keep the daemon
 * from its CPU. Those past the limit are woken at a later sample, and each looks at its pages once a second
 * anyway. */
static void wake_helpers_in_turn(struct publisher *publisher)
{
    uint64_t now = clock_coarse();
    struct job *job;
    publisher->has_moves_waiting = false;
    TAILQ_FOREACH(job, &publisher->ledger->jobs, in_ledger) {
        if (!job->moved)
            continue;
        if ((publisher->has_moves_waiting = !allowance_covers(&publisher->wake_ups, WAKE_UP_BURST, now)))
            return;
        allowance_charge(&publisher->wake_ups, SECOND / WAKE_UPS_PER_SECOND, now);
        wake_helpers(job);
    }
}

void publish_all(struct publisher *publisher)
{
    struct ledger *ledger = publisher->ledger;
    ledger_update(ledger);
    if (ledger->unpublished) {
        publish_counts(publisher, nullptr);
        FOREACH_PROCESS(process, ledger) {
            publish(publisher, process);
            process_save(process);
        }
    }
    if (ledger->unpublished || publisher->has_moves_waiting)
        wake_helpers_in_turn(publisher);
    ledger->unpublished = false;
}

void publish_departure(const struct publisher *publisher, struct process *process)
{
    struct grant_page *page = page_of(process);
    if (process->published.announced)
        announce(publisher, process, MEMBER_LEFT);
    /* One that someone else took out of the ledger runs on, so it keeps its budget and loses its loan. */
    atomic_store_explicit(&page->lease_ends, 0, memory_order_relaxed);
    atomic_store_explicit(&page->flags, PAGE_ENDED, memory_order_relaxed);
    page_wake(page);
    page_announce_move(page);
}

void publish_replaced(struct process *process)
{
    struct grant_page *page = page_of(process);
    atomic_store_explicit(&page->lease_ends, 0, memory_order_relaxed);
    atomic_store_explicit(&page->flags, (page->flags & ~PAGE_ENDED) | PAGE_REPLACED, memory_order_relaxed);
}

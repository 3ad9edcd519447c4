#include "daemon/loop/publish.h"

#include "common/rules/formula.h"
#include "daemon/ledger/activity.h"
#include "daemon/ledger/seats.h"

enum { CROWD = 256 };

static uint64_t mix(uint64_t print, uint64_t value)
{
    print = (print ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return print ^ print >> 29;
}

static uint64_t mix_cores(uint64_t print, struct core_list list)
{
    for (unsigned i = 0; i < list.count; i++)
        print = mix(print, list.cores[i] + 1);
    return mix(print, list.count);
}

bool process_binds(const struct ledger *ledger, const struct process *process)
{
    return process->seat >= 0 && ledger->policy.grants[process->seat].home.count && !process->facts.unbound &&
           !ledger->machine.topology_path;
}

static void announce(struct ledger *ledger, struct process *process, enum member_event event)
{
    process->announced = event != MEMBER_LEFT;
    process_forget_view(process);
    if (ledger->on_event)
        ledger->on_event(ledger->context, event, process);
}

static uint32_t flags_of(const struct ledger *ledger, const struct process *process)
{
    if (process->seat < 0)
        return 0;
    bool lends = ledger->machine.node->lending && !ledger->claims[process->seat].running;
    return PAGE_COUNTED | (process_binds(ledger, process) ? PAGE_BINDS : 0) | (lends ? PAGE_LENDS : 0);
}

static void place(const struct ledger *ledger, const struct process *process, struct placement *placement)
{
    if (process->seat >= 0) {
        policy_place(&ledger->policy, process->seat, placement);
        return;
    }
    const struct confinement *confinement = &process->confinement;
    placement->base = confinement->allowed_key ? confinement->allowed : ledger->machine.node->cpus;
    placement->cpus = placement->steady = placement->base;
}

static void publish(struct ledger *ledger, struct process *process)
{
    struct record *record = record_of(process);
    struct grant launchers = {.guaranteed = at_least_one(record->running)};
    const struct grant *grant = process->seat >= 0 ? &ledger->policy.grants[process->seat] : &launchers;
    uint32_t flags = flags_of(ledger, process);
    uint64_t steady =
        mix_cores(mix(process->confinement.allowed_key, flags | grant->guaranteed << 8), grant->home);
    uint64_t whole = mix_cores(mix(steady, grant->budget | record->last_report.kind << 16), grant->lent);
    if (whole == process->grant_print && process->placement_epoch == ledger->placement_epoch)
        return;

    struct placement placement;
    place(ledger, process, &placement);
    const struct placement *published = page_placement(&record->page);
    bool displaced = process->placement_epoch != ledger->placement_epoch &&
                     (!cpuset_equal(&placement.steady, &published->steady) ||
                      !cpuset_equal(&placement.base, &published->base));
    process->placement_epoch = ledger->placement_epoch;
    if (whole == process->grant_print && !displaced)
        return;

    uint64_t now = clock_now();
    activity_account(process, now);
    process->budget = grant->budget;
    process->loan = grant->lent.count;
    process->threads = grant->guaranteed + process->loan;
    /* A busy pool keeps reading this cache line, so a needless store to it delays the grant. */
    if (record->page.flags != flags)
        atomic_store_explicit(&record->page.flags, flags, memory_order_relaxed);
    if (record->page.lease_ends < now + LEASE_TIME / 2)
        atomic_store_explicit(&record->page.lease_ends, now + LEASE_TIME, memory_order_relaxed);
    page_publish(&record->page, process->threads, grant->guaranteed, &placement);
    process->job->moved |= displaced || steady != process->steady_print;
    process->steady_print = steady;
    process->grant_print = whole;
    if (process->seat >= 0)
        announce(ledger, process, process->announced ? MEMBER_CHANGED : MEMBER_JOINED);
    else if (process->announced)
        announce(ledger, process, MEMBER_LEFT);
}

void publish_counts(struct ledger *ledger, struct process *process)
{
    if (!cpuset_equal(&ledger->published_free, &ledger->policy.free)) {
        ledger->published_free = ledger->policy.free;
        ledger->placement_epoch++;
    }
    for (unsigned i = 0; i < ledger->seat_count; i++) {
        const struct grant *grant = &ledger->policy.grants[i];
        if (!ledger->seats[i].reserved &&
            ledger->seats[i].process->threads != grant->guaranteed + grant->lent.count)
            publish(ledger, ledger->seats[i].process);
    }
    if (process)
        publish(ledger, process);
}

/* Helpers sleep on the page of the process that they were started for. */
static void wake_helpers(struct job *job)
{
    struct process *process;
    TAILQ_FOREACH(process, &job->processes, in_job) {
        memcpy(record_of(process)->claimed, job->claimed, sizeof job->claimed);
        if (process->facts.kind == KIND_RUN)
            page_announce_move(&record_of(process)->page);
    }
    job->moved = false;
}

void publish_all(struct ledger *ledger)
{
    seats_grant(ledger);
    if (!ledger->unpublished)
        return;
    publish_counts(ledger, NULL);
    FOREACH_PROCESS(process, ledger)
        publish(ledger, process);
    struct job *job;
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger)
        if (job->moved)
            wake_helpers(job);
    ledger->unpublished = false;
}

void publish_turn(struct ledger *ledger)
{
    if (ledger->seat_count <= CROWD) {
        publish_all(ledger);
    } else if (ledger->stale || ledger->load_changed) {
        seats_grant(ledger);
        publish_counts(ledger, NULL);
    }
}

void publish_departure(struct ledger *ledger, struct process *process)
{
    struct grant_page *page = &record_of(process)->page;
    if (process->announced)
        announce(ledger, process, MEMBER_LEFT);
    process->job->moved = true;
    /* One that someone else took out of the ledger runs on, so it keeps its budget and loses its loan. */
    atomic_store_explicit(&page->lease_ends, 0, memory_order_relaxed);
    atomic_store_explicit(&page->flags, PAGE_ENDED, memory_order_relaxed);
    page_wake(page);
    page_announce_move(page);
}

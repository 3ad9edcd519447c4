#include "daemon/ledger/seats.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/ledger/activity.h"
#include "daemon/ledger/scopes.h"
#include "daemon/memory.h"

bool launches_side_by_side(const struct process *process)
{
    const struct facts *facts = &process->facts;
    return facts->identity.ranks > 1 && facts->shares_devices && facts->shares_affinity;
}

struct declaration job_declaration(const struct job *job)
{
    struct declaration declared = {0};
    struct process *process;
    TAILQ_FOREACH(process, &job->processes, in_job) {
        const struct facts *facts = &process->facts;
        uint64_t ranks = facts->identity.ranks;
        if (facts->starts)
            ranks = launches_side_by_side(process) ? ranks * facts->starts : facts->starts;
        if (ranks > declared.ranks)
            declared = (struct declaration){ranks < MAX_RANKS ? ranks : MAX_RANKS, process};
    }
    return declared;
}

int declared_device(const struct declaration *declaration, unsigned slot)
{
    const struct facts *facts = &declaration->by->facts;
    if (!facts->starts && !facts->shares_devices)
        return UNKNOWN_DEVICE;
    return visible_device_of(&facts->visibility, (int)(facts->starts ? slot % facts->starts : slot));
}

int process_device(const struct process *process)
{
    const struct facts *facts = &process->facts;
    return visible_device_of(&facts->visibility,
                             facts->selected >= 0 ? facts->selected : facts->identity.rank);
}

static void add_caps(const struct ledger *ledger, const struct job *job, struct claim *claim)
{
    for (const struct cap *cap = ledger->caps; cap < ledger->caps + ledger->cap_count; cap++)
        if (cap->uid == job->uid && (!cap->job || cap->job == job->id) && claim->limit_count < MAX_LIMITS)
            claim->limits[claim->limit_count++] =
                (struct limit){text_hash(cap->job, &cap->uid, sizeof cap->uid), cap->threads,
                               cap->job ? LIMIT_JOB_CAP : LIMIT_USER_CAP};
}

static struct claim *add_seat(struct ledger *ledger, struct seat seat, bool with_affinity)
{
    if (ledger->seat_count == ledger->seat_capacity) {
        ledger->seat_capacity = ledger->seat_capacity * 2 + 16;
        ledger->seats = must(realloc(ledger->seats, ledger->seat_capacity * sizeof *ledger->seats));
        ledger->claims = must(realloc(ledger->claims, ledger->seat_capacity * sizeof *ledger->claims));
        ledger->usages = must(realloc(ledger->usages, ledger->seat_capacity * sizeof *ledger->usages));
    }
    const struct process *process = seat.process;
    const struct confinement *confinement = &process->confinement;
    const struct identity *identity = &process->facts.identity;
    const struct record *record = record_of(process);
    bool follows = record->attached && record->last_report.kind != REPORT_FIXED;
    unsigned fixed_at =
        record->last_report.kind == REPORT_FIXED ? record->last_report.applied : record->running;

    struct claim *claim = &ledger->claims[ledger->seat_count];
    seat.scoped = process_is_scoped(ledger->machine.node, process);
    ledger->seats[ledger->seat_count++] = seat;
    claim->uid = process->uid;
    claim->job = process->job->id;
    claim->scope = -1;
    claim->allowed_key = with_affinity ? confinement->allowed_key : 0;
    claim->allowed = claim->allowed_key ? &confinement->allowed : NULL;
    claim->ceiling = identity->ceiling;
    claim->pinned = identity->pin > 0;
    claim->running = claim->pinned ? identity->pin : follows ? 0 : fixed_at;
    claim->limit_count = 0;
    for (unsigned i = 0; i < confinement->limit_count; i++)
        if (with_affinity || confinement->limits[i].kind != LIMIT_AFFINITY)
            claim->limits[claim->limit_count++] = confinement->limits[i];
    add_caps(ledger, process->job, claim);
    return claim;
}

static void seat_process(struct ledger *ledger, struct process *process)
{
    int slot = record_of(process)->slot;
    process->seat = (int)ledger->seat_count;
    struct claim *claim = add_seat(ledger, (struct seat){process, process->facts.identity.rank}, true);
    claim->device = process_device(process);
    claim->order = (uint64_t)(slot >= 0 ? slot : MAX_RANKS) << 32 | process->pid;
    if (slot >= 0)
        process->job->claimed[slot / 64] |= UINT64_C(1) << slot % 64;
}

/* `allot run torchrun` inside another `allot run`: the inner one speaks for the ranks. */
static bool handed_to_inner_launcher(const struct ledger *ledger, const struct process *outer)
{
    if (outer->children)
        FOREACH_PROCESS(process, ledger)
            if (process->parent == outer && process->job != outer->job)
                return true;
    return false;
}

static void seat_job(struct ledger *ledger, struct job *job)
{
    struct process *process;
    job->first_seat = ledger->seat_count;
    TAILQ_FOREACH(process, &job->processes, in_job) {
        process->seat = -1;
        if (process_counted(process))
            seat_process(ledger, process);
    }
    unsigned present = ledger->seat_count - job->first_seat;
    struct declaration declared = job_declaration(job);
    /* A launcher whose ranks have all ended may start them again. */
    if (!present && declared.by && declared.by->facts.starts && !declared.by->children)
        memset(job->claimed, 0, sizeof job->claimed);
    if (!present && declared.by && handed_to_inner_launcher(ledger, declared.by))
        declared.ranks = 0;
    for (unsigned slot = 0; declared.by && slot < declared.ranks; slot++) {
        if (slot_claimed(job, slot))
            continue;
        const struct facts *facts = &declared.by->facts;
        struct claim *claim = add_seat(ledger, (struct seat){declared.by, (int)slot, true},
                                       facts->starts || facts->shares_affinity);
        claim->device = declared_device(&declared, slot);
        claim->order = (uint64_t)slot << 32;
    }
    job->seats = ledger->seat_count - job->first_seat;
    job->reserved = job->seats - present;
}

/* Seats are in the order of the jobs, and it is mostly the newest jobs that change. */
static void reseat(struct ledger *ledger)
{
    struct job *job, *first = NULL;
    TAILQ_FOREACH_REVERSE(job, &ledger->jobs, job_list, in_ledger)
    {
        if (job->first_seat < ledger->sound_seats)
            break;
        first = job;
    }
    ledger->seat_count = ledger->sound_seats;
    for (job = first; job; job = TAILQ_NEXT(job, in_ledger))
        seat_job(ledger, job);
    ledger->sound_seats = ledger->seat_count;
}

static void derive_usages(struct ledger *ledger)
{
    for (unsigned i = 0; i < ledger->seat_count; i++) {
        struct seat *seat = &ledger->seats[i];
        const struct grant *grant = &ledger->policy.grants[i];
        if (!ledger->load_changed && seat->budget == grant->budget && seat->home_cores == grant->home.count)
            continue;
        ledger->usages[i] = activity_usage(seat, grant);
        seat->budget = grant->budget;
        seat->home_cores = grant->home.count;
    }
}

void seats_grant(struct ledger *ledger)
{
    if (!ledger->stale && !ledger->load_changed)
        return;
    if (ledger->stale) {
        unsigned scope_count;
        reseat(ledger);
        struct scope *scopes = scopes_assign(ledger, &scope_count);
        policy_budget(&ledger->policy, ledger->machine.node, ledger->claims, ledger->seat_count, scopes,
                      scope_count);
        free(scopes);
    }
    derive_usages(ledger);
    policy_lend(&ledger->policy, &(struct load){ledger->usages, ledger->outside_cores, ledger->core_busy});
    ledger->stale = ledger->load_changed = false;
    ledger->unpublished = true;
}

#include "daemon/ledger/members.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/ledger/scopes.h"
#include "daemon/memory.h"

/* Ranks that have not started this long after their job's last arrival are given up on. */
constexpr uint64_t RESERVATION_TIME = 50 * SECOND;

/* The ranks that a job has said it will have on this node. Each has a slot, from 0 on. */
struct declaration {
    unsigned ranks;
    struct process *by; /* a launcher, or a rank whose variables say how many there are */
    bool lapsed;
};

static struct declaration read_declaration(struct roster *roster, const struct job *job, uint64_t now)
{
    struct declaration stated = {}, guessed = {};
    struct process *process;
    uint64_t last_arrival = 0;
    TAILQ_FOREACH(process, &job->processes, in_job) {
        const struct facts *facts = &process->facts;
        uint64_t ranks = facts->identity.ranks;
        if (facts->starts)
            ranks = identity_runs_side_by_side(&facts->identity) ? ranks * facts->starts : facts->starts;
        struct declaration *best = facts->starts && process->record.terms.guessed ? &guessed : &stated;
        if (ranks > best->ranks)
            *best = (struct declaration){ranks < MAX_RANKS ? ranks : MAX_RANKS, process};
        last_arrival = process->record.joined_at > last_arrival ? process->record.joined_at : last_arrival;
    }
    struct declaration declared = stated.ranks ? stated : guessed;
    uint64_t lapses_at = last_arrival + RESERVATION_TIME;
    declared.lapsed = now >= lapses_at;
    if (declared.ranks && !declared.lapsed && (!roster->expires_at || lapses_at < roster->expires_at))
        roster->expires_at = lapses_at;
    return declared;
}

static int declared_device(const struct declaration *declared, unsigned slot)
{
    const struct facts *facts = &declared->by->facts;
    if (!facts->starts && !facts->identity.shares_devices)
        return UNKNOWN_DEVICE;
    return visible_device_of(&facts->visibility, (int)(facts->starts ? slot % facts->starts : slot));
}

static bool slot_claimed(const struct job *job, unsigned slot)
{
    return job->claimed[slot / 64] >> slot % 64 & 1;
}

/* Its own rank's slot where that is free and was reserved on its device. Some launchers call every rank 0. */
static int choose_slot(const struct process *process, const struct declaration *declared)
{
    int rank = process->facts.identity.rank, device = process->facts.device, fallback = -1;
    /* A wrapper script hands its slot to the program that it runs. */
    const struct process *parent = process->parent;
    if (parent && parent->job == process->job && parent->member < 0 && parent->record.slot >= 0 &&
        parent->facts.identity.rank == rank)
        return parent->record.slot;
    for (unsigned i = 0; i < declared->ranks; i++) {
        unsigned slot = (i + (rank > 0 ? rank : 0)) % declared->ranks;
        if (slot_claimed(process->job, slot))
            continue;
        int expected = declared_device(declared, slot);
        if (expected == device || expected == UNKNOWN_DEVICE || device < 0)
            return (int)slot;
        fallback = fallback < 0 ? (int)slot : fallback;
    }
    return fallback;
}

static void add_caps(const struct ledger *ledger, const struct job *job, struct claim *claim)
{
    for (const struct cap *cap = ledger->caps; cap < ledger->caps + ledger->cap_count; cap++)
        if (cap->uid == job->uid && (!cap->job || cap->job == job->id) && claim->limit_count < MAX_LIMITS)
            claim->limits[claim->limit_count++] =
                (struct limit){text_hash(cap->job, &cap->uid, sizeof cap->uid), cap->threads,
                               cap->job ? LIMIT_JOB_CAP : LIMIT_USER_CAP};
}

static struct claim *add_member(struct ledger *ledger, struct member member, bool with_affinity)
{
    struct roster *roster = &ledger->roster;
    if (roster->count == roster->capacity) {
        roster->capacity = roster->capacity * 2 + 16;
        roster->members = must(realloc(roster->members, roster->capacity * sizeof *roster->members));
        roster->claims = must(realloc(roster->claims, roster->capacity * sizeof *roster->claims));
        roster->usages = must(realloc(roster->usages, roster->capacity * sizeof *roster->usages));
    }
    const struct process *process = member.process;
    const struct confinement *confinement = &process->confinement;
    const struct identity *identity = &process->facts.identity;
    const struct report *report = &process->activity.last_report;
    unsigned fixed_at = report->kind == REPORT_FIXED ? report->applied : process->record.running;

    struct claim *claim = &roster->claims[roster->count];
    roster->members[roster->count++] = member;
    *claim = (struct claim){
        .uid = process->uid,
        .job = process->job->id,
        .scope = -1,
        .allowed_key = with_affinity ? confinement->allowed_key : 0,
        .allowed = with_affinity && confinement->allowed_key ? &confinement->allowed : nullptr,
        .ceiling = identity->ceiling,
        .resting = !member.reserved && process->activity.resting,
        .pinned = identity->pin > 0,
        .running = identity->pin              ? identity->pin
                   : process_follows(process) ? 0
                                              : fixed_at,
    };
    for (unsigned i = 0; i < confinement->limit_count; i++)
        if (with_affinity || confinement->limits[i].kind != LIMIT_AFFINITY)
            claim->limits[claim->limit_count++] = confinement->limits[i];
    add_caps(ledger, process->job, claim);
    return claim;
}

static void add_process(struct ledger *ledger, struct process *process, const struct declaration *declared)
{
    if (process->record.slot < 0)
        process->record.slot = choose_slot(process, declared);
    int slot = process->record.slot;
    if (slot >= 0)
        process->job->claimed[slot / 64] |= UINT64_C(1) << slot % 64;
    process->member = (int)ledger->roster.count;
    struct claim *claim = add_member(ledger, (struct member){process, process->facts.identity.rank}, true);
    claim->device = process->facts.device;
    claim->order = (uint64_t)(slot >= 0 ? slot : MAX_RANKS) << 32 | process->pid;
}

static void add_reserved_ranks(struct ledger *ledger, const struct declaration *declared)
{
    const struct facts *facts = &declared->by->facts;
    struct user *user = declared->by->user;
    /* A join that asks for too many is refused, but reservations also grow as jobs change. */
    for (unsigned slot = 0;
         slot < declared->ranks && user->processes + user->reserved_ranks < ledger->members_per_user;
         slot++) {
        if (slot_claimed(declared->by->job, slot))
            continue;
        user->reserved_ranks++;
        struct claim *claim = add_member(ledger, (struct member){declared->by, (int)slot, true},
                                         facts->starts || facts->identity.shares_affinity);
        claim->device = declared_device(declared, slot);
        claim->order = (uint64_t)slot << 32;
    }
}

/* The tasks of a Slurm batch script's steps are its work, although they are not its descendants. */
static bool has_slurm_tasks(struct ledger *ledger, const struct process *script)
{
    const struct identity *own = &script->facts.identity;
    if (own->slurm_job < 0 || own->in_slurm_step || !script->record.terms.script)
        return false;
    FOREACH_PROCESS(process, ledger) {
        const struct identity *its = &process->facts.identity;
        if (its->in_slurm_step && its->slurm_job == own->slurm_job && process->uid == script->uid)
            return true;
    }
    return false;
}

static bool is_member(struct ledger *ledger, const struct process *process,
                      const struct declaration *declared)
{
    if (process->record.attached && !process->request.provisional)
        return true;
    /* A launcher whose ranks are never found stands for them itself. */
    return !process->has_descendants && !has_slurm_tasks(ledger, process) &&
           (!process->facts.starts || declared->lapsed);
}

static void add_job(struct ledger *ledger, struct job *job, uint64_t now)
{
    struct roster *roster = &ledger->roster;
    struct declaration declared = read_declaration(roster, job, now);
    struct process *process;
    bool started = false;
    TAILQ_FOREACH(process, &job->processes, in_job)
        started |= process->record.slot >= 0;
    /* A launcher whose ranks have all ended may start them again. */
    if (!started)
        memset(job->claimed, 0, sizeof job->claimed);

    job->first_member = roster->count;
    TAILQ_FOREACH(process, &job->processes, in_job)
        if (is_member(ledger, process, &declared))
            add_process(ledger, process, &declared);
    unsigned present = roster->count - job->first_member;
    /* Of an `allot run` inside another, the inner one speaks for the ranks. */
    if (declared.by && !declared.lapsed && (present || !declared.by->has_inner_job))
        add_reserved_ranks(ledger, &declared);
    job->members = roster->count - job->first_member;
    job->reserved = job->members - present;
}

static void link_families(struct ledger *ledger)
{
    FOREACH_PROCESS(process, ledger) {
        process->member = -1;
        process->user->reserved_ranks = 0;
        process->has_descendants = process->has_inner_job = false;
    }
    FOREACH_PROCESS(process, ledger) {
        if ((process->parent = ledger_find_parent(ledger, process))) {
            process->parent->has_descendants = true;
            process->parent->has_inner_job |= process->parent->job != process->job;
        }
    }
}

static void derive_budgets(struct ledger *ledger)
{
    struct roster *roster = &ledger->roster;
    uint64_t now = clock_now();
    struct job *job;
    roster->count = 0;
    roster->expires_at = 0;
    link_families(ledger);
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger)
        add_job(ledger, job, now);
    unsigned scope_count;
    struct scope *scopes = scopes_assign(ledger, &scope_count);
    policy_budget(&roster->policy, ledger->machine.node, roster->claims, roster->count, scopes, scope_count);
    free(scopes);
}

static void derive_loans(struct ledger *ledger)
{
    struct roster *roster = &ledger->roster;
    for (unsigned i = 0; i < roster->count; i++) {
        const struct member *member = &roster->members[i];
        roster->usages[i] =
            activity_usage(&member->process->activity, &roster->policy.grants[i], member->reserved);
    }
    policy_lend(&roster->policy,
                &(struct load){roster->usages, ledger->outside.cores, ledger->outside.core_busy});
}

void ledger_update(struct ledger *ledger)
{
    if (ledger->change == CHANGE_NONE)
        return;
    if (ledger->change == CHANGE_MEMBERS)
        derive_budgets(ledger);
    derive_loans(ledger);
    ledger->change = CHANGE_NONE;
    ledger->unpublished = true;
}

struct grant job_smallest_grant(const struct ledger *ledger, const struct job *job)
{
    const struct grant *grants = ledger->roster.policy.grants + job->first_member;
    unsigned none = job->members ? MAX_THREADS : at_least_one(TAILQ_FIRST(&job->processes)->record.running);
    struct grant smallest = {.available = none, .guaranteed = none};
    for (unsigned i = 0; i < job->members; i++) {
        smallest.available = smaller(smallest.available, grants[i].available);
        smallest.guaranteed = smaller(smallest.guaranteed, grants[i].guaranteed);
    }
    return smallest;
}

/* Drives the daemon's demand estimates and its policy with made-up members, in simulated time. It checks the
 * policy's invariants after every pass, and compares the work done with a static split and with the ideal.
 *
 * usage: simulate [BURSTS [SEED]]      BURSTS is how many each member runs, on average */
#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "daemon/policy/activity.h"
#include "tests/unit/invariants.h"
#include "tests/unit/made_up.h"

/* A report takes one step to reach the daemon, and a grant one to come back. */
constexpr uint64_t STEP = 50 * MICROSECOND;
constexpr uint64_t POOL_NOTICES_IDLE = 400 * MICROSECOND;
constexpr uint64_t OPERATION = 10 * MILLISECOND;

enum { MAX_MEMBERS = 64, PAUSE_PER_BURST = 3, MOST_BUDGETS_WANTED = 8, RANKS_PER_JOB = 2, USERS = 3 };

enum kind {
    POOL,    /* reports its demand */
    RESIZED, /* an unmodified program under --elastic: measured, and resized between its operations */
    FIXED,
};

static const struct workload {
    const char *name;
    uint64_t burst; /* the mean length */
    enum kind kinds[3];
    double target; /* as a part of the ideal */
} workloads[] = {
    {"pools, 10 ms bursts", 10 * MILLISECOND, {POOL, POOL, POOL}, 0.95},
    {"pools, 1 s bursts", SECOND, {POOL, POOL, POOL}, 0.95},
    {"--elastic, 1 s bursts", SECOND, {RESIZED, RESIZED, RESIZED}, 0.90},
    {"--elastic, 10 s bursts", 10 * SECOND, {RESIZED, RESIZED, RESIZED}, 0.95},
    {"mixed, 10 s bursts", 10 * SECOND, {POOL, RESIZED, FIXED}, 0.95},
};

static const struct setting {
    struct shape shape;
    unsigned members;
} settings[] = {{{2, 24, 2, 8}, 8}, {{4, 24, 2, 8}, 16}, {{8, 24, 2, 8}, 8}, {{8, 24, 2, 16}, 64}};

struct member {
    enum kind kind;
    bool bursting, spins; /* between bursts it spins on one thread, as a rank that waits for its GPU does */
    unsigned work;        /* the threads that it could keep busy now */
    unsigned applied;
    uint64_t sent_at;
    uint64_t seed, phase_ends, answer_due; /* the last is when it next acts on a change, or 0 */
    struct report sent;
    bool in_flight;
    double cpu, wait; /* nanoseconds since the last sample, and survey */
    float waiting;
    struct activity activity;
};

struct simulation {
    const struct workload *workload;
    const struct node *node;
    unsigned count;
    uint64_t now, sample_due, survey_due;
    struct member members[MAX_MEMBERS];
    struct claim claims[MAX_MEMBERS];
    struct usage usages[MAX_MEMBERS];
    struct policy policy;
    double done, static_done, ideal_done; /* core-nanoseconds */
};

static uint64_t exponential(uint64_t *seed, uint64_t mean)
{
    return STEP + (uint64_t)(-log(random_between(seed, 1, 1000000) / 1e6) * (double)mean);
}

static void start_phase(const struct simulation *simulation, struct member *member, unsigned budget)
{
    member->bursting = !member->bursting;
    member->work = member->spins;
    if (member->bursting)
        member->work = member->kind == FIXED
                           ? budget
                           : random_between(&member->seed, budget, MOST_BUDGETS_WANTED * budget);
    uint64_t mean = simulation->workload->burst * (member->bursting ? 1 : PAUSE_PER_BURST);
    member->phase_ends = simulation->now + exponential(&member->seed, mean);
}

static void send(struct member *member, struct report report, uint64_t now)
{
    if (report.kind == member->sent.kind && report.demand == member->sent.demand &&
        report.applied == member->sent.applied && !(report.demand && now - member->sent_at >= DEMAND_RENEWAL))
        return;
    member->in_flight = true;
    member->sent = report;
    member->sent_at = now;
}

/* Whether the member has now been behind for as long as it takes to act. */
static bool acts(struct member *member, bool behind, uint64_t now, uint64_t delay)
{
    member->answer_due = !behind ? 0 : member->answer_due ? member->answer_due : now + delay;
    return behind && now >= member->answer_due;
}

static void run_member(struct member *member, bool starts_phase, uint64_t now)
{
    unsigned granted = member->activity.threads;
    if (member->kind == POOL) {
        member->applied = granted;
        bool noticed_idle = acts(member, !member->bursting && member->sent.demand, now, POOL_NOTICES_IDLE);
        unsigned demand = member->bursting ? member->work : noticed_idle ? 0 : member->sent.demand;
        send(member, (struct report){REPORT_DEMAND, demand, demand ? granted : 1}, now);
    } else if (member->kind == RESIZED) {
        /* Between bursts it does not grow, and if it spins in native code it cannot shed either. */
        bool behind =
            member->bursting ? member->applied != granted : member->applied > granted && !member->spins;
        if (acts(member, behind, now, OPERATION) || starts_phase)
            member->applied = granted;
        send(member, (struct report){REPORT_APPLIED, .applied = member->applied}, now);
    }
}

static void measure(struct simulation *simulation)
{
    bool surveys = simulation->now >= simulation->survey_due;
    for (unsigned i = 0; i < simulation->count; i++) {
        struct member *member = &simulation->members[i];
        if (surveys) {
            member->waiting = (float)(member->wait / SECOND);
            member->wait = 0;
        }
        activity_sample(&member->activity, &simulation->policy.grants[i],
                        &(struct measurement){simulation->now, SAMPLE_PERIOD,
                                              (float)(member->cpu / SAMPLE_PERIOD), member->waiting});
        member->cpu = 0;
    }
    simulation->sample_due += SAMPLE_PERIOD;
    simulation->survey_due += surveys ? SECOND : 0;
}

static void require(const struct simulation *simulation, const char *broken)
{
    if (broken) {
        fprintf(stderr, "%s, %u members, at %.5f s: broken rule: %s\n", simulation->workload->name,
                simulation->count, (double)simulation->now / SECOND, broken);
        exit(EXIT_FAILURE);
    }
}

/* Returns whether a grant changed. */
static bool lend(struct simulation *simulation)
{
    struct policy *policy = &simulation->policy;
    struct load load = {simulation->usages};
    bool load_changed = false, changed = false;
    for (unsigned i = 0; i < simulation->count; i++) {
        struct usage usage = activity_usage(&simulation->members[i].activity, &policy->grants[i], false);
        const struct usage *last = &simulation->usages[i];
        load_changed |= usage.need != last->need || usage.lasting != last->lasting ||
                        usage.demand != last->demand || usage.applied != last->applied;
        simulation->usages[i] = usage;
    }
    if (!load_changed)
        return false;
    policy_lend(policy, &load);
    require(simulation, broken_budget_rule(policy));
    require(simulation, broken_lending_rule(policy, &load));
    require(simulation, broken_placement_rule(policy, &load));
    for (unsigned i = 0; i < simulation->count; i++) {
        struct activity *activity = &simulation->members[i].activity;
        const struct grant *grant = &policy->grants[i];
        changed |= activity->threads != grant->guaranteed + grant->lent.count;
        activity_granted(activity, grant->guaranteed + grant->lent.count, grant->lent.count, simulation->now);
    }
    return changed;
}

/* A core that two threads fight over counts as wasted, so lending too much is no way to score. */
static void work_until(struct simulation *simulation, uint64_t end)
{
    unsigned cores = simulation->node->core_count, running = 0, within_budgets = 0, wanted = 0;
    double elapsed = (double)(end - simulation->now);
    for (unsigned i = 0; i < simulation->count; i++) {
        const struct member *member = &simulation->members[i];
        running += smaller(member->work, member->applied);
        within_budgets += smaller(member->work, simulation->policy.grants[i].budget);
        wanted += member->work;
    }
    double on_cpu = running > cores ? (double)cores / running : 1;
    for (struct member *member = simulation->members; member < simulation->members + simulation->count;
         member++) {
        member->cpu += smaller(member->work, member->applied) * elapsed * on_cpu;
        member->wait += smaller(member->work, member->applied) * elapsed * (1 - on_cpu);
    }
    simulation->done += excess(smaller(running, cores), excess(running, cores)) * elapsed;
    simulation->static_done += within_budgets * elapsed;
    simulation->ideal_done += smaller(wanted, cores) * elapsed;
    simulation->now = end;
}

static uint64_t sooner(uint64_t a, uint64_t b)
{
    return b && b < a ? b : a;
}

/* Skips ahead over the time in which nothing happens. */
static void step(struct simulation *simulation)
{
    uint64_t now = simulation->now, next = UINT64_MAX;
    for (unsigned i = 0; i < simulation->count; i++) {
        struct member *member = &simulation->members[i];
        if (member->in_flight)
            activity_report(&member->activity, &member->sent, now);
        member->in_flight = false;
        bool starts_phase = now >= member->phase_ends;
        if (starts_phase)
            start_phase(simulation, member, simulation->policy.grants[i].budget);
        run_member(member, starts_phase, now);
        next = sooner(sooner(next, member->phase_ends), member->in_flight ? now + STEP : member->answer_due);
    }
    if (now >= simulation->sample_due)
        measure(simulation);
    next = lend(simulation) ? now : sooner(next, simulation->sample_due);
    work_until(simulation, next > now + STEP ? next : now + STEP);
}

static void start(struct simulation *simulation, uint64_t seed)
{
    simulation->now = simulation->sample_due = simulation->survey_due = SECOND;
    for (unsigned i = 0; i < simulation->count; i++)
        simulation->claims[i] = (struct claim){i / RANKS_PER_JOB % USERS, i / RANKS_PER_JOB, i,
                                               (int)(i % simulation->node->device_count), .scope = -1};
    policy_budget(&simulation->policy, simulation->node, simulation->claims, simulation->count, nullptr, 0);
    for (unsigned i = 0; i < simulation->count; i++) {
        struct member *member = &simulation->members[i];
        member->kind = simulation->workload->kinds[i % 3];
        member->spins = i % 2;
        member->seed = random_below(&seed, UINT_MAX);
        member->bursting = random_below(&seed, PAUSE_PER_BURST + 1); /* the first step turns this over */
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): policy_budget() has made the grants
        member->applied = member->activity.threads = simulation->policy.grants[i].budget;
        member->activity.accounted_at = member->activity.worked_at = simulation->now;
        demand_start(&member->activity.demand, simulation->now);
        simulation->claims[i].running = member->kind == FIXED ? member->applied : 0;
    }
}

/* Returns whether lending did more than the static split. */
static bool simulate(const struct workload *workload, const struct setting *setting, unsigned bursts,
                     uint64_t seed)
{
    struct simulation *simulation = NEW(struct simulation, 0);
    simulation->workload = workload;
    simulation->node = made_up_node(setting->shape);
    simulation->count = setting->members;
    start(simulation, seed);
    uint64_t began = simulation->now;
    while (simulation->now - began < bursts * workload->burst * (1 + PAUSE_PER_BURST))
        step(simulation);

    double percent = 100.0 / simulation->node->core_count / (double)(simulation->now - began);
    double of_ideal = simulation->done / simulation->ideal_done;
    printf("%-24s %4u %7u %6.1f%% %6.1f%% %6.1f%% %8.1f%%%s\n", workload->name, simulation->node->processors,
           simulation->count, simulation->static_done * percent, simulation->done * percent,
           simulation->ideal_done * percent, 100 * of_ideal,
           of_ideal < workload->target ? "  below target" : "");
    bool gained = simulation->done > simulation->static_done;
    policy_clear(&simulation->policy);
    free(simulation);
    return gained;
}

int main(int argc, char **argv)
{
    unsigned bursts = argc > 1 ? strtoul(argv[1], nullptr, 10) : 200;
    uint64_t seed = argc > 2 ? strtoull(argv[2], nullptr, 10) : 1;
    bool gained = true;
    puts("Simulated use of the cores.");
    printf("%-24s %4s %7s %7s %7s %7s %9s\n", "members", "CPUs", "count", "static", "allot", "ideal",
           "of ideal");
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++)
        for (size_t k = 0; k < sizeof settings / sizeof *settings; k++)
            gained &= simulate(&workloads[i], &settings[k], at_least_one(bursts), seed);
    if (!gained)
        fputs("lending did no better than a static split\n", stderr);
    return gained ? EXIT_SUCCESS : EXIT_FAILURE;
}

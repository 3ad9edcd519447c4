#include "daemon/policy/demand.h"

#include <limits.h>

#include "common/rules/formula.h"
#include "common/sys/cpuset.h"

constexpr uint64_t SHORTEST_HOLD = 80 * MILLISECOND;
constexpr uint64_t LONGEST_HOLD = 2560 * MILLISECOND;
constexpr uint64_t DIP = 200 * MILLISECOND;
constexpr uint64_t FIRST_BACKOFF = 250 * MILLISECOND;
constexpr uint64_t LONGEST_BACKOFF = 16 * SECOND;
/* A release that is undone this soon gained the borrower less than it cost the owner. */
constexpr uint64_t FLAP = 300 * MILLISECOND;

constexpr uint64_t SHORTEST_SPREAD = 400 * MILLISECOND;
constexpr uint64_t LONGEST_SPREAD = 12800 * MILLISECOND;
/* Waiting is measured about once a second at worst, so that is how late a member may be seen to miss its
 * cores. */
constexpr uint64_t SPREAD_FLAP = 2 * SECOND;

constexpr float NOISE = 0.25F;
constexpr float SATURATED = 0.75F;
constexpr float SLACK = 0.7F;
constexpr float RISE = 0.5F;

static unsigned threads_for(float load)
{
    return load < IDLE_LOAD ? 0 : at_least_one((unsigned)(load + 1 - NOISE));
}

static uint64_t doubled(uint64_t time, uint64_t most)
{
    return time * 2 < most ? time * 2 : most;
}

void demand_start(struct demand *demand, uint64_t now)
{
    *demand = (struct demand){.need = UINT_MAX,
                              .quiet_since = now,
                              .hold = SHORTEST_HOLD,
                              .backoff = FIRST_BACKOFF,
                              .loan_hold = SAMPLE_PERIOD};
}

/* Need rises at once and falls only after a quiet spell. It rises to the whole home, because an owner that
 * shares its cores with borrowers cannot show how much it wants. */
static void observe_need(struct demand *demand, const struct sample *sample)
{
    unsigned busy = threads_for(sample->load);
    unsigned own = larger(excess(busy, sample->loan), smaller(busy, sample->applied - sample->loan));
    if (demand->need == UINT_MAX)
        demand->need = larger(own, sample->home);
    if (own > demand->need) {
        bool flapped = sample->now - demand->released_at < FLAP;
        demand->hold = flapped ? doubled(demand->hold, LONGEST_HOLD) : SHORTEST_HOLD;
        demand->need = larger(own, sample->home);
    }
    /* The first quiet sample still covers the end of the work. */
    if (own >= demand->need || sample->now - demand->quiet_since > SAMPLE_PERIOD * 3 / 2)
        demand->quiet_peak = larger(demand->quiet_peak, own);
    demand->busy = larger(demand->busy, own);
    if (own < demand->need && sample->now - demand->quiet_since < demand->hold)
        return;
    demand->busy = demand->quiet_peak;
    if (demand->quiet_peak < demand->need) {
        demand->need = demand->quiet_peak;
        demand->released_at = sample->now;
    }
    demand->quiet_since = sample->now;
    demand->quiet_peak = 0;
}

static void ask_for_more(struct demand *demand, const struct sample *sample, unsigned threads)
{
    /* One that wants a loan back just after it gave it up has serial phases, and keeps it through longer
     * ones. */
    if (demand->shed_at && !demand->probe_after) {
        bool flapped = sample->now - demand->shed_at < FLAP;
        demand->loan_hold = flapped ? doubled(2 * demand->loan_hold, LONGEST_HOLD) : SAMPLE_PERIOD;
    }
    demand->shed_at = 0;
    demand->slack_since = sample->now;
    demand->wanted = larger(demand->wanted, threads);
}

static void ask_for_what_is_used(struct demand *demand, const struct sample *sample)
{
    bool borrowed = sample->loan && demand->wanted > sample->applied - sample->loan;
    demand->wanted = threads_for(sample->load);
    demand->slack_since = sample->now;
    demand->filled = 0;
    if (borrowed)
        demand->shed_at = sample->now;
    if (sample->loan && demand->wanted) {
        demand->plateau = demand->wanted;
        demand->probe_after = sample->now + demand->backoff;
        demand->backoff = doubled(demand->backoff, LONGEST_BACKOFF);
    }
}

/* Nothing shows whether a program could use more threads but trying. One that leaves them idle, such as a
 * rank spinning on its GPU, is offered them ever more rarely. */
static void observe_want(struct demand *demand, const struct sample *sample)
{
    float applied = (float)sample->applied;
    unsigned own = sample->applied - sample->loan;
    /* Work that begins late in a sample cannot fill it, so a rise from little counts as well, if the
     * last work filled its budget. */
    bool begins = demand->filled_budget && demand->wanted <= own && sample->now - demand->shed_at >= FLAP &&
                  demand->last_load < (float)own / 2 && sample->load > demand->last_load + RISE;
    demand->last_load = sample->load;
    demand->filled_budget = sample->load >= SATURATED * (float)own || (demand->filled_budget && !begins);
    if (sample->load >= SLACK * applied) {
        demand->slack_since = sample->now;
        demand->filled = sample->applied;
    }
    /* A dip in the use of a loan that it has filled is more likely a serial phase than the end of its work.
     */
    bool dips = demand->filled >= sample->applied && sample->load > (float)own;
    uint64_t hold = dips && demand->loan_hold < DIP ? DIP : demand->loan_hold;
    /* What a failed try showed holds only for that phase of the program. */
    if (sample->load < IDLE_LOAD || threads_for(sample->load) >= 2 * demand->plateau) {
        demand->backoff = FIRST_BACKOFF;
        demand->probe_after = 0;
    }
    if ((begins || sample->load >= SATURATED * applied) && sample->now >= demand->probe_after)
        ask_for_more(demand, sample, demand->wanted <= own ? 4 * own : 2 * sample->applied);
    else if (sample->now - demand->slack_since + SAMPLE_PERIOD / 2 >= hold)
        ask_for_what_is_used(demand, sample);
}

void demand_observe(struct demand *demand, const struct sample *sample)
{
    observe_need(demand, sample);
    if (sample->applied)
        observe_want(demand, sample);
}

/* Any thread waits a little now and then, so a little counts only if it lasts. */
static bool lacks_cpus(struct spread *spread, float used, float waiting)
{
    spread->usual_waiting += (waiting - spread->usual_waiting) / 8;
    float noise = 0.08F + 0.03F * used;
    return waiting > 5 * noise || (waiting > noise && spread->usual_waiting > noise);
}

/* A member wants a core for each thread that runs, since two on one core are slower, and twice as many while
 * threads wait. Nothing shows whether it can do with fewer but trying, which it does ever more rarely. */
void spread_observe(struct spread *spread, uint64_t now, float used, float waiting, unsigned own)
{
    /* CPU clocks advance in scheduler ticks, so a sample can be a tenth too high. */
    unsigned has = larger(spread->cores, own),
             running = used > 1.1F * (float)own + NOISE ? threads_for(used) : 0;
    unsigned wants =
        lacks_cpus(spread, used, waiting) ? larger(2 * has, threads_for(used + waiting)) : running;
    if (wants > has) {
        if (now - spread->drew_back_at < SPREAD_FLAP && spread->hold)
            spread->hold = doubled(spread->hold, LONGEST_SPREAD);
        else if (!spread->cores)
            spread->hold = SHORTEST_SPREAD;
        spread->cores = smaller(wants, MAX_CPUS);
        spread->drew_back_at = spread->peak = 0;
        spread->since = now;
        return;
    }
    spread->peak = larger(spread->peak, running);
    if (now - spread->since < spread->hold)
        return;
    if (spread->peak < spread->cores)
        spread->drew_back_at = now;
    spread->cores = spread->peak;
    spread->peak = 0;
    spread->since = now;
}

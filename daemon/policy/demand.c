#include "daemon/policy/demand.h"

#include <limits.h>
#include <stdbool.h>

#include "common/rules/formula.h"

#define SHORTEST_HOLD (100 * MILLISECOND)
#define LONGEST_HOLD (3200 * MILLISECOND)
#define FIRST_BACKOFF (250 * MILLISECOND)
#define LONGEST_BACKOFF (16 * SECOND)
/* A release that is undone this soon gained the borrower less than it cost the owner. */
#define FLAP (300 * MILLISECOND)

static const float NOISE = 0.25F, SATURATED = 0.75F, SLACK = 0.7F;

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
    *demand = (struct demand){
        .need = UINT_MAX, .quiet_since = now, .hold = SHORTEST_HOLD, .backoff = FIRST_BACKOFF};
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

/* Nothing shows whether a program could use more threads but trying. One that leaves them idle, such as a
 * rank spinning on its GPU, is offered them ever more rarely. */
static void observe_want(struct demand *demand, const struct sample *sample)
{
    float applied = (float)sample->applied;
    if (sample->load >= SLACK * applied)
        demand->slack_since = sample->now;
    /* What a failed try showed holds only for that phase of the program. */
    if (sample->load < IDLE_LOAD || threads_for(sample->load) >= 2 * demand->plateau) {
        demand->backoff = FIRST_BACKOFF;
        demand->probe_after = 0;
    }
    if (sample->load >= SATURATED * applied && sample->now >= demand->probe_after) {
        demand->wanted = larger(demand->wanted, sample->applied * 2);
    } else if (sample->now - demand->slack_since >= 2 * SHORTEST_HOLD) {
        demand->wanted = threads_for(sample->load);
        demand->slack_since = sample->now;
        if (sample->loan && demand->wanted) {
            demand->plateau = demand->wanted;
            demand->probe_after = sample->now + demand->backoff;
            demand->backoff = doubled(demand->backoff, LONGEST_BACKOFF);
        }
    }
}

void demand_observe(struct demand *demand, const struct sample *sample)
{
    observe_need(demand, sample);
    if (sample->applied)
        observe_want(demand, sample);
}

/* Side work may turn out to be what the job waits for, now or an hour later. So an order must never cost the
 * member CPU time as a whole, and must only change which of its work is done first:
 *
 * - It is given only while the member has its CPUs to itself, and is withdrawn if the member's use falls.
 *   Otherwise what side work cedes would go to strangers, or to nobody.
 * - Side work is held back only if it has a thread for every CPU. It can then catch up at full speed when the
 *   job waits for it. A few long threads could not.
 * - It lasts only while the loop is seen to issue or to load, and loaders cede only while they are ahead. */
#include "client/cli/run/precedence.h"

#include "common/rules/formula.h"
#include "common/sys/clock.h"

/* An order that ends sooner than this was a mistake, and the next waits ever longer. */
constexpr uint64_t PROBATION = 2 * SECOND;
constexpr uint64_t SHORTEST_BACK_OFF = SECOND;
constexpr uint64_t LONGEST_BACK_OFF = 64 * SECOND;
constexpr uint64_t SHORTEST_STALL = 500 * MILLISECOND;

bool precedence_is_called_for(float main_use, float main_wait)
{
    return main_wait >= 0.03F && main_wait >= 0.08F * main_use;
}

/* A main thread that spins until its children end looks like one that issues, but it takes no batches. */
static bool is_stepping(struct precedence *precedence, const struct stretch *stretch)
{
    uint64_t rest = stretch->ended_at - precedence->loaded_at;
    if (stretch->loader_use > 0.002F) {
        precedence->loading_gap = precedence->loaded_at ? rest : 0;
        precedence->loaded_at = stretch->ended_at;
        return true;
    }
    return !stretch->has_loaders || rest < SHORTEST_STALL || rest < 2 * precedence->loading_gap;
}

static bool is_nearly_always(unsigned glances, const struct stretch *stretch)
{
    return 10 * glances >= 9 * stretch->glances;
}

/* The CPUs that the loaders would use if the loop were not held up. */
static float loaders_need(const struct stretch *stretch)
{
    float scaled = stretch->loader_use / (stretch->main_use > 0.25F ? stretch->main_use : 0.25F);
    float most =
        (float)stretch->loaders > stretch->loader_use ? (float)stretch->loaders : stretch->loader_use;
    return scaled < most ? scaled : most;
}

static struct order draw_up(const struct stretch *stretch)
{
    unsigned cpus = stretch->cpus, own = at_least_one(stretch->own), rest = excess(cpus, own);
    bool loaders_are_ahead = is_nearly_always(stretch->launching, stretch);
    float need = loaders_need(stretch);
    struct order order = {};

    /* The threads of one process may spin on each other, so they always keep a CPU each. */
    if (stretch->side >= cpus && stretch->side_team <= at_least_one(rest)) {
        order.lowers_side = stretch->may_lower;
        if (!stretch->may_lower)
            order.side_cedes = smaller(own + (unsigned)(need + 0.3F), cpus - stretch->side_team);
        unsigned room = stretch->may_lower ? rest : excess(order.side_cedes, own);
        if (loaders_are_ahead && stretch->has_loaders && need < 0.9F * (float)room)
            order.loaders_cede = own;
        return order;
    }

    /* On many CPUs, the member's own threads can have theirs at next to no cost to the children. */
    unsigned children = stretch->loaders + stretch->side;
    bool is_cheap = 100 * rest * (children + own) >= 97 * cpus * children;
    if (loaders_are_ahead && children > rest && is_cheap && stretch->side_team <= rest)
        order.loaders_cede = order.side_cedes = own;
    return order;
}

static void end_order(struct precedence *precedence, uint64_t now, bool regretted)
{
    uint64_t longer = precedence->back_off ? 4 * precedence->back_off : SHORTEST_BACK_OFF;
    if (now - precedence->since >= PROBATION)
        precedence->back_off = 0;
    else if (regretted)
        precedence->back_off = longer < LONGEST_BACK_OFF ? longer : LONGEST_BACK_OFF;
    precedence->resume_at = now + (regretted ? precedence->back_off : 0);
    precedence->order = (struct order){};
    precedence->wants_glances = false;
}

void precedence_withdraw(struct precedence *precedence, uint64_t now)
{
    end_order(precedence, now, true);
}

void precedence_decide(struct precedence *precedence, const struct stretch *stretch)
{
    uint64_t now = stretch->ended_at;
    bool stepping = is_stepping(precedence, stretch);
    bool feeding = stepping && is_nearly_always(stretch->launching + stretch->loading, stretch);
    struct order order = draw_up(stretch);

    if (order_is_empty(&precedence->order)) {
        bool is_due = now >= precedence->resume_at && !order_is_empty(&order) &&
                      stretch->use >= 0.85F * (float)stretch->cpus &&
                      precedence_is_called_for(stretch->main_use, stretch->main_wait);
        precedence->wants_glances = is_due;
        if (is_due && feeding && stretch->glances) {
            precedence->order = order;
            precedence->since = now;
            precedence->use_before = stretch->use;
            precedence->doubts = 0;
        }
        return;
    }

    /* One stretch that is a little off may be noise. */
    precedence->doubts =
        !feeding || stretch->use < 0.96F * precedence->use_before ? precedence->doubts + 1 : 0;
    if (order_is_empty(&order))
        end_order(precedence, now, false);
    else if (!stepping || precedence->doubts > 1 || stretch->use < 0.8F * precedence->use_before)
        end_order(precedence, now, true);
    else
        precedence->order = order;
}

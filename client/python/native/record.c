#include "client/python/native/record.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "client/python/native/guests.h"
#include "client/python/native/variables.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/sys/clock.h"

/* A budget has to last this long to be a usual one, which those of jobs that start together do not. */
constexpr uint64_t USUAL_AFTER = SECOND;
/* A lower budget is a low moment for this long. After that, the neighbour is taken to stay. */
constexpr uint64_t LOW_MOMENT = 30 * SECOND;

/* The daemon takes ranks below 1024. This is a multiple of the usual numbers of devices on a node. */
enum { RANKS_WRAP_AT = 960 };

struct facts facts = {.rank = -1};

static allot_member *member; /* a forked child inherits it, but has not joined */
static bool joined;
static struct standing told;

static struct budgets {
    unsigned now, earlier;
    uint64_t since, earlier_until;
} budgets;

static int send_facts(void)
{
    bool picked = *facts.device || facts.rank >= 0;
    allot_request request = {
        .size = sizeof request,
        .name = *facts.name ? facts.name : nullptr,
        .threads = facts.pin,
        .device = *facts.device ? facts.device : nullptr,
        .note = *told.note ? told.note : nullptr,
        .flags = (picked || facts.declared ? 0 : ALLOT_PROVISIONAL) | (facts.borrows ? 0 : ALLOT_NO_LOANS) |
                 (facts.rank >= 0 ? ALLOT_HAS_RANK : 0),
        .rank = facts.rank >= 0 ? facts.rank % RANKS_WRAP_AT : 0,
    };
    if (member)
        return allot_update(member, &request);
    return allot_join(&request, &member);
}

static int tell_anew(void)
{
    int error = variables_present(facts.users_count, send_facts);
    joined |= !error;
    told.fixed = false;
    told.threads = 0;
    return error;
}

int record_tell(void)
{
    budgets = (struct budgets){};
    return tell_anew();
}

void record_leave(void)
{
    allot_leave(member);
    guests_leave();
    member = nullptr;
    joined = false;
    told = (struct standing){};
}

allot_member *record_member(void)
{
    return joined ? member : nullptr;
}

static void remember(unsigned budget)
{
    uint64_t now = clock_now();
    if (budget == budgets.now)
        return;
    bool was_usual = budgets.now && now - budgets.since >= USUAL_AFTER;
    if (was_usual && (budgets.now >= budgets.earlier || now - budgets.earlier_until > LOW_MOMENT)) {
        budgets.earlier = budgets.now;
        budgets.earlier_until = now;
    }
    budgets.now = budget;
    budgets.since = now;
}

bool record_is_pinned(void)
{
    return facts.pin || variables_number(PIN_VARIABLE);
}

struct aim record_aim(bool with_loan)
{
    /* Once it is fixed, the library gives that count for the budget. */
    struct aim aim = {.budget = told.fixed ? budgets.now : allot_budget(member)};
    bool pinned = record_is_pinned();
    bool is_rank = *facts.device || facts.rank >= 0 || facts.place == PLACE_OWN;
    if (allot_is_guest(member)) {
        guests_enter((pid_t)variables_number(PYTHON_PID_VARIABLE));
        /* Guests come and go, which a pinned count must not feel. */
        unsigned sharing = pinned ? 1 : guests_count(larger(aim.budget, 2));
        aim.threads = aim.budget = at_least_one(aim.budget / sharing);
        aim.lifts = facts.place != PLACE_NONE && sharing == 1 && !pinned;
    } else {
        guests_leave();
        variables_replace(PYTHON_PID_VARIABLE, getpid());
        aim.threads = with_loan && !told.fixed ? allot_threads(member) : aim.budget;
        /* A default of 1 only says that the launcher knew no better. A larger one says what it has set aside.
         */
        aim.lifts = pinned ? UINT_MAX : is_rank || facts.place == PLACE_INHERITED;
    }
    remember(aim.budget);
    return aim;
}

unsigned record_usual_budget(void)
{
    unsigned budget = record_aim(false).budget;
    return clock_now() - budgets.earlier_until <= LOW_MOMENT ? larger(budget, budgets.earlier) : budget;
}

void record_report(const struct standing *standing)
{
    if (!joined || allot_is_guest(member))
        return;
    if (strcmp(standing->note, told.note) != 0 || (told.fixed && !standing->fixed)) {
        memcpy(told.note, standing->note, sizeof told.note);
        tell_anew();
    }
    if (standing->threads == told.threads && standing->fixed == told.fixed)
        return;
    if (standing->fixed)
        allot_fix(member, standing->threads, standing->note);
    else
        allot_applied(member, standing->threads);
    told = *standing;
}

bool record_is_fixed(void)
{
    return told.fixed;
}

void record_in_forked_child(void)
{
    guests_leave();
    joined = false;
    told = (struct standing){};
    facts = (struct facts){.rank = -1, .users_count = facts.users_count, .borrows = facts.borrows};
}

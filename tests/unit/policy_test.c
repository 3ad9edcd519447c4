/* Properties of the policy over random nodes, members and loads. A failure names its seed. */
#include "common/rules/formula.h"
#include "tests/unit/invariants.h"
#include "tests/unit/made_up.h"
#include "tests/unit/unit.h"

enum { SEEDS = 2000, MAX_CLAIMS = 96, MASKS = 3, SCOPES = 2, FIRST_NEW_JOB = 10 };
enum feature {
    PLAIN = 0,
    CONFINED = 1,
    SCOPED = 2,
    OWN_COUNTS = 4,
    STUCK = 8,
    RESTING = 16,
    EVERYTHING = 31
};

static struct world {
    unsigned first_seed;
    uint64_t seed;
    struct node *node;
    struct cpuset masks[MASKS];
    struct scope scopes[SCOPES];
    struct claim claims[MAX_CLAIMS];
    struct usage usages[MAX_CLAIMS];
    struct load load;
    unsigned count;
} world;

static struct policy before, after;

#define REQUIRE(condition)                                                                                   \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            fail_msg("seed %u: %s", world.first_seed, #condition);                                           \
    } while (0)

static unsigned below(unsigned bound)
{
    return random_below(&world.seed, bound);
}

static int random_device(void)
{
    unsigned devices = world.node->device_count;
    return devices && below(6) ? (int)below(devices) : devices && below(2) ? UNKNOWN_DEVICE : NO_DEVICE;
}

static struct claim *add_claim(uid_t uid, uint64_t job, int device)
{
    world.claims[world.count] = (struct claim){uid, job, world.count, device, .scope = -1};
    return &world.claims[world.count++];
}

static struct cpuset random_cpus(void)
{
    struct cpuset cpus = {};
    unsigned processors = world.node->processors, first = below(processors);
    for (unsigned cpu = first, last = first + below(processors - first); cpu <= last; cpu++)
        cpuset_add(&cpus, cpu);
    return cpus;
}

static void add_job(uint64_t job, enum feature features)
{
    uid_t uid = below(3);
    unsigned mask = below(2 * MASKS), scope = below(3 * SCOPES), quota = below(8);
    bool rests = features & RESTING && !below(4);
    for (unsigned ranks = 1 + below(2) * below(6); ranks--;) {
        struct claim *claim = add_claim(uid, job, random_device());
        claim->resting = rests;
        if (features & SCOPED && scope < SCOPES) {
            claim->scope = (int)scope;
            confine_claim(claim, &world.scopes[scope].cpus, 10 + scope);
        } else if (features & CONFINED && mask < MASKS) {
            confine_claim(claim, &world.masks[mask], 1 + mask);
        }
        for (unsigned level = quota; features & CONFINED && level < 3; level++)
            claim->limits[claim->limit_count++] = (struct limit){20 + level, level * level * 7, LIMIT_QUOTA};
        if (features & OWN_COUNTS) {
            claim->ceiling = below(4) ? 0 : 1 + below(12);
            claim->running = below(4) ? 0 : 1 + below(40);
            claim->pinned = claim->running && below(2);
        }
    }
}

static void decide(struct policy *policy)
{
    policy_budget(policy, world.node, world.claims, world.count, world.scopes, SCOPES);
}

static void make_load(enum feature features)
{
    for (unsigned i = 0; i < world.count; i++) {
        unsigned guaranteed = before.grants[i].guaranteed,
                 demand = below(3) ? below(3) : below(4 * guaranteed + 40);
        struct usage *usage = &world.usages[i];
        *usage = (struct usage){.need = smaller(demand, guaranteed), .demand = demand};
        if (features & STUCK) {
            usage->need = below(4) ? usage->need : below(2 * guaranteed);
            usage->lasting = below(guaranteed + 1);
            usage->applied = below(4) ? 0 : below(3 * guaranteed);
            usage->slow = below(2);
            usage->spread = below(4) ? 0 : below(40);
        }
    }
    world.load = (struct load){world.usages, features & STUCK ? below(6) : 0};
}

/* Leaves its budgets and loans in `before`. False after the last seed. */
static bool make_world(unsigned seed, enum feature features)
{
    if (seed == SEEDS)
        return false;
    world = (struct world){seed, seed};
    struct shape shape = {1U << below(4)};
    shape.cores_each = 1 + below(32);
    shape.threads_each = 1U << below(3);
    shape.devices = below(5) ? 1 + below(16) : 0;
    world.node = made_up_node(shape);
    world.node->divisor_for_all = !below(4);
    world.node->divisor = world.node->divisor_for_all ? 1 + below(4) : DEFAULT_DIVISOR;
    for (unsigned i = 0; i < MASKS; i++)
        world.masks[i] = random_cpus();
    for (struct scope *scope = world.scopes; scope < world.scopes + SCOPES; scope++) {
        scope->cpus = random_cpus();
        scope->processors = cpuset_count(&scope->cpus);
        for (unsigned device = 0; device < shape.devices; device++)
            scope->devices[device] = !below(3);
    }
    for (unsigned jobs = 1 + below(10); jobs--;)
        add_job(jobs, features);
    decide(&before);
    make_load(features);
    policy_lend(&before, &world.load);
    return true;
}

static bool same_cores(struct core_list a, struct core_list b)
{
    return a.count == b.count && (!a.count || memcmp(a.cores, b.cores, a.count * sizeof *a.cores) == 0);
}

static bool same_guarantee(const struct grant *a, const struct grant *b)
{
    return a->budget == b->budget && a->guaranteed == b->guaranteed && same_cores(a->cores, b->cores);
}

static bool overlap(struct core_list a, struct core_list b)
{
    for (unsigned i = 0; i < a.count; i++)
        for (unsigned k = 0; k < b.count; k++)
            if (a.cores[i] == b.cores[k])
                return true;
    return false;
}

static bool split_one_share(const struct claim *a, const struct claim *b)
{
    return a->device == b->device || (a->device < 0 && b->device < 0);
}

/* Users, times its user's jobs, times its job's members, among those that it splits a share with. */
static unsigned ways_split(const struct claim *claim)
{
    unsigned users = 0, jobs = 0, members = 0;
    for (const struct claim *other = world.claims; other < world.claims + world.count; other++) {
        if (!split_one_share(claim, other))
            continue;
        users |= 1U << other->uid;
        jobs |= (unsigned)(other->uid == claim->uid) << other->job;
        members += other->job == claim->job;
    }
    return __builtin_popcount(users) * __builtin_popcount(jobs) * members;
}

static unsigned unheld_devices(void)
{
    unsigned held = 0;
    for (unsigned i = 0; i < world.count; i++)
        held |= world.claims[i].device >= 0 ? 1U << world.claims[i].device : 0;
    return world.node->device_count - __builtin_popcount(held);
}

/* Whether, without confinement, the first split already gives everyone a core of its own. */
static bool is_roomy(void)
{
    const struct node *node = world.node;
    unsigned smallest_home = node->core_count / at_least_one(node->device_count);
    for (const struct claim *claim = world.claims; claim < world.claims + world.count; claim++) {
        unsigned homes = claim->device < 0 && node->device_count ? unheld_devices() : 1;
        if (ways_split(claim) > homes * smallest_home)
            return false;
    }
    return true;
}

static void every_invariant_holds(void **)
{
    for (unsigned seed = 0; make_world(seed, EVERYTHING); seed++) {
        world.node->lending = seed % 16;
        policy_lend(&before, &world.load);
        const char *broken[] = {broken_budget_rule(&before), broken_lending_rule(&before, &world.load),
                                broken_placement_rule(&before, &world.load)};
        for (size_t i = 0; i < COUNT(broken); i++)
            if (broken[i])
                fail_msg("seed %u: %s", seed, broken[i]);
    }
}

static void budgets_follow_the_formula(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        const struct node *node = world.node;
        unsigned parts = at_least_one(node->device_count) * node->divisor;
        for (unsigned i = 0; i < world.count; i++) {
            const struct claim *claim = &world.claims[i];
            unsigned shares = claim->device < 0 ? at_least_one(unheld_devices()) : 1;
            unsigned expected = node->processors * shares / (parts * ways_split(claim));
            if (claim->device == UNKNOWN_DEVICE)
                expected = smaller(expected, node->processors / parts);
            if (claim->device == NO_DEVICE && !node->divisor_for_all)
                expected = node->core_count * shares / (at_least_one(node->device_count) * ways_split(claim));
            const struct grant *grant = &before.grants[i];
            REQUIRE(grant->arithmetic.formula == at_least_one(expected));
            if (is_roomy())
                REQUIRE(grant->budget ==
                        smaller(at_least_one(expected), node_count_cpus(node, grant->cores, nullptr)));
        }
    }
}

static void devices_homes_partition_the_cores_evenly_and_locally(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        const struct node *node = world.node;
        unsigned devices = at_least_one(node->device_count), dealt = 0;
        if (node->core_count < devices)
            continue;
        for (unsigned device = 0; device < devices; device++) {
            struct core_list home = node->homes[device];
            dealt += home.count;
            REQUIRE(home.count - node->core_count / devices <= 1);
            for (unsigned other = 0; other < device; other++)
                REQUIRE(!overlap(home, node->homes[other]));
            for (unsigned k = 0; k < home.count && devices % node->domain_count == 0; k++)
                REQUIRE(node_distances(node, (int)device)[node->cores[home.cores[k]].domain] == 0);
        }
        REQUIRE(dealt == node->core_count);
    }
}

/* Whether every member may use as many cores as there are members. */
static bool cores_suffice(void)
{
    for (unsigned i = 0; i < world.count; i++) {
        unsigned cores = 0;
        for (unsigned core = 0; core < world.node->core_count; core++)
            cores += core_cpus_within(&world.node->cores[core], world.claims[i].allowed) > 0;
        if (cores < world.count)
            return false;
    }
    return true;
}

/* Makes everyone busy who does not rest, and wanting more. */
static void make_all_busy(void)
{
    decide(&before);
    for (unsigned i = 0; i < world.count; i++)
        world.usages[i] = before.grants[i].resting
                              ? (struct usage){}
                              : (struct usage){.need = MAX_THREADS, .spread = below(99), .demand = below(99)};
    policy_lend(&before, &world.load);
}

static bool runs_on_cores_of(unsigned index, unsigned owner)
{
    struct placement placement;
    struct cpuset owned = {};
    policy_place(&before, index, &placement);
    node_add_cpus(world.node, before.grants[owner].cores, world.claims[owner].allowed, &owned);
    return !before.grants[index].resting && !before.grants[owner].resting &&
           cpuset_intersects(&placement.cpus, &owned);
}

static void nobody_runs_on_a_busy_home_while_there_are_as_many_cores_as_members(void **)
{
    for (unsigned seed = 0; make_world(seed, EVERYTHING); seed++) {
        for (unsigned i = 0; i < world.count; i++)
            world.claims[i].uid = 0;
        make_all_busy();
        for (unsigned i = cores_suffice() ? world.count : 0; i--;)
            for (unsigned owner = 0; owner < world.count; owner++)
                REQUIRE(owner == i || !runs_on_cores_of(i, owner));
    }
}

/* Were such members given cores of other users, starting many would be a way to take those. */
static void members_that_outnumber_their_users_cores_crowd_only_each_other(void **)
{
    for (unsigned seed = 0; make_world(seed, EVERYTHING); seed++) {
        make_all_busy();
        for (unsigned i = cores_suffice() ? world.count : 0; i--;)
            for (unsigned owner = 0; owner < world.count; owner++)
                if (owner != i && runs_on_cores_of(i, owner))
                    REQUIRE(world.claims[i].uid == world.claims[owner].uid &&
                            smaller(before.grants[i].cores.count, before.grants[owner].cores.count) == 1);
    }
}

static struct claim *start_world(struct shape shape, int device)
{
    world = (struct world){.node = made_up_node(shape), .load = {world.usages}};
    return add_claim(0, 0, device);
}

static const char *cpus_of(unsigned index)
{
    static char text[CPUSET_TEXT_SIZE];
    struct placement placement;
    decide(&after);
    policy_lend(&after, &world.load);
    policy_place(&after, index, &placement);
    return cpuset_format(&placement.steady, text);
}

static void homes_keep_off_what_a_scheduler_has_given_away(void **)
{
    struct claim *scheduled = start_world((struct shape){2, 8, 1, 0}, NO_DEVICE);
    cpuset_parse(&world.scopes[0].cpus, "0-7");
    world.scopes[0].processors = 8;
    scheduled->scope = 0;
    confine_claim(scheduled, &world.scopes[0].cpus, 1);
    add_claim(1, 1, NO_DEVICE);
    add_claim(2, 2, NO_DEVICE);
    assert_string_equal(cpus_of(0), "0-7");
    assert_string_equal(cpus_of(1), "12-15");
    assert_string_equal(cpus_of(2), "8-11");
    assert_int_equal(after.grants[1].budget, 4);
}

static void jobs_that_rest_cost_a_job_without_a_device_nothing(void **)
{
    for (unsigned quota = 0; quota <= 8; quota += 8) {
        start_world((struct shape){2, 24, 2, 0}, NO_DEVICE);
        for (unsigned job = 1; job < 4; job++)
            add_claim(job % 2, job, NO_DEVICE)->resting = true;
        for (struct claim *claim = world.claims; quota && claim < world.claims + 4; claim++)
            claim->limits[claim->limit_count++] = (struct limit){1, quota, LIMIT_QUOTA};
        unsigned all = quota ? quota : 48;
        assert_string_equal(cpus_of(0), "0-95");
        assert_int_equal(after.grants[0].budget, all);
        assert_int_equal(after.grants[1].budget, all / 4);
        world.claims[1].resting = false;
        decide(&after);
        assert_int_equal(after.grants[0].budget, all / 2);
        /* A rank that waits for the others of its job keeps its part. */
        world.claims[2].job = 0;
        decide(&after);
        assert_int_equal(after.grants[0].budget, all / 4);
    }
}

static void a_users_count_stands_if_it_fits_the_home(void **)
{
    static const struct {
        int device;
        unsigned count, quota, budget, available;
    } cases[] = {
        {0, 4, 0, 4, 6},
        {0, 12, 0, 12, 6},
        {0, 13, 0, 6, 6},
        {0, 96, 0, 6, 6},
        {0, 12, 8, 8, 6},
        {UNKNOWN_DEVICE, 12, 0, 12, 6},
        {UNKNOWN_DEVICE, 13, 0, 6, 6},
        {NO_DEVICE, 96, 0, 96, 48},
        {NO_DEVICE, 97, 0, 48, 48},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct claim *claim = start_world((struct shape){2, 24, 2, 8}, cases[i].device);
        claim->ceiling = cases[i].count;
        claim->limits[0] = (struct limit){1, cases[i].quota, LIMIT_QUOTA};
        claim->limit_count = cases[i].quota > 0;
        decide(&after);
        assert_int_equal(after.grants[0].budget, cases[i].budget);
        assert_int_equal(after.grants[0].available, cases[i].available);
    }
}

static void a_member_stays_on_its_home_until_it_outgrows_it_and_then_spreads_nearest_first(void **)
{
    start_world((struct shape){2, 8, 1, 4}, 3);
    assert_string_equal(cpus_of(0), "12-15");
    world.usages[0] = (struct usage){.need = 4, .spread = 10};
    assert_string_equal(cpus_of(0), "0-1,8-15");
    /* The part of a busy home that its owner leaves unused comes last. */
    add_claim(1, 1, 2);
    world.usages[1].need = 1;
    assert_string_equal(cpus_of(0), "0-5,12-15");
    world.usages[0].spread = 99;
    assert_string_equal(cpus_of(0), "0-7,9-15");
    world.usages[1].need = 4;
    assert_string_equal(cpus_of(0), "0-7,12-15");
}

static void arrival_order_does_not_matter(void **)
{
    for (unsigned seed = 0; make_world(seed, EVERYTHING); seed++) {
        for (unsigned i = 1; i < world.count; i++) {
            unsigned other = below(i + 1);
            struct claim claim = world.claims[i];
            struct usage usage = world.usages[i];
            world.claims[i] = world.claims[other], world.claims[other] = claim;
            world.usages[i] = world.usages[other], world.usages[other] = usage;
        }
        decide(&after);
        policy_lend(&after, &world.load);
        for (unsigned i = 0; i < world.count; i++) {
            const struct grant *original = &before.grants[world.claims[i].order];
            REQUIRE(same_guarantee(original, &after.grants[i]));
            REQUIRE(same_cores(original->lent, after.grants[i].lent));
        }
    }
}

static void a_join_on_one_device_moves_nothing_on_another(void **)
{
    for (unsigned seed = 0; make_world(seed, OWN_COUNTS | RESTING); seed++) {
        int device = random_device();
        bool was_roomy = is_roomy();
        add_claim(below(4), FIRST_NEW_JOB, device);
        decide(&after);
        for (unsigned i = 0; i + 1 < world.count && was_roomy && is_roomy(); i++)
            if (world.claims[i].device >= 0 && world.claims[i].device != device)
                REQUIRE(same_guarantee(&before.grants[i], &after.grants[i]));
    }
}

static void a_user_cannot_dilute_another_by_joining_again(void **)
{
    for (unsigned seed = 0; make_world(seed, OWN_COUNTS); seed++) {
        unsigned count = is_roomy() ? world.count : 0;
        for (unsigned i = 0; i < count; i++)
            while (world.claims[i].uid == 0 && world.count < MAX_CLAIMS && below(8))
                add_claim(0, FIRST_NEW_JOB + below(20), world.claims[i].device);
        decide(&after);
        for (unsigned i = 0; i < count; i++) {
            if (world.claims[i].uid != 0) {
                REQUIRE(after.grants[i].budget == before.grants[i].budget);
                REQUIRE(after.grants[i].home.count == before.grants[i].home.count);
            }
        }
    }
}

static void nor_can_it_take_anothers_home_in_a_cpuset_that_they_share(void **)
{
    world = (struct world){.node = made_up_node((struct shape){2, 24, 2, 8})};
    cpuset_parse(&world.masks[0], "8-47,56-95");
    confine_claim(add_claim(1, 0, 0), &world.masks[0], 1);
    while (world.count < MAX_CLAIMS) {
        confine_claim(add_claim(2, world.count, 1), &world.masks[0], 1);
        decide(&after);
        assert_int_equal(after.grants[0].budget, 6);
        assert_in_range(after.grants[0].home.count, 20, 40);
        for (unsigned i = 1; i < world.count; i++)
            assert_false(overlap(after.grants[0].home, after.grants[i].home));
    }
}

static void fixed_and_pinned_counts_lower_nobodys_budget(void **)
{
    for (unsigned seed = 0; make_world(seed, CONFINED | SCOPED); seed++) {
        world.claims[0].running = 1 + below(500);
        world.claims[0].pinned = below(2);
        decide(&after);
        /* Where masks leave too few cores for all, any change decides anew who gets the odd one. */
        for (unsigned i = 1; i < world.count; i++)
            REQUIRE(after.grants[i].budget >= before.grants[i].budget || after.grants[i].arithmetic.room);
    }
}

static void no_load_changes_what_is_guaranteed(void **)
{
    for (unsigned seed = 0; make_world(seed, EVERYTHING); seed++) {
        decide(&after);
        for (unsigned i = 0; i < world.count; i++)
            REQUIRE(same_guarantee(&before.grants[i], &after.grants[i]));
    }
}

static unsigned threads_of(const struct grant *grant)
{
    return grant->guaranteed + grant->lent.count;
}

static bool wants_more(unsigned index)
{
    return threads_of(&before.grants[index]) < smaller(world.usages[index].demand, world.node->core_count);
}

/* Members beyond the cores of their homes take further cores, which these properties would have to model. */
static bool all_are_housed(void)
{
    for (unsigned i = 0; i < world.count; i++)
        if (!before.grants[i].cores.count)
            return false;
    return is_roomy();
}

static void no_core_idles_while_someone_could_use_it(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        bool needed[MAX_CPUS], unmet = false;
        unsigned busy = mark_needed_cores(&before, &world.load, needed);
        for (unsigned i = 0; i < world.count; i++) {
            busy += before.grants[i].lent.count;
            unmet |= wants_more(i);
        }
        REQUIRE(!unmet || !all_are_housed() || busy == world.node->core_count);
    }
}

/* A member's own home is its to use first, and is no part of what is shared out. */
static unsigned borrowed_from_others(unsigned index)
{
    const struct grant *grant = &before.grants[index];
    unsigned count = 0;
    for (unsigned k = 0; k < grant->lent.count; k++)
        count += !overlap((struct core_list){&grant->lent.cores[k], 1}, grant->cores);
    return count;
}

static void loans_are_fair_by_user_and_then_by_job(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        unsigned by_user[MAX_CLAIMS] = {}, by_job[MAX_CLAIMS] = {};
        for (unsigned i = 0; i < world.count; i++) {
            by_user[world.claims[i].uid] += borrowed_from_others(i);
            by_job[world.claims[i].job] += borrowed_from_others(i);
        }
        for (unsigned i = 0; i < world.count; i++) {
            const struct claim *wanting = &world.claims[i];
            for (const struct claim *other = world.claims;
                 wants_more(i) && other < world.claims + world.count; other++) {
                REQUIRE(by_user[other->uid] <= by_user[wanting->uid] + 1);
                REQUIRE(other->uid != wanting->uid || by_job[other->job] <= by_job[wanting->job] + 1);
            }
        }
    }
}

static void a_lone_borrower_gets_the_nearest_cores(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        const struct node *node = world.node;
        const struct grant *grant = &before.grants[0];
        for (unsigned i = 1; i < world.count; i++)
            world.usages[i].demand = 0;
        policy_lend(&before, &world.load);
        if (!all_are_housed())
            continue;
        bool taken[MAX_CPUS];
        mark_needed_cores(&before, &world.load, taken);
        const uint8_t *distance = node->domains[node->cores[grant->cores.cores[0]].domain].distance;
        unsigned farthest = 0;
        for (const uint16_t *core = grant->lent.cores; core && core < grant->lent.cores + grant->lent.count;
             core++) {
            taken[*core] = true;
            if (!overlap((struct core_list){core, 1}, grant->cores))
                farthest = larger(farthest, distance[node->cores[*core].domain]);
        }
        for (unsigned core = 0; core < node->core_count; core++)
            REQUIRE(taken[core] || distance[node->cores[core].domain] >= farthest);
    }
}

static void loans_stay_put_once_they_are_applied(void **)
{
    for (unsigned seed = 0; make_world(seed, CONFINED | SCOPED | OWN_COUNTS); seed++) {
        for (unsigned i = 0; i < world.count; i++)
            world.usages[i].applied = threads_of(&before.grants[i]);
        decide(&after);
        policy_lend(&after, &world.load);
        for (unsigned i = 0; i < world.count; i++)
            REQUIRE(same_cores(before.grants[i].lent, after.grants[i].lent));
    }
}

static void cores_that_a_borrower_has_not_shed_are_not_lent_again(void **)
{
    for (unsigned seed = 0; make_world(seed, PLAIN); seed++) {
        world.usages[0] = (struct usage){.need = before.grants[0].budget};
        world.usages[0].applied = before.grants[0].guaranteed + world.node->core_count;
        policy_lend(&before, &world.load);
        for (unsigned i = 0; i < world.count; i++)
            REQUIRE(borrowed_from_others(i) == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_invariant_holds),
        cmocka_unit_test(budgets_follow_the_formula),
        cmocka_unit_test(devices_homes_partition_the_cores_evenly_and_locally),
        cmocka_unit_test(nobody_runs_on_a_busy_home_while_there_are_as_many_cores_as_members),
        cmocka_unit_test(members_that_outnumber_their_users_cores_crowd_only_each_other),
        cmocka_unit_test(homes_keep_off_what_a_scheduler_has_given_away),
        cmocka_unit_test(jobs_that_rest_cost_a_job_without_a_device_nothing),
        cmocka_unit_test(a_users_count_stands_if_it_fits_the_home),
        cmocka_unit_test(a_member_stays_on_its_home_until_it_outgrows_it_and_then_spreads_nearest_first),
        cmocka_unit_test(arrival_order_does_not_matter),
        cmocka_unit_test(a_join_on_one_device_moves_nothing_on_another),
        cmocka_unit_test(a_user_cannot_dilute_another_by_joining_again),
        cmocka_unit_test(nor_can_it_take_anothers_home_in_a_cpuset_that_they_share),
        cmocka_unit_test(fixed_and_pinned_counts_lower_nobodys_budget),
        cmocka_unit_test(no_load_changes_what_is_guaranteed),
        cmocka_unit_test(no_core_idles_while_someone_could_use_it),
        cmocka_unit_test(loans_are_fair_by_user_and_then_by_job),
        cmocka_unit_test(a_lone_borrower_gets_the_nearest_cores),
        cmocka_unit_test(loans_stay_put_once_they_are_applied),
        cmocka_unit_test(cores_that_a_borrower_has_not_shed_are_not_lent_again),
    };
    int failed = cmocka_run_group_tests(tests, nullptr, nullptr);
    policy_clear(&before);
    policy_clear(&after);
    return failed;
}

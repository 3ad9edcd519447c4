/* Times a whole pass of the policy, budgets and loans, on a node of 384 CPUs and 8 devices.
 *
 * usage: policy-bench [--one]      --one prints only the microseconds for 1,000 unconfined members */
#include <limits.h>
#include <math.h>
#include <stdio.h>

#include "common/rules/formula.h"
#include "daemon/memory.h"
#include "tests/unit/made_up.h"

enum { ROUNDS = 101, SIZES = 5, FEWEST = 250, MOST = FEWEST << (SIZES - 1), TARGET_MEMBERS = 1000 };
enum { DEVICES = 8, RANKS_PER_JOB = 4, USERS = 16 };
enum crowd { UNCONFINED, ONE_CPUSET, MASK_AND_QUOTA_PER_JOB, CROWDS };

static const char *const crowd_names[] = {"unconfined", "one shared cpuset", "a mask and a quota per job"};

static struct claim claims[MOST];
static struct usage usages[MOST];
static struct cpuset masks[MOST / RANKS_PER_JOB];

static void confine(const struct node *node, struct claim *claim, unsigned mask, unsigned cpus)
{
    masks[mask] = (struct cpuset){};
    for (unsigned i = 0; i < cpus; i++)
        cpuset_add(&masks[mask], (mask + i) % node->processors);
    confine_claim(claim, &masks[mask], 1 + mask);
}

/* Few are busy, and those want more: with every core needed there would be no loans to work out. */
static void make_crowd(const struct node *node, enum crowd crowd, unsigned count)
{
    uint64_t seed = 1, job_id = 0;
    for (unsigned i = 0; i < count; i++) {
        unsigned ranks = crowd == UNCONFINED ? 1 : RANKS_PER_JOB, job = i / ranks;
        job_id = i % ranks ? job_id : random_below(&seed, UINT_MAX);
        struct claim *claim = &claims[i];
        *claim = (struct claim){job_id % USERS, job_id, i, (int)(i % DEVICES), .scope = -1};
        if (crowd != UNCONFINED)
            confine(node, claim, crowd == ONE_CPUSET ? 0 : job, crowd == ONE_CPUSET ? 320 : 32);
        if (crowd == MASK_AND_QUOTA_PER_JOB)
            claim->limits[claim->limit_count++] = (struct limit){MOST + job, 16, LIMIT_QUOTA};
        usages[i] =
            random_below(&seed, count) < 64 ? (struct usage){.need = 1, .demand = 8} : (struct usage){};
    }
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times)
{
    qsort(times, ROUNDS, sizeof *times, ascending);
    return times[ROUNDS / 2];
}

struct timings {
    double passes[ROUNDS], loans[ROUNDS]; /* microseconds */
};

static void time_pass(struct policy *policy, const struct node *node, unsigned count, struct timings *timings,
                      unsigned round)
{
    uint64_t start = clock_now();
    policy_budget(policy, node, claims, count, nullptr, 0);
    uint64_t budgeted = clock_now();
    policy_lend(policy, &(struct load){usages});
    uint64_t end = clock_now();
    timings->passes[round] = (double)(end - start) / MICROSECOND;
    timings->loans[round] = (double)(end - budgeted) / MICROSECOND;
}

/* The sizes take turns, so that a noisy moment falls on all of them. */
static void time_crowd(struct policy *policy, const struct node *node, enum crowd crowd)
{
    struct timings timings[SIZES];
    for (unsigned round = 0; round < ROUNDS; round++) {
        for (unsigned size = 0; size < SIZES; size++) {
            make_crowd(node, crowd, FEWEST << size);
            time_pass(policy, node, FEWEST << size, &timings[size], round);
        }
    }
    for (unsigned size = 0; size < SIZES; size++)
        printf("%-28s %7u %9.0f %9.0f%s\n", crowd_names[crowd], FEWEST << size, median(timings[size].passes),
               median(timings[size].loans),
               FEWEST << size == TARGET_MEMBERS ? "   target: a pass under 1000" : "");
    printf("%-28s grows %.1f times; target: n log n, %.1f times\n\n", "",
           median(timings[SIZES - 1].passes) / median(timings[0].passes),
           MOST * log(MOST) / (FEWEST * log(FEWEST)));
}

int main(int argc, char **argv)
{
    const struct node *node = made_up_node((struct shape){8, 24, 2, DEVICES});
    struct policy policy = {};
    if (argc > 1 && strcmp(argv[1], "--one") == 0) {
        struct timings timings;
        make_crowd(node, UNCONFINED, TARGET_MEMBERS);
        for (unsigned round = 0; round < ROUNDS; round++)
            time_pass(&policy, node, TARGET_MEMBERS, &timings, round);
        printf("%.1f\n", median(timings.passes));
    } else {
        printf("%-28s %7s %9s %9s\n", "median microseconds", "members", "pass", "loans");
        for (enum crowd crowd = 0; crowd < CROWDS; crowd++)
            time_crowd(&policy, node, crowd);
    }
    policy_clear(&policy);
    return EXIT_SUCCESS;
}

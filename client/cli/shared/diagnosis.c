/* A loop loses time in three ways that the host can see: it waits for data, its main thread waits for a CPU,
 * or it sleeps while its children work. The diagnosis takes them in that order, and asks what is behind the
 * first that is large enough to matter. */
#include "client/cli/shared/diagnosis.h"

#include <stdarg.h>
#include <stdio.h>

#include "client/cli/shared/output.h"
#include "common/rules/formula.h"

/* Parts of the time, or of what a thread asks for. */
constexpr double NOTABLE_DATA_WAIT = 0.1;
constexpr double NOTABLE_CPU_WAIT = 0.15;
constexpr double SATURATED = 0.75;
/* Batches do not all take equally long, so workers need some room. */
constexpr double HEADROOM = 1.25;

struct facts {
    const struct situation *situation;
    double main, threads, loaders, others, main_wait, loader_wait, data_wait;
    double use, idle; /* of its CPUs */
    unsigned workers;
    char symptom[80]; /* the start of the sentence */
};

[[gnu::format(printf, 3, 4)]] static struct diagnosis because(const struct facts *facts, const char *cause,
                                                              const char *format, ...)
{
    struct diagnosis diagnosis = {cause};
    int length = snprintf(diagnosis.text, SENTENCE_SIZE, "%s", facts->symptom);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(diagnosis.text + length, SENTENCE_SIZE - length, format, arguments);
    va_end(arguments);
    return diagnosis;
}

[[gnu::format(printf, 2, 3)]] static struct diagnosis advise(struct diagnosis diagnosis, const char *format,
                                                             ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(diagnosis.advice, SENTENCE_SIZE, format, arguments);
    va_end(arguments);
    return diagnosis;
}

static unsigned rounded_up(double value)
{
    return (unsigned)(value + 0.999);
}

/* The workers that would keep up with the loop, if each went on as fast as now. */
static unsigned workers_needed(const struct facts *facts)
{
    double wait = facts->data_wait < 0.95 ? facts->data_wait : 0.95;
    double busy = facts->workers ? facts->workers : wait;
    return larger(rounded_up(HEADROOM * busy / (1 - wait)), larger(facts->workers + 1, 2));
}

/* For a member whose threads wait for CPUs: who has them? */
static struct diagnosis blame_crowd(const struct facts *facts, bool waits_for_data)
{
    unsigned cpus = facts->situation->cpus;
    double quota = facts->situation->quota;
    if (quota > 0 && quota < cpus && facts->use >= 0.8 * quota)
        return advise(because(facts, "quota", "it has used up its cgroup's quota of %g CPUs.", quota),
                      "Raise the CPU limit of its container or service.");
    if (facts->use < 0.8 * cpus)
        return advise(because(facts, "neighbours",
                              "it gets the use of only %.1f of its %u CPU%s, although it asks for more.",
                              facts->use, cpus, plural(cpus)),
                      "Stop or move what else runs on those CPUs, or start that under allot too.");
    if (facts->others >= 0.25 * facts->use)
        return advise(because(facts, "side_work",
                              "children other than its loaders take %.1f of its %u CPU%s.", facts->others,
                              cpus, plural(cpus)),
                      "Run fewer of those children at a time, or start them under nice.");
    if (facts->threads > facts->loaders)
        return advise(because(facts, "own_threads", "its own other threads take %.1f of its %u CPU%s.",
                              facts->threads, cpus, plural(cpus)),
                      "Run fewer threads: it has a grant of %u.", facts->situation->threads);
    if (!waits_for_data)
        return advise(because(facts, "many_workers", "its %u loader worker%s take%s %.1f of its %u CPU%s.",
                              facts->workers, plural(facts->workers), facts->workers == 1 ? "s" : "",
                              facts->loaders, cpus, plural(cpus)),
                      "Try fewer workers: they are ahead of the loop.");
    return advise(
        because(facts, "heavy_loading", "loading needs more than its %u CPU%s can do.", cpus, plural(cpus)),
        "Make each sample cheaper to load, or give the job more CPUs. More workers would not help.");
}

static struct diagnosis advise_workers(const struct facts *facts, struct diagnosis diagnosis, unsigned count)
{
    if (facts->situation->work.tuned)
        return advise(diagnosis,
                      "allot chooses its number of workers. If that stays at %u, give the job more "
                      "memory or a larger /dev/shm.",
                      facts->workers);
    return advise(diagnosis, "Try %u workers, or allot run --tune-loaders.", count);
}

static struct diagnosis blame_loading(const struct facts *facts)
{
    const struct work *work = &facts->situation->work;
    unsigned workers = facts->workers;
    double running = workers ? facts->loaders : facts->main;
    double waiting = workers ? facts->loader_wait : facts->main_wait;
    /* Without workers, loading has only the time in which the loop waits for it. */
    double available = workers ? workers : facts->data_wait;
    bool saturated = running + waiting >= SATURATED * available;

    if (!saturated && workers && work->worker_starts >= 2 * workers &&
        work->worker_starts >= 0.4 * workers * work->seconds)
        return advise(because(facts, "short_epochs", "it has started %u loader workers in %.0f seconds.",
                              work->worker_starts, work->seconds),
                      "Keep the workers from one epoch to the next, with persistent_workers=True.");
    if (!saturated && waiting < NOTABLE_CPU_WAIT * available) {
        struct diagnosis found = because(
            facts, "slow_storage", "loading uses little CPU, so it is waiting for storage or the network.");
        return advise(found, "Move the data closer, or try %u workers so that more reads overlap.",
                      smaller(workers_needed(facts), 4 * larger(workers, 1)));
    }
    if (waiting > NOTABLE_CPU_WAIT * (running + waiting) || facts->idle < 0.2)
        return blame_crowd(facts, true);

    /* A loop that loads for itself frees its own CPU for a worker too. */
    unsigned count = smaller(workers_needed(facts), workers + rounded_up(facts->idle) + !workers);
    char idle[48];
    snprintf(idle, sizeof idle, "%.*f of its CPUs are idle", facts->idle < 3, facts->idle);
    if (!workers)
        return advise_workers(
            facts, because(facts, "no_workers", "it loads in the main thread while %s.", idle), count);
    return advise_workers(facts,
                          because(facts, "few_workers", "its %u loader worker%s saturated and %s.", workers,
                                  workers == 1 ? " is" : "s are", idle),
                          count);
}

static struct facts facts_of(const struct situation *situation)
{
    const double *figures = situation->work.figures;
    struct facts facts = {situation,
                          figures[WORK_MAIN],
                          figures[WORK_THREADS],
                          figures[WORK_LOADERS],
                          figures[WORK_OTHERS],
                          figures[WORK_MAIN_WAIT],
                          figures[WORK_LOADER_WAIT],
                          figures[WORK_DATA_WAIT],
                          .workers = situation->work.workers};
    facts.use = facts.main + facts.threads + facts.loaders + facts.others;
    bool has_quota = situation->quota > 0 && situation->quota < situation->cpus;
    facts.idle = (has_quota ? situation->quota : situation->cpus) - facts.use;
    return facts;
}

static struct diagnosis clear_cpus(const struct facts *facts)
{
    unsigned cpus = facts->situation->cpus;
    struct diagnosis diagnosis = {"none"};
    char data[48] = "";
    if (facts->situation->work.knows_data_wait)
        snprintf(data, sizeof data, " and for data %.0f%%", 100 * facts->data_wait);
    snprintf(diagnosis.text, SENTENCE_SIZE,
             "It is not short of CPU: it uses %.1f of its %u CPU%s, and waits for one %.0f%% of the time%s.",
             facts->use, cpus, plural(cpus), 100 * facts->main_wait, data);
    if (facts->main >= SATURATED)
        return advise(diagnosis, "More CPUs would not help. If its device is not fully busy, one thread's "
                                 "speed is the limit: issue fewer, larger kernels.");
    return advise(diagnosis, "More CPUs would not help. Its main thread sleeps for much of the time: look at "
                             "the device, the other ranks and I/O.");
}

struct diagnosis diagnose(const struct situation *situation)
{
    if (situation->work.seconds <= 0)
        return (struct diagnosis){"unknown", "It has not been measured for long enough.",
                                  "Ask again in a few seconds."};
    struct facts facts = facts_of(situation);
    double asleep = 1 - facts.main - facts.main_wait;
    const char *waits = "waits for data";
    /* A program without the hook reports nothing, but one that sleeps beside saturated workers tells enough.
     */
    if (!situation->work.knows_data_wait && facts.workers &&
        facts.loaders + facts.loader_wait >= SATURATED * facts.workers) {
        facts.data_wait = asleep;
        waits = "sleeps, most likely for data,";
    }

    if (facts.data_wait >= NOTABLE_DATA_WAIT && (!facts.workers || facts.data_wait >= facts.main_wait / 2)) {
        snprintf(facts.symptom, sizeof facts.symptom, "It %s %.0f%% of the time; ", waits,
                 100 * facts.data_wait);
        return blame_loading(&facts);
    }
    if (facts.main_wait >= NOTABLE_CPU_WAIT) {
        snprintf(facts.symptom, sizeof facts.symptom, "Its main thread waits for a CPU %.0f%% of the time; ",
                 100 * facts.main_wait);
        return blame_crowd(&facts, false);
    }
    if (asleep >= 0.25 && facts.others >= 0.5 * asleep && facts.others > facts.threads)
        return advise(because(&facts, "awaited_children",
                              "Its main thread sleeps %.0f%% of the time, while children other than its "
                              "loaders use %.1f CPUs.",
                              100 * asleep, facts.others),
                      "If the loop waits for those children, let them work beside it, or less often.");
    if (situation->threads > 1 && facts.main + facts.threads >= 0.85 * situation->threads)
        return advise(because(&facts, "computing", "It keeps all its %u threads busy.", situation->threads),
                      situation->borrows ? "It borrows idle cores already, so give the job more CPUs."
                                         : "Try allot run --elastic, which lets it borrow idle cores.");
    return clear_cpus(&facts);
}

/* The part of the time in which a rank is on its way to the next meeting with the others. */
static double occupied(const struct work *rank)
{
    const double *figures = rank->figures;
    double part = figures[WORK_MAIN] + figures[WORK_MAIN_WAIT] + figures[WORK_DATA_WAIT];
    /* A loop without workers runs while it waits for data, unless storage holds it up. */
    if (!rank->workers && figures[WORK_MAIN] > figures[WORK_DATA_WAIT])
        part -= figures[WORK_DATA_WAIT];
    return part < 1 ? part : 1;
}

static double held_up(const struct work *rank)
{
    return rank->figures[WORK_MAIN_WAIT] + rank->figures[WORK_DATA_WAIT];
}

/* The rank with the most of a measure, if that is `lead` above the mean of the others. */
static int find_leader(const struct work *ranks, size_t count, double (*measure)(const struct work *),
                       double lead)
{
    int leader = -1, measured = 0;
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (ranks[i].seconds <= 0)
            continue;
        measured++;
        sum += measure(&ranks[i]);
        if (leader < 0 || measure(&ranks[i]) > measure(&ranks[leader]))
            leader = (int)i;
    }
    if (measured < 2)
        return -1;
    double most = measure(&ranks[leader]);
    return most - (sum - most) / (measured - 1) >= lead ? leader : -1;
}

/* Ranks that wait by sleeping leave the slowest as the only busy one. Ranks that wait by spinning all look
 * busy, and then only the time that one loses tells them apart. */
size_t find_slowest(const struct work *ranks, size_t count, bool *stands_out)
{
    int slowest = find_leader(ranks, count, occupied, 0.15);
    slowest = slowest >= 0 ? slowest : find_leader(ranks, count, held_up, 0.1);
    *stands_out = slowest >= 0;
    slowest = slowest >= 0 ? slowest : find_leader(ranks, count, held_up, 0);
    return slowest >= 0 ? slowest : 0;
}

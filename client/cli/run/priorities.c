/* Watching has three costs. At rest it reads how long a busy member's main thread has waited. If that is
 * long, it surveys the member's processes. Only around an order does it also glance at the threads many times
 * a second. */
#include "client/cli/run/priorities.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "client/cli/run/job.h"
#include "client/cli/run/precedence.h"
#include "common/rules/formula.h"
#include "common/rules/roles.h"
#include "common/sys/text.h"

constexpr uint64_t STRETCH = 250 * MILLISECOND;
constexpr uint64_t IDLE_STRETCH = SECOND;
constexpr uint64_t GLANCE_PERIOD = 20 * MILLISECOND;
enum {
    SURVEY_DUTY = 200, /* surveys take at most one part in this many of a CPU */
    MAX_GLANCED = 128, /* loaders' threads */
    UNFED_GLANCES = 2, /* in a row end an order */
};

/* A survey of a member's processes. The times are totals in nanoseconds. */
struct census {
    uint64_t cpu, loader_cpu;
    struct pid_list launching, loading; /* threads */
    struct pid_list loaders, side;      /* processes whose priority the program has left alone */
};

struct priorities {
    struct precedence precedence;
    uint32_t target; /* the hash of the CPUs that all of this is about */
    unsigned first_cpu;
    struct cpuset loaders_cpus, side_cpus;

    struct stretch stretch; /* so far, only its glances */
    uint64_t began_at, ends_at, glance_at;
    struct thread_times main;
    struct census census; /* from the stretch's beginning, if `surveyed` */
    bool surveyed;
    unsigned unfed;
};

static bool is_listed(const struct pid_list *list, pid_t pid)
{
    for (unsigned i = 0; i < list->count; i++)
        if (list->pids[i] == pid)
            return true;
    return false;
}

static void census_clear(struct census *census)
{
    free(census->launching.pids);
    free(census->loading.pids);
    free(census->loaders.pids);
    free(census->side.pids);
}

void priorities_free(struct priorities *priorities)
{
    if (priorities)
        census_clear(&priorities->census);
    free(priorities);
}

struct yield priorities_yield(const struct priorities *priorities, uint32_t target, pid_t pid)
{
    if (!priorities || priorities->target != target || order_is_empty(&priorities->precedence.order))
        return (struct yield){};
    const struct order *order = &priorities->precedence.order;
    if (is_listed(&priorities->census.side, pid))
        return (struct yield){order->side_cedes ? &priorities->side_cpus : nullptr, order->lowers_side};
    bool cedes = order->loaders_cede && is_listed(&priorities->census.loaders, pid);
    return (struct yield){cedes ? &priorities->loaders_cpus : nullptr};
}

/* The kernel lets a thread out of SCHED_IDLE only for a caller that could give it its nice value anew. */
static bool may_lower(int nice)
{
    struct rlimit limit;
    int own = getpriority(PRIO_PROCESS, 0);
    if (getrlimit(RLIMIT_NICE, &limit) == 0 && limit.rlim_cur >= (rlim_t)(20 - nice))
        return true;
    return nice >= own && setpriority(PRIO_PROCESS, 0, own - 1) == 0 &&
           setpriority(PRIO_PROCESS, 0, own) == 0;
}

struct survey {
    struct census census;
    struct stretch *stretch;
    int nice; /* the main thread's */
    struct pid_list all_loaders;
};

static void survey_process(struct survey *survey, const struct tree_walk *walk, const struct mark *mark)
{
    struct process_stat stat;
    if (thread_read_stat(walk->pid, &stat) < 0)
        return;
    enum role parents = is_listed(&survey->all_loaders, walk->parent) ? ROLE_LOADER : ROLE_OTHER;
    enum role role = walk->parent ? role_of_child(stat.name, parents) : ROLE_MEMBER;
    uint64_t cpu = process_cpu_time(walk->pid) + stat.reaped_cpu;
    unsigned runnable = 0;
    bool is_as_inherited = true;
    for (unsigned i = 0; i < walk->threads.count; i++) {
        pid_t thread = walk->threads.pids[i];
        if (walk->threads.count > 1 && thread_read_stat(thread, &stat) < 0)
            continue;
        runnable += stat.state == 'R';
        is_as_inherited &= stat.nice == survey->nice &&
                           (stat.policy == SCHED_OTHER || (stat.policy == SCHED_IDLE && mark->lowered));
        /* PyTorch issues the backward pass from threads of its own, while the main thread sleeps. */
        if (role == ROLE_MEMBER && thread != walk->pid && text_starts_with(stat.name, "pt_autograd"))
            pid_list_add(&survey->census.launching, thread);
        if (role == ROLE_LOADER && survey->census.loading.count < MAX_GLANCED)
            pid_list_add(&survey->census.loading, thread);
    }

    struct stretch *stretch = survey->stretch;
    survey->census.cpu += cpu;
    if (role == ROLE_MEMBER) {
        stretch->own = runnable;
    } else if (role == ROLE_LOADER) {
        survey->census.loader_cpu += cpu;
        stretch->has_loaders = true;
        stretch->loaders += runnable;
        pid_list_add(&survey->all_loaders, walk->pid);
    } else if (is_as_inherited) {
        stretch->side += runnable;
        stretch->side_team = larger(stretch->side_team, runnable);
    }
    if (role != ROLE_MEMBER && is_as_inherited)
        pid_list_add(role == ROLE_LOADER ? &survey->census.loaders : &survey->census.side, walk->pid);
}

static struct census take_census(const struct job *job, pid_t member, int nice, struct stretch *stretch)
{
    struct survey survey = {.stretch = stretch, .nice = nice};
    pid_list_add(&survey.census.launching, member);
    for (struct tree_walk walk = tree_walk_start(member); tree_walk_next(&walk);) {
        struct mark mark;
        mark_read(walk.pid, &mark);
        if (job_is_foreign(job, &mark) || (walk.parent && job_find(job, walk.pid)))
            continue;
        tree_walk_enter(&walk);
        survey_process(&survey, &walk, &mark);
    }
    free(survey.all_loaders.pids);
    return survey.census;
}

static bool any_is_runnable(const struct pid_list *threads)
{
    struct process_stat stat;
    for (unsigned i = 0; i < threads->count; i++)
        if (thread_read_stat(threads->pids[i], &stat) == 0 && stat.state == 'R')
            return true;
    return false;
}

/* Returns whether it ended the order. */
static bool glance(struct priorities *priorities, uint64_t now)
{
    bool launching = any_is_runnable(&priorities->census.launching);
    bool loading = !launching && any_is_runnable(&priorities->census.loading);
    priorities->stretch.glances++;
    priorities->stretch.launching += launching;
    priorities->stretch.loading += loading;
    priorities->unfed = launching || loading ? 0 : priorities->unfed + 1;
    priorities->glance_at = now + GLANCE_PERIOD;
    if (priorities->unfed < UNFED_GLANCES || order_is_empty(&priorities->precedence.order))
        return false;
    precedence_withdraw(&priorities->precedence, now);
    return true;
}

/* All of `cpus` but `count`, which are taken from `first` onwards and then from the start. */
static struct cpuset without(const struct cpuset *cpus, unsigned first, unsigned count)
{
    struct cpuset rest = *cpus, ceded = {};
    for (int cpu = (int)first - 1; count; count--) {
        cpu = cpuset_next(cpus, cpu + 1);
        cpu = cpu >= 0 ? cpu : cpuset_next(cpus, 0);
        cpuset_add(&ceded, cpu);
    }
    cpuset_subtract(&rest, &ceded);
    return rest;
}

static float rate(uint64_t before, uint64_t now, uint64_t elapsed)
{
    return now > before ? (float)(now - before) / (float)elapsed : 0;
}

static bool same_pids(const struct pid_list *a, const struct pid_list *b)
{
    return a->count == b->count && (!a->count || memcmp(a->pids, b->pids, a->count * sizeof *a->pids) == 0);
}

/* Returns whether the binder has anything to do. */
static bool survey_member(const struct job *job, const struct tracked *tracked, struct stretch *stretch,
                          const struct cpuset *cpus, uint64_t elapsed)
{
    struct priorities *priorities = tracked->priorities;
    struct process_stat main = {};
    thread_read_stat(tracked->pid, &main);
    struct census before = priorities->census, after = take_census(job, tracked->pid, main.nice, stretch);
    struct order old = priorities->precedence.order, *new = &priorities->precedence.order;
    stretch->cpus = cpuset_count(cpus);
    stretch->may_lower = stretch->side && may_lower(main.nice);
    /* A first survey has no rates, and no glances either, so all that it can do is start those. */
    stretch->use = priorities->surveyed ? rate(before.cpu, after.cpu, elapsed) : (float)stretch->cpus;
    stretch->loader_use = priorities->surveyed ? rate(before.loader_cpu, after.loader_cpu, elapsed) : 0;
    precedence_decide(&priorities->precedence, stretch);

    /* The main thread is not moved, so the children make way where it is. */
    if (order_is_empty(&old))
        priorities->first_cpu = main.cpu;
    priorities->loaders_cpus = without(cpus, priorities->first_cpu, new->loaders_cede);
    priorities->side_cpus = without(cpus, priorities->first_cpu, new->side_cedes);
    bool changed = old.loaders_cede != new->loaders_cede || old.side_cedes != new->side_cedes ||
                   old.lowers_side != new->lowers_side;
    changed |= !order_is_empty(new) &&
               !(same_pids(&before.side, &after.side) && same_pids(&before.loaders, &after.loaders));
    priorities->census = after;
    census_clear(&before);
    return changed;
}

static bool end_stretch(const struct job *job, const struct tracked *tracked, uint64_t now)
{
    struct priorities *priorities = tracked->priorities;
    uint64_t cpu_before = clock_read(CLOCK_THREAD_CPUTIME_ID), elapsed = now - priorities->began_at;
    struct thread_times main = thread_read_times(tracked->pid, tracked->pid);
    struct stretch stretch = priorities->stretch;
    struct placement placement;
    stretch.ended_at = now;
    stretch.main_use = rate(priorities->main.run, main.run, elapsed);
    stretch.main_wait = rate(priorities->main.wait, main.wait, elapsed);
    bool surveys = (!order_is_empty(&priorities->precedence.order) ||
                    precedence_is_called_for(stretch.main_use, stretch.main_wait)) &&
                   page_read_placement(tracked->page, &placement) &&
                   mark_hash(&placement.steady) == priorities->target;
    bool changed = surveys && survey_member(job, tracked, &stretch, &placement.steady, elapsed);
    priorities->precedence.wants_glances &= surveys || !order_is_empty(&priorities->precedence.order);

    uint64_t length = surveys || stretch.main_use > 0.01F || !priorities->began_at ? STRETCH : IDLE_STRETCH;
    uint64_t affordable = (clock_read(CLOCK_THREAD_CPUTIME_ID) - cpu_before) * SURVEY_DUTY;
    priorities->ends_at = now + (affordable > length ? affordable : length);
    priorities->began_at = now;
    priorities->main = main;
    priorities->surveyed = surveys;
    priorities->stretch = (struct stretch){};
    return changed;
}

/* Returns when it is due again. */
static uint64_t keep(struct job *job, struct tracked *tracked, uint64_t now)
{
    /* On other CPUs everything is judged anew. The binder ended the order as it moved the member. */
    if (tracked->priorities && tracked->priorities->target != tracked->target) {
        priorities_free(tracked->priorities);
        tracked->priorities = nullptr;
    }
    if (!tracked->target ||
        (!tracked->priorities && !(tracked->priorities = calloc(1, sizeof(struct priorities)))))
        return UINT64_MAX;
    struct priorities *priorities = tracked->priorities;
    priorities->target = tracked->target;
    bool changed =
        priorities->precedence.wants_glances && now >= priorities->glance_at && glance(priorities, now);
    /* A little early will do, so that the members of a job come to share the helper's wake-ups. */
    if (now + GLANCE_PERIOD >= priorities->ends_at)
        changed |= end_stretch(job, tracked, now);
    if (changed)
        job_bind(job, tracked, true);
    return priorities->precedence.wants_glances ? priorities->glance_at : priorities->ends_at;
}

uint64_t job_keep_priorities(struct job *job)
{
    uint64_t now = clock_now(), due = UINT64_MAX;
    for (struct tracked *tracked = job->tracked; tracked; tracked = tracked->next) {
        uint64_t own = keep(job, tracked, now);
        due = own < due ? own : due;
    }
    return due > now + MILLISECOND ? due - now : MILLISECOND;
}

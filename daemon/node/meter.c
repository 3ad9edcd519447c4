#include "daemon/node/meter.h"

#include "common/sys/clock.h"
#include "daemon/memory.h"

/* A fork bomb must not take the daemon with it. The rest counts as load from outside. */
enum { MAX_THREADS_SURVEYED = 4096 };

constexpr uint64_t UNREAD = UINT64_MAX;

/* How far a counter has risen. It may also fall, when threads end. */
static uint64_t advance(uint64_t *last, uint64_t now)
{
    uint64_t rise = now > *last ? now - *last : 0;
    *last = now;
    return rise;
}

void meter_start(struct meter *meter, pid_t root, uint64_t now)
{
    meter->processes = NEW(struct metered, 1);
    meter->processes[0] = (struct metered){root, process_cpu_time(root), UNREAD, UNREAD};
    meter->count = meter->capacity = 1;
    meter->surveyed_at = meter->averaged_at = now;
}

uint64_t meter_sample(struct meter *meter)
{
    uint64_t used = 0;
    for (struct metered *process = meter->processes; process < meter->processes + meter->count; process++) {
        uint64_t cpu = process_cpu_time(process->pid);
        used += cpu ? advance(&process->cpu, cpu) : 0;
    }
    meter->cpu += used;
    return used;
}

void meter_average(struct meter *meter, uint64_t now)
{
    meter->use = (float)(meter->cpu - meter->cpu_at_average) / (float)(now - meter->averaged_at + 1);
    meter->cpu_at_average = meter->cpu;
    meter->averaged_at = now;
}

/* Takes a process out of the previous survey, so that what stays there is what has ended. */
static struct metered recall(struct meter *previous, pid_t pid)
{
    for (unsigned i = previous->count; i--;) {
        if (previous->processes[i].pid == pid) {
            struct metered known = previous->processes[i];
            previous->processes[i] = previous->processes[--previous->count];
            return known;
        }
    }
    return (struct metered){.pid = pid, .role = ROLE_OTHER};
}

/* What one survey finds, in nanoseconds since the one before. */
struct survey {
    uint64_t cpu[ROLE_OTHER + 1], wait[ROLE_OTHER + 1], reaped;
    unsigned threads, workers, worker_starts;
    bool worker_ended;
    unsigned parent; /* the index of the last process's parent, which only rises, since parents come first */
};

static void survey_process(struct survey *survey, struct meter *meter, struct metered process,
                           struct tree_walk *walk)
{
    struct process_stat stat;
    uint64_t wait = 0;
    tree_walk_enter(walk);
    for (unsigned i = 0; i < walk->threads.count && survey->threads++ < MAX_THREADS_SURVEYED; i++) {
        struct thread_times times = thread_read_times(walk->pid, walk->threads.pids[i]);
        wait += times.wait;
        if (!walk->parent && walk->threads.pids[i] == walk->pid)
            meter->main_thread = times;
    }
    if (process_read_stat(walk->pid, &stat) == 0) {
        survey->reaped += advance(&process.reaped, stat.reaped_cpu);
        if (meter->count) {
            while (meter->processes[survey->parent].pid != walk->parent)
                survey->parent++;
            enum role parents = meter->processes[survey->parent].role, before = process.role;
            process.role = role_of_child(stat.name, parents);
            bool is_worker = process.role == ROLE_LOADER && parents != ROLE_LOADER && stat.state != 'Z';
            survey->workers += is_worker;
            survey->worker_starts += is_worker && before != ROLE_LOADER;
        }
    }
    uint64_t cpu = process_cpu_time(walk->pid);
    survey->cpu[process.role] += cpu ? advance(&process.cpu_at_survey, cpu) : 0;
    survey->wait[process.role] += advance(&process.wait, wait);
    RESERVE(meter->processes, meter->capacity, meter->count + 1);
    meter->processes[meter->count++] = process;
}

/* Children too brief to be seen show only in their parents' totals, along with those that were seen. */
static void survey_ended(struct survey *survey, const struct metered *process)
{
    uint64_t counted = process->cpu + process->reaped, last_seen = process->cpu_at_survey;
    survey->reaped -= counted < survey->reaped ? counted : survey->reaped;
    survey->cpu[process->role] += advance(&last_seen, process->cpu);
    survey->worker_ended |= process->role == ROLE_LOADER;
}

static struct work work_of(const struct survey *survey, struct thread_times main, uint64_t elapsed)
{
    /* While workers come and go, the children that were too brief to be seen are most likely workers too. */
    bool workers_churn = survey->worker_starts || survey->worker_ended;
    uint64_t own = survey->cpu[ROLE_MEMBER];
    const uint64_t figures[WORK_FIGURES] = {
        [WORK_MAIN] = main.run,
        [WORK_THREADS] = own > main.run ? own - main.run : 0,
        [WORK_LOADERS] = survey->cpu[ROLE_LOADER] + (workers_churn ? survey->reaped : 0),
        [WORK_OTHERS] = survey->cpu[ROLE_OTHER] + (workers_churn ? 0 : survey->reaped),
        [WORK_MAIN_WAIT] = main.wait,
        [WORK_LOADER_WAIT] = survey->wait[ROLE_LOADER],
    };
    struct work work = {(double)elapsed / SECOND, .workers = survey->workers,
                        .worker_starts = survey->worker_starts};
    for (int i = 0; i < WORK_FIGURES; i++)
        work.figures[i] = (double)figures[i] / SECOND;
    return work;
}

void meter_survey(struct meter *meter, pid_t root, bool (*separate)(void *context, pid_t pid), void *context,
                  uint64_t now)
{
    struct meter previous = *meter;
    struct survey survey = {};
    bool first = previous.processes[0].wait == UNREAD;
    meter->processes = nullptr;
    meter->count = 0;

    for (struct tree_walk walk = tree_walk_start(root); tree_walk_next(&walk);) {
        if (survey.threads >= MAX_THREADS_SURVEYED || (walk.parent && separate(context, walk.pid)))
            continue;
        struct metered process = recall(&previous, walk.pid);
        /* A child that was there before the member joined has a past that is not the member's. */
        if (first && walk.parent)
            process =
                (struct metered){walk.pid, process_cpu_time(walk.pid), UNREAD, UNREAD, .role = ROLE_OTHER};
        survey_process(&survey, meter, process, &walk);
    }
    for (unsigned i = 0; i < previous.count; i++)
        survey_ended(&survey, &previous.processes[i]);

    uint64_t waited = survey.wait[ROLE_MEMBER] + survey.wait[ROLE_LOADER] + survey.wait[ROLE_OTHER];
    uint64_t elapsed = now - meter->surveyed_at + 1;
    meter->cpu += survey.reaped;
    meter->wait += waited;
    meter->waiting = (float)waited / (float)elapsed;
    meter->unseen = (float)survey.reaped / (float)elapsed;
    meter->surveyed_at = now;
    if (!first) {
        struct thread_times main = {advance(&previous.main_thread.run, meter->main_thread.run),
                                    advance(&previous.main_thread.wait, meter->main_thread.wait)};
        struct work found = work_of(&survey, main, elapsed);
        breakdown_add(&meter->breakdown, &found);
    }
    free(previous.processes);
}

void meter_clear(struct meter *meter)
{
    free(meter->processes);
    *meter = (struct meter){};
}

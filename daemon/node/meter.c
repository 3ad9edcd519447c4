#include "daemon/node/meter.h"

#include "common/sys/clock.h"
#include "daemon/memory.h"

/* A fork bomb must not take the daemon with it. The rest counts as load from outside. */
enum { MAX_THREADS_SURVEYED = 4096 };

#define UNREAD UINT64_MAX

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
    return (struct metered){.pid = pid};
}

void meter_survey(struct meter *meter, pid_t root, bool (*separate)(void *context, pid_t pid), void *context,
                  uint64_t now)
{
    struct meter previous = *meter;
    unsigned surveyed = 0;
    uint64_t waited = 0, reaped = 0;
    bool first = previous.processes[0].wait == UNREAD;
    meter->processes = NULL;
    meter->count = 0;

    for (struct tree_walk walk = tree_walk_start(root); tree_walk_next(&walk);) {
        pid_t pid = walk.pid;
        if (surveyed >= MAX_THREADS_SURVEYED || (walk.parent && separate(context, pid)))
            continue;
        struct metered process = recall(&previous, pid);
        struct process_stat stat;
        uint64_t wait = 0;
        tree_walk_enter(&walk);
        for (unsigned i = 0; i < walk.threads.count && surveyed++ < MAX_THREADS_SURVEYED; i++)
            wait += thread_wait_time(pid, walk.threads.pids[i]);
        /* A child that was there before the member joined has a past that is not the member's. */
        if (first && walk.parent)
            process = (struct metered){pid, process_cpu_time(pid), UNREAD, UNREAD};
        waited += advance(&process.wait, wait);
        if (process_read_stat(pid, &stat) == 0)
            reaped += advance(&process.reaped, stat.reaped_cpu);
        RESERVE(meter->processes, meter->capacity, meter->count + 1);
        meter->processes[meter->count++] = process;
    }

    /* Children too brief to be seen show only in their parents' totals, along with those that were seen. */
    for (unsigned i = 0; i < previous.count; i++) {
        uint64_t counted = previous.processes[i].cpu + previous.processes[i].reaped;
        reaped -= counted < reaped ? counted : reaped;
    }
    meter->cpu += reaped;
    meter->wait += waited;
    float elapsed = (float)(now - meter->surveyed_at + 1);
    meter->waiting = (float)waited / elapsed;
    meter->unseen = (float)reaped / elapsed;
    meter->surveyed_at = now;
    free(previous.processes);
}

void meter_clear(struct meter *meter)
{
    free(meter->processes);
    *meter = (struct meter){0};
}

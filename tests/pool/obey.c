/* A pool that does what each line of its input says, and answers with a line, for tests with a real daemon.
 *
 *     start N    runs a loop whose items do not end until told, on a thread of its own, N items wide
 *     running    the number of threads inside that loop's items
 *     turn       lets each running item end, so that its thread comes to a safe point
 *     stop       ends the loop
 *     gang N     starts a gang of N that meets, waits to be stopped, and meets again
 *     tasks N    submits N tasks that wait to be stopped
 *     name TEXT  runs a short loop of that name
 *     read PATH  closes all descriptors above 2, and fills their numbers with that file
 *     edit PATH  the same, with the file open for writing too */
#include <allot.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static allot_pool *pool;
static allot_queue *queue;
static allot_group *group;
static _Atomic unsigned running, turns, finished;
static _Atomic bool stopped;
static unsigned width;

static void hold(void *)
{
    unsigned turn = turns;
    for (running++; !stopped && turns == turn;)
        usleep(200);
    running--;
}

static void hold_items(void *arg, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end, (void)worker;
    hold(arg);
}

static int hold_then_meet([[maybe_unused]] int task, int tasks, void *arg)
{
    while (!stopped)
        hold(arg);
    for (finished++; (int)finished < tasks;)
        usleep(200);
    return 0;
}

static void *run_loop(void *arg)
{
    allot_for_with(pool, &(allot_loop){.split = ALLOT_DYNAMIC}, width, hold_items, arg);
    return nullptr;
}

static void *run_gang(void *arg)
{
    allot_gang(pool, nullptr, (int)width, hold_then_meet, arg, nullptr);
    return nullptr;
}

static void *run_tasks(void *arg)
{
    for (unsigned i = 0; i < width; i++)
        allot_submit(queue, group, nullptr, hold, arg);
    return nullptr;
}

static void replace_descriptors(const char *path, int flags)
{
    for (int fd = STDERR_FILENO + 1; fd < 20; fd++) {
        close(fd);
        open(path, flags | O_CLOEXEC);
    }
}

static void obey(const char *command, const char *argument)
{
    static pthread_t thread;
    void *(*work)(void *) = strcmp(command, "start") == 0   ? run_loop
                            : strcmp(command, "gang") == 0  ? run_gang
                            : strcmp(command, "tasks") == 0 ? run_tasks
                                                            : nullptr;
    if (work) {
        width = strtoul(argument, nullptr, 10);
        stopped = false;
        pthread_create(&thread, nullptr, work, nullptr);
    } else if (strcmp(command, "turn") == 0) {
        turns++;
    } else if (strcmp(command, "stop") == 0) {
        stopped = true;
        pthread_join(thread, nullptr);
        allot_group_wait(group);
    } else if (strcmp(command, "name") == 0) {
        stopped = true;
        allot_for_with(pool, &(allot_loop){.name = argument}, 3, hold_items, nullptr);
    } else if (strcmp(command, "read") == 0 || strcmp(command, "edit") == 0) {
        replace_descriptors(argument, strcmp(command, "read") == 0 ? O_RDONLY : O_RDWR);
    }
}

int main(void)
{
    allot_member *member;
    int error;
    if ((error = allot_join(nullptr, &member)) || (error = allot_pool_new(member, &pool)) ||
        (error = allot_queue_new(pool, 0, &queue)) || (error = allot_group_new(pool, &group))) {
        fprintf(stderr, "obey: %s\n", strerror(-error));
        _exit(1);
    }
    for (char line[1000]; fgets(line, sizeof line, stdin);) {
        char *argument = line;
        const char *command = strsep(&argument, " \n");
        obey(command, strsep(&argument, "\n"));
        dprintf(STDOUT_FILENO, "%u\n", running);
    }
    /* Like many programs, it exits without freeing its pool. */
    return 0;
}

/* Runs random nests of loops, tasks, gangs and forks from three threads until its input ends, while a test
 * changes its grant. Checks that every item runs once, and prints the grant after each round in which that
 * has changed. */
#include <allot.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/pool/forking.h"

enum { CALLERS = 3, MOST_ITEMS = 300, DEPTH = 2 };

static allot_member *member;
static allot_pool *pool;
static allot_queue *queues[3];
static _Atomic bool stopping;

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "stress: %s\n", what);
        _exit(1);
    }
}

static unsigned random_below(unsigned bound)
{
    static _Atomic unsigned threads;
    static thread_local unsigned seed;
    if (!seed)
        seed = ++threads;
    return rand_r(&seed) % bound;
}

struct round {
    int depth;
    unsigned n;
    _Atomic unsigned arrived;
    struct item {
        struct round *round;
        int runs; /* plain, so that TSan checks the pool's ordering */
    } items[MOST_ITEMS];
};

static void run_round(int depth);

static void run_item(void *arg)
{
    struct item *item = arg;
    item->runs++;
    if (random_below(500) == 0)
        usleep(random_below(1500));
    if (item->round->depth > 0 && random_below(item->round->n) < 2)
        run_round(item->round->depth - 1);
}

static void run_range(void *round, size_t begin, size_t end, unsigned worker)
{
    require(worker < allot_pool_workers(pool), "a worker index is out of bounds");
    for (; begin < end; begin++)
        run_item(&((struct round *)round)->items[begin]);
}

static int run_after_barrier(int task, int tasks, void *arg)
{
    struct round *round = arg;
    for (round->arrived++; (int)round->arrived < tasks;)
        sched_yield();
    run_item(&round->items[task]);
    return 0;
}

static void run_in_group(struct round *round, bool as_one_loop)
{
    allot_group *group;
    require(allot_group_new(pool, &group) == 0, "no group");
    /* A lane's task must not wait for that lane, so only the outermost round uses it. */
    for (unsigned i = 0; i < round->n && !as_one_loop; i++)
        require(allot_submit(queues[random_below(round->depth == DEPTH ? 3 : 2)], group, nullptr, run_item,
                             &round->items[i]) == 0,
                "no task");
    require(!as_one_loop || allot_for_detached(pool, group, nullptr, round->n, run_range, round) == 0,
            "no loop");
    require(allot_group_wait(group) == 0, "a task was lost");
    allot_group_free(group);
}

static void run_round(int depth)
{
    enum { GANG = ALLOT_DYNAMIC + 1, TASKS, DETACHED, FORMS };
    unsigned form = random_below(FORMS);
    struct round round = {depth, 1 + random_below(form == GANG ? 6 : MOST_ITEMS)};
    for (unsigned i = 0; i < round.n; i++)
        round.items[i].round = &round;
    if (form == GANG)
        require(allot_gang(pool, nullptr, round.n, run_after_barrier, &round, nullptr) == 0, "no gang");
    else if (form == TASKS || form == DETACHED)
        run_in_group(&round, form == DETACHED);
    else
        allot_for_with(pool, &(allot_loop){.grain = random_below(4), .split = form}, round.n, run_range,
                       &round);
    for (unsigned i = 0; i < MOST_ITEMS; i++)
        require(round.items[i].runs == (i < round.n), "an item did not run exactly once");
}

static void count(void *total, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    *(size_t *)total += end - begin;
}

static void run_child(void)
{
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer does not lock its allocator across a fork, so a busy parent's child can deadlock. */
    return;
#endif
    pid_t child = fork();
    if (child == 0) {
        size_t total = 0;
        allot_for(pool, 1000, count, &total);
        require(total == 1000 && allot_threads(member) == 1, "the child's loop went wrong");
        if (CHILD_MAY_START_THREADS)
            run_round(DEPTH);
        _exit(0);
    }
    int status;
    require(waitpid(child, &status, 0) == child && status == 0, "the child failed");
}

static void *keep_running(void *arg)
{
    while (!stopping) {
        run_round(DEPTH);
        /* Long enough, at times, for the pool to park and report itself idle. */
        usleep(random_below(3000));
    }
    return arg;
}

int main(void)
{
    alarm(200); /* ends a hang, which would otherwise block the test that reads the output */
    allot_interpreter *interpreter = nullptr;
    require(allot_join(nullptr, &member) == 0 && allot_pool_new(member, &pool) == 0 &&
                allot_queue_new(pool, 0, &queues[0]) == 0 &&
                allot_interpreter_new(pool, ALLOT_ON_ACCELERATOR, 1, false, &interpreter) == 0,
            "no pool");
    queues[1] = allot_interpreter_queue(interpreter, ALLOT_HOST);
    queues[2] = allot_interpreter_queue(interpreter, ALLOT_DEVICE);
    pthread_t threads[CALLERS - 1];
    for (int i = 0; i < CALLERS - 1; i++)
        require(pthread_create(&threads[i], nullptr, keep_running, nullptr) == 0, "no thread");

    for (unsigned shown = 0; poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, random_below(2)) == 0;) {
        unsigned grant = allot_threads(member);
        run_round(DEPTH);
        if (random_below(40) == 0)
            run_child();
        if (grant != shown)
            dprintf(STDOUT_FILENO, "%u\n", shown = grant);
    }

    stopping = true;
    for (int i = 0; i < CALLERS - 1; i++)
        pthread_join(threads[i], nullptr);
    allot_interpreter_free(interpreter, ALLOT_DRAIN);
    allot_queue_free(queues[0], ALLOT_DRAIN);
    allot_pool_free(pool);
    allot_leave(member);
    return 0;
}

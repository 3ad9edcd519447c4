/* worker PAUSE_MS: a member that runs parallel loops and aborts on a wrong result.
 *
 * It pauses that long between loops: 0 keeps its threads busy, and -1 runs a loop only when asked. Each byte
 * on stdin is answered, after one more loop, with "THREADS BUDGET". It exits at the end of stdin. */
#include <allot.h>
#include <err.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ITEMS = 256, STEPS = 2000 };

static uint64_t results[ITEMS];

static uint64_t compute(size_t item)
{
    uint64_t value = item;
    for (int step = 0; step < STEPS; step++)
        value = (value ^ value >> 29) * UINT64_C(6364136223846793005) + 1;
    return value;
}

/* It adds, so that an item run twice is as wrong as one skipped. */
static void add_items(void *arg, size_t begin, size_t end, unsigned worker)
{
    (void)arg, (void)worker;
    for (size_t item = begin; item < end; item++)
        results[item] += compute(item);
}

int main(int argc, char **argv)
{
    allot_member *member;
    allot_pool *pool;
    if (argc != 2)
        errx(2, "usage: worker PAUSE_MS");
    if (allot_join(nullptr, &member) < 0 || allot_pool_new(member, &pool) < 0)
        errx(1, "cannot start a pool");

    uint64_t expected[ITEMS];
    for (size_t item = 0; item < ITEMS; item++)
        expected[item] = compute(item);

    int pause = (int)strtol(argv[1], nullptr, 10);
    for (char question;;) {
        bool asked = poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, pause) > 0;
        memset(results, 0, sizeof results);
        allot_for(pool, ITEMS, add_items, nullptr);
        if (memcmp(results, expected, sizeof results) != 0)
            abort();
        if (!asked)
            continue;
        if (read(STDIN_FILENO, &question, 1) != 1)
            break;
        dprintf(STDOUT_FILENO, "%u %u\n", allot_threads(member), allot_budget(member));
    }
    allot_pool_free(pool);
    allot_leave(member);
}

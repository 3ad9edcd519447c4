/* usage: latency joins|loans|pool ROUNDS
 * Times the daemon against the bare kernel primitive, interleaved, and prints a line of nanoseconds for each
 * round: allot, bare, and bare again as the control. It links the membership itself, to send a pool's signal
 * without a pool's delay in deciding to. `pool` prints the whole time with that delay: to lend, and to
 * recall. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <signal.h>

#include "client/lib/member.h"

static bool in_child(void)
{
    return fork() == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0;
}

/* Long enough for every process to be asleep again, as it is in real use. */
static void settle(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 500 * MICROSECOND}, nullptr);
}

static allot_member *join(void)
{
    allot_member *member;
    if (allot_join(nullptr, &member) < 0 || !page_has(member_page(member), PAGE_COUNTED))
        errx(1, "the daemon did not admit this process");
    return member;
}

static uint64_t time_echo(const struct sockaddr_un *address, socklen_t length)
{
    char byte = 0;
    settle();
    uint64_t start = clock_now();
    int client = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(client, (const struct sockaddr *)address, length) < 0 || write(client, &byte, 1) != 1 ||
        read(client, &byte, 1) != 1)
        err(1, "echo");
    close(client);
    return clock_now() - start;
}

static void time_joins(long rounds)
{
    struct sockaddr_un address = {AF_UNIX};
    socklen_t length = sizeof address;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof(sa_family_t)) < 0 || listen(listener, 8) < 0 ||
        getsockname(listener, (struct sockaddr *)&address, &length) < 0)
        err(1, "listen");
    if (in_child())
        for (char byte;;) {
            int client = accept(listener, nullptr, nullptr);
            if (read(client, &byte, 1) == 1 && write(client, &byte, 1) == 1)
                close(client);
        }
    while (rounds--) {
        settle();
        uint64_t start = clock_now();
        allot_member *member = join();
        uint64_t joined = clock_now() - start;
        settle();
        allot_leave(member);
        settle();
        uint64_t bare = time_echo(&address, length);
        printf("%lu %lu %lu\n", joined, bare, time_echo(&address, length));
    }
}

enum watched { NOTHING, GRANT, RELAYED };

struct board {
    _Atomic int borrowing, watched;
    _Atomic unsigned expected, relayed;
    _Atomic uint64_t seen_at;
};

/* Busy throughout, as a pool is between two looks at its grant. */
static void borrow(struct board *board)
{
    allot_member *member = join();
    for (uint64_t renew_at = 0;;) {
        int watched = board->watched;
        if (!watched && clock_coarse() >= renew_at) {
            board->borrowing = member_report(member, MAX_THREADS, 1);
            renew_at = clock_coarse() + DEMAND_RENEWAL;
        }
        if (watched && (watched == GRANT ? allot_threads(member) : board->relayed) == board->expected) {
            board->watched = NOTHING;
            board->seen_at = clock_now();
        }
    }
}

/* Returns the time. */
static uint64_t watch_for(struct board *board, enum watched watched, unsigned expected)
{
    board->seen_at = 0;
    board->expected = expected;
    board->watched = watched;
    return clock_now();
}

/* The owner sleeps meanwhile, so the daemon, or the relay, can have its CPU. */
static uint64_t seen_at(const struct board *board)
{
    do
        settle();
    while (!board->seen_at);
    return board->seen_at;
}

static uint64_t time_signal(struct board *board, allot_member *owner, int relay, unsigned expected)
{
    uint64_t start = watch_for(board, owner ? GRANT : RELAYED, expected);
    if (owner)
        member_report(owner, expected == 1, expected == 1);
    else
        eventfd_write(relay, expected);
    return seen_at(board) - start;
}

static struct board *start_borrower(void)
{
    struct board *board =
        mmap(nullptr, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (in_child())
        borrow(board);
    /* Once this process has joined, its child would count as part of it. */
    while (!board->borrowing)
        settle();
    return board;
}

static void time_loans(long rounds)
{
    struct board *board = start_borrower();
    int relay = eventfd(0, 0);
    if (in_child())
        for (eventfd_t value; eventfd_read(relay, &value) == 0;)
            board->relayed = value;
    allot_member *owner = join();
    for (unsigned round = 0; round < rounds * 2; round++) {
        uint64_t lent = time_signal(board, owner, relay, round % 2 ? 1 : 2),
                 bare = time_signal(board, nullptr, relay, 1);
        printf("%lu %lu %lu\n", lent, bare, time_signal(board, nullptr, relay, 2));
    }
}

static void spin_items(void *unused, size_t begin, size_t end, unsigned worker)
{
    (void)unused, (void)worker;
    for (uint64_t until = clock_now() + (end - begin) * MICROSECOND; clock_now() < until;)
        continue;
}

static void time_pool(long rounds)
{
    struct board *board = start_borrower();
    allot_pool *pool;
    if (allot_pool_new(join(), &pool) < 0)
        errx(1, "no pool");
    for (long round = -1; round < rounds; round++) {
        uint64_t began = watch_for(board, GRANT, 1);
        while (!board->seen_at || clock_now() - began < 5 * MILLISECOND)
            allot_for(pool, 50, spin_items, nullptr);
        uint64_t recalled = board->seen_at - began, ended = watch_for(board, GRANT, 2);
        uint64_t lent = seen_at(board) - ended;
        /* Before the first round there is no loan to recall. */
        if (round >= 0)
            printf("%lu %lu\n", lent, recalled);
        settle();
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: latency joins|loans|pool ROUNDS");
    (strcmp(argv[1], "joins") == 0   ? time_joins
     : strcmp(argv[1], "loans") == 0 ? time_loans
                                     : time_pool)(strtol(argv[2], nullptr, 10));
    return 0;
}

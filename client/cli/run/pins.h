/* Tells the masks that allot has set from those that a program has, and remembers the latter. */
#pragma once

#include "client/cli/run/history.h"
#include "common/sys/mark.h"

enum pin_kind {
    PIN_NONE,   /* its mask is allot's, or allows everything */
    PIN_NODES,  /* the program has cut such a mask down to some NUMA nodes, as NCCL does for its proxies */
    PIN_OPENMP, /* OpenMP has pinned it to a CPU that nobody chose */
    PIN_EXACT,
};

struct pin {
    pid_t thread;
    enum pin_kind kind;
    uint32_t mask;       /* the hash of the thread's mask. Once that changes, it is judged anew. */
    struct cpuset nodes; /* their CPUs, for PIN_NODES */
};

/* Start from {0}. */
struct pins {
    struct pin *pins;
    unsigned count, capacity;
};

/* What masks are judged against during one pass over a member's threads. */
struct evidence {
    struct history *history;
    pid_t member;                  /* 0 for any of the job's */
    const struct given *ungiven;   /* an entry that no thread has had from allot yet, or null */
    const struct cpuset *affinity; /* the member's, as a mask */
    struct cpuset widest;          /* its cpuset; empty until it is needed */
};

/* The thread's pin, or null for PIN_NONE. It is valid until the next call. `mark` is its process's. */
struct pin *pins_judge(struct pins *pins, struct evidence *evidence, pid_t pid, const struct mark *mark,
                       pid_t thread, const struct cpuset *mask);

/* Whether it is a worker of liballot's pool, and not merely a thread that has inherited a worker's name. */
bool is_pool_worker(pid_t thread);

/* Asking the daemon for a budget, and working one out when there is none. */
#pragma once

#include "common/sys/numa.h"
#include "proto/address.h"
#include "proto/page.h"
#include "proto/request.h"

constexpr uint64_t JOIN_TIMEOUT = 100 * MILLISECOND;

/* The reply to a Join. */
struct admission {
    unsigned threads; /* 0 for a script that must not be given a count */
    unsigned available;
    unsigned processors;
    uint64_t job;
    char daemon_version[32];
    bool guest;
    struct cpuset affinity;        /* what its user has confined it to; empty for nothing */
    int numa;                      /* the node for its memory, or NO_NUMA_NODE */
    const struct grant_page *page; /* null without a daemon, and for most guests */
    ino_t page_inode;
    int reports;     /* the FIFO, or -1 */
    json_t *refusal; /* the error's parameters, after -EREMOTEIO */
};

#define NO_ADMISSION ((struct admission){.numa = NO_NUMA_NODE, .reports = -1})

/* Joins the caller, or the process behind `handle` unless that is -1, and closes the connection. Without a
 * request it only fetches the pages of a process that has joined. Returns 0 or -errno. Release the admission
 * either way. */
int join_over(struct varlink_client *client, const struct request *request, int handle,
              struct admission *admission);

void admission_release(struct admission *admission);

/* How long to wait before asking again. It doubles up to a second, and is drawn at random, so that processes
 * which lost their daemon together do not all come back at once. Start `failures` at 0. */
uint64_t join_pause(unsigned *failures);

/* The user's count if there is one, else the formula from what this process can see. */
void join_fallback(const struct request *request, struct admission *admission);

/* Whether ALLOT_DISABLE is set. */
bool join_disabled(void);

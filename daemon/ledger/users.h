/* What one user may take of the daemon, over all their connections and members. Each limit is far above real
 * use. */
#pragma once

#include <sys/queue.h>
#include <sys/types.h>

#include "common/sys/clock.h"

enum {
    MAX_CONNECTIONS_PER_USER = 512,
    MAX_MEMBERS_PER_USER = 4096, /* processes and reserved ranks */
    MAX_MESSAGE_BYTES = 64 << 10,
    MAX_NESTING = 16,
    MAX_REQUESTS_PER_SECOND = 20000,        /* also the burst */
    MAX_BUFFERED_BYTES_PER_USER = 16 << 20, /* unread replies and unfinished calls */
    MAX_REQUEST_BYTES_PER_USER = 8 << 20,   /* what the ledger keeps of their requests */
};

/* The daemon's time, as a leaky bucket. Work moves `paid_until` on by a multiple of its cost, and more work
 * waits while that is far ahead of the clock. So a user gets a short burst, and then a fixed share. */
struct allowance {
    uint64_t paid_until;
};

enum { CALLS_SHARE = 2, REPORTS_SHARE = 4 }; /* at most one part in this many */
constexpr uint64_t ALLOWANCE_BURST = 20 * MILLISECOND;

static inline void allowance_charge(struct allowance *allowance, uint64_t cost, uint64_t now)
{
    allowance->paid_until = (allowance->paid_until > now ? allowance->paid_until : now) + cost;
}

static inline bool allowance_covers(const struct allowance *allowance, uint64_t burst, uint64_t now)
{
    return allowance->paid_until < now + burst;
}

struct user {
    uid_t uid;
    unsigned connections, processes, reserved_ranks;
    size_t buffered_bytes, request_bytes;
    struct allowance requests, calls, reports;
    struct connection *in_long_reply; /* the one connection of theirs that may work on a long reply */
    LIST_ENTRY(user) link;
};

LIST_HEAD(users, user);

/* Finds or adds a user. It stays valid while it has a connection or a process, and else until the next call.
 */
struct user *users_get(struct users *users, uid_t uid);
void users_clear(struct users *users);

/* Writes the policy's results into the members' pages. Each of these first brings the grants up to date. */
#pragma once

#include "daemon/ledger/ledger.h"

constexpr uint64_t LEASE_TIME = SECOND;

enum member_event { MEMBER_JOINED, MEMBER_CHANGED, MEMBER_LEFT };

struct publisher {
    struct ledger *ledger;
    /* Called while the process is still in the ledger. The roster may be out of date. May be null. */
    void (*on_event)(void *context, enum member_event event, struct process *process);
    void *context;
    struct allowance wake_ups; /* of helpers */
    bool has_moves_waiting;
};

/* The urgent part: the counts that have changed, and all of `process`, which may be null. */
void publish_counts(const struct publisher *publisher, struct process *process);

void publish_all(struct publisher *publisher);

/* Tells a process that is about to be removed, and the watchers, that it has left. */
void publish_departure(const struct publisher *publisher, struct process *process);

/* Tells whoever holds a process's page to join again. */
void publish_replaced(struct process *process);

bool process_binds(const struct ledger *ledger, const struct process *process);

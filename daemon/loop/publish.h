/* Writes the policy's results into the members' pages. */
#pragma once

#include "daemon/ledger/ledger.h"

#define LEASE_TIME SECOND

/* The urgent part: changed thread counts, and all of `process`, which may be NULL. */
void publish_counts(struct ledger *ledger, struct process *process);

/* Everything, after bringing the grants up to date. */
void publish_all(struct ledger *ledger);

/* What one turn of the loop has changed. In a crowded ledger that is the counts alone, and the next sample
 * publishes the rest: a single core that falls idle rewrites every member's page. */
void publish_turn(struct ledger *ledger);

/* Tells a process that is about to be removed, and the ledger's listener, that it has left. */
void publish_departure(struct ledger *ledger, struct process *process);

bool process_binds(const struct ledger *ledger, const struct process *process);

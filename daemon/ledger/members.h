/* Derives the members from the ledger's processes, and runs the policy on them. */
#pragma once

#include "daemon/ledger/ledger.h"

/* The one place where grants are recomputed. It does as much as ledger_changed() has asked for, which is
 * often nothing, and publishes nothing. */
void ledger_update(struct ledger *ledger);

/* The smallest grant among a job's members, which is what its launcher may hand to any of them. */
struct grant job_smallest_grant(const struct ledger *ledger, const struct job *job);

/* What each member is doing: what its pool reports, what the kernel measures, and the two together. */
#pragma once

#include "daemon/ledger/ledger.h"

void activity_start(struct process *process, uint64_t now);

/* Adds the time since the last call to the totals. Call it before a report or a grant changes them. */
void activity_account(struct process *process, uint64_t now);

/* Returns false if the report says nothing new. */
bool activity_report(struct process *process, const struct report *report, uint64_t now);

/* Takes in the CPU time that the process has used in the last `elapsed`. `grant` is NULL if it has no seat.
 */
void activity_sample(struct process *process, const struct grant *grant, uint64_t cpu, uint64_t now,
                     uint64_t elapsed);

struct usage activity_usage(const struct seat *seat, const struct grant *grant);

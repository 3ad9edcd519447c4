/* Finds the jobs that a scheduler or container gave their own CPUs and devices. */
#pragma once

#include "daemon/ledger/ledger.h"

/* Sets the scope of each such claim, and returns the scopes, which the caller frees. */
struct scope *scopes_assign(struct ledger *ledger, unsigned *count);

/* Takes back the processes that an earlier daemon left in the state folder, and the caps. */
#pragma once

#include "daemon/ledger/ledger.h"

/* Called for each process once it is in the ledger. It takes over `handle`. */
typedef void restored_fn(void *context, struct process *process, int handle);

void ledger_restore(struct ledger *ledger, restored_fn *restored, void *context);

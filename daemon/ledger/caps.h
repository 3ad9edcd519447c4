/* Admins' caps on jobs and users. They are stored, so that a restart keeps them. */
#pragma once

#include "daemon/ledger/ledger.h"

/* These return 0 or -errno. A cap of 0 threads lifts it. */
int caps_set(struct ledger *ledger, struct cap cap);
int caps_save(struct ledger *ledger);

void caps_forget_ended_jobs(struct ledger *ledger);
void caps_restore(struct ledger *ledger);

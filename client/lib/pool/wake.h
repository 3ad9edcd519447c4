/* Starts, wakes and stops the workers. */
#pragma once

#include "client/lib/pool/team.h"

/* Starts the workers up to `id`. False if it cannot. */
bool start_workers(unsigned id);

/* Starts the worker if need be. False if it was awake, or cannot be started. */
bool wake_worker(unsigned id);

/* Wakes the lowest sleeper among workers 1 to `highest`. */
void wake_one_worker(unsigned highest);

void stop_workers(void);
void workers_reset_in_child(void);

/* The daemon's life: its socket, signals, systemd, and leaving once idle. */
#pragma once

#include "daemon/api/broker.h"

enum { EXIT_BAD_SETUP = 2 };

/* Serves until told to stop, or until there has been nothing to do for `idle_seconds` (0: for ever). A null
 * path means the default. The machine must be loaded. Returns the exit status. */
int service_run(struct broker *broker, const char *socket_path, unsigned idle_seconds);

/* The daemon that a user gets where the node has none. */
#pragma once

#include "proto/address.h"

/* address_connect() for a launch: where ALLOT_SOCKET is unset and no daemon listens, it starts the user's
 * own. */
int connect_or_start_daemon(struct varlink_client *client, uint64_t timeout, char path[SOCKET_PATH_SIZE]);

/* Whether `path`, from address_connect(), is that of the user's own daemon. */
bool is_own_daemon(const char *path);

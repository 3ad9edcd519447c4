#pragma once

#include "proto/address.h"

/* address_connect() for a launch: where ALLOT_SOCKET is unset and no daemon listens, it starts the user's
 * own. */
int connect_or_start_daemon(struct varlink_client *client, char path[SOCKET_PATH_SIZE]);

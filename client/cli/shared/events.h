/* The daemon's Watch stream, read without blocking. */
#pragma once

#include "proto/varlink.h"

/* To one job's events, or to all if `job` is 0. Returns 0 or -errno. */
int events_subscribe(struct varlink_client *client, uint64_t job);

/* Gives the caller the next event that has arrived. Returns 0, -EAGAIN if there is none yet, -ECONNRESET at
 * the end of the stream, or another -errno. */
int events_next(struct varlink_client *client, json_t **event);

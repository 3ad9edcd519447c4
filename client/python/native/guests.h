/* Counts the guests that share one member's budget, so that each can run its part of it.
 *
 * A guest locks the byte at its pid in a file that they all open, the member's /proc/PID/stat, and a second
 * byte while it is busy. The kernel drops a lock with its process, so the count cannot go stale. */
#pragma once

#include <sys/types.h>

/* Makes this process one of the member's guests, if it is not one yet. */
void guests_enter(pid_t member);
void guests_leave(void);

/* Among how many the budget is divided, this one included, up to `most`. A busy guest counts the busy ones.
 * An idle guest counts them all, since they may all wake at once. Its own parent never counts. */
unsigned guests_count(unsigned most);

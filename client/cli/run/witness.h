/* Tells a signal that was sent to a whole process group or cgroup from one sent to this process alone. The
 * kernel does not say which it was, so an idle child waits beside us to see whether it gets one too. */
#pragma once

#include <sys/types.h>

struct witness {
    pid_t pid;
    int socket; /* -1 once it is gone */
};

/* Call it with all signals blocked. The child ends with this process. */
struct witness witness_start(void);

/* Ask once for each signal received, or the witness would testify to an old one. */
bool witness_also_got(struct witness *witness, int number);

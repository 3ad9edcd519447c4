/* The client's end of the report FIFO. The program may close it at any time and reuse its number for a file
 * of its own, so every use first checks that it is still the FIFO. */
#pragma once

#include "proto/page.h"

struct reports {
    _Atomic int fd; /* -1 for none */
    _Atomic ino_t inode;
    _Atomic dev_t device;
};

/* These may run beside anything else. Sending never blocks, and returns whether the report went out. */
bool reports_are_open(const struct reports *reports);
bool reports_send(const struct reports *reports, const struct report *report);

/* For a report that is not repeated. If the daemon is behind, the oldest ones make room. */
void reports_send_lasting(const struct reports *reports, const struct report *report);

/* Takes over `fd` in place of the FIFO so far. Only -1, which closes it, must not run beside a send. */
void reports_replace(struct reports *reports, int fd);

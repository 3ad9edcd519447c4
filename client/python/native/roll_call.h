/* Lets related processes count each other, with no daemon and no shared memory.
 *
 * They all open one file, some process's /proc/PID/stat. The file is divided into rolls, and a process is on
 * a roll while it locks the byte at its pid there. The kernel drops a lock with its process, so a count
 * cannot go stale. All but roll_call_open() may be called in a signal handler. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct roll_call {
    int file; /* 0 while it is closed */
    dev_t device;
    ino_t inode;
};

/* Opens the roll call that `host`'s file holds. */
bool roll_call_open(struct roll_call *call, pid_t host);
void roll_call_close(struct roll_call *call);

/* The program may have closed the descriptor, and opened a file of its own under that number. */
bool roll_call_is_open(struct roll_call *call);

void roll_call_mark(const struct roll_call *call, uint64_t roll, bool present);

/* How many other processes are on `rolls` rolls from `first` on and pass `counts`, up to `most`. */
unsigned roll_call_count(const struct roll_call *call, uint64_t first, unsigned rolls, bool (*counts)(pid_t), unsigned most);

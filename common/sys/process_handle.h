/* A descriptor that names one process for good, even after its pid has gone to another. It can be sent to a
 * process in another PID namespace.
 *
 * It is a pidfd where there is one. Kernels before 5.3 have none, and older seccomp profiles deny the call.
 * There it is the process's open /proc/PID/stat, which the kernel also ties to the process and not to its
 * number. That file cannot wake anyone, so whoever waits for the process has to look now and then. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* A handle, or -errno. */
int process_open(pid_t pid);

/* The pid that the process behind a received handle has here. 0 if it is no handle, or the process cannot be
 * seen. The answer holds only if the process has still not ended afterwards. */
pid_t process_behind(int handle);

/* Whether the handle becomes readable when its process ends. */
bool process_wakes_pollers(int handle);

bool process_has_ended(int handle);

/* Sleeps for `timeout` nanoseconds, or less if the process's end can wake it. */
void process_wait(int handle, uint64_t timeout);

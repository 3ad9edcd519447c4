/* Threads that allot starts inside a program. */
#pragma once

#include <pthread.h>

/* pthread_create() for a thread that leaves asynchronous signals to the program's own. `name` may be null. */
bool thread_start(pthread_t *thread, const char *name, void *(*main)(void *), void *arg);

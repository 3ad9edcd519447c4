/* What any user may learn about a process from the kernel. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct process_stat {
    char state; /* as ps shows it */
    pid_t parent;
    bool forked_only;    /* it has not called exec since it was forked */
    uint64_t started;    /* in clock ticks since boot; with the pid, it names one process */
    uint64_t reaped_cpu; /* nanoseconds used by children that it has waited for */
};

/* Returns 0 or -errno. */
int process_read_stat(pid_t pid, struct process_stat *stat);

/* Start from {0}, and free `pids`. */
struct pid_list {
    pid_t *pids;
    unsigned count, capacity;
};

void pid_list_add(struct pid_list *list, pid_t pid);

/* These append. A process that has ended has no threads and no children. */
void process_list_threads(pid_t pid, struct pid_list *threads);
void thread_list_children(pid_t pid, pid_t thread, struct pid_list *children);

/* Nanoseconds that a thread has spent runnable but without a CPU. */
uint64_t thread_wait_time(pid_t pid, pid_t thread);

/* Nanoseconds of CPU that all its threads have used, or 0 if it has ended. */
uint64_t process_cpu_time(pid_t pid);

/* The last pid given to any process or thread: while it stays the same, none has started. Its file is
 * kept open, since opening it would be half the cost of an idle helper. */
int process_open_last_pid(void);
pid_t process_last_pid(int file);

/* A pidfd, or -errno. */
int process_open(pid_t pid);
bool process_has_ended(int pidfd);

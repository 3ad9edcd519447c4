/* What any user may learn about a process from the kernel. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct process_stat {
    char name[16], state; /* as ps shows them */
    pid_t parent;
    unsigned threads;
    unsigned cpu; /* the one that it ran on last */
    int nice, policy;
    bool forked_only;    /* it has not called exec since it was forked */
    uint64_t started;    /* in clock ticks since boot; with the pid, it names one process */
    uint64_t reaped_cpu; /* nanoseconds used by children that it has waited for */
};

enum { STAT_TEXT_SIZE = 1024 };

/* From /proc/PID/stat, or its text. They return 0 or -errno. */
int process_parse_stat(char *text, struct process_stat *stat);
int process_read_stat(pid_t pid, struct process_stat *stat);
int thread_read_stat(pid_t thread, struct process_stat *stat);

/* Nanoseconds since it started. */
uint64_t process_age(const struct process_stat *stat);

/* Start from {0}, and free `pids`. */
struct pid_list {
    pid_t *pids;
    unsigned count, capacity;
};

void pid_list_add(struct pid_list *list, pid_t pid);

/* These append. A process that has ended has no threads and no children. */
void process_list_all(struct pid_list *processes);
void process_list_threads(pid_t pid, struct pid_list *threads);
void thread_list_children(pid_t pid, pid_t thread, struct pid_list *children);

/* Gives the threads that have one scheduling policy another, and returns whether there were any. Their nice
 * values stay as they are. */
bool process_change_policy(pid_t pid, int from, int to);

/* A walk over a process and its descendants, parents first:
 *
 *     for (struct tree_walk walk = tree_walk_start(root); tree_walk_next(&walk);)
 *         if (is_of_interest(walk.pid))
 *             tree_walk_enter(&walk);
 *
 * It visits the children only of the processes that were entered, and frees itself once it has run out. */
struct tree_walk {
    pid_t pid, parent;       /* the root's parent is 0 */
    struct pid_list threads; /* of the process that was entered last */
    struct pid_list queue, parents;
    unsigned next;
};

struct tree_walk tree_walk_start(pid_t root);
bool tree_walk_next(struct tree_walk *walk);
void tree_walk_enter(struct tree_walk *walk);

/* From /proc/PID/status: the effective user, and the process's pid in each PID namespace that it is in,
 * outermost first. Returns 0 or -errno. */
enum { MAX_PID_NAMESPACES = 33 };
struct process_status {
    uid_t uid;
    pid_t pids[MAX_PID_NAMESPACES];
    unsigned namespaces;
};

int process_read_status(pid_t pid, struct process_status *status);

/* The number of this process's PID namespace, or 0 for the host's. */
unsigned own_pid_namespace(void);

/* Whether /proc is mounted so that users cannot see each other's processes. */
bool proc_hides_processes(void);

/* Nanoseconds that a thread has spent on a CPU, and runnable but without one. Both are 0 if it has ended. */
struct thread_times {
    uint64_t run, wait;
};

struct thread_times thread_read_times(pid_t pid, pid_t thread);

/* Nanoseconds of CPU that all its threads have used, or 0 if it has ended. */
uint64_t process_cpu_time(pid_t pid);

/* The last pid given to any process or thread: while it stays the same, none has started. Its file is
 * kept open, since opening it would be half the cost of an idle helper. */
int process_open_last_pid(void);
pid_t process_last_pid(int file);

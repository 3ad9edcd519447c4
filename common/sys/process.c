#include "common/sys/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"

int process_parse_stat(char *text, struct process_stat *stat)
{
    enum {
        PARENT = 4,
        FLAGS = 9,
        REAPED_USER = 16,
        REAPED_SYSTEM = 17,
        NICE = 19,
        THREADS = 20,
        STARTED = 22,
        CPU = 39,
        POLICY = 41
    }; /* as proc(5) numbers them */
    /* The name before it may hold anything, parentheses included. */
    char *rest = strrchr(text, ')');
    if (!rest || strlen(rest) < 4)
        return -ESRCH;
    const char *name = text + strcspn(text, "(") + 1;
    snprintf(stat->name, sizeof stat->name, "%.*s", (int)(rest - name), name);
    stat->state = rest[2];
    rest += 3;
    uint64_t fields[POLICY + 1];
    for (int field = PARENT; field <= POLICY; field++)
        fields[field] = strtoull(rest, &rest, 10);
    stat->parent = (pid_t)fields[PARENT];
    stat->forked_only = fields[FLAGS] & 0x40; /* the kernel's PF_FORKNOEXEC */
    stat->threads = fields[THREADS];
    stat->cpu = fields[CPU];
    stat->nice = (int)(int64_t)fields[NICE];
    stat->policy = (int)fields[POLICY];
    stat->started = fields[STARTED];
    stat->reaped_cpu = (fields[REAPED_USER] + fields[REAPED_SYSTEM]) * (SECOND / sysconf(_SC_CLK_TCK));
    return 0;
}

int process_read_stat(pid_t pid, struct process_stat *stat)
{
    char text[STAT_TEXT_SIZE];
    ssize_t length = file_read(text, sizeof text, "/proc/%d/stat", pid);
    return length < 0 ? (int)length : process_parse_stat(text, stat);
}

int thread_read_stat(pid_t thread, struct process_stat *stat)
{
    char text[STAT_TEXT_SIZE];
    ssize_t length = file_read(text, sizeof text, "/proc/%d/task/%d/stat", thread, thread);
    return length < 0 ? (int)length : process_parse_stat(text, stat);
}

uint64_t process_age(const struct process_stat *stat)
{
    uint64_t now = clock_read(CLOCK_BOOTTIME), started = stat->started * (SECOND / sysconf(_SC_CLK_TCK));
    return now > started ? now - started : 0;
}

void pid_list_add(struct pid_list *list, pid_t pid)
{
    if (list->count == list->capacity) {
        unsigned capacity = list->capacity ? list->capacity * 2 : 16;
        pid_t *pids = realloc(list->pids, capacity * sizeof *pids);
        if (!pids)
            return;
        list->pids = pids;
        list->capacity = capacity;
    }
    list->pids[list->count++] = pid;
}

static void list_numbered(const char *path, struct pid_list *list)
{
    DIR *directory = opendir(path);
    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] >= '1' && entry->d_name[0] <= '9')
            pid_list_add(list, (pid_t)strtol(entry->d_name, nullptr, 10));
    closedir(directory);
}

void process_list_all(struct pid_list *processes)
{
    list_numbered("/proc", processes);
}

void process_list_threads(pid_t pid, struct pid_list *threads)
{
    char path[32];
    sprintf(path, "/proc/%d/task", pid);
    list_numbered(path, threads);
}

void thread_list_children(pid_t pid, pid_t thread, struct pid_list *children)
{
    char *text = file_load(nullptr, "/proc/%d/task/%d/children", pid, thread), *rest = text;
    for (long child; rest && (child = strtol(rest, &rest, 10)) > 0;)
        pid_list_add(children, (pid_t)child);
    free(text);
}

bool process_change_policy(pid_t pid, int from, int to)
{
    enum { MAX_PASSES = 8 };
    struct pid_list threads = {};
    int passes = 0;
    /* A thread that starts during one pass may have inherited the old policy. */
    for (bool changed = true; changed && passes < MAX_PASSES; passes += changed) {
        changed = false;
        threads.count = 0;
        process_list_threads(pid, &threads);
        for (unsigned i = 0; i < threads.count; i++)
            changed |= sched_getscheduler(threads.pids[i]) == from &&
                       sched_setscheduler(threads.pids[i], to, &(struct sched_param){}) == 0;
    }
    free(threads.pids);
    return passes > 0;
}

/* Each thread has its own list of children. This bounds what one process can cost a walk. */
enum { MAX_THREADS_SEARCHED = 4096 };

struct tree_walk tree_walk_start(pid_t root)
{
    struct tree_walk walk = {};
    pid_list_add(&walk.queue, root);
    pid_list_add(&walk.parents, 0);
    return walk;
}

bool tree_walk_next(struct tree_walk *walk)
{
    if (walk->next < walk->queue.count && walk->next < walk->parents.count) {
        walk->pid = walk->queue.pids[walk->next];
        walk->parent = walk->parents.pids[walk->next++];
        return true;
    }
    free(walk->threads.pids);
    free(walk->queue.pids);
    free(walk->parents.pids);
    return false;
}

void tree_walk_enter(struct tree_walk *walk)
{
    walk->threads.count = 0;
    process_list_threads(walk->pid, &walk->threads);
    for (unsigned i = 0; i < walk->threads.count && i < MAX_THREADS_SEARCHED; i++)
        thread_list_children(walk->pid, walk->threads.pids[i], &walk->queue);
    for (unsigned i = walk->parents.count; i < walk->queue.count; i++)
        pid_list_add(&walk->parents, walk->pid);
}

int process_read_status(pid_t pid, struct process_status *status)
{
    /* The list of groups comes between the two fields, and may be long. */
    char *text = file_load(nullptr, "/proc/%d/status", pid), *field = text ? strstr(text, "\nUid:") : nullptr;
    int error = field ? 0 : text ? -ESRCH : -errno;
    *status = (struct process_status){.pids = {pid}, .namespaces = 1};
    if (field) {
        strtoul(field + strlen("\nUid:"), &field, 10); /* the real user */
        status->uid = strtoul(field, &field, 10);
    }
    if (field && (field = strstr(field, "\nNSpid:"))) {
        field += strlen("\nNSpid:");
        for (status->namespaces = 0; *field == '\t' && status->namespaces < MAX_PID_NAMESPACES;)
            status->pids[status->namespaces++] = (pid_t)strtol(field, &field, 10);
    }
    free(text);
    return error;
}

unsigned own_pid_namespace(void)
{
    /* The kernel gives its first PID namespace this fixed inode number. */
    const ino_t host = 0xeffffffc;
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 && status.st_ino != host ? (unsigned)status.st_ino : 0;
}

bool proc_hides_processes(void)
{
    /* The last mount on a path is the one in force. The kernel names the option only when it is on. */
    char *mounts = file_load(nullptr, "/proc/self/mounts"), *rest = mounts;
    bool hides = !mounts;
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (strstr(line, " /proc proc "))
            hides = strstr(line, "hidepid=") != nullptr;
    free(mounts);
    return hides;
}

struct thread_times thread_read_times(pid_t pid, pid_t thread)
{
    char text[96], *rest;
    file_read(text, sizeof text, "/proc/%d/task/%d/schedstat", pid, thread);
    uint64_t run = strtoull(text, &rest, 10);
    return (struct thread_times){run, strtoull(rest, nullptr, 10)};
}

uint64_t process_cpu_time(pid_t pid)
{
    /* The kernel's name for that clock. clock_getcpuclockid() spends a system call on checking it. */
    enum { SCHEDULER_CLOCK = 2 };
    return clock_read((clockid_t)(~(unsigned)pid << 3 | SCHEDULER_CLOCK));
}

int process_open_last_pid(void)
{
    return open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
}

pid_t process_last_pid(int file)
{
    char text[128] = "";
    const char *last = pread(file, text, sizeof text - 1, 0) > 0 ? strrchr(text, ' ') : nullptr;
    return last ? (pid_t)strtol(last, nullptr, 10) : 0;
}

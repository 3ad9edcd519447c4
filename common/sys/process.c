#include "common/sys/process.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"

int process_read_stat(pid_t pid, struct process_stat *stat)
{
    enum {
        PARENT = 4,
        FLAGS = 9,
        REAPED_USER = 16,
        REAPED_SYSTEM = 17,
        STARTED = 22
    }; /* as proc(5) numbers them */
    char text[1024];
    ssize_t length = file_read(text, sizeof text, "/proc/%d/stat", pid);
    /* The name before it may hold anything, parentheses included. */
    char *rest = length > 0 ? strrchr(text, ')') : NULL;
    if (!rest || strlen(rest) < 4)
        return length < 0 ? (int)length : -ESRCH;
    stat->state = rest[2];
    rest += 3;
    uint64_t fields[STARTED + 1];
    for (int field = PARENT; field <= STARTED; field++)
        fields[field] = strtoull(rest, &rest, 10);
    stat->parent = (pid_t)fields[PARENT];
    stat->forked_only = fields[FLAGS] & 0x40; /* the kernel's PF_FORKNOEXEC */
    stat->started = fields[STARTED];
    stat->reaped_cpu = (fields[REAPED_USER] + fields[REAPED_SYSTEM]) * (SECOND / sysconf(_SC_CLK_TCK));
    return 0;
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

void process_list_threads(pid_t pid, struct pid_list *threads)
{
    char path[32];
    sprintf(path, "/proc/%d/task", pid);
    DIR *directory = opendir(path);
    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.')
            pid_list_add(threads, (pid_t)strtol(entry->d_name, NULL, 10));
    closedir(directory);
}

void thread_list_children(pid_t pid, pid_t thread, struct pid_list *children)
{
    char *text = file_load(NULL, "/proc/%d/task/%d/children", pid, thread), *rest = text;
    for (long child; rest && (child = strtol(rest, &rest, 10)) > 0;)
        pid_list_add(children, (pid_t)child);
    free(text);
}

uint64_t thread_wait_time(pid_t pid, pid_t thread)
{
    char text[96];
    file_read(text, sizeof text, "/proc/%d/task/%d/schedstat", pid, thread);
    return strtoull(text + strcspn(text, " "), NULL, 10);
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
    const char *last = pread(file, text, sizeof text - 1, 0) > 0 ? strrchr(text, ' ') : NULL;
    return last ? (pid_t)strtol(last, NULL, 10) : 0;
}

int process_open(pid_t pid)
{
    int pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    return pidfd < 0 ? -errno : pidfd;
}

bool process_has_ended(int pidfd)
{
    return poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, 0) > 0;
}

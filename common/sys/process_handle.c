#include "common/sys/process_handle.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"
#include "common/sys/process.h"

bool process_wakes_pollers(int handle)
{
    struct statfs filesystem;
    return fstatfs(handle, &filesystem) < 0 || filesystem.f_type != PROC_SUPER_MAGIC;
}

static bool stat_file_shows_end(int file)
{
    char text[STAT_TEXT_SIZE];
    struct process_stat stat;
    ssize_t length = pread(file, text, sizeof text - 1, 0);
    if (length < 0)
        return errno != ENOMEM;
    text[length] = '\0';
    /* The first thread is a zombie as soon as it exits, although the others may run on. */
    return process_parse_stat(text, &stat) < 0 || (strchr("ZX", stat.state) && stat.threads <= 1);
}

static int open_stat_file(pid_t pid)
{
    char path[32];
    sprintf(path, "/proc/%d/stat", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT ? -ESRCH : -errno;
    /* /proc also answers for a thread's id, which signal 0 to the first thread tells apart.
     *
     * A file's owner is who would get its SIGIO, which this one never raises. The kernel shows each holder of
     * the file that owner's pid in the holder's own namespace. */
    bool is_process = syscall(SYS_tgkill, pid, pid, 0) == 0 || errno != ESRCH;
    if (is_process && fcntl(file, F_SETOWN, pid) == 0)
        return file;
    close(file);
    return -ESRCH;
}

int process_open(pid_t pid)
{
    int pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    if (pidfd >= 0)
        return pidfd;
    return errno == ENOSYS || errno == EPERM ? open_stat_file(pid) : -errno;
}

static long pid_of_pidfd(int pidfd)
{
    char text[512];
    file_read(text, sizeof text, "/proc/self/fdinfo/%d", pidfd);
    const char *field = strstr(text, "\nPid:");
    return field ? strtol(field + strlen("\nPid:"), nullptr, 10) : 0;
}

pid_t process_behind(int handle)
{
    long pid = process_wakes_pollers(handle) ? pid_of_pidfd(handle) : fcntl(handle, F_GETOWN);
    return pid > 0 ? (pid_t)pid : 0;
}

bool process_has_ended(int handle)
{
    /* A stat file is always readable, so a living process's pidfd costs only the first call. */
    return poll(&(struct pollfd){.fd = handle, .events = POLLIN}, 1, 0) > 0 &&
           (process_wakes_pollers(handle) || stat_file_shows_end(handle));
}

void process_wait(int handle, uint64_t timeout)
{
    struct pollfd end = {.fd = process_wakes_pollers(handle) ? handle : -1, .events = POLLIN};
    poll(&end, 1, (int)(timeout / MILLISECOND));
}

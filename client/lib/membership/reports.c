#include "client/lib/membership/reports.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

/* -1 if there is none, or the number is no longer the FIFO's. */
static int checked_fd(const struct reports *reports)
{
    struct stat status;
    int fd = reports->fd;
    return fd >= 0 && fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode) &&
                   status.st_ino == reports->inode && status.st_dev == reports->device
               ? fd
               : -1;
}

bool reports_are_open(const struct reports *reports)
{
    return checked_fd(reports) >= 0;
}

bool reports_send(const struct reports *reports, const struct report *report)
{
    /* The descriptor is open for reading too, so this cannot raise SIGPIPE. */
    int fd = checked_fd(reports);
    return fd >= 0 && write(fd, report, sizeof *report) == sizeof *report;
}

void reports_send_lasting(const struct reports *reports, const struct report *report)
{
    char oldest[PIPE_BUF];
    for (int fd = checked_fd(reports); fd >= 0 && write(fd, report, sizeof *report) < 0 && errno == EAGAIN;)
        if (read(fd, oldest, sizeof oldest) <= 0 && errno != EAGAIN)
            return;
}

void reports_replace(struct reports *reports, int fd)
{
    struct stat status = {};
    int before = checked_fd(reports);
    /* The old number is kept, since a pool may be between checking it and writing to it. */
    if (before >= 0 && fd >= 0 && before != fd && dup3(fd, before, O_CLOEXEC) >= 0) {
        close(fd);
        fd = before;
    } else if (before >= 0 && fd < 0) {
        close(before);
    }
    if (fd >= 0)
        fstat(fd, &status);
    reports->inode = status.st_ino;
    reports->device = status.st_dev;
    reports->fd = fd;
}

#include "client/python/native/roll_call.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr off_t PID_LIMIT = 1 << 22;

bool roll_call_open(struct roll_call *call, pid_t host)
{
    char path[32];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/stat", host);
    int first = open(path, O_RDONLY | O_CLOEXEC);
    if (first < 0)
        return false;
    int file = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(first);
    if (fstat(file, &status) < 0)
        return false;
    *call = (struct roll_call){file, status.st_dev, status.st_ino};
    return true;
}

bool roll_call_is_open(struct roll_call *call)
{
    struct stat now;
    if (call->file &&
        (fstat(call->file, &now) < 0 || now.st_dev != call->device || now.st_ino != call->inode))
        call->file = 0;
    return call->file;
}

void roll_call_close(struct roll_call *call)
{
    if (roll_call_is_open(call))
        close(call->file);
    call->file = 0;
}

void roll_call_mark(const struct roll_call *call, uint64_t roll, bool present)
{
    struct flock lock = {
        .l_type = present ? F_RDLCK : F_UNLCK, .l_start = (off_t)roll * PID_LIMIT + getpid(), .l_len = 1};
    fcntl(call->file, F_OFD_SETLK, &lock);
}

/* The kernel names any one lock in a range, so the search goes on at both sides of it. Only the shorter side
 * takes a call of its own, which keeps a signal handler's stack small. */
static unsigned count_locks(int file, off_t from, off_t to, bool (*counts)(pid_t), unsigned most)
{
    unsigned count = 0;
    while (count < most && from < to) {
        struct flock found = {.l_type = F_WRLCK, .l_start = from, .l_len = to - from};
        if (fcntl(file, F_OFD_GETLK, &found) < 0 || found.l_type == F_UNLCK || found.l_len != 1)
            break;
        off_t at = found.l_start;
        count += counts((pid_t)(at % PID_LIMIT));
        if (at - from < to - at) {
            count += count_locks(file, from, at, counts, most - count);
            from = at + 1;
        } else {
            count += count_locks(file, at + 1, to, counts, most - count);
            to = at;
        }
    }
    return count;
}

unsigned roll_call_count(const struct roll_call *call, uint64_t first, unsigned rolls, bool (*counts)(pid_t), unsigned most)
{
    off_t from = (off_t)first * PID_LIMIT;
    return count_locks(call->file, from, from + rolls * PID_LIMIT, counts, most);
}

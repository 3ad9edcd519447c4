#include "client/python/native/guests.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/clock.h"

enum { PID_LIMIT = 1 << 22, ALIVE = 0, BUSY = PID_LIMIT };

/* A guest is busy if it has used a tenth of a CPU over this time. */
constexpr uint64_t BUSY_WINDOW = 500 * MILLISECOND;

static int file = -1;
static struct stat opened;
static bool busy;
static uint64_t window_start, cpu_at_start;

/* The program may have closed the descriptor, and opened a file of its own under that number. */
static bool still_open(void)
{
    struct stat now;
    if (file >= 0 && (fstat(file, &now) < 0 || now.st_dev != opened.st_dev || now.st_ino != opened.st_ino))
        file = -1;
    return file >= 0;
}

static void mark(off_t range, bool on)
{
    fcntl(file, F_OFD_SETLK,
          &(struct flock){.l_type = on ? F_RDLCK : F_UNLCK, .l_start = range + getpid(), .l_len = 1});
}

void guests_enter(pid_t member)
{
    if (still_open())
        return;
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", member);
    int first = open(path, O_RDONLY | O_CLOEXEC);
    if (first < 0)
        return;
    file = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(first);
    fstat(file, &opened);
    window_start = clock_now();
    cpu_at_start = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    busy = true;
    mark(ALIVE, true);
    mark(BUSY, true);
}

void guests_leave(void)
{
    if (still_open())
        close(file);
    file = -1;
}

/* The kernel names any one lock in a range, so the search goes on at both sides of it. */
static unsigned count_marks(off_t from, off_t to, off_t except, unsigned most)
{
    struct flock found = {.l_type = F_WRLCK, .l_start = from, .l_len = to - from};
    if (!most || from >= to || fcntl(file, F_OFD_GETLK, &found) < 0 || found.l_type == F_UNLCK ||
        found.l_len != 1)
        return 0;
    unsigned count = found.l_start != except;
    count += count_marks(from, found.l_start, except, most - count);
    return count + count_marks(found.l_start + 1, to, except, most - count);
}

unsigned guests_count(unsigned most)
{
    if (!still_open())
        return 1;
    uint64_t now = clock_now(), used = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    bool worked = used - cpu_at_start > BUSY_WINDOW / 10;
    if (worked || now - window_start > BUSY_WINDOW) {
        busy = worked;
        mark(BUSY, busy);
        window_start = now;
        cpu_at_start = used;
    }
    off_t range = busy ? BUSY : ALIVE;
    return 1 + count_marks(range, range + PID_LIMIT, range + getppid(), most - 1);
}

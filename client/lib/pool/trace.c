/* Each write ends with the closing bracket and the next overwrites it, so the file is valid JSON whenever the
 * process dies. */
#include "client/lib/pool/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/text.h"

enum { NAME_SIZE = 200, EVENT_SIZE = 2 * NAME_SIZE + 200, BUFFER_SIZE = 1 << 16 };

static const char closing[] = "\n]\n";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int fd = -1;
static struct stat file;
static pid_t pid;
static off_t written;
static size_t buffered;
static char buffer[BUFFER_SIZE];

/* The program may have closed the descriptor and reused its number, which ends the trace. */
static bool still_has_file(void)
{
    struct stat now;
    if (fstat(fd, &now) < 0 || now.st_dev != file.st_dev || now.st_ino != file.st_ino)
        fd = -1;
    return fd >= 0;
}

static int flush(void)
{
    size_t size = buffered + sizeof closing - 1;
    memcpy(buffer + buffered, closing, sizeof closing);
    ssize_t done = still_has_file() ? pwrite(fd, buffer, size, written) : 0;
    if (done == (ssize_t)size)
        written += buffered;
    buffered = 0;
    return done < 0 ? -errno : 0;
}

static int open_alone(const char *path)
{
    int opened = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (opened < 0)
        return -errno;
    if (flock(opened, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return opened;
    close(opened);
    return -EWOULDBLOCK;
}

int trace_open(void)
{
    const char *path = secure_getenv("ALLOT_TRACE");
    /* The file stays open from the first pool on, so that later pools add to it. */
    if (fd >= 0 || !path || !*path)
        return 0;
    pid = getpid();
    int opened = open_alone(path);
    if (opened == -EWOULDBLOCK) {
        /* The ranks of a job share the variable. */
        char own_path[PATH_MAX + 16];
        snprintf(own_path, sizeof own_path, "%s.%d", path, pid);
        opened = open_alone(own_path);
    }
    if (opened < 0)
        return opened;
    /* A program without standard streams must not print into the trace. */
    fd = fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(opened);
    written = 0;
    buffered = sprintf(
        buffer, "[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"allot\"}}", pid);
    int error = fstat(fd, &file) < 0 || ftruncate(fd, 0) < 0 ? -errno : flush();
    if (error) {
        close(fd);
        fd = -1;
    }
    return error;
}

bool trace_is_open(void)
{
    return fd >= 0;
}

static void escape_name(char escaped[2 * NAME_SIZE], const char *name)
{
    char inert[NAME_SIZE];
    for (const char *next = text_copy_inert(inert, sizeof inert, name); *next; *escaped++ = *next++)
        if (*next == '"' || *next == '\\')
            *escaped++ = '\\';
    *escaped = '\0';
}

void trace_span(void *, const allot_span *span)
{
    if (fd < 0)
        return;
    char name[2 * NAME_SIZE], event[EVENT_SIZE];
    escape_name(name, span->name);
    /* Microseconds, printed as integers because %f follows the program's locale. */
    uint64_t took = span->end - span->begin;
    int size = snprintf(event, sizeof event,
                        ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,\"ts\":%" PRIu64 ".%03" PRIu64
                        ",\"dur\":%" PRIu64 ".%03" PRIu64 ",\"args\":{\"items\":%zu}}",
                        name, pid, gettid(), span->begin / MICROSECOND, span->begin % MICROSECOND,
                        took / MICROSECOND, took % MICROSECOND, span->items);
    pthread_mutex_lock(&lock);
    if (buffered + size + sizeof closing > sizeof buffer)
        flush();
    memcpy(buffer + buffered, event, size);
    buffered += size;
    pthread_mutex_unlock(&lock);
}

/* Also at exit, since many programs never free their pool. */
[[gnu::destructor]] void trace_flush(void)
{
    pthread_mutex_lock(&lock);
    if (buffered)
        flush();
    pthread_mutex_unlock(&lock);
}

void trace_reset_in_child(void)
{
    pthread_mutex_init(&lock, nullptr);
    if (still_has_file())
        close(fd);
    fd = -1;
    buffered = 0;
}

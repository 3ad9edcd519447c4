#include "common/sys/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

[[gnu::format(printf, 1, 0)]] static int open_formatted(const char *format, va_list arguments)
{
    char path[PATH_MAX];
    if (vsnprintf(path, sizeof path, format, arguments) < (int)sizeof path)
        return open(path, O_RDONLY | O_CLOEXEC);
    errno = ENAMETOOLONG;
    return -1;
}

ssize_t file_read(char *text, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int fd = open_formatted(format, arguments);
    va_end(arguments);
    text[0] = '\0';
    if (fd < 0)
        return -errno;
    ssize_t length = read(fd, text, size - 1);
    if (length < 0)
        length = -errno;
    else
        text[length] = '\0';
    close(fd);
    return length;
}

char *file_load(size_t *length, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int fd = open_formatted(format, arguments);
    va_end(arguments);
    if (fd < 0)
        return nullptr;

    char *text = nullptr;
    size_t size = 0, used = 0;
    ssize_t got;
    do {
        if (used + 1 >= size) {
            size = size ? size * 2 : 8192;
            char *larger = realloc(text, size);
            if (!larger) {
                got = -1;
                break;
            }
            text = larger;
        }
        got = read(fd, text + used, size - used - 1);
        used += got > 0 ? got : 0;
    } while (got > 0);

    int error = errno;
    close(fd);
    if (got < 0) {
        free(text);
        errno = error;
        return nullptr;
    }
    text[used] = '\0';
    if (length)
        *length = used;
    return text;
}

int file_avoid_stdio(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), error = errno;
    close(fd);
    errno = error;
    return moved;
}

/* Reading the kernel's files. Paths are printf formats. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

/* Reads a short file with one read() and terminates it. Returns its length, at most size - 1, or -errno. */
[[gnu::format(printf, 3, 4)]] ssize_t file_read(char *text, size_t size, const char *format, ...);

/* Moves a new descriptor off 0 to 2, which a program that has closed them will go on to use as its own.
 * Passes a negative number through, with errno. */
int file_avoid_stdio(int fd);

/* Reads a file of any length and terminates it. The caller frees it. null, with errno, on failure. `length`
 * may be null. */
[[gnu::format(printf, 2, 3)]] char *file_load(size_t *length, const char *format, ...);

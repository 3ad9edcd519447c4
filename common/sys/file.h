/* Reading the kernel's files. Paths are printf formats. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

/* Reads a short file with one read() and terminates it. Returns its length, at most size - 1, or -errno. */
ssize_t file_read(char *text, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Moves a new descriptor off 0 to 2, which a program that has closed them will go on to use as its own.
 * Passes a negative number through, with errno. */
int file_avoid_stdio(int fd);

/* Reads a file of any length and terminates it. The caller frees it. NULL, with errno, on failure. `length`
 * may be NULL. */
char *file_load(size_t *length, const char *format, ...) __attribute__((format(printf, 2, 3)));

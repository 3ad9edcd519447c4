/* What the C library and kernel headers of older systems lack, back to glibc 2.28. On those, the build
 * includes this file before every source file. */
#pragma once

#include <dirent.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* System calls added since Linux 5.1 have the same number on every architecture. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif

#if !__GLIBC_PREREQ(2, 30)
static inline pid_t gettid(void)
{
    return (pid_t)syscall(SYS_gettid);
}
#endif

static inline void closefrom(int lowest)
{
    DIR *open_files = syscall(SYS_close_range, lowest, ~0U, 0) == 0 ? nullptr : opendir("/proc/self/fd");
    if (!open_files)
        return;
    for (const struct dirent *entry; (entry = readdir(open_files));) {
        int fd = (int)strtol(entry->d_name, nullptr, 10);
        if (entry->d_name[0] != '.' && fd >= lowest && fd != dirfd(open_files))
            close(fd);
    }
    closedir(open_files);
}

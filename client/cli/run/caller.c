/* In `eval "$(timeout 5 allot env | grep OMP)"`, the parent ends at once. The shell that matters is the one
 * that holds the other end of the substitution's pipe. */
#include "client/cli/run/caller.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/run/programs.h"
#include "common/sys/clock.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

constexpr uint64_t LONGEST_SETTLING = 200 * MILLISECOND;

enum { MAX_GO_BETWEENS = 8 };

/* The pipes that this process's output passes through. */
struct pipes {
    ino_t inodes[MAX_GO_BETWEENS + 1];
    unsigned count;
};

/* 0 if the descriptor is no pipe. */
static ino_t pipe_at(pid_t pid, int fd)
{
    char path[48];
    struct stat status;
    sprintf(path, "/proc/%d/fd/%d", pid, fd);
    return stat(path, &status) == 0 && S_ISFIFO(status.st_mode) ? status.st_ino : 0;
}

static bool is_among(const struct pipes *pipes, ino_t inode)
{
    for (unsigned i = 0; inode && i < pipes->count; i++)
        if (pipes->inodes[i] == inode)
            return true;
    return false;
}

/* The first of the pipes whose reading end a process holds at `lowest` or above, or 0. */
static ino_t pipe_read_by(pid_t pid, int lowest, const struct pipes *pipes)
{
    char path[32];
    ino_t found = 0;
    sprintf(path, "/proc/%d/fd", pid);
    DIR *descriptors = opendir(path);
    for (const struct dirent *entry; descriptors && !found && (entry = readdir(descriptors));) {
        struct stat link;
        long fd = text_number(entry->d_name, INT_MAX);
        ino_t inode = fd >= lowest ? pipe_at(pid, (int)fd) : 0;
        if (is_among(pipes, inode) &&
            fstatat(dirfd(descriptors), entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
            link.st_mode & S_IRUSR)
            found = inode;
    }
    if (descriptors)
        closedir(descriptors);
    return found;
}

/* One that reads on its standard input is a filter, and one that shares the end with a child is starting one.
 */
static bool collects(pid_t pid, const struct pipes *pipes)
{
    struct pipes held = {{pipe_read_by(pid, STDERR_FILENO + 1, pipes)}, 1};
    struct pid_list children = {};
    bool alone = held.inodes[0];
    if (alone)
        thread_list_children(pid, pid, &children);
    for (unsigned i = 0; alone && i < children.count; i++)
        alone = !pipe_read_by(children.pids[i], STDIN_FILENO, &held);
    free(children.pids);
    return alone;
}

/* A subshell holds the pipes of a pipeline until it has started all of it, and then sleeps. */
static bool read_once_settled(pid_t pid, struct process_stat *process)
{
    for (uint64_t deadline = clock_now() + LONGEST_SETTLING; process_read_stat(pid, process) == 0;) {
        if (!process->forked_only || process->state == 'S' || clock_now() > deadline)
            return true;
        nanosleep(&(struct timespec){.tv_nsec = 200 * MICROSECOND}, nullptr);
    }
    return false;
}

static pid_t parent_past_wrappers(void)
{
    struct process_stat process;
    pid_t pid = getppid();
    for (char name[32]; file_read(name, sizeof name, "/proc/%d/comm", pid) > 0; pid = process.parent) {
        name[strcspn(name, "\n")] = '\0';
        if (!program_is_wrapper(name) || process_read_stat(pid, &process) < 0)
            break;
    }
    return pid;
}

pid_t find_caller(void)
{
    struct pipes pipes = {{pipe_at(getpid(), STDOUT_FILENO)}, 1};
    struct process_stat process;
    for (pid_t pid = getppid(); pipes.inodes[0] && pipes.count <= MAX_GO_BETWEENS; pid = process.parent) {
        if (!read_once_settled(pid, &process))
            break;
        if (collects(pid, &pipes))
            return pid;
        ino_t output = pipe_at(pid, STDOUT_FILENO);
        if (!process.forked_only && !is_among(&pipes, output) &&
            !is_among(&pipes, pipe_at(pid, STDIN_FILENO)))
            break;
        pipes.inodes[pipes.count++] = output;
    }
    return parent_past_wrappers();
}

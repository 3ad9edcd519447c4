#include "client/cli/run/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "common/sys/file.h"
#include "common/sys/mark.h"

void rename_self(const char *name)
{
    size_t length = 0;
    free(file_load(&length, "/proc/self/cmdline"));
    if (length > strlen(name))
        strncpy(program_invocation_name, name, length);
    prctl(PR_SET_NAME, name);
}

void close_all_but(int kept)
{
    int null = open("/dev/null", O_RDWR), fd = 0;
    for (; fd <= STDERR_FILENO || fd <= kept; fd++)
        if (fd != kept)
            (void)(fd <= STDERR_FILENO ? dup2(null, fd) : close(fd));
    closefrom(fd);
}

/* After `unshare -p`, the first child is the first process of a new PID namespace, which ends with it. Some
 * kernels show no inode for that namespace until then. */
bool may_detach(void)
{
    struct stat own, childrens;
    const char *path = "/proc/self/ns/pid_for_children";
    if (lstat(path, &childrens) < 0 || stat("/proc/self/ns/pid", &own) < 0)
        return true;
    return stat(path, &childrens) == 0 && childrens.st_ino == own.st_ino;
}

/* Leaves the job's session, signals and descriptors, and forks again. True in the new process. */
static bool fork_apart(int kept)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    signal(SIGTERM, SIG_DFL);
    setsid();
    struct mark mark;
    if (mark_read(0, &mark) && mark.lowered) /* it was started by another job's side work */
        sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){});
    mark_write(0, &(struct mark){MARK_EXEMPT});
    close_all_but(kept);
    return chdir("/") == 0 && fork() == 0;
}

/* A container's first process adopts every orphan, so there the process in between stays as the parent. That
 * one is made without an exit signal, which hides it from wait(). */
static bool detach_from_first_process(int kept)
{
    int apart[2];
    if (pipe(apart) < 0)
        return false;
    if (syscall(SYS_clone, 0, nullptr, nullptr, nullptr, nullptr) == 0) {
        if (fork_apart(kept))
            return true;
        close(kept);
        rename_self("allot-parent");
        wait(nullptr);
        _exit(EXIT_SUCCESS);
    }
    close(apart[1]);
    while (read(apart[0], &(char){}, 1) < 0 && errno == EINTR)
        ;
    close(apart[0]);
    return false;
}

/* A command that found a child it never started could wait for it for ever, hence the two forks. */
bool detach(int kept)
{
    if (!may_detach())
        return false;
    if (getpid() == 1)
        return detach_from_first_process(kept);
    pid_t child = fork();
    if (child == 0) {
        if (fork_apart(kept))
            return true;
        _exit(EXIT_SUCCESS);
    }
    while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR)
        ;
    cli_discard_pending(SIGCHLD);
    return false;
}

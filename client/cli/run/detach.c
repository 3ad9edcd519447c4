#include "client/cli/run/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/sys/file.h"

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

/* A command that found a child it never started could wait for it for ever, hence the two forks. */
bool detach(int kept)
{
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        signal(SIGTERM, SIG_DFL);
        setsid();
        close_all_but(kept);
        if (chdir("/") < 0 || fork() != 0)
            _exit(EXIT_SUCCESS);
        return true;
    }
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        ;
    /* If SIGCHLD is blocked, that child's would stay pending through exec. */
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    sigtimedwait(&child_signal, NULL, &(struct timespec){0});
    return false;
}

#include "client/cli/run/witness.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "common/sys/clock.h"

/* systemd and Slurm signal a job's processes one after another. */
constexpr uint64_t GRACE = 20 * MILLISECOND;

[[noreturn]] static void testify(int socket)
{
    close_all_but(socket);
    rename_self("witness"); /* `pkill allot` is meant for the parent alone */
    for (char number; read(socket, &number, 1) == 1;) {
        sigset_t only;
        sigemptyset(&only);
        sigaddset(&only, number);
        bool got = sigtimedwait(&only, nullptr, &(struct timespec){.tv_nsec = GRACE}) > 0;
        send(socket, &got, 1, MSG_NOSIGNAL);
    }
    _exit(EXIT_SUCCESS);
}

struct witness witness_start(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return (struct witness){-1, -1};
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[0]);
        testify(ends[1]);
    }
    close(ends[1]);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 2}, sizeof(struct timeval));
    return (struct witness){pid, ends[0]};
}

bool witness_also_got(struct witness *witness, int number)
{
    bool got = false;
    if (witness->socket >= 0 && (send(witness->socket, &(char){(char)number}, 1, MSG_NOSIGNAL) != 1 ||
                                 read(witness->socket, &got, 1) != 1)) {
        close(witness->socket);
        witness->socket = -1;
    }
    return got;
}

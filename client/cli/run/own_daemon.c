#include "client/cli/run/own_daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/shared/cli.h"
#include "client/lib/membership/join.h"

#define START_TIMEOUT (3 * SECOND)
#define IDLE_SECONDS "10"

static bool nobody_listens(int error)
{
    return error == -ENOENT || error == -ECONNREFUSED;
}

/* Returns a pipe that reads as closed once the daemon has ended, or -1. */
static int start_daemon(const char *socket_path)
{
    char program[PATH_MAX];
    int life[2];
    if (pipe2(life, O_NONBLOCK) < 0)
        return -1;
    if (detach(life[1])) {
        /* It serves later jobs too, so it must not take this one's for its own. */
        static const char *const foreign[] = {"NOTIFY_SOCKET",   "LD_PRELOAD",   "HWLOC_XMLFILE",
                                              "HWLOC_SYNTHETIC", "HWLOC_FSROOT", "HWLOC_CPUID_PATH",
                                              "HWLOC_COMPONENTS"};
        for (size_t i = 0; i < sizeof foreign / sizeof *foreign; i++)
            unsetenv(foreign[i]);
        execl(cli_installed_path(program, "allotd"), "allotd", "--socket", socket_path, "--idle-exit",
              IDLE_SECONDS, NULL);
        _exit(EXIT_NO_COMMAND);
    }
    close(life[1]);
    return life[0];
}

int connect_or_start_daemon(struct varlink_client *client, char path[SOCKET_PATH_SIZE])
{
    const char *chosen = getenv("ALLOT_SOCKET");
    int error = address_connect(client, JOIN_TIMEOUT, path);
    if (!nobody_listens(error) || (chosen && *chosen))
        return error;
    char own[SOCKET_PATH_SIZE], *name;
    if ((error = address_of_own_daemon(own, true)))
        return error;

    /* Of launches that race, the one that locks the directory starts the daemon. The others watch for it. */
    *(name = strrchr(own, '/')) = '\0';
    int directory = open(own, O_RDONLY | O_DIRECTORY | O_CLOEXEC), life = -1, starts = 0;
    *name = '/';
    uint64_t deadline = clock_now() + START_TIMEOUT;
    while (nobody_listens(error = address_connect(client, JOIN_TIMEOUT, path)) && clock_now() < deadline) {
        if (life >= 0 && read(life, &(char){0}, 1) == 0) {
            close(life);
            life = -1;
        }
        /* A first start can lose to a daemon that is just leaving. */
        if (life < 0 && flock(directory, LOCK_EX | LOCK_NB) == 0) {
            if (starts++ == 2)
                break;
            life = start_daemon(own);
        }
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    }
    /* It has only just come up, and everyone who raced is asking at once. */
    if (!error)
        client->deadline = deadline + JOIN_TIMEOUT;
    if (life >= 0)
        close(life);
    close(directory);
    return error;
}

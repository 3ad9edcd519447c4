#include "client/cli/run/own_daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/run/surroundings.h"
#include "client/cli/shared/cli.h"
#include "common/sys/clock.h"
#include "common/sys/cpuset.h"
#include "common/sys/file.h"

constexpr uint64_t START_TIMEOUT = 3 * SECOND;
#define IDLE_SECONDS "10"
#define OWN_NAME "allotd (started by allot)"

static bool nobody_listens(int error)
{
    return error == -ENOENT || error == -ECONNREFUSED;
}

/* The limits that a long-lived daemon could run into. */
static const int resources[] = {RLIMIT_NOFILE, RLIMIT_CPU,  RLIMIT_FSIZE,
                                RLIMIT_AS,     RLIMIT_DATA, RLIMIT_STACK};
enum { RESOURCE_COUNT = sizeof resources / sizeof *resources };

/* The daemon serves later jobs too, so it sheds what it has from this one, as far as the kernel lets it. */
static void shed_inheritance(void)
{
    static const char *const variables[] = {"NOTIFY_SOCKET",   "LD_PRELOAD",   "HWLOC_XMLFILE",
                                            "HWLOC_SYNTHETIC", "HWLOC_FSROOT", "HWLOC_CPUID_PATH",
                                            "HWLOC_COMPONENTS"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++)
        unsetenv(variables[i]);
    struct cpuset everything;
    memset(&everything, 0xff, sizeof everything);
    cpuset_set_affinity(0, &everything);
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){});
    setpriority(PRIO_PROCESS, 0, 0);
    for (size_t i = 0; i < RESOURCE_COUNT; i++) {
        struct rlimit limit;
        rlim_t ample = resources[i] == RLIMIT_NOFILE  ? 1 << 19
                       : resources[i] == RLIMIT_STACK ? 8 << 20
                                                      : RLIM_INFINITY;
        getrlimit(resources[i], &limit);
        if (setrlimit(resources[i],
                      &(struct rlimit){ample, limit.rlim_max > ample ? limit.rlim_max : ample}) < 0)
            setrlimit(resources[i], &(struct rlimit){limit.rlim_max, limit.rlim_max});
    }
}

static int niceness_of(pid_t pid)
{
    return sched_getscheduler(pid) == SCHED_IDLE ? PRIO_MAX : getpriority(PRIO_PROCESS, pid);
}

/* Whether this process could start a daemon that is better off in some way, and worse off in none. */
static bool can_do_better_than(pid_t daemon)
{
    int own_nice = niceness_of(0), nice = niceness_of(daemon);
    bool better = nice > 0 && nice > own_nice;
    bool worse = own_nice > 0 && own_nice > nice;
    for (size_t i = 0; i < RESOURCE_COUNT; i++) {
        struct rlimit own, its;
        if (getrlimit(resources[i], &own) < 0 || prlimit(daemon, resources[i], nullptr, &its) < 0)
            return false;
        better |= own.rlim_max > its.rlim_max;
        worse |= own.rlim_max < its.rlim_max;
    }
    return better && !worse;
}

/* Without privileges, a daemon cannot undo the nice value or hard limits of the job that started it. A later
 * launch that is free of those ends it and starts another, which takes over the ledger. Returns whether it
 * has ended. */
static bool end_if_held_back(const struct varlink_client *client)
{
    struct ucred peer = {};
    char command[sizeof OWN_NAME + 1];
    getsockopt(client->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    if (peer.pid <= 0 || !can_do_better_than(peer.pid) || !may_detach())
        return false;
    /* One that the user or systemd has started is theirs to look after. */
    ssize_t length = file_read(command, sizeof command, "/proc/%d/cmdline", peer.pid);
    if (length <= 0 || strcmp(command, OWN_NAME) != 0 || kill(peer.pid, SIGTERM) < 0)
        return false;
    return poll(&(struct pollfd){.fd = client->socket, .events = POLLIN}, 1, START_TIMEOUT / MILLISECOND) > 0;
}

bool is_own_daemon(const char *path)
{
    const char *chosen = getenv("ALLOT_SOCKET");
    return !(chosen && *chosen) && strcmp(path, SYSTEM_SOCKET) != 0;
}

/* Returns a pipe that reads as closed once the daemon has ended, or -1. */
static int start_daemon(const char *socket_path)
{
    char program[PATH_MAX];
    int life[2];
    if (pipe2(life, O_NONBLOCK) < 0)
        return -1;
    if (detach(life[1])) {
        shed_inheritance();
        execl(cli_installed_path(program, "allotd"), OWN_NAME, "--socket", socket_path, "--idle-exit",
              IDLE_SECONDS, nullptr);
        _exit(EXIT_NO_COMMAND);
    }
    close(life[1]);
    return life[0];
}

int connect_or_start_daemon(struct varlink_client *client, uint64_t timeout, char path[SOCKET_PATH_SIZE])
{
    int error = address_connect(client, timeout, path);
    if (!error && is_own_daemon(path) && end_if_held_back(client)) {
        varlink_client_close(client);
        error = -ECONNREFUSED;
    }
    if (!nobody_listens(error) || !is_own_daemon(path) || !may_detach())
        return error;
    char own[SOCKET_PATH_SIZE], *name;
    if ((error = address_of_own_daemon(own, true)))
        return error;

    /* Of launches that race, the one that locks the directory starts the daemon. The others watch for it. */
    *(name = strrchr(own, '/')) = '\0';
    int directory = open(own, O_RDONLY | O_DIRECTORY | O_CLOEXEC), life = -1, starts = 0;
    *name = '/';
    uint64_t deadline = clock_now() + START_TIMEOUT;
    while (nobody_listens(error = address_connect(client, timeout, path)) && clock_now() < deadline) {
        if (life >= 0 && read(life, &(char){}, 1) == 0) {
            close(life);
            life = -1;
        }
        /* A first start can lose to a daemon that is just leaving. */
        if (life < 0 && flock(directory, LOCK_EX | LOCK_NB) == 0) {
            if (starts++ == 2)
                break;
            if (starts == 1)
                warn_of_missing_mount();
            life = start_daemon(own);
        }
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, nullptr);
    }
    /* It has only just come up, and everyone who raced is asking at once. */
    if (!error)
        client->deadline = deadline + timeout;
    if (life >= 0)
        close(life);
    close(directory);
    return error;
}

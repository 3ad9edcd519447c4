#include "proto/address.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

static bool only_owner_writes(const struct stat *status, uid_t owner)
{
    return S_ISDIR(status->st_mode) && status->st_uid == owner && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

struct address_hints address_read_hints(void)
{
    struct address_hints hints = {.slurm_job = text_number(getenv("SLURM_JOB_ID"), INT_MAX)};
    const char *chosen = getenv("ALLOT_SOCKET");
    snprintf(hints.chosen, sizeof hints.chosen, "%s", chosen ? chosen : "");
    return hints;
}

static int check_directory(const char *directory, bool create)
{
    struct stat status;
    if ((create && mkdir(directory, 0700) < 0 && errno != EEXIST) || lstat(directory, &status) < 0)
        return -errno;
    return only_owner_writes(&status, geteuid()) ? 0 : -EPERM;
}

/* The place does not depend on XDG_RUNTIME_DIR, which cron, su and batch systems lack: the user would get two
 * ledgers. The second place is where systemd's user unit listens, and serves if someone has taken the first.
 */
static int find_own_daemon(long slurm_job, char path[SOCKET_PATH_SIZE], bool create)
{
    char name[48] = "allot", directories[2][32];
    struct stat status;
    int length = (int)strlen(name);
    if (slurm_job >= 0)
        length += sprintf(name + length, "-slurm-%d", (int)slurm_job);
    unsigned namespace = own_pid_namespace();
    if (namespace)
        sprintf(name + length, "-ns-%u", namespace);
    sprintf(directories[0], "/dev/shm/allot-%u", geteuid());
    sprintf(directories[1], "/run/user/%u/allot", geteuid());

    for (int i = 0; i < 2; i++) {
        snprintf(path, SOCKET_PATH_SIZE, "%.31s/%.47s.sock", directories[i], name);
        if (lstat(path, &status) == 0 && check_directory(directories[i], false) == 0)
            return 0;
    }
    /* Neither has a socket yet. */
    int error = check_directory(directories[0], create);
    if (error == -EPERM && check_directory(directories[1], true) == 0)
        return 0;
    sprintf(path, "%s/%s.sock", directories[0], name);
    return error;
}

int address_of_own_daemon(char path[SOCKET_PATH_SIZE], bool create)
{
    return find_own_daemon(address_read_hints().slurm_job, path, create);
}

int address_fill(struct sockaddr_un *address, const char *path)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (strlen(path) >= SOCKET_PATH_SIZE)
        return -ENAMETOOLONG;
    memcpy(address->sun_path, path, strlen(path));
    return 0;
}

static bool trusted(int socket, const char *path)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return false;
    if (peer.uid == 0 || peer.uid == geteuid())
        return true;
    char directory[SOCKET_PATH_SIZE + 1];
    const char *slash = strrchr(path, '/');
    sprintf(directory, "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    struct stat status;
    return stat(directory, &status) == 0 && only_owner_writes(&status, peer.uid);
}

static int connect_by_deadline(const struct varlink_client *client, const struct sockaddr_un *address)
{
    /* A Unix socket connects at once or not at all. With a full backlog there is nothing to poll for. */
    while (connect(client->socket, (const struct sockaddr *)address, sizeof *address) < 0) {
        if (errno != EAGAIN)
            return -errno;
        if (client->deadline && clock_now() >= client->deadline)
            return -ETIMEDOUT;
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, nullptr);
    }
    return trusted(client->socket, address->sun_path) ? 0 : -EPERM;
}

static int connect_to(struct varlink_client *client, const char *path)
{
    struct sockaddr_un address;
    int error = address_fill(&address, path);
    if (error)
        return error;
    client->socket = file_avoid_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    error = client->socket < 0 ? -errno : connect_by_deadline(client, &address);
    if (error)
        varlink_client_close(client);
    return error;
}

int address_connect_with(struct varlink_client *client, const struct address_hints *hints, uint64_t timeout,
                         char path[SOCKET_PATH_SIZE])
{
    *client = (struct varlink_client){.socket = -1, .deadline = timeout ? clock_now() + timeout : 0};
    const char *first = *hints->chosen ? hints->chosen : SYSTEM_SOCKET;
    *stpncpy(path, first, SOCKET_PATH_SIZE - 1) = '\0';
    int error = connect_to(client, first);
    if (*hints->chosen || (error != -ENOENT && error != -ECONNREFUSED && error != -EACCES))
        return error;
    error = find_own_daemon(hints->slurm_job, path, false);
    return error ? error : connect_to(client, path);
}

int address_connect(struct varlink_client *client, uint64_t timeout, char path[SOCKET_PATH_SIZE])
{
    struct address_hints hints = address_read_hints();
    return address_connect_with(client, &hints, timeout, path);
}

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
#include "common/sys/text.h"

/* The kernel gives its first PID namespace this fixed inode number. */
#define HOST_PID_NAMESPACE 0xeffffffcU

static bool only_owner_writes(const struct stat *status, uid_t owner)
{
    return S_ISDIR(status->st_mode) && status->st_uid == owner && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

int address_of_own_daemon(char path[SOCKET_PATH_SIZE], bool create)
{
    long slurm_job = text_number(getenv("SLURM_JOB_ID"), INT_MAX);
    struct stat status;
    /* Not in XDG_RUNTIME_DIR, which cron, su and batch systems lack: the user would get two ledgers. */
    int length = sprintf(path, "/dev/shm/allot-%u", geteuid());
    int error = 0;
    if ((create && mkdir(path, 0700) < 0 && errno != EEXIST) || lstat(path, &status) < 0)
        error = -errno;
    else if (!only_owner_writes(&status, geteuid()))
        error = -EPERM;

    length += sprintf(path + length, "/allot");
    if (slurm_job >= 0)
        length += sprintf(path + length, "-slurm-%ld", slurm_job);
    if (stat("/proc/self/ns/pid", &status) == 0 && status.st_ino != HOST_PID_NAMESPACE)
        length += sprintf(path + length, "-ns-%u", (unsigned)status.st_ino);
    sprintf(path + length, ".sock");
    return error;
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
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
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

int address_connect(struct varlink_client *client, uint64_t timeout, char path[SOCKET_PATH_SIZE])
{
    *client = (struct varlink_client){.socket = -1, .deadline = timeout ? clock_now() + timeout : 0};
    const char *chosen = getenv("ALLOT_SOCKET");
    const char *first = chosen && *chosen ? chosen : SYSTEM_SOCKET;
    *stpncpy(path, first, SOCKET_PATH_SIZE - 1) = '\0';
    int error = connect_to(client, first);
    if (first == chosen || (error != -ENOENT && error != -ECONNREFUSED && error != -EACCES))
        return error;
    error = address_of_own_daemon(path, false);
    return error ? error : connect_to(client, path);
}

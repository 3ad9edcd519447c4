/* Where the daemons listen, and which of them a client trusts. */
#pragma once

#include <sys/un.h>

#include "proto/varlink.h"

#define SYSTEM_DIRECTORY "/run/allot"
#define SYSTEM_SOCKET SYSTEM_DIRECTORY "/allot.sock"

enum { SOCKET_PATH_SIZE = sizeof(((struct sockaddr_un *)0)->sun_path) };

/* The socket of the user's own daemon. A Slurm job and a container each have their own. With `create`, makes
 * its directory. Returns 0 or -errno: -EPERM if another user could write to that directory. */
int address_of_own_daemon(char path[SOCKET_PATH_SIZE], bool create);

/* Returns 0 or -errno, with -ENAMETOOLONG for a path that does not fit. */
int address_fill(struct sockaddr_un *address, const char *path);

/* Connects to ALLOT_SOCKET if that is set, else to the system daemon, else to the user's own. The client
 * gives up `timeout` nanoseconds from now, or never if that is 0. `path` receives the socket tried last.
 *
 * Returns 0 or -errno: -ENOENT or -ECONNREFUSED where no daemon listens, and -EPERM where the listener is
 * not root, this user, or the owner of a directory that only it can write to. */
int address_connect(struct varlink_client *client, uint64_t timeout, char path[SOCKET_PATH_SIZE]);

/* What the environment says about the socket, for a thread that must not read it while the program changes
 * it. */
struct address_hints {
    char chosen[SOCKET_PATH_SIZE + 1]; /* a byte more than fits, so that a path that is too long stays so */
    long slurm_job;
};

struct address_hints address_read_hints(void);
int address_connect_with(struct varlink_client *client, const struct address_hints *hints, uint64_t timeout,
                         char path[SOCKET_PATH_SIZE]);

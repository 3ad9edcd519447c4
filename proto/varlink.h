/* Varlink over a Unix socket: framing for both sides, and the client's calls. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

#define BROKER_INTERFACE "io.allot.Broker"

enum { VARLINK_MAX_FDS = 2 };

/* Bytes and descriptors received but not yet used. Start from {0}. */
struct varlink_inbox {
    char *data;
    size_t size, start, end;
    size_t scanned; /* from `start`, known to hold no terminator */
    int fds[VARLINK_MAX_FDS];
    unsigned fd_count;
};

/* Receives once, without blocking. Returns the bytes received, 0 at the end of the stream, -EMSGSIZE if the
 * unfinished message is past `limit` bytes, or -errno. Descriptors that do not fit are closed. */
ssize_t varlink_receive(struct varlink_inbox *inbox, int socket, size_t limit);

/* Takes the next whole message, or null. It is valid until the next varlink_receive(). */
const char *varlink_next(struct varlink_inbox *inbox);
void varlink_close_fds(struct varlink_inbox *inbox);
void varlink_inbox_clear(struct varlink_inbox *inbox);

/* Sends once, without blocking or raising SIGPIPE. Returns the bytes sent or -errno. */
ssize_t varlink_send(int socket, const char *data, size_t length, const int *fds, unsigned fd_count);

/* A client's connection. Calls give up with -ETIMEDOUT at `deadline`, on clock_now(); 0 means never. */
struct varlink_client {
    int socket;
    uint64_t deadline;
    struct varlink_inbox inbox; /* holds the descriptors that came with a reply */
};

/* Sends a call to a method of the broker, such as "Status", or to one with its full name. Takes over
 * `parameters`, which may be null. `fd` goes with it unless it is -1. Returns 0 or -errno. */
int varlink_call(struct varlink_client *client, const char *method, json_t *parameters, bool more, int fd);

/* Waits for the next reply, and gives the caller its parameters. Returns 0 or -errno. For an error reply it
 * returns -EREMOTEIO, and the parameters have the error's name added under "error". */
int varlink_reply(struct varlink_client *client, json_t **parameters);

/* The decoding half of varlink_reply(). */
int varlink_parse_reply(const char *message, json_t **parameters);

void varlink_client_close(struct varlink_client *client);

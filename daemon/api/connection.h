/* Varlink connections: framing, replies, and each user's limits. It knows nothing of what the calls mean.
 *
 * A connection gets one call served for each turn of the loop, and none while it has a reply waiting, so a
 * client that floods or does not read delays only itself. */
#pragma once

#include <sys/queue.h>
#include <sys/socket.h>
#include <uv.h>

#include "proto/varlink.h"

struct connection;

struct call {
    struct connection *connection;
    struct ucred peer;
    const char *method;
    json_t *parameters; /* an object, or NULL */
    bool more, oneway;
    int fd; /* the descriptor that came with it, or -1; set it to -1 to keep it */
};

struct server {
    uv_poll_t listening;
    int listener, spare_fd;
    unsigned connections_per_user;
    LIST_HEAD(, user) users;
    LIST_HEAD(, connection) connections;
    unsigned subscribers;
    void (*serve)(void *context, struct call *call);
    void *context;
};

/* Takes over a listening socket. Fill in `connections_per_user`, `serve` and `context` first. */
int server_start(struct server *server, uv_loop_t *loop, int listener);
void server_stop(struct server *server);

/* Sends a whole reply message. Takes over `text`. False if the client has gone, or is past its limit. */
bool call_send(struct call *call, char *text, const int *fds, unsigned fd_count);

/* These take over `parameters`, which may be NULL. An error without a dot in its name is the broker's. */
bool call_reply(struct call *call, json_t *parameters);
void call_fail(struct call *call, const char *error, json_t *parameters);
void call_refuse(struct call *call, const char *limit, unsigned maximum);

/* Whether descriptors may be sent: not while the client has earlier ones unread. */
bool call_may_pass_fds(const struct call *call);

/* From now on the connection takes no calls, and gets every broadcast. */
void call_subscribe(struct call *call);
void server_broadcast(struct server *server, const char *text);

/* The envelope of one message. On success the caller releases the result, which `call` points into. Otherwise
 * NULL, and `fault` says why. */
json_t *call_parse(struct call *call, const char *message, const char **fault);

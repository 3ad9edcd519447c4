/* Varlink connections: framing, replies, and each user's limits. It knows nothing of what the calls mean.
 *
 * A connection gets one call served for each turn of the loop, and none while it has a reply waiting, so a
 * client that floods or does not read delays only itself. Every turn is charged to the connection's user. The
 * connections of a user who has had their share of the daemon's time wait in a queue. */
#pragma once

#include <sys/socket.h>
#include <uv.h>

#include "daemon/ledger/users.h"
#include "proto/varlink.h"

struct call {
    struct connection *connection;
    struct ucred peer;
    const char *method;
    json_t *parameters; /* an object, or null */
    bool more, oneway;
    int fd; /* the descriptor that came with it, or -1 */
};

struct server {
    uv_poll_t listening;
    uv_timer_t resume; /* runs while connections are postponed */
    uv_idle_t resume_at_once;
    int listener, spare_fd;
    unsigned connections_per_user;
    struct users *users;
    LIST_HEAD(, connection) connections;
    LIST_HEAD(, connection) subscribers, lingering;
    TAILQ_HEAD(connection_queue, connection) postponed;
    void (*serve)(void *context, struct call *call);
    void *context;
};

/* Takes over a listening socket. Fill in `connections_per_user`, `users`, `serve` and `context` first. */
int server_start(struct server *server, uv_loop_t *loop, int listener);
void server_stop(struct server *server);

/* These take over `parameters`, which may be null. An error without a dot in its name is the broker's. A
 * reply returns false if the client has gone, or is past its limit. */
bool call_reply(struct call *call, json_t *parameters);
bool call_reply_with_fds(struct call *call, json_t *parameters, const int *fds, unsigned fd_count);
bool call_reply_continues(struct call *call, json_t *parameters);
void call_fail(struct call *call, const char *error, json_t *parameters);
void call_refuse(struct call *call, const char *limit, unsigned maximum);

/* A reply that ends with a long list. It is encoded a few items a turn, so that other users are served
 * meanwhile. */
struct long_list {
    const char *field;
    void *items; /* one allocation, which the connection takes over */
    size_t count, item_size;
    json_t *(*encode)(const void *item);
};

void call_reply_with_list(struct call *call, json_t *parameters, struct long_list list);

/* Whether descriptors may be sent: not while the client has earlier ones unread. */
bool call_may_pass_fds(const struct call *call);

/* Whether the client has closed the connection, and so has given up on a reply. */
bool call_is_abandoned(const struct call *call);

/* From now on the connection takes no calls, and gets the broadcasts on `topic`, or all of them if that is 0.
 */
void call_subscribe(struct call *call, uint64_t topic);

/* Sends each subscriber the parameters that `compose` makes for its user. */
void server_broadcast(struct server *server, uint64_t topic, json_t *(*compose)(void *context, uid_t uid),
                      void *context);

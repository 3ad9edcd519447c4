#include "daemon/api/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "daemon/ledger/limits.h"
#include "daemon/memory.h"

struct user {
    uid_t uid;
    unsigned connections;
    size_t unread_bytes;
    uint64_t requests_paid_until; /* each request moves it on; it may run a second ahead of now */
    LIST_ENTRY(user) link;
};

enum connection_state {
    OPEN,
    SUBSCRIBED,
    CLOSING,   /* once the outbox is sent */
    BROKEN,    /* at the next chance */
    LINGERING, /* shut down, but counted until the client has taken our descriptors or gone */
};

struct connection {
    struct server *server;
    struct user *user;
    struct ucred peer;
    int socket;
    enum connection_state state;
    bool passed_fds, may_hold_call;
    uv_poll_t poll; /* most clients are served as they are accepted, so it is set up only when needed */
    int polled_events;
    struct varlink_inbox inbox;
    char *outbox;
    size_t sent, queued, capacity;
    LIST_ENTRY(connection) link;
};

static bool has_unread_fds(const struct connection *connection)
{
    int unread = 0;
    return connection->passed_fds && ioctl(connection->socket, SIOCOUTQ, &unread) == 0 && unread > 0;
}

static void empty_outbox(struct connection *connection)
{
    connection->user->unread_bytes -= connection->queued;
    free(connection->outbox);
    connection->outbox = NULL;
    connection->sent = connection->queued = connection->capacity = 0;
}

static void set_state(struct connection *connection, enum connection_state state)
{
    connection->server->subscribers += (state == SUBSCRIBED) - (connection->state == SUBSCRIBED);
    connection->state = state;
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void destroy(struct connection *connection)
{
    int socket = connection->socket;
    set_state(connection, BROKEN);
    empty_outbox(connection);
    varlink_inbox_clear(&connection->inbox);
    connection->user->connections--;
    LIST_REMOVE(connection, link);
    if (connection->poll.data)
        uv_close((uv_handle_t *)&connection->poll, on_closed);
    else
        free(connection);
    close(socket);
}

static void flush(struct connection *connection, const int *fds, unsigned fd_count)
{
    ssize_t sent = varlink_send(connection->socket, connection->outbox + connection->sent,
                                connection->queued - connection->sent, fds, fd_count);
    if (sent < 0 && (sent != -EAGAIN || fd_count))
        set_state(connection, BROKEN);
    connection->sent += sent > 0 ? sent : 0;
    connection->passed_fds |= fd_count && sent > 0;
    if (connection->sent == connection->queued || connection->state == BROKEN)
        empty_outbox(connection);
}

static char *error_text(const char *error, json_t *parameters)
{
    json_t *reply = json_pack("{s:s+, s:o}", "error", strchr(error, '.') ? "" : BROKER_INTERFACE ".", error,
                              "parameters", parameters ? parameters : json_object());
    char *text = must(json_dumps(reply, JSON_COMPACT));
    json_decref(reply);
    return text;
}

static char *refusal_text(const char *limit, unsigned maximum)
{
    return error_text("LimitExceeded", json_pack("{s:s, s:i}", "limit", limit, "maximum", maximum));
}

static void append(struct connection *connection, const char *text)
{
    size_t length = strlen(text) + 1;
    RESERVE(connection->outbox, connection->capacity, connection->queued + length);
    memcpy(connection->outbox + connection->queued, text, length);
    connection->queued += length;
    connection->user->unread_bytes += length;
}

/* Takes over `text`. */
static void say_and_close(struct connection *connection, char *text)
{
    append(connection, text);
    free(text);
    set_state(connection, CLOSING);
}

static bool transmit(struct connection *connection, const char *text, const int *fds, unsigned fd_count)
{
    bool behind = connection->queued > 0;
    if (connection->state > SUBSCRIBED)
        return false;
    /* Short replies fit the socket's own buffer, so they go out whatever the user's other connections hold.
     */
    if (connection->user->unread_bytes > MAX_UNREAD_BYTES_PER_USER &&
        (behind || strlen(text) > MAX_MESSAGE_BYTES)) {
        say_and_close(connection, refusal_text("unread reply bytes per user", MAX_UNREAD_BYTES_PER_USER));
        return false;
    }
    append(connection, text);
    if (!behind)
        flush(connection, fds, fd_count);
    return connection->state != BROKEN;
}

bool call_send(struct call *call, char *text, const int *fds, unsigned fd_count)
{
    bool sent = call->oneway || transmit(call->connection, text, fds, fd_count);
    free(text);
    return sent;
}

bool call_reply(struct call *call, json_t *parameters)
{
    json_t *reply = json_pack("{s:o}", "parameters", parameters ? parameters : json_object());
    char *text = must(json_dumps(reply, JSON_COMPACT | JSON_REAL_PRECISION(12)));
    json_decref(reply);
    return call_send(call, text, NULL, 0);
}

void call_fail(struct call *call, const char *error, json_t *parameters)
{
    call_send(call, error_text(error, parameters), NULL, 0);
}

void call_refuse(struct call *call, const char *limit, unsigned maximum)
{
    call_send(call, refusal_text(limit, maximum), NULL, 0);
}

bool call_may_pass_fds(const struct call *call)
{
    return !has_unread_fds(call->connection);
}

void call_subscribe(struct call *call)
{
    if (call->connection->state == OPEN && !call->oneway)
        set_state(call->connection, SUBSCRIBED);
}

/* Checked before parsing, since jansson would recurse 2,048 levels. */
static bool nests_too_deeply(const char *message)
{
    int depth = 0;
    for (bool quoted = false; *message && depth <= MAX_NESTING; message++) {
        if (quoted && *message == '\\' && message[1])
            message++;
        else if (*message == '"')
            quoted = !quoted;
        else if (!quoted)
            depth += (*message == '{' || *message == '[') - (*message == '}' || *message == ']');
    }
    return depth > MAX_NESTING;
}

json_t *call_parse(struct call *call, const char *message, const char **fault)
{
    bool deep = nests_too_deeply(message);
    json_t *parsed = deep ? NULL : json_loads(message, 0, NULL);
    json_t *parameters = json_object_get(parsed, "parameters");
    call->method = json_string_value(json_object_get(parsed, "method"));
    call->parameters = json_is_object(parameters) ? parameters : NULL;
    call->more = json_is_true(json_object_get(parsed, "more"));
    call->oneway = json_is_true(json_object_get(parsed, "oneway"));
    *fault = deep            ? "it nests more than 16 levels deep"
             : !parsed       ? "it is not JSON"
             : !call->method ? "it names no method"
             : parameters && !call->parameters && !json_is_null(parameters)
                 ? "its parameters are not an object"
                 : NULL;
    if (!*fault)
        return parsed;
    json_decref(parsed);
    return NULL;
}

static bool pay_for_request(struct user *user)
{
    uint64_t now = clock_coarse(), paid = user->requests_paid_until > now ? user->requests_paid_until : now;
    if (paid - now >= SECOND)
        return false;
    user->requests_paid_until = paid + SECOND / MAX_REQUESTS_PER_SECOND;
    return true;
}

static void serve_message(struct connection *connection, const char *message)
{
    struct varlink_inbox *inbox = &connection->inbox;
    struct call call = {connection, connection->peer,
                        .fd = inbox->fd_count ? inbox->fds[--inbox->fd_count] : -1};
    const char *fault = NULL;
    json_t *parsed = pay_for_request(connection->user) ? call_parse(&call, message, &fault) : NULL;
    if (parsed)
        connection->server->serve(connection->server->context, &call);
    else if (fault)
        say_and_close(connection, error_text("BadMessage", json_pack("{s:s}", "reason", fault)));
    else
        say_and_close(connection, refusal_text("requests per second per user", MAX_REQUESTS_PER_SECOND));
    json_decref(parsed);
    if (call.fd >= 0)
        close(call.fd);
    varlink_close_fds(inbox);
}

static void receive_and_serve(struct connection *connection)
{
    const char *message = connection->state == OPEN ? varlink_next(&connection->inbox) : NULL;
    if (!message) {
        ssize_t received = varlink_receive(&connection->inbox, connection->socket, MAX_MESSAGE_BYTES);
        if (received == -EMSGSIZE)
            say_and_close(connection, refusal_text("message bytes", MAX_MESSAGE_BYTES));
        else if (received <= 0 && received != -EAGAIN)
            set_state(connection, BROKEN);
        else if (connection->state == OPEN)
            message = varlink_next(&connection->inbox);
    }
    if (message)
        serve_message(connection, message);
    connection->may_hold_call = message && connection->inbox.start < connection->inbox.end;
}

static void on_ready(uv_poll_t *handle, int status, int events);

/* A socket is nearly always writable, so asking for that is also how a connection asks for another turn. */
static void wait_for_more(struct connection *connection)
{
    bool wants_turn = connection->queued || connection->state > SUBSCRIBED || connection->may_hold_call;
    int events = wants_turn ? UV_WRITABLE : UV_READABLE;
    if (!connection->poll.data &&
        uv_poll_init(connection->server->listening.loop, &connection->poll, connection->socket) < 0)
        abort(); /* only for want of memory */
    connection->poll.data = connection;
    if (events != connection->polled_events)
        uv_poll_start(&connection->poll, events, on_ready);
    connection->polled_events = events;
}

/* Descriptors in flight count against the daemon's limit until the client reads them or closes. */
static void finish(struct connection *connection)
{
    if (!has_unread_fds(connection)) {
        destroy(connection);
        return;
    }
    set_state(connection, LINGERING);
    empty_outbox(connection);
    shutdown(connection->socket, SHUT_RDWR);
    if (connection->poll.data)
        uv_poll_stop(&connection->poll);
}

static void take_turn(struct connection *connection)
{
    if (connection->queued)
        flush(connection, NULL, 0);
    else if (connection->state <= SUBSCRIBED)
        receive_and_serve(connection);
    if (connection->state == CLOSING && connection->queued)
        flush(connection, NULL, 0);
    if (connection->state == BROKEN || (connection->state == CLOSING && !connection->queued))
        finish(connection);
    else
        wait_for_more(connection);
}

static void on_ready(uv_poll_t *handle, int status, int events)
{
    (void)events;
    struct connection *connection = handle->data;
    if (status < 0)
        set_state(connection, BROKEN);
    take_turn(connection);
}

void server_broadcast(struct server *server, const char *text)
{
    struct connection *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        if (connection->state == SUBSCRIBED) {
            transmit(connection, text, NULL, 0);
            wait_for_more(connection);
        }
    }
}

/* Also forgets whatever has nothing left to count. */
static struct user *user_of(struct server *server, uid_t uid)
{
    for (struct connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (connection->state == LINGERING && !has_unread_fds(connection))
            destroy(connection);
    }
    struct user *found = NULL;
    for (struct user *user = LIST_FIRST(&server->users), *next; user; user = next) {
        next = LIST_NEXT(user, link);
        if (user->uid == uid) {
            found = user;
        } else if (!user->connections && user->requests_paid_until < clock_coarse()) {
            LIST_REMOVE(user, link);
            free(user);
        }
    }
    if (!found) {
        found = NEW(struct user, 1);
        found->uid = uid;
        LIST_INSERT_HEAD(&server->users, found, link);
    }
    return found;
}

static void turn_away(int socket, char *text)
{
    varlink_send(socket, text, strlen(text) + 1, NULL, 0);
    free(text);
    close(socket);
}

/* A connection that cannot be accepted would keep the listener ready for ever, so one descriptor is held
 * back. */
static void turn_away_for_want_of_descriptors(struct server *server)
{
    close(server->spare_fd);
    int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0)
        turn_away(socket, error_text("Unavailable",
                                     json_pack("{s:s}", "reason", "the daemon is out of descriptors")));
    server->spare_fd = open("/", O_PATH | O_CLOEXEC);
}

static void on_connection(uv_poll_t *handle, int status, int events)
{
    (void)status, (void)events;
    struct server *server = handle->data;
    struct ucred peer = {0, -1, -1};
    int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE)
            turn_away_for_want_of_descriptors(server);
        return;
    }
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    struct user *user = user_of(server, peer.uid);
    if (user->connections >= server->connections_per_user) {
        turn_away(socket, refusal_text("connections per user", server->connections_per_user));
        return;
    }
    struct connection *connection = NEW(struct connection, 1);
    *connection = (struct connection){server, user, peer, socket};
    user->connections++;
    LIST_INSERT_HEAD(&server->connections, connection, link);
    take_turn(connection);
}

int server_start(struct server *server, uv_loop_t *loop, int listener)
{
    server->listener = listener;
    server->spare_fd = open("/", O_PATH | O_CLOEXEC);
    int error = uv_poll_init(loop, &server->listening, listener);
    server->listening.data = server;
    return error ? error : uv_poll_start(&server->listening, UV_READABLE, on_connection);
}

void server_stop(struct server *server)
{
    for (struct connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        destroy(connection);
    }
    for (struct user *user = LIST_FIRST(&server->users), *next; user; user = next) {
        next = LIST_NEXT(user, link);
        free(user);
    }
    uv_close((uv_handle_t *)&server->listening, NULL);
    close(server->listener);
    close(server->spare_fd);
}

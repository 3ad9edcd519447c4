#include "daemon/api/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "daemon/api/replies.h"
#include "daemon/memory.h"

/* A subscriber's events cannot wait as calls do, so it is dropped if its user is this far past their share.
 */
constexpr uint64_t SUBSCRIBER_DEBT = 200 * MILLISECOND;

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

static void leave_queue(struct connection *connection)
{
    if (connection->postponed)
        TAILQ_REMOVE(&connection->server->postponed, connection, in_queue);
    connection->postponed = false;
}

static void destroy(struct connection *connection)
{
    int socket = connection->socket;
    connection_set_state(connection, BROKEN);
    connection_empty_outbox(connection);
    free(connection_end_long_reply(connection));
    leave_queue(connection);
    connection->user->buffered_bytes -= connection->inbox.size;
    varlink_inbox_clear(&connection->inbox);
    connection->user->connections--;
    LIST_REMOVE(connection, link);
    if (connection->poll.data)
        uv_close((uv_handle_t *)&connection->poll, on_closed);
    else
        free(connection);
    close(socket);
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

/* The envelope of one message, which `call` points into. If it is NULL, `fault` says why. */
static json_t *call_parse(struct call *call, const char *message, const char **fault)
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
    uint64_t now = clock_coarse();
    if (!allowance_covers(&user->requests, SECOND, now))
        return false;
    allowance_charge(&user->requests, SECOND / MAX_REQUESTS_PER_SECOND, now);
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
        connection_say_and_close(connection, error_text("BadMessage", json_pack("{s:s}", "reason", fault)));
    else
        connection_say_and_close(connection,
                                 refusal_text("requests per second per user", MAX_REQUESTS_PER_SECOND));
    json_decref(parsed);
    if (call.fd >= 0)
        close(call.fd);
    varlink_close_fds(inbox);
}

static void receive_and_serve(struct connection *connection)
{
    const char *message = connection->state == OPEN ? varlink_next(&connection->inbox) : NULL;
    if (!message) {
        struct user *user = connection->user;
        size_t size = connection->inbox.size;
        ssize_t received = varlink_receive(&connection->inbox, connection->socket, MAX_MESSAGE_BYTES);
        user->buffered_bytes += connection->inbox.size - size;
        if (size && connection->inbox.size > size && user->buffered_bytes > MAX_BUFFERED_BYTES_PER_USER)
            connection_say_and_close(connection,
                                     refusal_text("buffered bytes per user", MAX_BUFFERED_BYTES_PER_USER));
        else if (received == -EMSGSIZE)
            connection_say_and_close(connection, refusal_text("message bytes", MAX_MESSAGE_BYTES));
        else if (received <= 0 && received != -EAGAIN)
            connection_set_state(connection, BROKEN);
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
    if (connection->postponed)
        return;
    int events = wants_turn ? UV_WRITABLE : UV_READABLE;
    if (!connection->poll.data &&
        uv_poll_init(connection->server->listening.loop, &connection->poll, connection->socket) < 0)
        abort(); /* only for want of memory */
    connection->poll.data = connection;
    if (events != connection->polled_events)
        uv_poll_start(&connection->poll, events, on_ready);
    connection->polled_events = events;
}

static void stop_polling(struct connection *connection)
{
    if (connection->poll.data)
        uv_poll_stop(&connection->poll);
    connection->polled_events = 0;
}

/* Descriptors in flight count against the daemon's limit until the client reads them or closes. */
static void finish(struct connection *connection)
{
    if (!connection_has_unread_fds(connection)) {
        destroy(connection);
        return;
    }
    connection_set_state(connection, LINGERING);
    connection_empty_outbox(connection);
    free(connection_end_long_reply(connection));
    shutdown(connection->socket, SHUT_RDWR);
    stop_polling(connection);
}

/* A user has one long reply in the making at a time, which bounds the memory that those take. */
static bool must_wait(const struct connection *connection)
{
    const struct user *user = connection->user;
    return !allowance_covers(&user->calls, ALLOWANCE_BURST, clock_now()) ||
           (user->in_long_reply && user->in_long_reply != connection);
}

static void take_turn(struct connection *connection);

static void on_idle(uv_idle_t *idle);

/* Gives a turn to each postponed connection that may have one. While any did, the loop comes straight back.
 */
static void resume_postponed(struct server *server)
{
    struct connection *last = TAILQ_LAST(&server->postponed, connection_queue);
    bool resumed = false;
    for (struct connection *connection = TAILQ_FIRST(&server->postponed), *next; connection;
         connection = next) {
        next = connection == last ? NULL : TAILQ_NEXT(connection, in_queue);
        if (!must_wait(connection)) {
            resumed = true;
            take_turn(connection);
        }
    }
    if (resumed)
        uv_idle_start(&server->resume_at_once, on_idle);
    else
        uv_idle_stop(&server->resume_at_once);
    if (TAILQ_EMPTY(&server->postponed))
        uv_timer_stop(&server->resume);
}

static void on_idle(uv_idle_t *idle)
{
    resume_postponed(idle->data);
}

static void on_resume(uv_timer_t *timer)
{
    resume_postponed(timer->data);
}

static void postpone(struct connection *connection)
{
    struct server *server = connection->server;
    stop_polling(connection);
    connection->postponed = true;
    TAILQ_INSERT_TAIL(&server->postponed, connection, in_queue);
    if (!uv_is_active((uv_handle_t *)&server->resume))
        uv_timer_start(&server->resume, on_resume, 1, 1);
    if (connection->long_reply.stream)
        uv_idle_start(&server->resume_at_once, on_idle);
}

static void take_turn(struct connection *connection)
{
    struct user *user = connection->user;
    uint64_t now = clock_now(), cpu_before = clock_read(CLOCK_THREAD_CPUTIME_ID);
    leave_queue(connection);
    if (connection->queued)
        connection_flush(connection, NULL, 0);
    else if (connection->long_reply.stream && connection->state == OPEN)
        connection_continue_long_reply(connection);
    else if (connection->state <= SUBSCRIBED)
        receive_and_serve(connection);
    if (connection->state == CLOSING && connection->queued)
        connection_flush(connection, NULL, 0);
    allowance_charge(&user->calls, (clock_read(CLOCK_THREAD_CPUTIME_ID) - cpu_before) * CALLS_SHARE, now);
    if (connection->state == BROKEN || (connection->state == CLOSING && !connection->queued))
        finish(connection);
    else if (connection->long_reply.stream)
        postpone(
            connection); /* encoding must not wait for the socket, since the user's other calls wait for it */
    else
        wait_for_more(connection);
}

static void ask_for_turn(struct connection *connection)
{
    if (must_wait(connection))
        postpone(connection);
    else
        take_turn(connection);
}

static void on_ready(uv_poll_t *handle, int status, [[maybe_unused]] int events)
{
    struct connection *connection = handle->data;
    if (status < 0)
        connection_set_state(connection, BROKEN);
    ask_for_turn(connection);
}

void server_broadcast(struct server *server, uint64_t topic, json_t *(*compose)(void *context, uid_t uid),
                      void *context)
{
    for (struct connection *connection = LIST_FIRST(&server->subscribers), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, in_state);
        if (connection->topic && connection->topic != topic)
            continue;
        struct allowance *allowance = &connection->user->calls;
        uint64_t now = clock_now(), cpu_before = clock_read(CLOCK_THREAD_CPUTIME_ID);
        if (allowance_covers(allowance, SUBSCRIBER_DEBT, now))
            call_reply_continues(&(struct call){connection}, compose(context, connection->peer.uid));
        else
            connection_say_and_close(connection,
                                     refusal_text("percent of its time per user", 100 / CALLS_SHARE));
        allowance_charge(allowance, (clock_read(CLOCK_THREAD_CPUTIME_ID) - cpu_before) * CALLS_SHARE, now);
        wait_for_more(connection);
    }
}

static void end_lingering(struct server *server)
{
    for (struct connection *connection = LIST_FIRST(&server->lingering), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, in_state);
        if (!connection_has_unread_fds(connection))
            destroy(connection);
    }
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
    end_lingering(server);
    struct user *user = users_get(server->users, peer.uid);
    if (user->connections >= server->connections_per_user) {
        turn_away(socket, refusal_text("connections per user", server->connections_per_user));
        return;
    }
    struct connection *connection = NEW(struct connection, 1);
    *connection = (struct connection){server, user, peer, socket};
    user->connections++;
    LIST_INSERT_HEAD(&server->connections, connection, link);
    ask_for_turn(connection);
}

int server_start(struct server *server, uv_loop_t *loop, int listener)
{
    server->listener = listener;
    TAILQ_INIT(&server->postponed);
    uv_timer_init(loop, &server->resume);
    uv_idle_init(loop, &server->resume_at_once);
    server->resume.data = server->resume_at_once.data = server;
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
    uv_close((uv_handle_t *)&server->resume, nullptr);
    uv_close((uv_handle_t *)&server->resume_at_once, nullptr);
    uv_close((uv_handle_t *)&server->listening, nullptr);
    close(server->listener);
    close(server->spare_fd);
}

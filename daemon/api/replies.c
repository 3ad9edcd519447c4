#include "daemon/api/replies.h"

#include <errno.h>
#include <linux/sockios.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>

#include "daemon/memory.h"

/* A long list is encoded this many items a turn, which takes about a third of a millisecond. */
enum { ITEMS_PER_TURN = 32 };
#define ENCODING (JSON_COMPACT | JSON_REAL_PRECISION(12))

bool connection_has_unread_fds(const struct connection *connection)
{
    int unread = 0;
    return connection->passed_fds && ioctl(connection->socket, SIOCOUTQ, &unread) == 0 && unread > 0;
}

void connection_empty_outbox(struct connection *connection)
{
    connection->user->buffered_bytes -= connection->queued;
    free(connection->outbox);
    connection->outbox = nullptr;
    connection->sent = connection->queued = connection->capacity = 0;
}

void connection_set_state(struct connection *connection, enum connection_state state)
{
    if (connection->state == SUBSCRIBED || connection->state == LINGERING)
        LIST_REMOVE(connection, in_state);
    if (state == SUBSCRIBED)
        LIST_INSERT_HEAD(&connection->server->subscribers, connection, in_state);
    if (state == LINGERING)
        LIST_INSERT_HEAD(&connection->server->lingering, connection, in_state);
    connection->state = state;
}

char *connection_end_long_reply(struct connection *connection)
{
    struct long_reply *reply = &connection->long_reply;
    if (!reply->stream)
        return nullptr;
    if (fclose(reply->stream) != 0)
        abort();
    free(reply->list.items);
    reply->stream = nullptr;
    connection->user->in_long_reply = nullptr;
    return reply->text;
}

void connection_flush(struct connection *connection, const int *fds, unsigned fd_count)
{
    ssize_t sent = varlink_send(connection->socket, connection->outbox + connection->sent,
                                connection->queued - connection->sent, fds, fd_count);
    if (sent < 0 && (sent != -EAGAIN || fd_count))
        connection_set_state(connection, BROKEN);
    connection->sent += sent > 0 ? sent : 0;
    connection->passed_fds |= fd_count && sent > 0;
    if (connection->sent == connection->queued || connection->state == BROKEN)
        connection_empty_outbox(connection);
}

/* Takes over `message`. */
static char *encode(json_t *message)
{
    char *text = must(json_dumps(message, ENCODING));
    json_decref(message);
    return text;
}

char *error_text(const char *error, json_t *parameters)
{
    return encode(json_pack("{s:s+, s:o}", "error", strchr(error, '.') ? "" : BROKER_INTERFACE ".", error,
                            "parameters", parameters ? parameters : json_object()));
}

static char *reply_text(json_t *parameters, bool continues)
{
    return encode(json_pack("{s:o*, s:o}", "continues", continues ? json_true() : nullptr, "parameters",
                            parameters ? parameters : json_object()));
}

char *refusal_text(const char *limit, unsigned maximum)
{
    return error_text("LimitExceeded", json_pack("{s:s, s:i}", "limit", limit, "maximum", maximum));
}

static void append(struct connection *connection, const char *text)
{
    size_t length = strlen(text) + 1;
    RESERVE(connection->outbox, connection->capacity, connection->queued + length);
    memcpy(connection->outbox + connection->queued, text, length);
    connection->queued += length;
    connection->user->buffered_bytes += length;
}

void connection_say_and_close(struct connection *connection, char *text)
{
    append(connection, text);
    free(text);
    connection_set_state(connection, CLOSING);
}

static bool transmit(struct connection *connection, const char *text, const int *fds, unsigned fd_count)
{
    bool behind = connection->queued > 0;
    if (connection->state > SUBSCRIBED)
        return false;
    /* Short replies fit the socket's own buffer, so they go out whatever the user's other connections hold.
     */
    if (connection->user->buffered_bytes > MAX_BUFFERED_BYTES_PER_USER &&
        (behind || strlen(text) > MAX_MESSAGE_BYTES)) {
        connection_say_and_close(connection,
                                 refusal_text("unread reply bytes per user", MAX_BUFFERED_BYTES_PER_USER));
        return false;
    }
    append(connection, text);
    if (!behind)
        connection_flush(connection, fds, fd_count);
    return connection->state != BROKEN;
}

/* Takes over `text`. */
static bool call_send(struct call *call, char *text, const int *fds, unsigned fd_count)
{
    bool sent = call->oneway || transmit(call->connection, text, fds, fd_count);
    free(text);
    return sent;
}

bool call_reply_with_fds(struct call *call, json_t *parameters, const int *fds, unsigned fd_count)
{
    return call_send(call, reply_text(parameters, false), fds, fd_count);
}

bool call_reply(struct call *call, json_t *parameters)
{
    return call_reply_with_fds(call, parameters, nullptr, 0);
}

bool call_reply_continues(struct call *call, json_t *parameters)
{
    return call_send(call, reply_text(parameters, true), nullptr, 0);
}

void connection_continue_long_reply(struct connection *connection)
{
    struct long_reply *reply = &connection->long_reply;
    const struct long_list *list = &reply->list;
    for (size_t end = reply->encoded + ITEMS_PER_TURN;
         reply->encoded < list->count && reply->encoded < end;) {
        char *item = encode(list->encode((const char *)list->items + reply->encoded * list->item_size));
        fprintf(reply->stream, reply->encoded++ ? ",%s" : "%s", item);
        free(item);
    }
    if (reply->encoded == list->count) {
        fputs("]}}", reply->stream);
        call_send(&(struct call){connection}, connection_end_long_reply(connection), nullptr, 0);
    }
}

void call_reply_with_list(struct call *call, json_t *parameters, struct long_list list)
{
    struct long_reply *reply = &call->connection->long_reply;
    *reply = (struct long_reply){list};
    reply->stream = must(open_memstream(&reply->text, &reply->length));
    call->connection->user->in_long_reply = call->connection;
    fputs("{\"parameters\":{", reply->stream);
    json_dumpf(parameters, reply->stream, ENCODING | JSON_EMBED);
    fprintf(reply->stream, ",\"%s\":[", list.field);
    json_decref(parameters);
    if (call->oneway)
        free(connection_end_long_reply(call->connection));
    else
        connection_continue_long_reply(call->connection);
}

void call_fail(struct call *call, const char *error, json_t *parameters)
{
    call_send(call, error_text(error, parameters), nullptr, 0);
}

void call_refuse(struct call *call, const char *limit, unsigned maximum)
{
    call_send(call, refusal_text(limit, maximum), nullptr, 0);
}

bool call_may_pass_fds(const struct call *call)
{
    return !connection_has_unread_fds(call->connection);
}

bool call_is_abandoned(const struct call *call)
{
    struct pollfd socket = {.fd = call->connection->socket};
    return !call->oneway && poll(&socket, 1, 0) > 0 && socket.revents & POLLHUP;
}

void call_subscribe(struct call *call, uint64_t topic)
{
    call->connection->topic = topic;
    if (call->connection->state == OPEN && !call->oneway)
        connection_set_state(call->connection, SUBSCRIBED);
}

#include "proto/varlink.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"

enum { FIRST_INBOX_SIZE = 4096, MAX_REPLY_SIZE = 256 << 20 };

union fd_message {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int) * VARLINK_MAX_FDS)];
};

static int make_room(struct varlink_inbox *inbox, size_t limit)
{
    if (inbox->start) {
        memmove(inbox->data, inbox->data + inbox->start, inbox->end - inbox->start);
        inbox->end -= inbox->start;
        inbox->start = 0;
    }
    if (inbox->end >= limit)
        return -EMSGSIZE;
    if (inbox->end < inbox->size)
        return 0;
    size_t size = inbox->size ? inbox->size * 4 : FIRST_INBOX_SIZE;
    size = size < limit ? size : limit;
    char *data = realloc(inbox->data, size);
    if (!data)
        return -ENOMEM;
    inbox->data = data;
    inbox->size = size;
    return 0;
}

static void keep_fds(struct varlink_inbox *inbox, const struct cmsghdr *header)
{
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t i = 0; i < (header->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(header) + i * sizeof fd, sizeof fd);
        if (inbox->fd_count < VARLINK_MAX_FDS)
            inbox->fds[inbox->fd_count++] = file_avoid_stdio(fd);
        else
            close(fd);
    }
}

ssize_t varlink_receive(struct varlink_inbox *inbox, int socket, size_t limit)
{
    int error = make_room(inbox, limit);
    if (error)
        return error;
    union fd_message control;
    struct iovec room = {inbox->data + inbox->end, inbox->size - inbox->end};
    struct msghdr message = {
        .msg_iov = &room, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0)
        return -errno;
    keep_fds(inbox, CMSG_FIRSTHDR(&message));
    inbox->end += received;
    return received;
}

const char *varlink_next(struct varlink_inbox *inbox)
{
    size_t from = inbox->start + inbox->scanned;
    const char *terminator =
        from < inbox->end ? memchr(inbox->data + from, '\0', inbox->end - from) : nullptr;
    if (!terminator) {
        inbox->scanned = inbox->end - inbox->start;
        return nullptr;
    }
    const char *message = inbox->data + inbox->start;
    inbox->start = terminator + 1 - inbox->data;
    inbox->scanned = 0;
    return message;
}

void varlink_close_fds(struct varlink_inbox *inbox)
{
    while (inbox->fd_count)
        close(inbox->fds[--inbox->fd_count]);
}

void varlink_inbox_clear(struct varlink_inbox *inbox)
{
    varlink_close_fds(inbox);
    free(inbox->data);
    *inbox = (struct varlink_inbox){};
}

ssize_t varlink_send(int socket, const char *data, size_t length, const int *fds, unsigned fd_count)
{
    union fd_message control;
    struct iovec bytes = {(void *)data, length};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    if (fd_count) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof(int) * fd_count);
        memcpy(control.space + CMSG_LEN(0), fds, sizeof(int) * fd_count);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(sizeof(int) * fd_count);
    }
    ssize_t sent = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent < 0 ? -errno : sent;
}

static int await(const struct varlink_client *client, short event)
{
    struct pollfd socket = {.fd = client->socket, .events = event};
    uint64_t now = clock_now();
    struct timespec left = clock_timespec(client->deadline > now ? client->deadline - now : 0);
    int ready = ppoll(&socket, 1, client->deadline ? &left : nullptr, nullptr);
    if (ready < 0)
        return errno == EINTR ? 0 : -errno;
    return ready ? 0 : -ETIMEDOUT;
}

int varlink_call(struct varlink_client *client, const char *method, json_t *parameters, bool more, int fd)
{
    json_t *call = json_pack("{s:s+, s:o*, s:o*}", "method", strchr(method, '.') ? "" : BROKER_INTERFACE ".",
                             method, "parameters", parameters, "more", more ? json_true() : nullptr);
    char *text = json_dumps(call, JSON_COMPACT);
    json_decref(call);
    if (!text)
        return -ENOMEM;

    int error = 0;
    for (size_t done = 0, length = strlen(text) + 1; done < length && !error;) {
        ssize_t sent = varlink_send(client->socket, text + done, length - done, &fd, fd >= 0 && !done);
        if (sent >= 0)
            done += sent;
        else
            error = sent == -EAGAIN ? await(client, POLLOUT) : (int)sent;
    }
    free(text);
    /* A daemon that refuses a connection says why before it closes, so let the caller read that. */
    return error == -EPIPE ? 0 : error;
}

int varlink_parse_reply(const char *message, json_t **parameters)
{
    json_t *reply = json_loads(message, 0, nullptr);
    json_t *fields = json_object_get(reply, "parameters"), *error = json_object_get(reply, "error");
    int result = -EBADMSG;
    if (json_is_object(reply) && (!fields || json_is_object(fields)) && (!error || json_is_string(error))) {
        fields = fields ? json_incref(fields) : json_object();
        result = !fields ? -ENOMEM : error ? -EREMOTEIO : 0;
        if (error)
            json_object_set(fields, "error", error);
        if (fields)
            *parameters = fields;
    }
    json_decref(reply);
    return result;
}

int varlink_reply(struct varlink_client *client, json_t **parameters)
{
    const char *message;
    while (!(message = varlink_next(&client->inbox))) {
        int error = await(client, POLLIN);
        ssize_t received = error ? error : varlink_receive(&client->inbox, client->socket, MAX_REPLY_SIZE);
        if (received <= 0 && received != -EAGAIN)
            return received ? (int)received : -ECONNRESET;
    }
    return varlink_parse_reply(message, parameters);
}

void varlink_client_close(struct varlink_client *client)
{
    varlink_inbox_clear(&client->inbox);
    if (client->socket >= 0)
        close(client->socket);
    client->socket = -1;
}

/* A connection's state, and its outgoing half. For connection.c and replies.c alone. */
#pragma once

#include "daemon/api/connection.h"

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
    bool passed_fds, may_hold_call, postponed;
    uint64_t topic;
    uv_poll_t poll; /* most clients are served as they are accepted, so it is set up only when needed */
    int polled_events;
    struct varlink_inbox inbox;
    char *outbox;
    size_t sent, queued, capacity;
    struct long_reply {
        struct long_list list;
        size_t encoded;
        FILE *stream; /* null while there is none */
        char *text;
        size_t length;
    } long_reply;
    LIST_ENTRY(connection) link, in_state;
    TAILQ_ENTRY(connection) in_queue;
};

bool connection_has_unread_fds(const struct connection *connection);
void connection_empty_outbox(struct connection *connection);
void connection_set_state(struct connection *connection, enum connection_state state);

/* Returns the text so far, which the caller frees. */
char *connection_end_long_reply(struct connection *connection);

void connection_flush(struct connection *connection, const int *fds, unsigned fd_count);
char *error_text(const char *error, json_t *parameters);
char *refusal_text(const char *limit, unsigned maximum);

/* Takes over `text`. */
void connection_say_and_close(struct connection *connection, char *text);

void connection_continue_long_reply(struct connection *connection);

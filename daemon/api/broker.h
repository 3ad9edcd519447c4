/* The Varlink methods, and what they work on. */
#pragma once

#include "daemon/api/connection.h"
#include "daemon/loop/monitor.h"

struct broker {
    struct ledger ledger;
    struct monitor monitor;
    struct server server;
    const char *socket_path;
    unsigned members_per_user;
};

/* The server's `serve` and the ledger's `on_event`. Their context is the broker. */
void broker_serve(void *context, struct call *call);
void broker_on_event(void *context, enum member_event event, struct process *process);

/* For the methods' own use. Each of these fails the call if it returns false. */
void call_reject(struct call *call, const char *parameter);
bool call_number(struct call *call, const char *name, json_int_t minimum, json_int_t maximum,
                 json_int_t *value);
bool call_request(struct call *call, json_t **request);
bool call_subject(struct call *call, pid_t *subject); /* by a passed pidfd, else `pid`, else the caller */
bool call_owner_of(struct call *call, pid_t pid, uid_t *owner);

void method_join(struct broker *broker, struct call *call);

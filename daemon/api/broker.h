/* The Varlink methods, and what they work on. */
#pragma once

#include "daemon/api/connection.h"
#include "daemon/loop/monitor.h"

struct broker {
    struct ledger ledger;
    struct monitor monitor;
    struct server server;
    const char *socket_path;
    bool proc_hides; /* as of the last Watch */
};

/* The server's `serve` and the publisher's `on_event`. Their context is the broker. */
void broker_serve(void *context, struct call *call);
void broker_on_event(void *context, enum member_event event, struct process *process);

/* In join.c. */
void method_join(struct broker *broker, struct call *call);
void method_get_pages(struct broker *broker, struct call *call);
void method_leave(struct broker *broker, struct call *call);

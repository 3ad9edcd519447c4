/* Reading a call's parameters. Each function that returns false has failed the call. */
#pragma once

#include "daemon/api/connection.h"
#include "proto/request.h"

#define SERVICE_INTERFACE "org.varlink.service"

void call_reject(struct call *call, const char *parameter);
void call_deny(struct call *call);
void call_no_such_process(struct call *call, pid_t pid);

/* null if it is absent or null. */
json_t *call_parameter(const struct call *call, const char *name);

/* These leave `value` as it is if the parameter is absent. */
bool call_number(struct call *call, const char *name, json_int_t minimum, json_int_t maximum,
                 json_int_t *value);
bool call_job_id(struct call *call, uint64_t *value);

/* Fills an empty request, which the caller clears either way. */
bool call_request(struct call *call, struct request *request);

/* The process that a call is about: by a passed handle, else by `pid`, else the caller. */
bool call_subject(struct call *call, pid_t *subject);

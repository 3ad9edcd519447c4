#include "daemon/api/parameters.h"

#include <stdlib.h>

#include "common/rules/identity.h"
#include "common/sys/process_handle.h"

void call_reject(struct call *call, const char *parameter)
{
    call_fail(call, SERVICE_INTERFACE ".InvalidParameter", json_pack("{s:s}", "parameter", parameter));
}

void call_deny(struct call *call)
{
    call_fail(call, SERVICE_INTERFACE ".PermissionDenied", nullptr);
}

void call_no_such_process(struct call *call, pid_t pid)
{
    call_fail(call, "NoSuchProcess", json_pack("{s:i}", "pid", pid));
}

json_t *call_parameter(const struct call *call, const char *name)
{
    json_t *value = json_object_get(call->parameters, name);
    return json_is_null(value) ? nullptr : value;
}

bool call_number(struct call *call, const char *name, json_int_t minimum, json_int_t maximum,
                 json_int_t *value)
{
    const json_t *given = call_parameter(call, name);
    bool valid = !given || (json_is_integer(given) && json_integer_value(given) >= minimum &&
                            json_integer_value(given) <= maximum);
    if (!valid)
        call_reject(call, name);
    else if (given)
        *value = json_integer_value(given);
    return valid;
}

bool call_job_id(struct call *call, uint64_t *value)
{
    const json_t *given = call_parameter(call, "job_id");
    bool valid = !given || (*value = job_id_parse(json_string_value(given)));
    if (!valid)
        call_reject(call, "job_id");
    return valid;
}

bool call_request(struct call *call, struct request *request)
{
    const json_t *given = call_parameter(call, "request");
    const char *fault = given ? request_decode(request, given, variable_matters) : nullptr;
    if (fault)
        call_reject(call, fault);
    return !fault;
}

bool call_subject(struct call *call, pid_t *subject)
{
    json_int_t pid = call->peer.pid;
    if (!call_number(call, "pid", 1, INT32_MAX, &pid))
        return false;
    *subject = call->fd >= 0 ? process_behind(call->fd) : (pid_t)pid;
    return true;
}

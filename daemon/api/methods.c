/* Dispatch, and every method but Join. */
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"
#include "daemon/api/broker.h"
#include "daemon/api/explain.h"
#include "daemon/api/views.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/caps.h"
#include "daemon/ledger/seats.h"
#include "daemon/log.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"
#include "interfaces.h"

#define SERVICE_INTERFACE "org.varlink.service"

void call_reject(struct call *call, const char *parameter)
{
    call_fail(call, SERVICE_INTERFACE ".InvalidParameter", json_pack("{s:s}", "parameter", parameter));
}

static json_t *parameter(const struct call *call, const char *name)
{
    json_t *value = json_object_get(call->parameters, name);
    return json_is_null(value) ? NULL : value;
}

bool call_number(struct call *call, const char *name, json_int_t minimum, json_int_t maximum,
                 json_int_t *value)
{
    const json_t *given = parameter(call, name);
    bool valid = !given || (json_is_integer(given) && json_integer_value(given) >= minimum &&
                            json_integer_value(given) <= maximum);
    if (!valid)
        call_reject(call, name);
    else if (given)
        *value = json_integer_value(given);
    return valid;
}

bool call_request(struct call *call, json_t **request)
{
    json_t *given = parameter(call, "request");
    const char *fault = given ? request_fault(given) : NULL;
    if (fault)
        call_reject(call, fault);
    else
        *request = given ? json_incref(given) : json_object();
    return !fault;
}

/* A pidfd names its process across PID namespaces. 0 if it is none, or the process cannot be seen. */
static pid_t pid_behind(int pidfd)
{
    char text[512];
    file_read(text, sizeof text, "/proc/self/fdinfo/%d", pidfd);
    const char *field = strstr(text, "\nPid:");
    long pid = field ? strtol(field + strlen("\nPid:"), NULL, 10) : 0;
    return pid > 0 ? (pid_t)pid : 0;
}

bool call_subject(struct call *call, pid_t *subject)
{
    json_int_t pid = call->peer.pid;
    if (!call_number(call, "pid", 1, INT_MAX, &pid))
        return false;
    *subject = call->fd >= 0 ? pid_behind(call->fd) : (pid_t)pid;
    return true;
}

/* The effective user, which is also what the kernel reports for a connection. */
bool call_owner_of(struct call *call, pid_t pid, uid_t *owner)
{
    char text[1024], *field;
    file_read(text, sizeof text, "/proc/%d/status", pid);
    if (!(field = strstr(text, "\nUid:"))) {
        call_fail(call, "NoSuchProcess", json_pack("{s:i}", "pid", pid));
        return false;
    }
    strtoul(field + strlen("\nUid:"), &field, 10);
    *owner = strtoul(field, NULL, 10);
    return true;
}

static void method_leave(struct broker *broker, struct call *call)
{
    json_int_t pid = call->peer.pid;
    if (!call_number(call, "pid", 1, INT_MAX, &pid))
        return;
    struct process *process = monitor_catch_up(&broker->monitor, (pid_t)pid);
    if (!process) {
        call_fail(call, "NoSuchProcess", json_pack("{s:I}", "pid", pid));
    } else if (call->peer.uid != 0 && call->peer.uid != process->uid) {
        call_fail(call, SERVICE_INTERFACE ".PermissionDenied", NULL);
    } else {
        monitor_remove(&broker->monitor, process);
        publish_all(&broker->ledger);
        call_reply(call, NULL);
    }
}

static void catch_up(struct broker *broker)
{
    if (machine_follow_hotplug(&broker->ledger.machine))
        monitor_node_changed(&broker->monitor);
    publish_all(&broker->ledger);
}

static void method_status(struct broker *broker, struct call *call)
{
    char *text;
    size_t length;
    FILE *out = must(open_memstream(&text, &length));
    catch_up(broker);
    fputs("{\"parameters\":", out);
    view_status(out, &broker->ledger, broker->socket_path, json_is_true(parameter(call, "cores")));
    fputs("}", out);
    if (fclose(out) != 0)
        abort();
    call_send(call, text, NULL, 0);
}

/* A process's own seat, else the first of its job's or of a job that it started. -1 if there is none. */
static int seat_for(const struct ledger *ledger, const struct process *process)
{
    if (process->seat >= 0)
        return process->seat;
    if (process->job->seats)
        return (int)process->job->first_seat;
    FOREACH_PROCESS(other, ledger)
        if (other->parent == process)
            return seat_for(ledger, other);
    return -1;
}

static void method_explain(struct broker *broker, struct call *call)
{
    struct ledger *ledger = &broker->ledger;
    pid_t pid;
    json_t *request = NULL;
    uid_t owner;
    if (!call_subject(call, &pid) || !call_owner_of(call, pid, &owner) || !call_request(call, &request))
        return;
    catch_up(broker);
    struct process *known = ledger_find(ledger, pid);
    known = known ? known : ledger_find_ancestor(ledger, pid, owner);
    struct process *process = known ? known : trial_begin(ledger, pid, owner, request);
    int seat = seat_for(ledger, process);
    char *member = seat < 0 ? NULL : view_member(ledger, ledger->seats[seat].process, seat);
    json_t *reply = member ? json_pack("{s:b, s:o, s:o}", "joined", known != NULL, "member",
                                       json_loads(member, 0, NULL), "steps", explain_seat(ledger, seat))
                           : NULL;
    free(member);
    if (!known)
        trial_end(ledger, process);
    if (reply)
        call_reply(call, reply);
    else
        call_fail(call, "NoSuchProcess", json_pack("{s:i}", "pid", pid));
    json_decref(request);
}

/* Takes over `member`, which may be NULL. */
static char *event_text(const char *event, char *member)
{
    char *text;
    if (asprintf(&text, "{\"continues\":true,\"parameters\":{\"event\":\"%s\"%s%s}}", event,
                 member ? ",\"member\":" : "", member ? member : "") < 0)
        abort();
    free(member);
    return text;
}

static void method_watch(struct broker *broker, struct call *call)
{
    if (!call->more) {
        call_fail(call, SERVICE_INTERFACE ".ExpectedMore", NULL);
        return;
    }
    catch_up(broker);
    FOREACH_PROCESS(process, &broker->ledger)
        if (process->seat >= 0)
            call_send(call, event_text("present", view_member(&broker->ledger, process, process->seat)), NULL,
                      0);
    call_send(call, event_text("ready", NULL), NULL, 0);
    call_subscribe(call);
}

void broker_on_event(void *context, enum member_event event, struct process *process)
{
    static const char *const names[] = {
        [MEMBER_JOINED] = "joined", [MEMBER_CHANGED] = "changed", [MEMBER_LEFT] = "left"};
    struct broker *broker = context;
    if (event != MEMBER_CHANGED)
        log_member(names[event], process->pid, process->uid, process->job->name, process->budget);
    if (!broker->server.subscribers)
        return;
    /* Only a departure can find the seats stale: an earlier one in this turn of the loop has left them so. */
    seats_grant(&broker->ledger);
    char *text = event_text(names[event], view_member(&broker->ledger, process, process->seat));
    server_broadcast(&broker->server, text);
    free(text);
}

/* By id, else by name, else by the pid of one of its processes. */
static struct job *find_job(const struct ledger *ledger, struct call *call, const char *wanted)
{
    char id[JOB_ID_SIZE];
    struct job *job, *found = NULL;
    json_t *ids = json_array();
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger) {
        if (strcmp(view_job_id(id, job->id), wanted) == 0 || strcmp(job->name, wanted) == 0) {
            found = job;
            json_array_append_new(ids, json_string(id));
        }
    }
    const struct process *process = ledger_find(ledger, (pid_t)text_number(wanted, INT_MAX));
    found = found ? found : process ? process->job : NULL;
    if (json_array_size(ids) > 1) {
        call_fail(call, "AmbiguousJob", json_pack("{s:s, s:O}", "job", wanted, "ids", ids));
        found = NULL;
    } else if (!found) {
        call_fail(call, "NoSuchJob", json_pack("{s:s}", "job", wanted));
    }
    json_decref(ids);
    return found;
}

static void method_set_cap(struct broker *broker, struct call *call)
{
    json_int_t uid = -1, threads = 0;
    const char *wanted = json_string_value(parameter(call, "job"));
    const struct job *job = NULL;
    if (call->peer.uid != 0 && call->peer.uid != geteuid()) {
        call_fail(call, SERVICE_INTERFACE ".PermissionDenied", NULL);
        return;
    }
    if (!call_number(call, "uid", 0, UINT32_MAX - 1, &uid) ||
        !call_number(call, "threads", 1, MAX_THREADS, &threads))
        return;
    if (!wanted == (uid < 0)) {
        call_reject(call, "job");
        return;
    }
    if (wanted && !(job = find_job(&broker->ledger, call, wanted)))
        return;
    int error = caps_set(&broker->ledger, (struct cap){job ? job->id : 0, job ? job->uid : uid, threads});
    publish_all(&broker->ledger);
    if (error)
        call_fail(call, "Unavailable",
                  json_pack("{s:s+}", "reason", "the cap holds but could not be saved: ", strerror(-error)));
    else
        call_reply(call, NULL);
}

static void method_get_info(struct broker *broker, struct call *call)
{
    (void)broker;
    call_reply(call, json_pack("{s:s, s:s, s:s, s:s, s:[s, s]}", "vendor", "allot", "product", "allotd",
                               "version", ALLOT_VERSION, "url", "man:allotd(8)", "interfaces",
                               SERVICE_INTERFACE, BROKER_INTERFACE));
}

static const char *description_of(const char *interface, size_t length)
{
    if (length == strlen(BROKER_INTERFACE) && strncmp(interface, BROKER_INTERFACE, length) == 0)
        return io_allot_Broker;
    return length == strlen(SERVICE_INTERFACE) && strncmp(interface, SERVICE_INTERFACE, length) == 0
               ? org_varlink_service
               : NULL;
}

static void method_get_description(struct broker *broker, struct call *call)
{
    (void)broker;
    const char *interface = json_string_value(parameter(call, "interface"));
    const char *description = interface ? description_of(interface, strlen(interface)) : NULL;
    if (description)
        call_reply(call, json_pack("{s:s}", "description", description));
    else if (interface)
        call_fail(call, SERVICE_INTERFACE ".InterfaceNotFound", json_pack("{s:s}", "interface", interface));
    else
        call_reject(call, "interface");
}

void broker_serve(void *context, struct call *call)
{
    static const struct {
        const char *name;
        void (*serve)(struct broker *broker, struct call *call);
    } methods[] = {
        {BROKER_INTERFACE ".Join", method_join},
        {BROKER_INTERFACE ".Leave", method_leave},
        {BROKER_INTERFACE ".Status", method_status},
        {BROKER_INTERFACE ".Explain", method_explain},
        {BROKER_INTERFACE ".Watch", method_watch},
        {BROKER_INTERFACE ".SetCap", method_set_cap},
        {SERVICE_INTERFACE ".GetInfo", method_get_info},
        {SERVICE_INTERFACE ".GetInterfaceDescription", method_get_description},
    };
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++) {
        if (strcmp(call->method, methods[i].name) == 0) {
            methods[i].serve(context, call);
            return;
        }
    }
    const char *dot = strrchr(call->method, '.');
    size_t length = dot ? (size_t)(dot - call->method) : 0;
    if (description_of(call->method, length))
        call_fail(call, SERVICE_INTERFACE ".MethodNotFound", json_pack("{s:s}", "method", call->method));
    else
        call_fail(call, SERVICE_INTERFACE ".InterfaceNotFound",
                  json_pack("{s:s%}", "interface", call->method, length));
}

/* Dispatch, and the methods that inspect and cap the ledger. */
#include <unistd.h>

#include "common/sys/text.h"
#include "daemon/api/broker.h"
#include "daemon/api/explain.h"
#include "daemon/api/parameters.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/caps.h"
#include "daemon/ledger/members.h"
#include "daemon/log.h"

static const char broker_description[] = {
#embed "../../proto/io.allot.Broker.varlink"
    , '\0'};
static const char service_description[] = {
#embed "../../proto/org.varlink.service.varlink"
    , '\0'};

static void method_status(struct broker *broker, struct call *call)
{
    const struct ledger *ledger = &broker->ledger;
    struct viewer viewer = viewer_of(call->peer.uid);
    if (call_is_abandoned(call))
        return;
    viewer.only_job = json_string_value(call_parameter(call, "job"));
    monitor_catch_up(&broker->monitor);
    size_t count;
    struct member_view *members = view_members(ledger, &viewer, &count);
    call_reply_with_list(
        call, view_status(ledger, broker->socket_path, json_is_true(call_parameter(call, "cores")), &viewer),
        (struct long_list){"members", members, count, sizeof(struct member_view), view_encode_member});
}

static json_t *member_json(const struct ledger *ledger, const struct process *process, int member,
                           const struct viewer *viewer)
{
    struct member_view view;
    view_member(&view, ledger, process, member, viewer);
    return view_encode_member(&view);
}

/* The process itself, else the first member of its job or of a job that it started. -1 if there is none. */
static int member_for(const struct ledger *ledger, const struct process *process)
{
    for (unsigned depth = 0; process && depth < MAX_ANCESTORS; depth++) {
        if (process->member >= 0 || process->job->members)
            return process->member >= 0 ? process->member : (int)process->job->first_member;
        const struct process *child = ledger_first(ledger);
        while (child && child->parent != process)
            child = ledger_next(child);
        process = child;
    }
    return -1;
}

static void explain(struct ledger *ledger, struct call *call, pid_t pid, struct request *request)
{
    struct viewer viewer = viewer_of(call->peer.uid);
    struct process_status status;
    struct process_stat stat;
    if (process_read_status(pid, &status) < 0 || process_read_stat(pid, &stat) < 0 ||
        (viewer.proc_hides && !viewer_sees(&viewer, status.uid))) {
        call_no_such_process(call, pid);
        return;
    }
    struct process *outsider = process_new(ledger, pid, status.uid, &stat, request),
                   *known = ledger_find(ledger, pid);
    known = known ? known : ledger_find_parent(ledger, outsider);
    if (!known)
        trial_begin(ledger, outsider);
    int member = member_for(ledger, known ? known : outsider);
    if (member < 0)
        call_no_such_process(call, pid);
    else
        call_reply(call,
                   json_pack("{s:b, s:o, s:o}", "joined", known != nullptr, "member",
                             member_json(ledger, ledger->roster.members[member].process, member, &viewer),
                             "steps", explain_member(ledger, member, &viewer)));
    if (known)
        process_free(outsider);
    else
        trial_end(ledger, outsider);
}

static void method_explain(struct broker *broker, struct call *call)
{
    pid_t pid;
    struct request request = EMPTY_REQUEST;
    if (call_subject(call, &pid) && call_request(call, &request)) {
        monitor_catch_up(&broker->monitor);
        explain(&broker->ledger, call, pid, &request);
    }
    request_clear(&request);
}

static void method_list_job(struct broker *broker, struct call *call)
{
    uint64_t id = 0;
    char text[JOB_ID_SIZE];
    if (!call_job_id(call, &id))
        return;
    struct process_status caller, status;
    const struct job *job = ledger_find_job(&broker->ledger, id, call->peer.uid ? call->peer.uid : ANY_USER);
    if (!job || process_read_status(call->peer.pid, &caller) < 0) {
        call_fail(call, "NoSuchJob", json_pack("{s:s}", "job", job_id_format(id, text)));
        return;
    }
    json_t *pids = json_array();
    const struct process *process;
    TAILQ_FOREACH(process, &job->processes, in_job) {
        if (caller.namespaces == 1)
            json_array_append_new(pids, json_integer(process->pid));
        else if (process_read_status(process->pid, &status) == 0 && status.namespaces >= caller.namespaces)
            json_array_append_new(pids, json_integer(status.pids[caller.namespaces - 1]));
    }
    call_reply(call, json_pack("{s:o}", "pids", pids));
}

struct event {
    const struct broker *broker;
    const char *name;
    const struct process *process;
};

static json_t *compose_event(void *context, uid_t uid)
{
    const struct event *event = context;
    struct viewer viewer = {uid, uid == 0 || uid == geteuid(), event->broker->proc_hides};
    return json_pack("{s:s, s:o}", "event", event->name, "member",
                     member_json(&event->broker->ledger, event->process, event->process->member, &viewer));
}

static void method_watch(struct broker *broker, struct call *call)
{
    uint64_t job = 0;
    if (!call->more) {
        call_fail(call, SERVICE_INTERFACE ".ExpectedMore", nullptr);
    } else if (call_job_id(call, &job)) {
        monitor_catch_up(&broker->monitor);
        broker->proc_hides = proc_hides_processes();
        FOREACH_PROCESS(process, &broker->ledger)
            if (process->member >= 0 && (!job || process->job->id == job))
                call_reply_continues(
                    call, compose_event(&(struct event){broker, "present", process}, call->peer.uid));
        call_reply_continues(call, json_pack("{s:s}", "event", "ready"));
        call_subscribe(call, job);
    }
}

void broker_on_event(void *context, enum member_event event, struct process *process)
{
    static const char *const names[] = {
        [MEMBER_JOINED] = "joined", [MEMBER_CHANGED] = "changed", [MEMBER_LEFT] = "left"};
    struct broker *broker = context;
    if (event != MEMBER_CHANGED)
        log_member(names[event], process->pid, process->uid, process->job->name, process->published.budget);
    if (LIST_EMPTY(&broker->server.subscribers))
        return;
    /* Only a departure can find the roster out of date: an earlier one in this turn of the loop has left it
     * so. */
    ledger_update(&broker->ledger);
    server_broadcast(&broker->server, process->job->id, compose_event,
                     &(struct event){broker, names[event], process});
}

/* By id, else by name, else by the pid of one of its processes. */
static struct job *find_job(const struct ledger *ledger, struct call *call, const char *wanted)
{
    char id[JOB_ID_SIZE];
    struct job *job, *found = nullptr;
    json_t *ids = json_array();
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger) {
        if (strcmp(job_id_format(job->id, id), wanted) == 0 || strcmp(job->name, wanted) == 0) {
            found = job;
            json_array_append_new(ids, json_string(id));
        }
    }
    const struct process *process = ledger_find(ledger, (pid_t)text_number(wanted, INT_MAX));
    found = found ? found : process ? process->job : nullptr;
    if (json_array_size(ids) > 1) {
        call_fail(call, "AmbiguousJob", json_pack("{s:s, s:O}", "job", wanted, "ids", ids));
        found = nullptr;
    } else if (!found) {
        call_fail(call, "NoSuchJob", json_pack("{s:s}", "job", wanted));
    }
    json_decref(ids);
    return found;
}

static void method_set_cap(struct broker *broker, struct call *call)
{
    json_int_t uid = -1, threads = 0;
    const char *wanted = json_string_value(call_parameter(call, "job"));
    const struct job *job = nullptr;
    if (call->peer.uid != 0 && call->peer.uid != geteuid()) {
        call_deny(call);
        return;
    }
    if (!call_number(call, "uid", 0, UINT32_MAX - 1, &uid) ||
        !call_number(call, "threads", 1, MAX_THREADS, &threads))
        return;
    if (!wanted == (uid < 0)) {
        call_reject(call, "job");
        return;
    }
    monitor_catch_up(&broker->monitor);
    if (wanted && !(job = find_job(&broker->ledger, call, wanted)))
        return;
    int error = caps_set(&broker->ledger, (struct cap){job ? job->id : 0, job ? job->uid : uid, threads});
    publish_all(&broker->monitor.publisher);
    if (error)
        call_fail(call, "Unavailable",
                  json_pack("{s:s+}", "reason", "the cap holds but could not be saved: ", strerror(-error)));
    else
        call_reply(call, nullptr);
}

static void method_get_info(struct broker *, struct call *call)
{
    call_reply(call, json_pack("{s:s, s:s, s:s, s:s, s:[s, s]}", "vendor", "allot", "product", "allotd",
                               "version", ALLOT_VERSION, "url", "man:allotd(8)", "interfaces",
                               SERVICE_INTERFACE, BROKER_INTERFACE));
}

static const char *description_of(const char *interface, size_t length)
{
    if (length == strlen(BROKER_INTERFACE) && strncmp(interface, BROKER_INTERFACE, length) == 0)
        return broker_description;
    return length == strlen(SERVICE_INTERFACE) && strncmp(interface, SERVICE_INTERFACE, length) == 0
               ? service_description
               : nullptr;
}

static void method_get_description(struct broker *, struct call *call)
{
    const char *interface = json_string_value(call_parameter(call, "interface"));
    const char *description = interface ? description_of(interface, strlen(interface)) : nullptr;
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
        {BROKER_INTERFACE ".GetPages", method_get_pages},
        {BROKER_INTERFACE ".ListJob", method_list_job},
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
            /* The client has its reply. What its call changed for others is still charged to its user. */
            publish_all(&((struct broker *)context)->monitor.publisher);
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

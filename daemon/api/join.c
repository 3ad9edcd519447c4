/* The Join method. */
#include <errno.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/api/broker.h"
#include "daemon/api/views.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/seats.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"
#include "proto/request.h"

struct applicant {
    pid_t pid;
    uid_t uid;
    int pidfd;
    struct process_stat stat;
    json_t *request;
};

static void fail_unavailable(struct call *call, int error)
{
    call_fail(call, "Unavailable", json_pack("{s:s}", "reason", strerror(-error)));
}

static bool identify(struct call *call, struct applicant *applicant)
{
    if (!call_subject(call, &applicant->pid))
        return false;
    /* The daemon's own pidfd, so that it shares no flags with the client's. It is opened first: whatever is
     * read by pid is about this process if the pidfd is still alive afterwards. */
    applicant->pidfd = process_open(applicant->pid);
    int error = applicant->pidfd < 0 ? applicant->pidfd : process_read_stat(applicant->pid, &applicant->stat);
    if (!error && !call_owner_of(call, applicant->pid, &applicant->uid))
        return false;
    if (!error && (process_has_ended(applicant->pidfd) || (call->fd >= 0 && process_has_ended(call->fd))))
        error = -ESRCH;
    if (is_shortage(error))
        fail_unavailable(call, error);
    else if (error)
        call_fail(call, "NoSuchProcess", json_pack("{s:i}", "pid", applicant->pid));
    else if (call->peer.uid != 0 && call->peer.uid != applicant->uid)
        call_fail(call, "org.varlink.service.PermissionDenied", NULL);
    else
        return true;
    return false;
}

/* At most: its job may have reserved them already. */
static unsigned ranks_declared(const struct process *process)
{
    const struct facts *facts = &process->facts;
    return smaller(at_least_one(facts->starts) * at_least_one(smaller(facts->identity.ranks, MAX_RANKS)),
                   MAX_RANKS);
}

static bool within_member_limit(struct broker *broker, struct call *call, const struct process *newcomer)
{
    uint64_t count = ranks_declared(newcomer);
    const struct job *job;
    if (count + broker->ledger.process_count + broker->ledger.seat_count <= broker->members_per_user)
        return true;
    TAILQ_FOREACH(job, &broker->ledger.jobs, in_ledger) {
        const struct process *process;
        if (job->uid != newcomer->uid)
            continue;
        count += job->reserved;
        TAILQ_FOREACH(process, &job->processes, in_job)
            count++;
    }
    if (count > broker->members_per_user)
        call_refuse(call, "members per user", broker->members_per_user);
    return count <= broker->members_per_user;
}

/* The count that an unmodified program already runs. 0 if it is about to be told, or nothing says. */
static unsigned running_count(const struct process *process)
{
    const char *exported = request_variable(process->request, "OMP_NUM_THREADS");
    if (process->facts.kind == KIND_FOUND && exported)
        return smaller(strtoul(exported, NULL, 10), MAX_THREADS);
    return json_integer_value(json_object_get(process->request, "running"));
}

/* Returns the process, or NULL once the call has been answered. */
static struct process *admit(struct broker *broker, struct call *call, struct applicant *applicant)
{
    struct ledger *ledger = &broker->ledger;
    struct process *ancestor = ledger_find_ancestor(ledger, applicant->stat.parent, applicant->uid);
    struct process *process = process_new(ledger, applicant->pid, applicant->uid, applicant->request);
    int error = 0;
    if (process_is_guest(process, ancestor)) {
        call_reply(call, json_pack("{s:i, s:i, s:i, s:b}", "threads", 1, "available", 1, "processors",
                                   ledger->machine.node->processors, "guest", true));
    } else if (within_member_limit(broker, call, process) &&
               !(error = store_create(&ledger->store, &process->stored))) {
        struct record *record = record_of(process);
        process_read_affinity(ledger, process, ancestor);
        if (!(error = store_write_request(&ledger->store, &process->stored, process->request))) {
            record->started = applicant->stat.started;
            record->uid = process->uid;
            record->joined_at = clock_now();
            record->attached = process->facts.kind == KIND_LIBRARY;
            record->running = running_count(process);
            process_enrol(ledger, process, ancestor);
            record->pid = process->pid;
            monitor_follow(&broker->monitor, process, applicant->pidfd);
            applicant->pidfd = -1;
            return process;
        }
        store_remove(&ledger->store, &process->stored);
    }
    if (error)
        fail_unavailable(call, error);
    process_free(process);
    return NULL;
}

/* Returns false once the call has been answered. */
static bool replace_request(struct broker *broker, struct call *call, struct process *process,
                            json_t *request)
{
    struct ledger *ledger = &broker->ledger;
    struct process *renewed = process_new(ledger, process->pid, process->uid, request);
    bool declares_more = ranks_declared(renewed) > ranks_declared(process);
    bool fits = !declares_more || within_member_limit(broker, call, renewed);
    process_free(renewed);
    if (!fits)
        return false;
    int error = store_write_request(&ledger->store, &process->stored, request);
    if (error) {
        fail_unavailable(call, error);
        return false;
    }
    json_decref(process->request);
    process->request = json_incref(request);
    process_interpret(ledger, process);
    return true;
}

/* A process that has joined through the library has said for itself what it sees. */
static bool follow_exec(struct broker *broker, struct call *call, struct process *process, json_t *request)
{
    json_t *updated = must(json_deep_copy(process->request));
    bool changed =
        !record_of(process)->attached && visible_adopt(updated, json_object_get(request, "environment"));
    bool accepted = !changed || replace_request(broker, call, process, updated);
    if (changed && accepted)
        process_reenrol(&broker->ledger, process, false);
    json_decref(updated);
    return accepted;
}

/* A process that is in the ledger asks again: it joins through the library, or execs another `allot run`. */
static bool readmit(struct broker *broker, struct call *call, struct process *process, json_t *request)
{
    struct ledger *ledger = &broker->ledger;
    const char *kind = json_string_value(json_object_get(request, "kind"));
    bool launches = kind && strcmp(kind, "run") == 0;
    bool late = json_object_get(request, "running") != NULL;
    if (json_is_true(json_object_get(request, "execed")) && process->facts.kind != KIND_LIBRARY)
        return follow_exec(broker, call, process, request);
    /* A helper asks again whenever it has not heard from a daemon. That tells nothing new, unless the
     * program's own library reached this daemon first. */
    if ((kind && strcmp(kind, "found") == 0) || (late && process->facts.kind != KIND_LIBRARY))
        return true;
    request_carry_over(request, process);
    if (!replace_request(broker, call, process, request))
        return false;
    struct record *record = record_of(process);
    if (!late) {
        record->attached = !launches;
        record->last_report = (struct report){0};
    }
    if (launches)
        record->running = running_count(process);
    process_reenrol(ledger, process, launches);
    return true;
}

/* What to export to a job: it must not be too large for any of its ranks. */
static void count_for(const struct ledger *ledger, const struct process *process, unsigned *threads,
                      unsigned *available)
{
    const struct job *job = process->job;
    *threads = *available = MAX_THREADS;
    for (unsigned seat = job->first_seat; seat < job->first_seat + job->seats; seat++) {
        const struct grant *grant = &ledger->policy.grants[seat];
        if (process->seat < 0 || (int)seat == process->seat) {
            *threads = smaller(*threads, grant->guaranteed);
            *available = smaller(*available, grant->available);
        }
    }
    if (!job->seats)
        *threads = *available = at_least_one(record_of(process)->running);
    const struct facts *facts = &process->facts;
    bool unknown_ranks =
        facts->script && !facts->starts && facts->identity.rank < 0 && record_of(process)->slot < 0;
    if (unknown_ranks && !facts->visibility.seen.count && !facts->identity.pin &&
        !record_of(process)->attached)
        *threads = 0;
}

static bool answer(struct broker *broker, struct call *call, struct process *process, bool with_pages)
{
    struct ledger *ledger = &broker->ledger;
    unsigned threads, available;
    int error = with_pages ? store_open_for_client(&ledger->store, &process->stored) : 0;
    if (error) {
        fail_unavailable(call, error);
        return false;
    }
    seats_grant(ledger);
    count_for(ledger, process, &threads, &available);
    publish_counts(ledger, process);
    struct record *record = record_of(process);
    if (!record->attached && !record->running && threads) {
        record->running = threads;
        ledger_mark_stale(ledger, process->job);
    }
    char *text;
    if (asprintf(&text, "{\"parameters\":{\"threads\":%u,\"available\":%u,\"processors\":%u}}", threads,
                 available, ledger->machine.node->processors) < 0)
        abort();
    return call_send(call, text, process->stored.for_client, with_pages ? 2 : 0);
}

static void join(struct broker *broker, struct call *call, struct applicant *applicant, bool with_pages)
{
    if (machine_follow_hotplug(&broker->ledger.machine))
        monitor_node_changed(&broker->monitor);
    struct process *known = monitor_catch_up(&broker->monitor, applicant->pid), *process = known;
    bool was_attached = known && record_of(known)->attached;
    if (known && known->uid != applicant->uid) {
        call_fail(call, "org.varlink.service.PermissionDenied", NULL);
        return;
    }
    if (known ? !readmit(broker, call, known, applicant->request)
              : !(process = admit(broker, call, applicant)))
        return;
    bool delivered = answer(broker, call, process, with_pages);
    stored_finish_join(&process->stored);
    /* A client that gave up waiting runs on a count of its own, and will ask again. */
    if (!delivered && !known)
        monitor_remove(&broker->monitor, process);
    else if (!delivered && !was_attached && record_of(process)->attached)
        monitor_detach(&broker->monitor, process);
}

void method_join(struct broker *broker, struct call *call)
{
    struct applicant applicant = {.pidfd = -1};
    bool with_pages = json_is_true(json_object_get(call->parameters, "pages"));
    if (with_pages && !call_may_pass_fds(call))
        call_refuse(call, "unread replies with descriptors per connection", 1);
    else if (call_request(call, &applicant.request) && identify(call, &applicant))
        join(broker, call, &applicant, with_pages);
    json_decref(applicant.request);
    if (applicant.pidfd >= 0)
        close(applicant.pidfd);
}

/* Entering and leaving the ledger.
 *
 * Join serves five operations. Each has a function here, which either admits a newcomer or restates a process
 * that is in the ledger, and all end in answer():
 *
 *   launch()       `allot run` or `allot env` starts a job
 *   launch_late()  its helper does so afterwards, because no daemon answered or the daemon has lost the job
 *   add_found()    the helper has found a rank
 *   follow_exec()  the helper has seen the job's first process pick devices by exec
 *   attach()       a program joins, or says something new about itself, through the library */
#include <argz.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/process_handle.h"
#include "daemon/api/broker.h"
#include "daemon/api/parameters.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/members.h"
#include "daemon/memory.h"

struct join {
    struct broker *broker;
    struct call *call;
    bool with_pages;
    struct request request;

    pid_t pid;
    uid_t uid;
    int handle;
    struct process_stat stat;
    struct process *known; /* null for a newcomer */
};

static void fail_unavailable(struct call *call, int error)
{
    call_fail(call, "Unavailable", json_pack("{s:s}", "reason", strerror(-error)));
}

/* Finds out which process the call is about, and that it is the caller's to enter. */
static bool identify(struct join *join)
{
    struct call *call = join->call;
    struct process_status status;
    if (!call_subject(call, &join->pid))
        return false;
    /* The daemon's own handle, so that it shares no flags with the client's. It is opened first: whatever is
     * read by pid is about this process if the handle is still alive afterwards. */
    join->handle = process_open(join->pid);
    int error = join->handle < 0 ? join->handle : process_read_stat(join->pid, &join->stat);
    if (!error && !(error = process_read_status(join->pid, &status)))
        join->uid = status.uid;
    if (!error && (process_has_ended(join->handle) || (call->fd >= 0 && process_has_ended(call->fd))))
        error = -ESRCH;
    join->known = error ? nullptr : monitor_find_current(&join->broker->monitor, join->pid);
    if (is_shortage(error))
        fail_unavailable(call, error);
    else if (error)
        call_no_such_process(call, join->pid);
    else if ((call->peer.uid != 0 && call->peer.uid != join->uid) ||
             (join->known && join->known->uid != join->uid))
        call_deny(call);
    else
        return true;
    return false;
}

/* At most: its job may have reserved them already. */
static unsigned ranks_declared(const struct facts *facts)
{
    return smaller(at_least_one(facts->starts) * at_least_one(smaller(facts->identity.ranks, MAX_RANKS)),
                   MAX_RANKS);
}

/* Whether the user may have this many more members and bytes of requests. */
static bool within_limits(const struct join *join, unsigned more_members, size_t more_bytes)
{
    struct ledger *ledger = &join->broker->ledger;
    const struct user *user = users_get(&ledger->users, join->uid);
    if (more_members && user->processes + user->reserved_ranks + more_members > ledger->members_per_user)
        call_refuse(join->call, "members per user", ledger->members_per_user);
    else if (user->request_bytes + more_bytes > MAX_REQUEST_BYTES_PER_USER)
        call_refuse(join->call, "request bytes per user", MAX_REQUEST_BYTES_PER_USER);
    else
        return true;
    return false;
}

/* A Slurm task may run a thread on each CPU that its user has asked for, however many devices it has. Some
 * programs are told that number twice, and abort if OMP_NUM_THREADS disagrees. */
static bool keeps_count_of_task(const struct ledger *ledger, const struct process *process)
{
    const struct identity *identity = &process->facts.identity;
    if (process->member < 0 || process->record.attached || identity->pin || !identity->ceiling ||
        identity->ceiling > identity->slurm_task_cpus)
        return false;
    const struct claim *claim = &ledger->roster.claims[process->member];
    for (unsigned i = 0; i < claim->limit_count; i++)
        if (claim->limits[i].threads < identity->ceiling)
            return false;
    return claim->scope >= 0;
}

/* The count to export. It must not be too large for any rank that the process may start. */
static unsigned count_to_export(const struct ledger *ledger, const struct process *process, unsigned granted)
{
    const struct facts *facts = &process->facts;
    const struct terms *terms = &process->record.terms;
    if (keeps_count_of_task(ledger, process))
        return facts->identity.ceiling;
    if (process->member < 0 || facts->identity.rank >= 0 || process->record.slot >= 0 ||
        facts->identity.pin || process->record.attached || !(terms->script || terms->guessed))
        return granted;
    /* Its ranks are unknown. With devices, there may be one for each under every limit that it has. */
    const struct claim *claim = &ledger->roster.claims[process->member];
    unsigned ranks = facts->visibility.seen.count;
    for (unsigned i = 0; ranks && i < claim->limit_count; i++)
        granted = smaller(granted, at_least_one(claim->limits[i].threads / ranks));
    return ranks || !terms->script ? granted : 0;
}

/* The NUMA node of a rank's home, if that lies on one of several. Any other member's home may move or grow,
 * and a process can change the preference of only one thread. */
static json_t *preferred_numa(const struct ledger *ledger, const struct process *process)
{
    const struct node *node = ledger->machine.node;
    if (!process_binds(ledger, process) || (process->facts.device < 0 && process->facts.identity.rank < 0) ||
        node->domains[0].numa == node->domains[node->domain_count - 1].numa)
        return nullptr;
    struct core_list home = grant_of(ledger, process)->home;
    int numa = -1;
    for (unsigned i = 0; i < home.count; i++) {
        int its = node->domains[node->cores[home.cores[i]].domain].numa;
        if (i && its != numa)
            return nullptr;
        numa = its;
    }
    return numa >= 0 ? json_integer(numa) : nullptr;
}

/* A guest gets no FIFO, and only a provisional one gets the page. Returns whether the client has the reply.
 */
static bool send_reply(const struct join *join, struct process *process, unsigned threads, unsigned available,
                       unsigned fd_count, bool guest)
{
    struct ledger *ledger = &join->broker->ledger;
    char id[JOB_ID_SIZE], affinity[CPUSET_TEXT_SIZE];
    cpuset_format(&process->record.terms.affinity, affinity);
    fd_count = join->with_pages ? fd_count : 0;
    int error = fd_count ? store_open_for_client(&ledger->store, &process->stored) : 0;
    if (error)
        fail_unavailable(join->call, error);
    bool sent =
        !error &&
        call_reply_with_fds(
            join->call,
            json_pack("{s:s, s:i, s:i, s:i, s:s, s:o*, s:s*, s:o*}", "version", ALLOT_VERSION, "threads",
                      threads, "available", available, "processors", ledger->machine.node->processors,
                      "job_id", job_id_format(process->job->id, id), "guest", guest ? json_true() : nullptr,
                      "affinity", *affinity ? affinity : nullptr, "numa", preferred_numa(ledger, process)),
            process->stored.for_client, fd_count);
    stored_finish_join(&process->stored);
    return sent;
}

static bool answer(const struct join *join, struct process *process)
{
    struct ledger *ledger = &join->broker->ledger;
    publish_counts(&join->broker->monitor.publisher, process);
    struct grant grant =
        process->member >= 0 ? *grant_of(ledger, process) : job_smallest_grant(ledger, process->job);
    unsigned threads = count_to_export(ledger, process, grant.guaranteed);
    /* A program that does not follow its grant keeps the count that it is given now. */
    if (!process->record.attached && !process->record.running && threads) {
        process->record.running = threads;
        ledger_changed(ledger, CHANGE_MEMBERS);
    }
    process_save(process);
    return send_reply(join, process, threads, grant.available, 2, false);
}

/* Enters a newcomer that already runs `running` threads, or is about to be told if that is 0. */
static void admit(struct join *join, unsigned running)
{
    struct ledger *ledger = &join->broker->ledger;
    struct process *process = process_new(ledger, join->pid, join->uid, &join->stat, &join->request);
    struct process *parent = ledger_find_parent(ledger, process);
    if (process_is_guest(process, parent)) {
        unsigned threads = process->request.provisional ? at_least_one(parent->activity.threads) : 1;
        send_reply(join, parent, threads, threads, process->request.provisional, true);
    } else if (within_limits(join, ranks_declared(&process->facts), request_bytes(&process->request))) {
        process_inherit(ledger, process, parent);
        process->record.job = process_choose_job(ledger, process, parent);
        process->record.running = running;
        int error = monitor_admit(&join->broker->monitor, process, join->handle);
        if (!error) {
            join->handle = -1;
            /* A client that has given up waiting runs on a count of its own, and will ask again. */
            if (!answer(join, process))
                monitor_remove(&join->broker->monitor, process);
            return;
        }
        fail_unavailable(join->call, error);
    }
    process_free(process);
}

/* Gives a process that is in the ledger the call's request, and `terms`. If it cannot, it answers the call
 * and changes nothing. */
static bool restate(struct join *join, struct terms terms, bool attached)
{
    struct ledger *ledger = &join->broker->ledger;
    struct process *process = join->known;
    struct process restated = {.request = join->request, .record = process->record};
    /* Its mask may be allot's by now, so what confined it at first stands. */
    terms.affinity = process->record.terms.affinity;
    restated.record.terms = terms;
    restated.record.attached = attached;
    process_interpret(ledger, &restated);
    size_t bytes_before = request_bytes(&process->request), bytes = request_bytes(&join->request);
    if (!within_limits(join, excess(ranks_declared(&restated.facts), ranks_declared(&process->facts)),
                       excess(bytes, bytes_before)))
        return false;
    int error = store_write_request(&ledger->store, &process->stored, &restated.record, &restated.request);
    if (error) {
        fail_unavailable(join->call, error);
        return false;
    }
    process->user->request_bytes += bytes - bytes_before;
    join->request = process->request; /* to be cleared with the call */
    process->request = restated.request;
    process->record = restated.record;
    process_interpret(ledger, process);
    process->published.budget = 0; /* so that watchers hear of it, whatever its grant does */
    ledger_changed(ledger, CHANGE_MEMBERS);
    return true;
}

/* A job that has ranks at work keeps them, and so its first process stays in it. */
static void move_to_launched_job(struct ledger *ledger, struct process *process)
{
    struct record *record = &process->record;
    uint64_t job =
        process->has_descendants ? record->job : process_choose_job(ledger, process, process->parent);
    if (job != record->job) {
        record->slot = -1;
        memset(record->claimed, 0, sizeof record->claimed);
    }
    record->job = job;
    ledger_extract(ledger, process);
    ledger_insert(ledger, process);
}

/* The process is known if it has been through Slurm's prolog or `allot env`, or execs another `allot run`. */
static void launch(struct join *join)
{
    struct process *process = join->known;
    if (!process) {
        admit(join, 0);
    } else if (restate(join, terms_of(&join->request), false)) {
        process->record.running = 0;
        process->activity.last_report = (struct report){};
        move_to_launched_job(&join->broker->ledger, process);
        answer(join, process);
    }
}

/* It tells nothing new about a known process, unless the program's own library reached this daemon first. */
static void launch_late(struct join *join)
{
    struct process *process = join->known;
    if (!process) {
        admit(join, join->request.running);
        return;
    }
    struct terms terms = terms_of(&join->request);
    if (process->record.terms.kind == REQUEST_LIBRARY) {
        terms.affinity = process->record.terms.affinity;
        process->record.terms = terms;
        process->record.running = join->request.running;
        process_interpret(&join->broker->ledger, process);
        ledger_extract(&join->broker->ledger, process);
        ledger_insert(&join->broker->ledger, process);
    }
    answer(join, process);
}

static void add_found(struct join *join)
{
    const char *exported = request_variable(&join->request, "OMP_NUM_THREADS");
    if (join->known)
        answer(join, join->known);
    else
        admit(join, exported ? smaller(strtoul(exported, nullptr, 10), MAX_THREADS) : 0);
}

static void follow_exec(struct join *join)
{
    struct process *process = join->known;
    struct strings variables = {};
    argz_append(&variables.text, &variables.length, process->request.environment.text,
                process->request.environment.length);
    /* A process that has joined through the library has said for itself what it sees. */
    bool changed = !process->record.attached && visible_adopt(&variables, &join->request.environment);
    free(join->request.environment.text);
    join->request.environment = variables;
    if (!changed || restate(join, process->record.terms, false))
        answer(join, process);
}

static void attach_known(struct join *join)
{
    struct process *process = join->known;
    /* A program that states its count has joined before and goes on, so its last report stands. */
    bool goes_on = process->record.attached && join->request.running >= 0,
         was_attached = process->record.attached;
    struct terms terms = process->record.terms;
    terms.threads = join->request.threads ? (unsigned)join->request.threads : terms.threads;
    if (!restate(join, terms, true))
        return;
    if (!goes_on)
        process->activity.last_report = (struct report){};
    if (!answer(join, process) && !was_attached)
        monitor_detach(&join->broker->monitor, process);
}

/* After a wait for the daemon, a member's child may get in before that member. It is sent to ask again, and
 * is a guest then. */
static void dismiss_early_guests(struct broker *broker, pid_t pid)
{
    ledger_update(&broker->ledger);
    const struct process *member = ledger_find(&broker->ledger, pid);
    if (!member || !member->has_descendants)
        return;
    for (struct process *process = ledger_first(&broker->ledger), *next; process; process = next) {
        next = ledger_next(process);
        if (process->parent == member && process->record.terms.kind == REQUEST_LIBRARY &&
            process_is_guest(process, member))
            monitor_dismiss(&broker->monitor, process);
    }
}

static void attach(struct join *join)
{
    bool is_late = join->request.running >= 0 && !(join->known && join->known->record.attached);
    if (join->known)
        attach_known(join);
    else
        admit(join, 0);
    if (is_late)
        dismiss_early_guests(join->broker, join->pid);
}

static void choose_operation(struct join *join)
{
    const struct request *request = &join->request;
    if (request->execed && join->known)
        follow_exec(join);
    else if (request->kind == REQUEST_LIBRARY)
        attach(join);
    else if (request->kind == REQUEST_FOUND)
        add_found(join);
    else if (request->running >= 0)
        launch_late(join);
    else
        launch(join);
}

static void serve(struct broker *broker, struct call *call, bool with_pages,
                  void (*operation)(struct join *join))
{
    /* A backlog holds calls whose clients gave up long ago. Serving those would keep it from ever draining.
     */
    if (call_is_abandoned(call))
        return;
    struct join join = {broker, call, with_pages, EMPTY_REQUEST, .handle = -1};
    monitor_follow_hotplug(&broker->monitor);
    if (with_pages && !call_may_pass_fds(call)) {
        call_refuse(call, "unread replies with descriptors per connection", 1);
    } else if (call_request(call, &join.request) && identify(&join)) {
        ledger_update(&broker->ledger);
        operation(&join);
    }
    request_clear(&join.request);
    if (join.handle >= 0)
        close(join.handle);
}

void method_join(struct broker *broker, struct call *call)
{
    serve(broker, call, json_is_true(call_parameter(call, "pages")), choose_operation);
}

static void answer_if_known(struct join *join)
{
    if (join->known)
        answer(join, join->known);
    else
        call_no_such_process(join->call, join->pid);
}

void method_get_pages(struct broker *broker, struct call *call)
{
    serve(broker, call, true, answer_if_known);
}

void method_leave(struct broker *broker, struct call *call)
{
    json_int_t pid = call->peer.pid;
    if (!call_number(call, "pid", 1, INT_MAX, &pid))
        return;
    struct process *process = monitor_find_current(&broker->monitor, (pid_t)pid);
    if (!process) {
        call_no_such_process(call, (pid_t)pid);
    } else if (call->peer.uid != 0 && call->peer.uid != process->uid) {
        call_deny(call);
    } else {
        monitor_remove(&broker->monitor, process);
        publish_all(&broker->monitor.publisher);
        call_reply(call, nullptr);
    }
}

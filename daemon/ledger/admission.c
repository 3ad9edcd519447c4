#include "daemon/ledger/admission.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/ledger/seats.h"
#include "daemon/memory.h"
#include "proto/request.h"

enum { MAX_ADOPTION_READS = 1024 };

enum shape { FLAG, NUMBER, TEXT, CPUS, TEXT_MAP, TEXT_LIST, LAUNCHER, KIND };

struct field {
    const char *name;
    enum shape shape;
    json_int_t minimum, maximum;
};

static const struct field request_fields[] = {
    {"kind", KIND},
    {"name", TEXT},
    {"command", TEXT},
    {"environment", TEXT_MAP},
    {"device_nodes", TEXT_LIST},
    {"affinity", CPUS},
    {"launcher", LAUNCHER},
    {"ranks", NUMBER, 1, MAX_RANKS},
    {"rank_per_device", FLAG},
    {"script", FLAG},
    {"rank", NUMBER, 0, MAX_RANKS - 1},
    {"threads", NUMBER, 1, MAX_THREADS},
    {"running", NUMBER, 0, MAX_THREADS},
    {"execed", FLAG},
    {"elastic", FLAG},
    {"unbound", FLAG},
    {NULL},
};
static const struct field launcher_fields[] = {
    {"pid", NUMBER, 0, INT_MAX}, {"environment", TEXT_MAP}, {"affinity", CPUS}, {NULL}};
static const char *const kinds[] = {[KIND_LIBRARY] = "library", [KIND_RUN] = "run", [KIND_FOUND] = "found"};

static int kind_named(const char *name)
{
    for (int kind = 0; name && kind <= KIND_FOUND; kind++)
        if (strcmp(name, kinds[kind]) == 0)
            return kind;
    return -1;
}

static bool holds_only_text(const json_t *container)
{
    size_t index, strings = 0;
    const char *key;
    json_t *value;
    json_array_foreach(container, index, value)
        strings += json_is_string(value);
    json_object_foreach((json_t *)container, key, value)
        strings += json_is_string(value);
    return strings == json_array_size(container) + json_object_size(container);
}

static const char *fault_in(const json_t *object, const struct field *fields);

static bool fits(const json_t *value, const struct field *field)
{
    struct cpuset cpus;
    switch (field->shape) {
    case FLAG:
        return json_is_boolean(value);
    case NUMBER:
        return json_is_integer(value) && json_integer_value(value) >= field->minimum &&
               json_integer_value(value) <= field->maximum;
    case TEXT:
        return json_is_string(value);
    case CPUS:
        return json_is_string(value) && cpuset_parse(&cpus, json_string_value(value)) == 0;
    case TEXT_MAP:
        return json_is_object(value) && holds_only_text(value);
    case TEXT_LIST:
        return json_is_array(value) && holds_only_text(value);
    case LAUNCHER:
        return !fault_in(value, launcher_fields);
    case KIND:
        return kind_named(json_string_value(value)) >= 0;
    }
    return false;
}

/* Unknown fields pass, so that a newer client still gets a budget from an older daemon. */
static const char *fault_in(const json_t *object, const struct field *fields)
{
    if (!json_is_object(object))
        return "request";
    for (; fields->name; fields++) {
        const json_t *value = json_object_get(object, fields->name);
        if (value && !json_is_null(value) && !fits(value, fields))
            return fields->name;
    }
    return NULL;
}

const char *request_fault(const json_t *request)
{
    return fault_in(request, request_fields);
}

static const char *text_of(const json_t *object, const char *field)
{
    return json_string_value(json_object_get(object, field));
}

static bool flag_of(const json_t *object, const char *field)
{
    return json_is_true(json_object_get(object, field));
}

void process_interpret(struct ledger *ledger, struct process *process)
{
    json_t *request = process->request;
    struct facts *facts = &process->facts;
    int kind = kind_named(text_of(request, "kind"));
    facts->kind = kind < 0 ? KIND_LIBRARY : kind;
    identity_read(&facts->identity, request);
    machine_resolve_devices(&ledger->machine, request, &facts->visibility);
    facts->selected = visible_selected(request, &facts->selected_by);
    facts->starts = json_integer_value(json_object_get(request, "ranks"));
    if (flag_of(request, "rank_per_device"))
        facts->starts =
            facts->visibility.seen.count ? facts->visibility.seen.count : at_least_one(facts->starts);
    facts->script = flag_of(request, "script");
    facts->elastic = flag_of(request, "elastic");
    facts->unbound = flag_of(request, "unbound");

    /* A rank that sees one device may share it with all its siblings, or have been handed its own. */
    const char *single = visible_single_variable(request);
    facts->shares_devices = !single || identity_inherits(request, single);
    const char *own = text_of(request, "affinity"),
               *launchers = text_of(json_object_get(request, "launcher"), "affinity");
    facts->shares_affinity = !own || (launchers && strcmp(own, launchers) == 0);
}

struct process *process_new(struct ledger *ledger, pid_t pid, uid_t uid, json_t *request)
{
    struct process *process = NEW(struct process, 1);
    process->pid = pid;
    process->uid = uid;
    process->request = json_incref(request);
    process->seat = -1;
    process_interpret(ledger, process);
    return process;
}

bool process_follow_limits(struct ledger *ledger, struct process *process)
{
    struct cgroup_limits cgroups;
    struct confinement now;
    if (!machine_read_cgroups(&ledger->machine, process->pid, &cgroups))
        return false;
    machine_confine(&ledger->machine, &cgroups, text_of(process->request, "affinity"), &now);
    bool changed =
        memcmp(&now, &process->confinement, sizeof now) != 0; // NOLINT(bugprone-suspicious-memory-comparison)
    memcpy(&process->confinement, &now, sizeof now);
    return changed;
}

static bool was_set_by_allot(const struct process *ancestor, const char *affinity)
{
    struct cpuset cpus;
    if (!affinity || cpuset_parse(&cpus, affinity) < 0)
        return true;
    for (const struct placement *placement = record_of(ancestor)->page.placements;
         placement < record_of(ancestor)->page.placements + 2; placement++)
        if (cpuset_equal(&cpus, &placement->steady) || cpuset_equal(&cpus, &placement->base) ||
            cpuset_equal(&cpus, &placement->cpus))
            return true;
    return false;
}

static void copy_field(json_t *request, const json_t *source, const char *field)
{
    if (json_object_set(request, field, json_object_get(source, field)) < 0)
        json_object_del(request, field);
}

void process_read_affinity(struct ledger *ledger, struct process *process, const struct process *ancestor)
{
    json_t *request = process->request;
    struct cgroup_limits cgroups;
    /* A rank that the helper found may have pinned a thread since it started, so its job's affinity stands.
     */
    if (ancestor &&
        (process->facts.kind == KIND_FOUND || was_set_by_allot(ancestor, text_of(request, "affinity"))))
        copy_field(request, ancestor->request, "affinity");
    machine_read_cgroups(&ledger->machine, process->pid, &cgroups);
    if (!machine_affinity_confines(&ledger->machine, &cgroups, text_of(request, "affinity")))
        json_object_del(request, "affinity");
    machine_confine(&ledger->machine, &cgroups, text_of(request, "affinity"), &process->confinement);

    if (ancestor && ancestor->facts.unbound)
        json_object_set_new(request, "unbound", json_true());
    if (ancestor && ancestor->facts.elastic && process->facts.kind == KIND_FOUND)
        json_object_set_new(request, "elastic", json_true());
    process_interpret(ledger, process);
}

void request_carry_over(json_t *request, const struct process *process)
{
    static const char *const from_launch[] = {"kind", "ranks",   "rank_per_device", "script",
                                              "rank", "elastic", "unbound"};
    copy_field(request, process->request, "affinity");
    if (kind_named(text_of(request, "kind")) == KIND_RUN)
        return;
    for (size_t i = 0; i < sizeof from_launch / sizeof *from_launch; i++)
        copy_field(request, process->request, from_launch[i]);
    if (!json_object_get(request, "threads"))
        copy_field(request, process->request, "threads");
}

static bool same_rank(const struct process *process, const struct process *ancestor)
{
    return !process->facts.starts && !ancestor->facts.starts &&
           (process->facts.identity.rank < 0 ||
            process->facts.identity.rank == ancestor->facts.identity.rank);
}

bool process_is_guest(const struct process *process, const struct process *ancestor)
{
    return ancestor && record_of(ancestor)->attached && process->facts.kind == KIND_LIBRARY &&
           !process->facts.identity.pin && same_rank(process, ancestor) &&
           process_device(process) == process_device(ancestor);
}

static uint64_t choose_job(const struct process *process, const struct process *ancestor)
{
    const struct facts *facts = &process->facts;
    if (ancestor && !facts->starts)
        return ancestor->job->id;
    if (facts->identity.launch && (!facts->starts || launches_side_by_side(process)))
        return text_hash(facts->identity.launch, &process->uid, sizeof process->uid) | 1;
    return text_hash(record_of(process)->started, &process->pid, sizeof process->pid) | 1;
}

/* Its own rank's slot where that is free and was reserved on its device. Some launchers call every rank 0. */
static int choose_slot(const struct process *process)
{
    struct declaration declared = job_declaration(process->job);
    int rank = process->facts.identity.rank, device = process_device(process), fallback = -1;
    for (unsigned i = 0; i < declared.ranks; i++) {
        unsigned slot = (i + (rank > 0 ? rank : 0)) % declared.ranks;
        if (slot_claimed(process->job, slot))
            continue;
        int expected = declared_device(&declared, slot);
        if (expected == device || expected == UNKNOWN_DEVICE || device < 0)
            return (int)slot;
        fallback = fallback < 0 ? (int)slot : fallback;
    }
    return fallback;
}

static void enrol(struct ledger *ledger, struct process *process, struct process *ancestor)
{
    struct record *record = record_of(process);
    uint64_t job = choose_job(process, ancestor);
    if (job != record->job) {
        record->slot = -1;
        memset(record->claimed, 0, sizeof record->claimed);
    }
    record->job = job;
    record->parent = ancestor ? ancestor->pid : 0;
    ledger_insert(ledger, process);
    if (record->slot >= 0 || !process_counted(process))
        return;
    /* A wrapper script hands its slot to the program that it runs. */
    bool inherits = ancestor && same_rank(process, ancestor) && record_of(ancestor)->slot >= 0;
    record->slot = inherits ? record_of(ancestor)->slot : choose_slot(process);
}

static void adopt(struct ledger *ledger, struct process *process, struct process *launcher)
{
    process_read_affinity(ledger, process, launcher);
    /* If this fails, the earlier request stands after a restart. */
    store_write_request(&ledger->store, &process->stored, process->request);
    stored_finish_join(&process->stored);
    process->grant_print = 0;
    ledger_extract(ledger, process);
    enrol(ledger, process, launcher);
}

/* A job that started without a daemon joins in any order. Ranks that came first formed a job of their own. */
static void adopt_early_ranks(struct ledger *ledger, struct process *launcher)
{
    struct pid_list tree = {0}, threads = {0};
    pid_list_add(&tree, launcher->pid);
    for (unsigned next = 0, reads = 0; next < tree.count && reads < MAX_ADOPTION_READS; next++) {
        struct process *process = next ? ledger_find(ledger, tree.pids[next]) : NULL;
        if (process && process->uid == launcher->uid && process->facts.kind == KIND_LIBRARY &&
            process->parent == launcher->parent && !process->children)
            adopt(ledger, process, launcher);
        threads.count = 0;
        if (!process)
            process_list_threads(tree.pids[next], &threads);
        for (unsigned i = 0; i < threads.count && reads++ < MAX_ADOPTION_READS; i++)
            thread_list_children(tree.pids[next], threads.pids[i], &tree);
    }
    free(tree.pids);
    free(threads.pids);
}

void process_enrol(struct ledger *ledger, struct process *process, struct process *ancestor)
{
    enrol(ledger, process, ancestor);
    if (process->facts.kind == KIND_RUN && json_object_get(process->request, "running"))
        adopt_early_ranks(ledger, process);
}

void process_reenrol(struct ledger *ledger, struct process *process, bool launches)
{
    struct process *ancestor = process->parent;
    process->grant_print = 0;
    ledger_mark_stale(ledger, process->job);
    if (launches && !process->children) {
        ledger_extract(ledger, process);
        enrol(ledger, process, ancestor);
    } else if (record_of(process)->slot < 0 && process_counted(process)) {
        record_of(process)->slot = choose_slot(process);
    }
}

struct process *trial_begin(struct ledger *ledger, pid_t pid, uid_t uid, json_t *request)
{
    struct process *process = process_new(ledger, pid, uid, request);
    process->stored.record = NEW(struct record, 1);
    if (pid)
        process_read_affinity(ledger, process, NULL);
    enrol(ledger, process, NULL);
    /* Without a slot it cannot use up one of a real job's. */
    record_of(process)->slot = -1;
    seats_grant(ledger);
    return process;
}

void trial_end(struct ledger *ledger, struct process *process)
{
    ledger_extract(ledger, process);
    free(process->stored.record);
    process_free(process);
}

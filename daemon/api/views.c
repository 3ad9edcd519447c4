#include "daemon/api/views.h"

#include <limits.h>
#include <math.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"

struct viewer viewer_of(uid_t uid)
{
    bool sees_all = uid == 0 || uid == geteuid();
    return (struct viewer){uid, sees_all, !sees_all && proc_hides_processes()};
}

static bool is_hidden(const struct viewer *viewer, uid_t owner)
{
    return viewer->proc_hides && !viewer_sees(viewer, owner);
}

static const char *name_of(const struct job *job, const struct viewer *viewer)
{
    return is_hidden(viewer, job->uid) ? "hidden" : job->name;
}

/* By its id, its name or the pid of one of its processes, as far as the viewer may know those. */
static bool is_asked_for(const struct job *job, const struct viewer *viewer)
{
    char id[JOB_ID_SIZE];
    const char *wanted = viewer->only_job;
    if (!wanted || !strcmp(job_id_format(job->id, id), wanted) || !strcmp(name_of(job, viewer), wanted))
        return true;
    long pid = is_hidden(viewer, job->uid) ? -1 : text_number(wanted, INT_MAX);
    const struct process *process;
    TAILQ_FOREACH(process, &job->processes, in_job)
        if (process->pid == pid)
            return true;
    return false;
}

static double rounded(double value)
{
    return round(value * 1000) / 1000;
}

static json_t *cpus_text(const struct cpuset *cpus)
{
    char text[CPUSET_TEXT_SIZE];
    return json_string(cpuset_format(cpus, text));
}

static json_t *cores_text(const struct node *node, struct core_list list)
{
    struct cpuset cpus = {};
    node_add_cpus(node, list, nullptr, &cpus);
    return cpus_text(&cpus);
}

static json_t *view_node(const struct ledger *ledger)
{
    const struct node *node = ledger->machine.node;
    return json_pack("{s:i, s:i, s:i, s:i, s:b, s:o, s:b, s:b, s:f}", "processors", node->processors, "cores",
                     node->core_count, "devices", node->device_count, "divisor", node->divisor,
                     "divisor_for_all", node->divisor_for_all, "reserved",
                     cpus_text(&ledger->machine.config.reserved), "lending", node->lending, "simulated",
                     ledger->machine.topology_path != nullptr, "outside_load", rounded(ledger->outside.cpus));
}

static json_t *view_devices(const struct node *node)
{
    json_t *devices = json_array();
    for (unsigned i = 0; i < node->device_count; i++)
        json_array_append_new(
            devices, json_pack("{s:s, s:s, s:i, s:i, s:o}", "address", node->devices[i].pci.address, "vendor",
                               vendors[node->devices[i].vendor].name, "numa", node->device_numa[i], "share",
                               formula(node->processors, node->device_count, node->divisor, 1, 1), "home",
                               cores_text(node, node->homes[i])));
    return devices;
}

static json_t *view_cores(const struct ledger *ledger)
{
    const struct node *node = ledger->machine.node;
    json_t *cores = json_array();
    for (unsigned i = 0; i < node->core_count; i++)
        json_array_append_new(cores,
                              json_pack("{s:o, s:i, s:i, s:f}", "cpus",
                                        cores_text(node, (struct core_list){&(uint16_t){i}, 1}), "numa",
                                        node->domains[node->cores[i].domain].numa, "device", -1, "busy",
                                        ledger->outside.core_busy && ledger->process_count
                                            ? rounded(ledger->outside.core_busy[i])
                                            : 0));
    for (unsigned device = node->device_count; device--;)
        for (unsigned i = 0; i < node->homes[device].count; i++)
            json_object_set_new(json_array_get(cores, node->homes[device].cores[i]), "device",
                                json_integer(device));
    return cores;
}

static json_t *view_caps(const struct ledger *ledger)
{
    char id[JOB_ID_SIZE];
    json_t *caps = json_array();
    for (const struct cap *cap = ledger->caps; cap < ledger->caps + ledger->cap_count; cap++)
        json_array_append_new(
            caps,
            cap->job ? json_pack("{s:s, s:i}", "job_id", job_id_format(cap->job, id), "threads", cap->threads)
                     : json_pack("{s:I, s:i}", "uid", (json_int_t)cap->uid, "threads", cap->threads));
    return caps;
}

static json_t *view_jobs(const struct ledger *ledger, const struct viewer *viewer)
{
    char id[JOB_ID_SIZE];
    json_t *jobs = json_array();
    const struct job *job;
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger)
        if (is_asked_for(job, viewer))
            json_array_append_new(
                jobs, json_pack("{s:s, s:s, s:I, s:i, s:i}", "id", job_id_format(job->id, id), "name",
                                name_of(job, viewer), "uid", (json_int_t)job->uid, "pid",
                                is_hidden(viewer, job->uid) ? 0 : TAILQ_FIRST(&job->processes)->pid, "ranks",
                                job->members));
    return jobs;
}

json_t *view_status(const struct ledger *ledger, const char *socket_path, bool with_cores,
                    const struct viewer *viewer)
{
    char path[TEXT_SIZE];
    return json_pack("{s:s, s:I, s:o, s:o, s:o*, s:o, s:o}", "ledger",
                     text_copy_inert(path, sizeof path, socket_path), "owner", (json_int_t)geteuid(), "node",
                     view_node(ledger), "devices", view_devices(ledger->machine.node), "cores",
                     with_cores ? view_cores(ledger) : nullptr, "caps", view_caps(ledger), "jobs",
                     view_jobs(ledger, viewer));
}

const char *view_note(const struct ledger *ledger, unsigned member, const struct viewer *viewer)
{
    const struct roster *roster = &ledger->roster;
    const struct process *process = roster->members[member].process;
    const struct report *report = &process->activity.last_report;
    const struct claim *claim = &roster->claims[member];
    if (roster->members[member].reserved)
        return nullptr;
    /* These two are the program's own words, and may name its files. */
    if (process->record.attached && *process->request.note && viewer_sees(viewer, process->uid))
        return process->request.note;
    if (report->kind == REPORT_FIXED && *report->reason && viewer_sees(viewer, process->uid))
        return report->reason;
    if (process->record.terms.elastic && !process->record.attached && !claim->pinned)
        return "not a Python program that allot can resize";
    if (process->activity.barred && !process->activity.no_loans)
        return "gets no loans until it sheds the last one";
    if (roster->policy.grants[member].home.count)
        return nullptr;
    if (claim->device == UNKNOWN_DEVICE)
        return process->facts.visibility.doubt ? process->facts.visibility.doubt
                                               : "sees several devices and is no rank";
    return claim->device == NO_DEVICE ? "sees no device, and no cores are spare"
                                      : "no cores are known to be its own";
}

static const char *mode_of(const struct process *process)
{
    if (process->facts.identity.pin)
        return "pinned";
    return !process_follows(process) ? "fixed" : process->activity.no_loans ? "following" : "elastic";
}

static void view_grant(struct member_view *view, const struct ledger *ledger, unsigned member)
{
    const struct node *node = ledger->machine.node;
    const struct claim *claim = &ledger->roster.claims[member];
    const struct grant *grant = &ledger->roster.policy.grants[member];
    struct placement placement;
    policy_place(&ledger->roster.policy, member, &placement);
    view->cpus = placement.cpus;
    node_add_cpus(node, grant->home, claim->allowed, &view->home);
    node_add_cpus(node, grant->lent, claim->allowed, &view->lent);
    if (claim->device >= 0)
        memcpy(view->device, node->devices[claim->device].pci.address, sizeof view->device);
    view->rank = ledger->roster.members[member].rank;
    view->budget = grant->budget;
    view->loan = grant->lent.count;
    view->threads = grant->guaranteed + grant->lent.count;
}

/* The CPUs of busy neighbours' homes on which a member runs, although its grant does not have them. */
static void view_intrusion(struct member_view *view, const struct ledger *ledger,
                           const struct process *process)
{
    const float busy = 0.25F; /* in CPUs */
    const struct roster *roster = &ledger->roster;
    struct cpuset outside = process->masks.outside;
    cpuset_and(&outside, &view->mask);
    cpuset_subtract(&outside, &view->cpus);
    if (!cpuset_count(&outside))
        return;
    for (unsigned i = 0; i < roster->count; i++) {
        const struct member *owner = &roster->members[i];
        if (!owner->reserved && owner->process != process &&
            owner->process->meter.use + owner->process->meter.waiting >= busy)
            node_add_cpus(ledger->machine.node, roster->policy.grants[i].home, &outside, &view->intrudes);
    }
}

static void view_activity(struct member_view *view, const struct ledger *ledger,
                          const struct process *process)
{
    const struct report *report = &process->activity.last_report;
    view->mode = mode_of(process);
    view->bound = process_binds(ledger, process);
    view->helper_gone = process->masks.helper_is_gone;
    if (!ledger->machine.topology_path)
        masks_now(&process->masks, process->pid, &view->mask);
    view_intrusion(view, ledger, process);
    view->applied = report->kind >= REPORT_APPLIED ? (int)report->applied : -1;
    view->cpu_use = process->meter.use;
    view->cpu_wait = process->meter.waiting;
    view->seconds = (double)(clock_now() - process->record.joined_at) / SECOND;
    view->cpu_seconds = (double)process->meter.cpu / SECOND;
    view->wait_seconds = (double)process->meter.wait / SECOND;
    view->work = breakdown_recent(&process->meter.breakdown);
    view->work_seconds = breakdown_total(&process->meter.breakdown);
    view->loan_seconds = process->activity.loan_seconds;
    view->saturated_seconds = process->activity.saturated_seconds;
}

void view_member(struct member_view *view, const struct ledger *ledger, const struct process *process,
                 int member, const struct viewer *viewer)
{
    bool hidden = is_hidden(viewer, process->uid);
    const char *note =
        member >= 0 ? view_note(ledger, member, viewer) : "its ranks or children took its place";
    const char *command = hidden ? "" : process->request.command;
    *view = (struct member_view){hidden ? 0 : process->pid,    process->uid,  process->job->id,
                                 process->facts.identity.rank, .applied = -1, .mode = "reserved"};
    memccpy(view->name, name_of(process->job, viewer), '\0', sizeof view->name);
    memccpy(view->note, note ? note : "", '\0', sizeof view->note);
    memcpy(view->command, command,
           viewer_sees(viewer, process->uid) ? strlen(command) : strcspn(command, " "));
    if (member >= 0)
        view_grant(view, ledger, member);
    if (member < 0 || !ledger->roster.members[member].reserved)
        view_activity(view, ledger, process);
}

struct member_view *view_members(const struct ledger *ledger, const struct viewer *viewer, size_t *count)
{
    const struct roster *roster = &ledger->roster;
    struct member_view *views = must(malloc((roster->count + 1) * sizeof *views));
    const struct job *job;
    *count = 0;
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger)
        if (is_asked_for(job, viewer))
            for (unsigned i = job->first_member; i < job->first_member + job->members; i++)
                view_member(&views[(*count)++], ledger, roster->members[i].process, (int)i, viewer);
    return views;
}

static json_t *optional(int number)
{
    return number >= 0 ? json_integer(number) : nullptr;
}

static json_t *cpus_if_any(const struct cpuset *cpus)
{
    return cpuset_count(cpus) ? cpus_text(cpus) : nullptr;
}

json_t *view_encode_member(const void *member_view)
{
    const struct member_view *view = member_view;
    char id[JOB_ID_SIZE];
    return json_pack(
        "{s:i, s:I, s:s, s:s, s:s, s:o*, s:[s*], s:s, s:s*, s:i, s:i, s:i, s:o*, s:o, s:o, s:o, s:b,"
        " s:o*, s:o*, s:o*,"
        " s:f, s:f, s:f, s:f, s:f, s:f, s:f, s:o*, s:o*}",
        "pid", view->pid, "uid", (json_int_t)view->uid, "job", view->name, "job_id",
        job_id_format(view->job, id), "command", view->command, "rank", optional(view->rank), "devices",
        *view->device ? view->device : nullptr, "mode", view->mode, "note",
        *view->note ? view->note : nullptr, "budget", view->budget, "loan", view->loan, "threads",
        view->threads, "applied", optional(view->applied), "cpus", cpus_text(&view->cpus), "home",
        cpus_text(&view->home), "lent", cpus_text(&view->lent), "bound", view->bound, "mask",
        cpus_if_any(&view->mask), "intrudes", cpus_if_any(&view->intrudes), "helper_gone",
        view->helper_gone ? json_true() : nullptr, "cpu_use", rounded(view->cpu_use), "cpu_wait",
        rounded(view->cpu_wait), "seconds", rounded(view->seconds), "cpu_seconds", rounded(view->cpu_seconds),
        "wait_seconds", rounded(view->wait_seconds), "loan_seconds", rounded(view->loan_seconds),
        "saturated_seconds", rounded(view->saturated_seconds), "work", work_encode(&view->work),
        "work_seconds", work_encode(&view->work_seconds));
}

/* A Member as JSON. It is printed rather than built as a tree, which is much faster: a Status can
 * have thousands, and joins wait meanwhile. */
#include "common/sys/text.h"
#include "daemon/api/views.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"

const char *view_note(const struct ledger *ledger, unsigned seat)
{
    const struct process *process = ledger->seats[seat].process;
    const struct record *record = record_of(process);
    const struct claim *claim = &ledger->claims[seat];
    if (ledger->seats[seat].reserved)
        return NULL;
    if (record->last_report.kind == REPORT_FIXED && *record->last_report.reason)
        return record->last_report.reason;
    if (process->facts.elastic && !record->attached && !claim->pinned)
        return "not a Python program that allot can resize";
    if (process->activity.barred)
        return "gets no loans until it sheds the last one";
    if (ledger->policy.grants[seat].home.count)
        return NULL;
    if (claim->device == UNKNOWN_DEVICE)
        return process->facts.visibility.doubt ? process->facts.visibility.doubt
                                               : "sees several devices and is no rank";
    return claim->device == NO_DEVICE ? "sees no device, and no cores are spare"
                                      : "no cores are known to be its own";
}

static const char *mode_of(const struct ledger *ledger, const struct process *process, int seat)
{
    const struct record *record = record_of(process);
    if (seat >= 0 && ledger->seats[seat].reserved)
        return "reserved";
    if (process->facts.identity.pin)
        return "pinned";
    return record->attached && record->last_report.kind != REPORT_FIXED ? "elastic" : "fixed";
}

/* Inert text has no control characters, which leaves two to escape. */
static void put_text(FILE *out, const char *field, const char *text)
{
    char inert[256];
    fprintf(out, ",\"%s\":\"", field);
    for (text = text_copy_inert(inert, sizeof inert, text ? text : ""); *text; text++) {
        if (*text == '"' || *text == '\\')
            putc_unlocked('\\', out);
        putc_unlocked(*text, out);
    }
    putc_unlocked('"', out);
}

static void put_cpus(FILE *out, const char *field, const struct cpuset *cpus)
{
    char text[CPUSET_TEXT_SIZE];
    fprintf(out, ",\"%s\":\"%s\"", field, cpuset_format(cpus, text));
}

static void put_amount(FILE *out, const char *field, double amount)
{
    unsigned long long thousandths = (unsigned long long)(amount * 1000);
    fprintf(out, ",\"%s\":%llu.%03llu", field, thousandths / 1000, thousandths % 1000);
}

static void put_grant(FILE *out, const struct ledger *ledger, int seat)
{
    static const struct claim no_claim = {.device = NO_DEVICE};
    static const struct grant no_grant;
    const struct node *node = ledger->machine.node;
    const struct claim *claim = seat >= 0 ? &ledger->claims[seat] : &no_claim;
    const struct grant *grant = seat >= 0 ? &ledger->policy.grants[seat] : &no_grant;
    struct placement placement = {0};
    struct cpuset home = {0}, lent = {0};
    if (seat >= 0)
        policy_place(&ledger->policy, seat, &placement);
    node_add_cpus(node, grant->home, claim->allowed, &home);
    node_add_cpus(node, grant->lent, claim->allowed, &lent);
    if (claim->device >= 0)
        fprintf(out, ",\"devices\":[\"%s\"]", node->devices[claim->device].pci.address);
    else
        fputs(",\"devices\":[]", out);
    fprintf(out, ",\"budget\":%u,\"loan\":%u,\"threads\":%u", grant->budget, grant->lent.count,
            grant->guaranteed + grant->lent.count);
    put_cpus(out, "cpus", &placement.cpus);
    put_cpus(out, "home", &home);
    put_cpus(out, "lent", &lent);
}

static void put_measurements(FILE *out, const struct process *process, bool reserved)
{
    static const struct activity none;
    const struct activity *activity = reserved ? &none : &process->activity;
    uint64_t joined_at = reserved ? 0 : record_of(process)->joined_at;
    put_amount(out, "cpu_use", activity->meter.use);
    put_amount(out, "cpu_wait", activity->meter.waiting);
    put_amount(out, "seconds", joined_at ? (double)(clock_now() - joined_at) / SECOND : 0);
    put_amount(out, "cpu_seconds", (double)activity->meter.cpu / SECOND);
    put_amount(out, "wait_seconds", (double)activity->meter.wait / SECOND);
    put_amount(out, "loan_seconds", activity->loan_seconds);
    put_amount(out, "saturated_seconds", activity->saturated_seconds);
}

char *view_member(const struct ledger *ledger, const struct process *process, int seat)
{
    char id[JOB_ID_SIZE], *text;
    size_t length;
    FILE *out = must(open_memstream(&text, &length));
    bool reserved = seat >= 0 && ledger->seats[seat].reserved;
    int rank = seat >= 0 ? ledger->seats[seat].rank : process->facts.identity.rank;
    const char *note = seat >= 0 ? view_note(ledger, seat) : "its ranks or children took its place";
    fprintf(out, "{\"pid\":%d,\"uid\":%u,\"job\":%s,\"job_id\":\"%s\",\"mode\":\"%s\",\"bound\":%s",
            process->pid, process->uid, process->job->quoted_name, view_job_id(id, process->job->id),
            mode_of(ledger, process, seat), !reserved && process_binds(ledger, process) ? "true" : "false");
    put_text(out, "command", json_string_value(json_object_get(process->request, "command")));
    if (rank >= 0)
        fprintf(out, ",\"rank\":%d", rank);
    if (note)
        put_text(out, "note", note);
    put_grant(out, ledger, seat);
    put_measurements(out, process, reserved);
    fputc('}', out);
    if (fclose(out) != 0)
        abort();
    return text;
}

/* allot metrics: the ledger in Prometheus's text format. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/ledger.h"
#include "client/cli/shared/output.h"
#include "common/sys/clock.h"

static const char usage[] =
    "Usage: allot metrics [--output FILE]\n"
    "Prints the ledger in Prometheus's text format.\n\n"
    "  --output FILE  replace FILE atomically, as node_exporter's textfile collector needs\n";

/* A metric whose value is a field of the daemon's reply. Counters are those whose names end in _total. */
struct metric {
    const char *name, *field, *help;
};

static const struct metric node_metrics[] = {
    {"node_processors", "processors", "Logical CPUs that allot shares out."},
    {"node_cores", "cores", "Physical cores that allot shares out."},
    {"node_devices", "devices", "Accelerators."},
    {"node_outside_load_cpus", "outside_load", "CPUs in use by processes that are not in the ledger."},
    {0},
};

static const struct metric member_metrics[] = {
    {"member_budget_threads", "budget", "Threads that the member is guaranteed."},
    {"member_loan_threads", "loan", "Threads lent to the member above its budget."},
    {"member_threads", "threads", "Threads that the member may run now."},
    {"member_cpu_seconds_total", "cpu_seconds", "CPU time of the member and its children."},
    {"member_wait_seconds_total", "wait_seconds", "Time that the member's threads spent waiting for a CPU."},
    {"member_loan_seconds_total", "loan_seconds", "Lent threads times the time for which they were lent."},
    {"member_saturated_seconds_total", "saturated_seconds",
     "Time in which all the member's threads were busy."},
    {0},
};

/* From a member's `work_seconds`. One that has not been measured, or does not report its wait, has no sample.
 */
static const struct metric work_metrics[] = {
    {"member_main_cpu_seconds_total", "main", "CPU time of the member's main thread."},
    {"member_threads_cpu_seconds_total", "threads", "CPU time of the member's other threads."},
    {"member_loaders_cpu_seconds_total", "loaders", "CPU time of the member's loader workers."},
    {"member_others_cpu_seconds_total", "others", "CPU time of the member's other children."},
    {"member_main_wait_seconds_total", "main_wait", "Time that the main thread spent waiting for a CPU."},
    {"member_data_wait_seconds_total", "data_wait", "Time that the training loop spent waiting for data."},
    {"member_loader_workers", "workers", "Workers of the loader that the training loop waits for."},
    {0},
};

static void print_family(FILE *out, const char *name, const char *help)
{
    fprintf(out, "# HELP allot_%s %s\n# TYPE allot_%s %s\n", name, help, name,
            strstr(name, "_total") ? "counter" : "gauge");
}

static void print_sample(FILE *out, const char *name, const char *labels, double value)
{
    fputs_unlocked("allot_", out);
    fputs_unlocked(name, out);
    fputs_unlocked(labels, out);
    if (value == (long)value)
        fprintf(out, " %ld\n", (long)value);
    else
        fprintf(out, " %.3f\n", value);
}

/* {name="value",...} from names and values in turn, up to a null. The caller frees it. */
static char *format_labels(const char *const *pairs)
{
    size_t size = sizeof "{}";
    for (const char *const *part = pairs; *part; part++)
        size += 2 * strlen(*part) + 2;
    char *labels = allocate(size, 1), *end = labels;
    for (const char *const *pair = pairs; pair[0] && pair[1]; pair += 2) {
        *end++ = pair == pairs ? '{' : ',';
        end = stpcpy(stpcpy(end, pair[0]), "=\"");
        for (const char *c = pair[1]; *c; c++) {
            if (*c == '\\' || *c == '"' || *c == '\n')
                *end++ = '\\';
            *end++ = *c == '\n' ? 'n' : *c;
        }
        *end++ = '"';
    }
    *end = '}';
    return labels;
}

#define LABELS(...) format_labels((const char *const[]){__VA_ARGS__, nullptr})

/* Takes over `labels`. */
static void print_labelled(FILE *out, const char *name, char *labels, double value)
{
    print_sample(out, name, labels, value);
    free(labels);
}

static void print_devices(FILE *out, const struct ledger *ledger)
{
    print_family(out, "device_share_threads", "Threads that go with the device.");
    for (const struct device *d = ledger->devices; d < ledger->devices + ledger->device_count; d++)
        print_labelled(out, "device_share_threads", LABELS("device", d->address, "vendor", d->vendor),
                       d->share);
    print_family(out, "device_members", "Members that hold the device, reserved ranks included.");
    for (const struct device *d = ledger->devices; d < ledger->devices + ledger->device_count; d++)
        print_labelled(out, "device_members", LABELS("device", d->address, "vendor", d->vendor), d->members);
}

/* Prometheus keeps the label "job" for the scrape job. */
#define JOB_LABELS(job) "job_id", (job)->id, "job_name", (job)->name, "user", (job)->user

static void print_jobs(FILE *out, struct ledger *ledger)
{
    print_family(out, "job_ranks", "The job's members, reserved ranks included.");
    for (const struct job *job = ledger->jobs; job < ledger->jobs + ledger->job_count; job++)
        print_labelled(out, "job_ranks", LABELS(JOB_LABELS(job)), job->ranks);

    print_family(out, "cap_threads", "An admin's limit on the threads of a job or a user.");
    size_t i;
    json_t *cap;
    json_array_foreach(ledger->caps, i, cap) {
        const char *job = field_text(cap, "job_id");
        char *labels =
            *job ? LABELS("job_id", job) : LABELS("user", ledger_user(ledger, field_number(cap, "uid")));
        print_labelled(out, "cap_threads", labels, field_number(cap, "threads"));
    }
}

static void print_members(FILE *out, const struct ledger *ledger)
{
    /* Reserved ranks have no series: they have no process, and nothing tells one from the next. */
    struct series {
        const struct member *member;
        char *labels;
    } *all = allocate(ledger->member_count, sizeof *all), *end = all;
    for (const struct member *m = ledger->members; m < ledger->members + ledger->member_count; m++) {
        char pid[NUMBER_SIZE], rank[NUMBER_SIZE];
        if (!m->reserved)
            *end++ = (struct series){m, LABELS(JOB_LABELS(m->job), "pid", text_optional(pid, m->pid), "rank",
                                               m->rank < 0 ? "" : text_optional(rank, m->rank), "device",
                                               m->address)};
    }

    for (const struct metric *metric = member_metrics; metric->name; metric++) {
        print_family(out, metric->name, metric->help);
        for (const struct series *series = all; series < end; series++)
            print_sample(out, metric->name, series->labels,
                         field_number(series->member->json, metric->field));
    }
    for (const struct metric *metric = work_metrics; metric->name; metric++) {
        print_family(out, metric->name, metric->help);
        for (const struct series *series = all; series < end; series++) {
            const json_t *value =
                json_object_get(json_object_get(series->member->json, "work_seconds"), metric->field);
            if (value)
                print_sample(out, metric->name, series->labels, json_number_value(value));
        }
    }
    for (enum concern concern = 0; concern < CONCERN_COUNT; concern++) {
        char name[64];
        snprintf(name, sizeof name, "member_%s", concern_name(concern));
        print_family(out, name, "1 while 'allot status' gives the member this flag.");
        for (const struct series *series = all; series < end; series++)
            print_sample(out, name, series->labels, member_has(series->member, concern));
    }
    while (end > all)
        free((--end)->labels);
    free(all);
}

/* Takes over `reply`, which is null if the daemon gave none. */
static void print_metrics(FILE *out, json_t *reply)
{
    print_family(out, "up", "1 if the daemon answered.");
    print_sample(out, "up", "", reply != nullptr);
    if (!reply)
        return;
    static struct ledger ledger; /* left to the exit, as in status */
    ledger_load(&ledger, reply);
    for (const struct metric *metric = node_metrics; metric->name; metric++) {
        print_family(out, metric->name, metric->help);
        print_sample(out, metric->name, "", field_number(ledger.node, metric->field));
    }
    print_devices(out, &ledger);
    print_jobs(out, &ledger);
    print_members(out, &ledger);
}

/* Takes over `reply`. Returns 0 or -errno. */
static int replace_file(const char *path, json_t *reply)
{
    /* The collector reads only *.prom, so it passes over this name. */
    char temporary[PATH_MAX + 8];
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    int fd = mkstemp(temporary);
    FILE *out = fd < 0 ? nullptr : fdopen(fd, "w");
    if (!out) {
        int error = errno;
        json_decref(reply);
        return -error;
    }
    print_metrics(out, reply);
    /* The collector runs as another user, and anyone may ask the daemon for the same facts. */
    bool written = fflush(out) == 0 && !ferror(out) && fchmod(fd, 0644) == 0;
    if (fclose(out) == 0 && written && rename(temporary, path) == 0)
        return 0;
    int error = errno;
    unlink(temporary);
    return -error;
}

static void write_file(const char *path)
{
    struct stat existing;
    if (lstat(path, &existing) == 0 && !S_ISREG(existing.st_mode))
        cli_fail(EXIT_USAGE, "cannot replace %s: it is not a regular file; give --output a file's path",
                 path);

    /* Without a daemon the file is still replaced, or the collector would serve old figures for ever. */
    char socket[SOCKET_PATH_SIZE];
    json_t *reply;
    int asked = ledger_ask(&reply, false, 5 * SECOND, socket);
    int error = -replace_file(path, asked == 0 ? reply : nullptr);
    if (error)
        cli_fail(error == EACCES || error == EPERM ? EXIT_DENIED : EXIT_USAGE,
                 "cannot write %s: %s; give --output a path in a directory that you can write to", path,
                 strerror(error));
    if (asked == -EREMOTEIO)
        cli_fail(EXIT_ERROR, "the daemon at %s refused, so %s says allot_up 0; allot status says why", socket,
                 path);
    if (asked < 0)
        cli_fail(EXIT_NO_DAEMON, "no daemon answers at %s (%s), so %s says allot_up 0; start allotd", socket,
                 strerror(-asked), path);
}

int command_metrics(int argc, char **argv)
{
    static const struct option options[] = {{"output", required_argument, nullptr, 'o'}, {0}};
    const char *path = nullptr;
    while (cli_option(argc, argv, options, usage) != -1)
        path = optarg;
    refuse_operands(argc, argv);

    output_begin();
    if (path)
        write_file(path);
    else
        print_metrics(stdout, cli_call("Status", nullptr));
    return output_flush();
}

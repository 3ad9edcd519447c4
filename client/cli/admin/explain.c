/* allot explain: the arithmetic behind a budget, and what is hurting the process. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/admin/findings.h"
#include "client/cli/shared/cli.h"
#include "client/cli/shared/output.h"
#include "client/lib/membership/gather.h"
#include "common/sys/cgroup.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/process_handle.h"

static const char usage[] = "Usage: allot explain [--json] PID|JOB\n"
                            "Shows where a process's budget comes from, what is slowing it down, and the\n"
                            "one change most likely to help. For a job, by name or id, it shows the\n"
                            "slowest rank.\n\n"
                            "  --json  print one JSON object\n";

enum { LABEL_COLUMN = 10, WIDEST_NAME = 20, WIDEST_VALUE = 16 };

static void print_summary(pid_t pid, bool joined, const struct member *member)
{
    const char *job = field_text(member->json, "job");
    if (!joined)
        output_wrap(stdout, 0, "Process %d is outside allot. This is what it would get.", pid);
    else if (member->reserved)
        output_wrap(stdout, 0, "Process %d belongs to job %s. This is a rank that has not started.", pid,
                    job);
    else if (member->pid == pid)
        output_wrap(stdout, 0, "Process %d is a member of job %s.", pid, job);
    else
        output_wrap(stdout, 0, "Process %d belongs to job %s. This is its member %d.", pid, job, member->pid);

    const struct {
        const char *label, *text;
    } rows[] = {
        {"Command", member->command},
        {"Device", member->address},
        {"Home", member->home},
        {"CPUs", joined ? member->cpus : ""},
    };
    putchar('\n');
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        if (*rows[i].text)
            output_wrap(stdout, printf("%-*s", LABEL_COLUMN, rows[i].label), "%s", rows[i].text);
    printf("%-*s%d thread%s\n", LABEL_COLUMN, "Budget", member->budget, plural(member->budget));
    if (joined && !member->reserved)
        output_wrap(stdout, printf("%-*s", LABEL_COLUMN, "Now"),
                    "%d thread%s (%s, %d on loan), %.1f CPUs in use, %.1f threads waiting", member->threads,
                    plural(member->threads), member->mode, member->loan, member->use, member->wait);
}

/* The widest of the steps' fields that is no wider than `most`. */
static int column_width(const json_t *steps, const char *field, int most)
{
    int width = strlen(field);
    for (size_t i = 0; i < json_array_size(steps); i++) {
        int length = strlen(field_text(json_array_get(steps, i), field));
        width = length > width && length <= most ? length : width;
    }
    return width;
}

static void print_steps(const json_t *steps)
{
    int names = column_width(steps, "name", WIDEST_NAME), values = column_width(steps, "value", WIDEST_VALUE);
    char cell[256];
    snprintf(cell, sizeof cell, "%-*s  %-*s  SOURCE", names, "STEP", values, "VALUE");
    putchar('\n');
    output_heading(cell);
    size_t i;
    const json_t *step;
    json_array_foreach(steps, i, step) {
        const char *value = field_text(step, "value");
        printf("%s  ", text_cell(cell, sizeof cell, field_text(step, "name"), names));
        if ((int)strlen(value) <= values) {
            printf("%s  ", text_cell(cell, sizeof cell, value, values));
        } else {
            output_wrap(stdout, names + 2, "%s", value);
            printf("%*s", names + values + 4, "");
        }
        output_wrap(stdout, names + values + 4, "%s", field_text(step, "source"));
    }
}

static void print_findings(const json_t *findings)
{
    putchar('\n');
    output_heading("What is hurting it now");
    size_t i;
    const json_t *finding;
    json_array_foreach(findings, i, finding)
        output_wrap(stdout, printf("! "), "%s", field_text(finding, "text"));
}

/* A job's ranks, and the one that is explained. Start from {0}. */
struct ranks {
    struct ledger ledger;
    const struct member *slowest; /* null unless there are several */
    bool stands_out;
};

/* Returns the pid of the job's slowest rank. */
static pid_t load_ranks(struct ranks *ranks, const char *job)
{
    struct ledger *ledger = &ranks->ledger;
    ledger_load(ledger, cli_call("Status", json_pack("{ss*}", "job", job)));
    ledger_filter(ledger, &(struct filter){.job = job});
    const struct member *members = ledger->members;
    if (members[0].job != members[ledger->member_count - 1].job)
        cli_fail(EXIT_USAGE, "several jobs are named \"%s\"; name one by a pid or its id, such as %s", job,
                 members[0].job->id);
    size_t started = 0;
    while (started < ledger->member_count && !members[started].reserved)
        started++;
    ranks->slowest = started > 1 ? members_find_slowest(members, started, &ranks->stands_out) : nullptr;
    return ranks->slowest ? ranks->slowest->pid : members[0].pid;
}

static double quota_of(pid_t pid)
{
    struct cgroup_mounts mounts;
    struct cgroup_limits limits = {};
    char *membership = file_load(nullptr, "/proc/%d/cgroup", pid);
    cgroup_find_mounts(&mounts);
    if (membership)
        cgroup_read_limits(&limits, &mounts, membership);
    free(membership);
    return limits.quota_count ? limits.quotas[limits.quota_count - 1].millicpus / 1000.0 : 0;
}

static void print_work(const struct work *work)
{
    const double *figures = work->figures;
    char heading[64];
    snprintf(heading, sizeof heading, "Where its time went in the last %.1f seconds", work->seconds);
    putchar('\n');
    output_heading(heading);
    printf("Main thread     %4.1f CPUs, and it waited for one %.0f%% of the time\n", figures[WORK_MAIN],
           100 * figures[WORK_MAIN_WAIT]);
    printf("Other threads   %4.1f CPUs\n", figures[WORK_THREADS]);
    printf("Loaders         %4.1f CPUs, in %u worker%s\n", figures[WORK_LOADERS], work->workers,
           plural(work->workers));
    printf("Other children  %4.1f CPUs\n", figures[WORK_OTHERS]);
    if (work->knows_data_wait)
        printf("Waiting for data %3.0f%% of the time\n", 100 * figures[WORK_DATA_WAIT]);
}

static void print_diagnosis(const struct diagnosis *diagnosis, const struct member *member,
                            const struct ranks *ranks)
{
    char slowest[SLOWEST_SIZE];
    if (member->work.seconds > 0)
        print_work(&member->work);
    putchar('\n');
    if (ranks->slowest && ranks->slowest->pid == member->pid)
        output_wrap(stdout, 0, "%s", slowest_text(slowest, ranks->slowest, ranks->stands_out));
    else if (ranks->slowest && ranks->stands_out)
        output_wrap(stdout, 0, "%s Ask about that one first.", slowest_text(slowest, ranks->slowest, true));
    output_wrap(stdout, 0, "%s", diagnosis->text);
    output_style(STYLE_BOLD);
    output_wrap(stdout, 0, "%s", diagnosis->advice);
    output_style(STYLE_PLAIN);
}

static void add_diagnosis(json_t *reply, const struct diagnosis *diagnosis, const struct ranks *ranks)
{
    json_object_set_new(reply, "diagnosis",
                        json_pack("{ss ss ss}", "cause", diagnosis->cause, "text", diagnosis->text, "advice",
                                  diagnosis->advice));
    if (ranks->slowest && ranks->stands_out)
        json_object_set(reply, "slowest", ranks->slowest->json);
}

static void explain(const char *subject, bool json)
{
    struct ranks ranks = {};
    /* A job's id may be all digits too, but it is longer than any pid. */
    bool is_pid = strspn(subject, "0123456789") == strlen(subject) && strlen(subject) < JOB_ID_SIZE - 1;
    pid_t pid = is_pid ? cli_number("PID", subject, 1, INT_MAX) : load_ranks(&ranks, subject);
    if (!pid)
        cli_fail(EXIT_DENIED,
                 "the processes of job \"%s\" are hidden from you; run this as its user or as root", subject);
    struct request request = gather_request(pid);
    json_t *findings = json_array();
    /* In a container, a pid that is not one of its own may be a host pid from allot status. A job's always
     * is. */
    json_t *reply =
        cli_call_about("Explain", json_pack("{si so*}", "pid", pid, "request", request_encode(&request)),
                       is_pid ? process_open(pid) : -1);
    json_object_set_new(reply, "findings", findings);
    bool joined = json_is_true(json_object_get(reply, "joined"));
    struct member member = member_decode(json_object_get(reply, "member"));
    /* The daemon knows a member's variables. Without an outsider's, the answer would be a guess. */
    int error = findings_of_variables(findings, pid, member.budget);
    if (!joined && (error == -EACCES || error == -EPERM))
        cli_fail(EXIT_DENIED, "cannot read the environment of process %d; run this as its user or as root",
                 pid);

    struct diagnosis diagnosis;
    if (joined) {
        findings_of_member(findings, &member);
        if (is_pid)
            load_ranks(&ranks, field_text(member.json, "job_id"));
        struct situation situation = member_situation(&member);
        situation.quota = quota_of(pid);
        diagnosis = diagnose(&situation);
        add_diagnosis(reply, &diagnosis, &ranks);
    } else {
        findings_of_outsider(findings, pid, &member, &request);
    }

    if (json) {
        output_json(reply);
    } else {
        print_summary(pid, joined, &member);
        print_steps(json_object_get(reply, "steps"));
        if (json_array_size(findings))
            print_findings(findings);
        else if (!joined)
            puts("\nFound nothing that is hurting it now. Under allot run, it would also be shown\n"
                 "where its time goes.");
        if (joined)
            print_diagnosis(&diagnosis, &member, &ranks);
    }
    ledger_clear(&ranks.ledger);
    request_clear(&request);
    json_decref(reply);
}

int command_explain(int argc, char **argv)
{
    static const struct option options[] = {{"json", no_argument, nullptr, 'J'}, {0}};
    bool json = false;
    const char *subject = nullptr;
    /* The flag may stand on either side of the operand. */
    while (optind < argc) {
        if (cli_option(argc, argv, options, usage) != -1)
            json = true;
        else if (!subject && optind < argc)
            subject = argv[optind++];
        else
            refuse_operands(argc, argv);
    }
    if (!subject)
        cli_fail(EXIT_USAGE, "say which process or job: allot explain PID, or allot explain JOB");
    output_begin();
    explain(subject, json);
    return output_flush();
}

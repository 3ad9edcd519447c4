/* allot explain: the arithmetic behind a budget, and what is hurting the process. */
#include <errno.h>
#include <string.h>

#include "client/cli/admin/findings.h"
#include "client/cli/shared/cli.h"
#include "client/cli/shared/output.h"
#include "client/lib/membership/gather.h"
#include "common/sys/process.h"
#include "common/sys/process_handle.h"

static const char usage[] = "Usage: allot explain [--json] PID\n"
                            "Shows where a process's budget comes from, and what is slowing it down.\n\n"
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
    if (!json_array_size(findings)) {
        puts("Found nothing that is hurting it now.");
        return;
    }
    output_heading("What is hurting it now");
    size_t i;
    const json_t *finding;
    json_array_foreach(findings, i, finding)
        output_wrap(stdout, printf("! "), "%s", field_text(finding, "text"));
}

int command_explain(int argc, char **argv)
{
    static const struct option options[] = {{"json", no_argument, NULL, 'J'}, {0}};
    bool json = false;
    pid_t pid = 0;
    /* The flag may stand on either side of the pid. */
    while (optind < argc) {
        if (cli_option(argc, argv, options, usage) != -1)
            json = true;
        else if (!pid && optind < argc)
            pid = cli_number("PID", argv[optind++], 1, INT_MAX);
        else
            refuse_operands(argc, argv);
    }
    if (!pid)
        cli_fail(EXIT_USAGE, "say which process: allot explain PID");

    output_begin();
    struct request request = gather_request(pid);
    json_t *findings = json_array();
    /* In a container, a pid that is not one of its own may be a host pid from allot status. */
    json_t *reply = cli_call_about(
        "Explain", json_pack("{si so*}", "pid", pid, "request", request_encode(&request)), process_open(pid));
    json_object_set_new(reply, "findings", findings);
    bool joined = json_is_true(json_object_get(reply, "joined"));
    struct member member = member_decode(json_object_get(reply, "member"));
    /* The daemon knows a member's variables. Without an outsider's, the answer would be a guess. */
    int error = findings_of_variables(findings, pid, member.budget);
    if (!joined && (error == -EACCES || error == -EPERM))
        cli_fail(EXIT_DENIED, "cannot read the environment of process %d; run this as its user or as root",
                 pid);
    if (joined)
        findings_of_member(findings, &member);
    else
        findings_of_outsider(findings, pid, &member, &request);

    if (json) {
        output_json(reply);
    } else {
        print_summary(pid, joined, &member);
        print_steps(json_object_get(reply, "steps"));
        print_findings(findings);
    }
    request_clear(&request);
    json_decref(reply);
    return output_flush();
}

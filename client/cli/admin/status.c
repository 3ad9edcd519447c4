/* allot status: who has the CPUs. */
#include <string.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/ledger.h"
#include "client/cli/shared/output.h"

static const char usage[] = "Usage: allot status [--json] [--user USER] [--job JOB] [--device DEVICE]\n"
                            "Shows the node's devices, jobs and members.\n\n"
                            "  --json           print one JSON object\n"
                            "  --user USER      only this user's members, by name or uid\n"
                            "  --job JOB        only this job's, by id, name or pid\n"
                            "  --device DEVICE  only this device's, by index or PCI address\n";

enum { DETAIL_COLUMN = 8 };

static void print_node(struct ledger *ledger)
{
    const json_t *node = ledger->node;
    int processors = field_number(node, "processors"), cores = field_number(node, "cores");
    int devices = field_number(node, "devices");
    const char *reserved = field_text(node, "reserved");
    fputs("Ledger  ", stdout);
    output_wrap(stdout, DETAIL_COLUMN, "%s, run by %s", field_text(ledger->reply, "ledger"),
                ledger_user(ledger, field_number(ledger->reply, "owner")));
    fputs("Node    ", stdout);
    output_wrap(stdout, DETAIL_COLUMN, "%d CPU%s, %d core%s, %d device%s%s%s%s%s", processors,
                plural(processors), cores, plural(cores), devices, plural(devices),
                *reserved ? "; reserved CPUs " : "", reserved,
                json_is_false(json_object_get(node, "lending")) ? "; lending is off" : "",
                json_is_true(json_object_get(node, "simulated")) ? "; simulated" : "");

    double use = 0, wait = 0;
    size_t i;
    json_t *item;
    json_array_foreach(json_object_get(ledger->reply, "members"), i, item) {
        use += field_number(item, "cpu_use");
        wait += field_number(item, "cpu_wait");
    }
    printf("Load    %.1f CPUs by members, %.1f from outside allot; %.1f threads waiting\n", use,
           field_number(node, "outside_load"), wait);

    json_array_foreach(ledger->caps, i, item) {
        int threads = field_number(item, "threads");
        const char *job = field_text(item, "job_id");
        fputs("Cap     ", stdout);
        output_wrap(stdout, DETAIL_COLUMN, "%d thread%s for %s %s", threads, plural(threads),
                    *job ? "job" : "user", *job ? job : ledger_user(ledger, field_number(item, "uid")));
    }
}

static void print_devices(const struct ledger *ledger)
{
    if (!ledger->device_count)
        return;
    putchar('\n');
    output_heading("DEV ADDRESS      VENDOR    NUMA SHARE MEMBERS THREADS   USE HOME");
    for (size_t i = 0; i < ledger->device_count; i++) {
        const struct device *device = &ledger->devices[i];
        char address[64], vendor[64], numa[NUMBER_SIZE];
        int column = printf(
            "%3zu %s %s %4s %5d %7d %7d %5.1f ", i, text_cell(address, sizeof address, device->address, 12),
            text_cell(vendor, sizeof vendor, device->vendor, 9), text_optional(numa, device->numa),
            device->share, device->members, device->threads, device->use);
        output_wrap(stdout, column, "%s", device->home);
    }
}

static void print_concern(const struct member *member, enum concern concern)
{
    char text[CONCERN_SIZE];
    output_style(concern == CONCERN_ABOVE_BUDGET ? STYLE_YELLOW : STYLE_RED);
    printf("%*s! %s: %s", DETAIL_COLUMN, "", concern_name(concern), concern_text(text, member, concern));
    output_style(STYLE_PLAIN);
    putchar('\n');
}

static void print_work(const struct work *work)
{
    const double *figures = work->figures;
    printf("%*smain %.1f, threads %.1f, loaders %.1f, others %.1f; waits: CPU %.0f%%", DETAIL_COLUMN, "",
           figures[WORK_MAIN], figures[WORK_THREADS], figures[WORK_LOADERS], figures[WORK_OTHERS],
           100 * figures[WORK_MAIN_WAIT]);
    if (work->knows_data_wait)
        printf(", data %.0f%%", 100 * figures[WORK_DATA_WAIT]);
    putchar('\n');
}

/* The job and the command get lines of their own, unless they are those of the member before. */
static void print_member(const struct member *member, const struct member *before)
{
    const struct job *job = member->job;
    bool first = !before || before->job != job;
    if (first)
        output_wrap(stdout, 0, "%s: job %s, user %s, %d rank%s", job->name, job->id, job->user, job->ranks,
                    plural(job->ranks));
    if (*member->command && (first || strcmp(member->command, before->command) != 0)) {
        char command[1024];
        size_t end = strlen(text_cell(command, sizeof command, member->command, output_width() - 4));
        while (end > 0 && command[end - 1] == ' ')
            end--;
        printf("  $ %.*s\n", (int)end, command);
    }

    char rank[NUMBER_SIZE], device[NUMBER_SIZE], mode[64];
    int column =
        printf("%7d %4s %3s %s %6d %4d %7d %5.1f %5.1f ", member->pid, text_optional(rank, member->rank),
               text_optional(device, member->device), text_cell(mode, sizeof mode, member->mode, 9),
               member->budget, member->loan, member->threads, member->use, member->wait);
    output_wrap(stdout, column, "%s", *member->cpus ? member->cpus : "-");
    /* A line of zeros for each idle member would only lengthen the table. */
    if (member->work.seconds > 0 && (member->use >= 0.05 || member->work.figures[WORK_DATA_WAIT] > 0))
        print_work(&member->work);
    for (enum concern concern = 0; concern < CONCERN_COUNT; concern++)
        if (member_has(member, concern))
            print_concern(member, concern);
    /* Ranks usually share a note, and once is enough. */
    if (*member->note && (first || strcmp(member->note, before->note) != 0))
        output_wrap(stdout, printf("%*snote: ", DETAIL_COLUMN, ""), "%s", member->note);
}

static void print_table(struct ledger *ledger, bool filtered)
{
    print_node(ledger);
    print_devices(ledger);
    putchar('\n');
    if (!ledger->member_count) {
        puts(filtered ? "No member matches." : "No members. Start a job with 'allot run -- COMMAND'.");
        return;
    }
    output_heading("    PID RANK DEV MODE      BUDGET LOAN THREADS   USE  WAIT CPUS");
    for (size_t i = 0; i < ledger->member_count; i++)
        print_member(&ledger->members[i], i ? &ledger->members[i - 1] : nullptr);
}

static void print_json(const struct ledger *ledger)
{
    json_t *members = json_array(), *jobs = json_array();
    for (size_t i = 0; i < ledger->member_count; i++) {
        const struct member *member = &ledger->members[i];
        json_t *flags = json_array(), *user = json_string(member->job->user);
        for (enum concern concern = 0; concern < CONCERN_COUNT; concern++)
            if (member_has(member, concern))
                json_array_append_new(flags, json_string(concern_name(concern)));
        if (i == 0 || member[-1].job != member->job) {
            json_object_set(member->job->json, "user", user);
            json_array_append(jobs, member->job->json);
        }
        json_object_set_new(member->json, "user", user);
        json_object_set_new(member->json, "flags", flags);
        json_array_append(members, member->json);
    }
    json_object_set_new(ledger->reply, "jobs", jobs);
    json_object_set_new(ledger->reply, "members", members);
    output_json(ledger->reply);
}

int command_status(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, nullptr, 'J'},
        {"user", required_argument, nullptr, 'u'},
        {"job", required_argument, nullptr, 'j'},
        {"device", required_argument, nullptr, 'd'},
        {0},
    };
    struct filter filter = {};
    bool json = false;
    for (int option; (option = cli_option(argc, argv, options, usage)) != -1;) {
        if (option == 'J')
            json = true;
        else if (option == 'u')
            filter.user = optarg;
        else if (option == 'j')
            filter.job = optarg;
        else
            filter.device = optarg;
    }
    refuse_operands(argc, argv);

    static struct ledger ledger; /* left to the exit: freeing a large reply would add a tenth */
    output_begin();
    ledger_load(&ledger, cli_call("Status", nullptr));
    ledger_filter(&ledger, &filter);
    if (json)
        print_json(&ledger);
    else
        print_table(&ledger, filter.user || filter.job || filter.device);
    return output_flush();
}

/* allot plan: what a job would get on an empty node. allotd works it out, so that there is one policy. */
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/ledger.h"
#include "client/cli/shared/output.h"
#include "common/rules/queue_plan.h"

static const char usage[] =
    "Usage: allot plan [--topology FILE.xml] [--config FILE] [--ranks N] [--queues] [--json]\n"
    "Shows the shares and homes of one job on an empty node. Needs no daemon.\n\n"
    "  --topology FILE  plan for this hwloc XML file, not for this node\n"
    "  --config FILE    read this configuration file\n"
    "  --ranks N        the job's ranks (default: one for each device)\n"
    "  --queues         also show how wide the task queues of liballot's pool are\n"
    "  --json           print one JSON object\n";

static const char *const place_names[] = {
    [QUEUES_FOR_ACCELERATOR] = "accelerator",
    [QUEUES_FOR_CPU] = "cpu",
    [QUEUES_FOR_SERIAL_RUN] = "serial",
};

enum { PLACE_COUNT = sizeof place_names / sizeof *place_names, MAP_COLUMN = 10 };

static json_t *ask_planner(char **arguments)
{
    int output[2];
    if (pipe2(output, O_CLOEXEC) < 0)
        cli_fail(EXIT_ERROR, "cannot make a pipe: %s", strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    signal(SIGCHLD, SIG_DFL); /* if it was ignored, there would be no status to wait for */
    pid_t planner;
    int error = posix_spawn(&planner, arguments[0], &actions, nullptr, arguments, environ);
    if (error)
        cli_fail(EXIT_ERROR, "cannot run %s: %s; reinstall allot", arguments[0], strerror(error));
    posix_spawn_file_actions_destroy(&actions);
    close(output[1]);

    FILE *stream = fdopen(output[0], "r");
    if (!stream)
        cli_fail(EXIT_ERROR, "out of memory");
    json_t *reply = json_loadf(stream, 0, nullptr);
    fclose(stream);
    int status = 0;
    waitpid(planner, &status, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) != 0)
        exit(WEXITSTATUS(status)); /* it has said why */
    if (!reply)
        cli_fail(EXIT_ERROR, "%s gave no plan; check the topology file with 'lstopo --input FILE'",
                 arguments[0]);
    return reply;
}

static char device_mark(int device)
{
    static const char marks[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    return device < 0 ? '.' : marks[device % (sizeof marks - 1)];
}

static void print_mark(int device)
{
    output_style(device < 0 ? STYLE_PLAIN : STYLE_RED + device % 6);
    putchar(device_mark(device));
    output_style(STYLE_PLAIN);
}

static void print_devices(const struct ledger *ledger)
{
    putchar('\n');
    output_heading("DEV MARK ADDRESS      VENDOR    NUMA SHARE HOME");
    for (size_t i = 0; i < ledger->device_count; i++) {
        const struct device *device = &ledger->devices[i];
        char address[64], vendor[64], numa[NUMBER_SIZE];
        int column = printf("%3zu    ", i) + 1;
        print_mark(i);
        column += printf(" %s %s %4s %5d ", text_cell(address, sizeof address, device->address, 12),
                         text_cell(vendor, sizeof vendor, device->vendor, 9),
                         text_optional(numa, device->numa), device->share);
        output_wrap(stdout, column, "%s", device->home);
    }
}

/* The cores from `first` on that have its NUMA node and its device. */
static int run_length(const json_t *cores, size_t first)
{
    const json_t *start = json_array_get(cores, first), *core;
    int length = 1;
    while ((core = json_array_get(cores, first + length)) &&
           field_number(core, "numa") == field_number(start, "numa") &&
           field_number(core, "device") == field_number(start, "device"))
        length++;
    return length;
}

static void print_map(const json_t *cores)
{
    putchar('\n');
    output_heading("Cores, each drawn with its device's mark");
    int numa = INT_MIN, column = 0;
    for (size_t i = 0; i < json_array_size(cores);) {
        const json_t *core = json_array_get(cores, i);
        int length = run_length(cores, i);
        char label[NUMBER_SIZE];
        if (field_number(core, "numa") != numa) {
            numa = field_number(core, "numa");
            printf("%sNUMA %-*s", i ? "\n" : "", MAP_COLUMN - 5, text_optional(label, numa));
            column = MAP_COLUMN;
        } else if (column + 1 + length > output_width()) {
            column = output_width();
        } else {
            column += printf(" ");
        }
        for (i += length; length > 0; length--, column++) {
            if (column >= output_width())
                column = printf("\n%*s", MAP_COLUMN, "") - 1;
            print_mark(field_number(core, "device"));
        }
    }
    putchar('\n');
}

static void print_ranks(const struct ledger *ledger)
{
    putchar('\n');
    output_heading("RANK DEV BUDGET HOME");
    for (size_t i = 0; i < ledger->member_count; i++) {
        const struct member *member = &ledger->members[i];
        char device[NUMBER_SIZE];
        int column = printf("%4zu %3s %6d ", i, text_optional(device, member->device), member->budget);
        output_wrap(stdout, column, "%s", *member->home ? member->home : "-");
    }
}

/* One entry for each budget that some rank has, and each place. The program is taken to be large. */
static json_t *plan_queues(const struct ledger *ledger)
{
    json_t *queues = json_array();
    for (size_t i = 0; i < ledger->member_count; i++) {
        int budget = ledger->members[i].budget;
        bool seen = false;
        for (size_t j = 0; j < json_array_size(queues); j += PLACE_COUNT)
            seen |= field_number(json_array_get(queues, j), "budget") == budget;
        for (int place = 0; !seen && place < PLACE_COUNT; place++) {
            struct queue_plan plan = queue_plan(place, QUEUE_PREPARE_OPS + 1, budget);
            json_array_append_new(queues, json_pack("{si ss si si si si}", "budget", budget, "place",
                                                    place_names[place], "host", plan.host, "device",
                                                    plan.device, "gc", plan.gc, "prepare", plan.prepare));
        }
    }
    return queues;
}

static void print_table(const struct ledger *ledger)
{
    int processors = field_number(ledger->node, "processors"), cores = field_number(ledger->node, "cores");
    int devices = field_number(ledger->node, "devices"), divisor = field_number(ledger->node, "divisor");
    const char *reserved = field_text(ledger->node, "reserved");
    output_wrap(stdout, 0, "%d CPU%s, %d core%s, %d device%s%s%s", processors, plural(processors), cores,
                plural(cores), devices, plural(devices), *reserved ? "; reserved CPUs " : "", reserved);
    if (!devices && !json_is_true(json_object_get(ledger->node, "divisor_for_all")))
        puts("Without a device, a member gets a thread for each core of its part of the node.");
    else
        printf("A share is %d / %d / %d threads, rounded down and at least 1.\n", processors,
               devices ? devices : 1, divisor);
    if (ledger->device_count) {
        print_devices(ledger);
        print_map(ledger->cores);
    }
    print_ranks(ledger);
}

static void print_queues(const json_t *queues)
{
    putchar('\n');
    output_wrap(
        stdout, 0,
        "An interpreter on liballot's pool gets four task queues. This is how many tasks each runs at once, "
        "by where the interpreter computes. Programs of up to %d operations get no prepare queue.",
        QUEUE_PREPARE_OPS);
    output_heading("BUDGET PLACE       HOST DEVICE GC PREPARE");
    size_t i;
    const json_t *queue;
    json_array_foreach(queues, i, queue)
        printf("%6.0f %-11s %4.0f %6.0f %2.0f %7.0f\n", field_number(queue, "budget"),
               field_text(queue, "place"), field_number(queue, "host"), field_number(queue, "device"),
               field_number(queue, "gc"), field_number(queue, "prepare"));
}

static void print_json(const struct ledger *ledger, json_t *queues)
{
    json_t *ranks = json_array();
    for (size_t i = 0; i < ledger->member_count; i++) {
        const struct member *member = &ledger->members[i];
        json_array_append_new(ranks, json_pack("{si sO* si ss}", "rank", (int)i, "devices",
                                               json_object_get(member->json, "devices"), "budget",
                                               member->budget, "home", member->home));
    }
    json_t *plan = json_object();
    static const char *const node_fields[] = {"processors", "cores", "divisor", "reserved"};
    for (size_t i = 0; i < sizeof node_fields / sizeof *node_fields; i++)
        json_object_set(plan, node_fields[i], json_object_get(ledger->node, node_fields[i]));
    json_object_set(plan, "devices", json_object_get(ledger->reply, "devices"));
    json_object_set_new(plan, "ranks", ranks);
    json_object_set(plan, "queues", queues);
    output_json(plan);
    json_decref(plan);
}

int command_plan(int argc, char **argv)
{
    enum { TOPOLOGY = 1, CONFIG, RANKS, QUEUES, JSON };
    static const struct option options[] = {
        {"topology", required_argument, nullptr, TOPOLOGY},
        {"config", required_argument, nullptr, CONFIG},
        {"queues", no_argument, nullptr, QUEUES},
        {"ranks", required_argument, nullptr, RANKS},
        {"json", no_argument, nullptr, JSON},
        {0},
    };
    static char *const flags[] = {[TOPOLOGY] = "--topology", [CONFIG] = "--config", [RANKS] = "--ranks"};
    char *values[QUEUES] = {};
    bool json = false, with_queues = false;
    for (int option; (option = cli_option(argc, argv, options, usage)) != -1;) {
        if (option == JSON)
            json = true;
        else if (option == QUEUES)
            with_queues = true;
        else
            values[option] = optarg;
    }
    refuse_operands(argc, argv);

    char path[PATH_MAX], *arguments[2 * QUEUES + 1] = {cli_installed_path(path, "allotd"), "--plan"};
    for (int option = TOPOLOGY, count = 2; option < QUEUES; option++) {
        if (values[option]) {
            arguments[count++] = flags[option];
            arguments[count++] = values[option];
        }
    }

    struct ledger ledger = {};
    output_begin();
    ledger_load(&ledger, ask_planner(arguments));
    json_t *queues = plan_queues(&ledger);
    if (json)
        print_json(&ledger, queues);
    else
        print_table(&ledger);
    if (with_queues && !json)
        print_queues(queues);
    json_decref(queues);
    ledger_clear(&ledger);
    return output_flush();
}

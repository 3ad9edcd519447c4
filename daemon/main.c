#include <getopt.h>
#include <stdlib.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/api/views.h"
#include "daemon/ledger/admission.h"
#include "daemon/log.h"
#include "daemon/service.h"

static const char USAGE[] =
    "usage: allotd [--socket PATH] [--config FILE] [--topology FILE.xml] [--idle-exit SECONDS]\n"
    "       allotd --check [--config FILE] [--topology FILE.xml]\n"
    "       allotd --plan [--ranks N] [--config FILE] [--topology FILE.xml]\n"
    "\n"
    "Shares this node's CPUs among the processes that join it. See allotd(8).\n";

struct options {
    const char *socket;
    unsigned idle_seconds, ranks;
    bool check, plan;
};

static unsigned number_option(const char *flag, long maximum)
{
    long number = text_number(optarg, maximum);
    if (number >= 1)
        return number;
    log_line(LOG_ERR, "%s is \"%s\", but must be a whole number from 1 to %ld", flag, optarg, maximum);
    exit(EXIT_BAD_SETUP);
}

static struct options read_options(int argc, char **argv, struct machine *machine)
{
    static const struct option known[] = {
        {"socket", required_argument, nullptr, 's'},   {"config", required_argument, nullptr, 'c'},
        {"topology", required_argument, nullptr, 't'}, {"idle-exit", required_argument, nullptr, 'i'},
        {"ranks", required_argument, nullptr, 'r'},    {"check", no_argument, nullptr, 'k'},
        {"plan", no_argument, nullptr, 'p'},           {"help", no_argument, nullptr, 'h'},
        {"version", no_argument, nullptr, 'v'},        {nullptr},
    };
    struct options options = {};
    for (int option, at = optind; at < argc; at = optind) {
        switch (option = getopt_long(argc, argv, "+:h", known, nullptr)) {
        case 's':
            options.socket = optarg;
            break;
        case 'c':
            machine->config_path = optarg;
            break;
        case 't':
            machine->topology_path = optarg;
            break;
        case 'i':
            options.idle_seconds = number_option("--idle-exit", INT_MAX);
            break;
        case 'r':
            options.ranks = number_option("--ranks", MAX_RANKS);
            break;
        case 'k':
            options.check = true;
            break;
        case 'p':
            options.plan = true;
            break;
        case 'h':
        case 'v':
            fputs(option == 'h' ? USAGE : "allotd " ALLOT_VERSION "\n", stdout);
            exit(EXIT_SUCCESS);
        default:
            log_line(LOG_ERR, "%s %s; see allotd --help", argv[at],
                     option == ':' ? "needs a value" : "is not an option");
            exit(EXIT_BAD_SETUP);
        }
    }
    return options;
}

/* The ledger as it would be with one job of `ranks` ranks, or of one for each device. */
static int print_plan(struct ledger *ledger, unsigned ranks)
{
    struct request request = EMPTY_REQUEST;
    request.kind = REQUEST_RUN;
    request.ranks = (int)(ranks ? ranks : at_least_one(ledger->machine.node->device_count));
    snprintf(request.name, sizeof request.name, "plan");
    struct process *launcher = process_new(ledger, 0, 0, &(struct process_stat){}, &request);
    trial_begin(ledger, launcher);
    struct viewer viewer = viewer_of(0);
    size_t count;
    struct member_view *views = view_members(ledger, &viewer, &count);
    json_t *plan = view_status(ledger, "", true, &viewer), *members = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(members, view_encode_member(&views[i]));
    json_object_set_new(plan, "members", members);
    json_dumpf(plan, stdout, JSON_COMPACT);
    json_decref(plan);
    free(views);
    trial_end(ledger, launcher);
    return puts("") < 0 || fflush(stdout) != 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    static struct broker broker;
    struct ledger *ledger = &broker.ledger;
    char error[ERROR_SIZE];
    struct options options = read_options(argc, argv, &ledger->machine);
    ledger_init(ledger);
    if (!machine_load(&ledger->machine, error)) {
        log_line(LOG_ERR, "%s", error);
        return EXIT_BAD_SETUP;
    }
    int status = options.check  ? EXIT_SUCCESS
                 : options.plan ? print_plan(ledger, options.ranks)
                                : service_run(&broker, options.socket, options.idle_seconds);
    ledger_clear(ledger);
    return status;
}

/* allot set: caps a job or a user, and lifts the cap. */
#include <string.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/ledger.h"
#include "client/cli/shared/output.h"
#include "common/sys/cpuset.h"

static const char usage[] = "Usage: allot set (--job JOB | --user USER) (--threads N | --lift)\n"
                            "Caps the sum of a job's or a user's threads. For root and the daemon's user.\n\n"
                            "  --job JOB    a job, by id, name or the pid of one of its processes\n"
                            "  --user USER  a user, by name or uid\n"
                            "  --threads N  the cap\n"
                            "  --lift       remove the cap\n";

/* A cap does not always take full effect, and the admin should not have to discover that. */
static void print_excess(const struct filter *target, long cap)
{
    struct ledger ledger = {};
    ledger_load(&ledger, cli_call("Status", nullptr));
    ledger_filter(&ledger, target);
    long threads = 0;
    for (size_t i = 0; i < ledger.member_count; i++)
        threads += ledger.members[i].threads;
    if (threads > cap)
        output_wrap(
            stdout, 0,
            "It still has %ld threads: every member keeps at least one, and a fixed or pinned member keeps "
            "the count that it started with.",
            threads);
    ledger_clear(&ledger);
}

int command_set(int argc, char **argv)
{
    static const struct option options[] = {
        {"job", required_argument, nullptr, 'j'},
        {"user", required_argument, nullptr, 'u'},
        {"threads", required_argument, nullptr, 't'},
        {"lift", no_argument, nullptr, 'l'},
        {0},
    };
    struct filter target = {};
    long threads = 0;
    bool lift = false;
    for (int option; (option = cli_option(argc, argv, options, usage)) != -1;) {
        if (option == 'j')
            target.job = optarg;
        else if (option == 'u')
            target.user = optarg;
        else if (option == 't')
            threads = cli_number("--threads", optarg, 1, MAX_CPUS);
        else
            lift = true;
    }
    refuse_operands(argc, argv);
    if (!target.job == !target.user)
        cli_fail(EXIT_USAGE, "say whom to cap: give either --job JOB or --user USER");
    if (lift == (threads > 0))
        cli_fail(EXIT_USAGE, "say what to set: give either --threads N or --lift");

    json_t *parameters = target.job ? json_pack("{ss}", "job", target.job)
                                    : json_pack("{sI}", "uid", (json_int_t)user_parse(target.user));
    if (!parameters)
        cli_fail(EXIT_USAGE, "'%s' is not UTF-8; give the job's id from 'allot status'", target.job);
    if (!lift)
        json_object_set_new(parameters, "threads", json_integer(threads));
    output_begin();
    json_decref(cli_call("SetCap", parameters));

    const char *kind = target.job ? "Job" : "User", *name = target.job ? target.job : target.user;
    if (lift) {
        output_wrap(stdout, 0, "%s %s has no cap.", kind, name);
    } else {
        output_wrap(stdout, 0, "%s %s is capped at %ld thread%s.", kind, name, threads, plural(threads));
        print_excess(&target, threads);
    }
    return output_flush();
}

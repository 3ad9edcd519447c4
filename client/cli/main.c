#include <stdio.h>
#include <string.h>

#include "client/cli/shared/cli.h"

static const struct command {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"run", "run a command on its thread budget", command_run},
    {"env", "print export lines for a budget that lasts as long as the caller", command_env},
    {"status", "show who has the node's CPUs", command_status},
    {"top", "watch the cores and their holders live", command_top},
    {"explain", "show the arithmetic behind a process's budget", command_explain},
    {"plan", "show the shares and homes of a node, without a daemon", command_plan},
    {"watch", "print grant changes as JSON lines", command_watch},
    {"set", "cap a job or a user, or lift the cap", command_set},
    {"metrics", "print Prometheus metrics", command_metrics},
    {nullptr},
};

static int print_help(void)
{
    puts("usage: allot COMMAND [OPTION...]\n");
    for (const struct command *command = commands; command->name; command++)
        printf("  %-9s%s\n", command->name, command->summary);
    puts("\nSee allot COMMAND --help, or allot(1).");
    return EXIT_OK;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        cli_fail(EXIT_USAGE, "no subcommand given; see allot --help");
    for (const struct command *command = commands; command->name; command++)
        if (strcmp(argv[1], command->name) == 0)
            return command->run(argc - 1, argv + 1);
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0)
        return print_help();
    if (strcmp(argv[1], "--version") == 0)
        return puts("allot " ALLOT_VERSION) < 0;
    cli_fail(EXIT_USAGE, "\"%s\" is not a subcommand; see allot --help", argv[1]);
}

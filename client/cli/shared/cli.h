/* What the subcommands share. Each is a function with main()'s signature, and argv[0] is its name. */
#pragma once

#include <getopt.h>
#include <jansson.h>
#include <limits.h>

#include "proto/varlink.h"

enum exit_status {
    EXIT_OK = 0,
    EXIT_ERROR = 1,     /* anything not listed below */
    EXIT_USAGE = 2,     /* a wrong flag, value or subcommand, or an unusable file or socket path */
    EXIT_NO_DAEMON = 3, /* none is running, or it does not answer */
    EXIT_NOT_FOUND = 4, /* no such process, job or user */
    EXIT_DENIED = 5,
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NO_COMMAND = 127,
};

/* One line on stderr, starting with "allot: ". Users' text in it is made inert. */
[[gnu::format(printf, 1, 2)]] void cli_warn(const char *format, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void cli_fail(enum exit_status status, const char *format, ...);

/* For a signal of our own making, which would stay pending through exec if the caller had it blocked. */
void cli_discard_pending(int number);

/* getopt_long() that stops at the first operand, prints `usage` for --help, and fails on a wrong flag. */
int cli_option(int argc, char **argv, const struct option *options, const char *usage);

/* The value of `flag` as a number from `minimum` to `maximum`, or fails. */
long cli_number(const char *flag, const char *text, long minimum, long maximum);

/* An installed file, by its path from the directory that holds this program: "allotd". */
char *cli_installed_path(char path[PATH_MAX], const char *relative);

/* The cause and the remedy, for an error from address_connect() or varlink_reply(), and for an error reply.
 */
enum { REFUSAL_SIZE = 512 };
const char *cli_connection_trouble(int error);
enum exit_status cli_describe_refusal(const json_t *refusal, char text[REFUSAL_SIZE]);

/* Connects to the daemon, allowing it 5 seconds, or fails. */
void cli_connect(struct varlink_client *client);

/* The next reply's parameters. Fails, with the remedy, on an error reply or a lost connection. */
json_t *cli_reply(struct varlink_client *client);

/* One whole call on a connection of its own. Takes over `parameters`, which may be null. */
json_t *cli_call(const char *method, json_t *parameters);
json_t *cli_call_about(const char *method, json_t *parameters, int handle);

int command_run(int argc, char **argv);
int command_env(int argc, char **argv);
int command_status(int argc, char **argv);
int command_plan(int argc, char **argv);
int command_top(int argc, char **argv);
int command_explain(int argc, char **argv);
int command_watch(int argc, char **argv);
int command_set(int argc, char **argv);
int command_metrics(int argc, char **argv);

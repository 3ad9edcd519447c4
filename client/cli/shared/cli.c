#include "client/cli/shared/cli.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/text.h"
#include "proto/address.h"

void cli_discard_pending(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    sigtimedwait(&only, nullptr, &(struct timespec){});
}

[[gnu::format(printf, 1, 0)]] static void say(const char *format, va_list arguments)
{
    char line[1024];
    vsnprintf(line, sizeof line, format, arguments);
    /* A launch goes on even if nobody reads this, and the command must inherit the signal as it was. */
    struct sigaction before;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, &before);
    fprintf(stderr, "allot: %s\n", text_copy_inert(line, sizeof line, line));
    cli_discard_pending(SIGPIPE);
    sigaction(SIGPIPE, &before, nullptr);
}

void cli_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void cli_fail(enum exit_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    exit(status);
}

int cli_option(int argc, char **argv, const struct option *options, const char *usage)
{
    const char *given = argv[optind ? optind : 1];
    if (given && (strcmp(given, "--help") == 0 || strcmp(given, "-h") == 0)) {
        fputs(usage, stdout);
        exit(EXIT_OK);
    }
    int option = getopt_long(argc, argv, "+:", options, nullptr);
    if (option == ':' || option == '?')
        cli_fail(EXIT_USAGE, "%s %s; see allot %s --help", given,
                 option == ':' ? "needs a value" : "is not an option", argv[0]);
    return option;
}

long cli_number(const char *flag, const char *text, long minimum, long maximum)
{
    long number = text_number(text, maximum);
    if (number < minimum)
        cli_fail(EXIT_USAGE, "%s is \"%s\", but must be a whole number from %ld to %ld", flag, text, minimum,
                 maximum);
    return number;
}

char *cli_installed_path(char path[PATH_MAX], const char *relative)
{
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program);
    const char *slash = length > 0 ? memrchr(program, '/', length) : nullptr;
    snprintf(path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - program) : 0, program, relative);
    return path;
}

static const char OTHER_VERSION[] =
    "the daemon is of another version than this allot " ALLOT_VERSION "; upgrade the older of the two";

const char *cli_connection_trouble(int error)
{
    switch (-error) {
    case ENOENT:
    case ECONNREFUSED:
        return "no daemon listens there; start allotd.socket or a job with allot run, or correct "
               "ALLOT_SOCKET";
    case ENAMETOOLONG:
        return "a socket path has at most 107 bytes; set ALLOT_SOCKET to a shorter one";
    case EPERM:
        return "it or its directory belongs to another user; have it removed, or set ALLOT_SOCKET";
    case EACCES:
        return "permission denied; ask its owner, or set ALLOT_SOCKET";
    case ETIMEDOUT:
    case ECONNRESET:
        return "the daemon does not answer; check that allotd is running and not stopped";
    case EPROTO:
        return OTHER_VERSION;
    default:
        return strerror(-error);
    }
}

void cli_connect(struct varlink_client *client)
{
    char path[SOCKET_PATH_SIZE];
    int error = address_connect(client, 5 * SECOND, path);
    if (error)
        cli_fail(error == -ENAMETOOLONG || error == -ENOTDIR ? EXIT_USAGE
                 : error == -EPERM || error == -EACCES       ? EXIT_DENIED
                                                             : EXIT_NO_DAEMON,
                 "%s: %s", path, cli_connection_trouble(error));
}

static const char *field(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "?";
}

enum exit_status cli_describe_refusal(const json_t *refusal, char text[REFUSAL_SIZE])
{
    const char *dot = strrchr(field(refusal, "error"), '.'), *name = dot ? dot + 1 : "?";
    long long pid = json_integer_value(json_object_get(refusal, "pid"));
    const json_t *ids = json_object_get(refusal, "ids");
    if (strcmp(name, "NoSuchProcess") == 0) {
        snprintf(text, REFUSAL_SIZE, "the daemon sees no process %lld; allot status lists the members", pid);
        return EXIT_NOT_FOUND;
    }
    if (strcmp(name, "NoSuchJob") == 0) {
        snprintf(text, REFUSAL_SIZE, "there is no job \"%s\"; allot status lists the jobs",
                 field(refusal, "job"));
        return EXIT_NOT_FOUND;
    }
    if (strcmp(name, "AmbiguousJob") == 0) {
        snprintf(text, REFUSAL_SIZE, "%zu jobs are named \"%s\"; name one by a pid or its id, such as %s",
                 json_array_size(ids), field(refusal, "job"), json_string_value(json_array_get(ids, 0)));
        return EXIT_USAGE;
    }
    if (strcmp(name, "PermissionDenied") == 0) {
        snprintf(text, REFUSAL_SIZE, "permission denied; run this as root, or as the owner");
        return EXIT_DENIED;
    }
    if (strcmp(name, "InterfaceNotFound") == 0 || strcmp(name, "MethodNotFound") == 0)
        snprintf(text, REFUSAL_SIZE, "%s", OTHER_VERSION);
    else if (strcmp(name, "LimitExceeded") == 0)
        snprintf(text, REFUSAL_SIZE, "the daemon allows %lld %s; end some of yours, or wait",
                 (long long)json_integer_value(json_object_get(refusal, "maximum")), field(refusal, "limit"));
    else
        snprintf(text, REFUSAL_SIZE, "the daemon answered %s (%s); try again, or tell its admin", name,
                 field(refusal, json_object_get(refusal, "reason") ? "reason" : "parameter"));
    return EXIT_ERROR;
}

json_t *cli_reply(struct varlink_client *client)
{
    json_t *parameters;
    int error = varlink_reply(client, &parameters);
    if (error == -EREMOTEIO) {
        char text[REFUSAL_SIZE];
        enum exit_status status = cli_describe_refusal(parameters, text);
        json_decref(parameters);
        cli_fail(status, "%s", text);
    }
    if (error)
        cli_fail(EXIT_NO_DAEMON, "%s", cli_connection_trouble(error));
    return parameters;
}

json_t *cli_call(const char *method, json_t *parameters)
{
    return cli_call_about(method, parameters, -1);
}

json_t *cli_call_about(const char *method, json_t *parameters, int handle)
{
    struct varlink_client client;
    cli_connect(&client);
    int error = varlink_call(&client, method, parameters, false, handle);
    if (error)
        cli_fail(EXIT_NO_DAEMON, "%s", cli_connection_trouble(error));
    json_t *reply = cli_reply(&client);
    varlink_client_close(&client);
    return reply;
}

/* allot watch: grant changes as JSON lines. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/events.h"
#include "client/cli/shared/output.h"
#include "common/sys/clock.h"

static const char usage[] = "Usage: allot watch\n"
                            "Prints a line of JSON for each member, then for each join, change and leave.\n";

static void print_event(json_t *event)
{
    struct timespec now = clock_timespec(clock_read(CLOCK_REALTIME));
    struct tm utc;
    char seconds[32];
    strftime(seconds, sizeof seconds, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    json_t *line = json_pack("{so}", "time", json_sprintf("%s.%03ldZ", seconds, now.tv_nsec / 1000000));
    json_object_update(line, event);
    output_json(line);
    json_decref(line);
    json_decref(event);
}

int command_watch(int argc, char **argv)
{
    cli_option(argc, argv, (const struct option[]){{0}}, usage);
    refuse_operands(argc, argv);
    /* The socket would take its number. */
    if (fcntl(STDOUT_FILENO, F_GETFD) < 0)
        cli_fail(EXIT_ERROR, "cannot write to standard output: %s", strerror(errno));
    output_begin();

    struct varlink_client client;
    cli_connect(&client);
    events_subscribe(&client, 0); /* a failure shows in the reply */
    print_event(cli_reply(&client));
    for (;;) {
        json_t *event;
        int result;
        while ((result = events_next(&client, &event)) == 0)
            print_event(event);
        output_flush();
        if (result != -EAGAIN)
            cli_fail(EXIT_NO_DAEMON, "lost the daemon: %s; run 'allot watch' again once it is back",
                     strerror(-result));
        /* Standard output is polled for its errors, so that `allot watch | head` ends on a quiet node too. */
        struct pollfd sources[] = {{.fd = client.socket, .events = POLLIN}, {.fd = STDOUT_FILENO}};
        if (poll(sources, 2, -1) > 0 && sources[1].revents) {
            varlink_client_close(&client);
            return EXIT_OK;
        }
    }
}

#include "client/lib/membership/join.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/rules/formula.h"

static unsigned count_in(const json_t *reply, const char *field)
{
    json_int_t count = json_integer_value(json_object_get(reply, field));
    return count < 0 ? 0 : count < MAX_THREADS ? count : MAX_THREADS;
}

static int admit(struct admission *admission, const json_t *reply, struct varlink_inbox *inbox)
{
    admission->threads = count_in(reply, "threads");
    admission->available = count_in(reply, "available");
    admission->processors = count_in(reply, "processors");
    admission->guest = json_is_true(json_object_get(reply, "guest"));
    if (admission->guest)
        return 0;
    if (inbox->fd_count != 2 || !(admission->page = page_map(inbox->fds[0])))
        return -EPROTO;
    admission->reports = inbox->fds[--inbox->fd_count];
    return 0;
}

int join_over(struct varlink_client *client, json_t *request, int pidfd, struct admission *admission)
{
    *admission = (struct admission){.reports = -1};
    json_t *reply = NULL, *parameters = json_pack("{s:O, s:b}", "request", request, "pages", true);
    int error = parameters ? varlink_call(client, "Join", parameters, false, pidfd) : -ENOMEM;
    if (!error)
        error = varlink_reply(client, &reply);
    if (error == -EREMOTEIO)
        admission->refusal = json_incref(reply);
    if (!error)
        error = admit(admission, reply, &client->inbox);
    json_decref(reply);
    varlink_client_close(client);
    return error;
}

int join_daemon(json_t *request, int pidfd, struct admission *admission)
{
    struct varlink_client client;
    char path[SOCKET_PATH_SIZE];
    *admission = (struct admission){.reports = -1};
    int error = address_connect(&client, JOIN_TIMEOUT, path);
    return error ? error : join_over(&client, request, pidfd, admission);
}

void admission_release(struct admission *admission)
{
    page_unmap(admission->page);
    if (admission->reports >= 0)
        close(admission->reports);
    json_decref(admission->refusal);
    admission->page = NULL;
    admission->reports = -1;
    admission->refusal = NULL;
}

bool join_disabled(void)
{
    const char *value = getenv("ALLOT_DISABLE");
    return value && *value && strcmp(value, "0") != 0;
}

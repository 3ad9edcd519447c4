#include "client/cli/shared/events.h"

#include <errno.h>

#include "proto/request.h"

enum { EVENT_SIZE_LIMIT = 1 << 20 };

int events_subscribe(struct varlink_client *client, uint64_t job)
{
    char id[JOB_ID_SIZE];
    return varlink_call(client, "Watch",
                        json_pack("{s:s*}", "job_id", job ? job_id_format(job, id) : nullptr), true, -1);
}

int events_next(struct varlink_client *client, json_t **event)
{
    const char *message;
    while (!(message = varlink_next(&client->inbox))) {
        ssize_t received = varlink_receive(&client->inbox, client->socket, EVENT_SIZE_LIMIT);
        if (received <= 0)
            return received < 0 ? (int)received : -ECONNRESET;
    }
    *event = nullptr;
    int result = varlink_parse_reply(message, event);
    if (result < 0)
        json_decref(*event);
    return result;
}

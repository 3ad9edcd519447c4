#include "client/cli/shared/events.h"

#include <errno.h>

enum { EVENT_SIZE_LIMIT = 1 << 20 };

int events_subscribe(struct varlink_client *client)
{
    return varlink_call(client, "Watch", NULL, true, -1);
}

int events_next(struct varlink_client *client, json_t **event)
{
    const char *message;
    while (!(message = varlink_next(&client->inbox))) {
        ssize_t received = varlink_receive(&client->inbox, client->socket, EVENT_SIZE_LIMIT);
        if (received <= 0)
            return received < 0 ? (int)received : -ECONNRESET;
    }
    *event = NULL;
    int result = varlink_parse_reply(message, event);
    if (result < 0)
        json_decref(*event);
    return result;
}

/* Framing and requests. The input is what one client sends to the daemon's socket. */
#include <stdio.h>
#include <unistd.h>

#include "daemon/loop/publish.h"
#include "proto/address.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rig.h"

static void serve(void *broker, struct call *call)
{
    json_t *pid = json_object_get(call->parameters, "pid");
    if (json_integer_value(pid) > 0 && json_integer_value(pid) <= INT_MAX)
        json_integer_set(pid, rig_pid(json_integer_value(pid)));
    broker_serve(broker, call);
    rig_check_members();
}

static void start_server(struct broker *broker, struct sockaddr_un *address)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/socket", fuzz_directory());
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert(address_fill(address, path) == 0 &&
           bind(listener, (struct sockaddr *)address, sizeof *address) == 0);
    broker->server = (struct server){
        .connections_per_user = 4, .users = &broker->ledger.users, .serve = serve, .context = broker};
    broker->monitor.publisher.on_event = broker_on_event;
    broker->monitor.publisher.context = broker;
    assert(listen(listener, 1) == 0 && server_start(&broker->server, uv_default_loop(), listener) == 0);
}

/* Returns false once the daemon has closed the connection. */
static bool check_replies(struct varlink_client *client)
{
    ssize_t received;
    while ((received = varlink_receive(&client->inbox, client->socket, SIZE_MAX)) > 0) {
        for (const char *message; (message = varlink_next(&client->inbox));) {
            json_t *parameters = nullptr;
            assert(varlink_parse_reply(message, &parameters) != -EBADMSG);
            json_decref(parameters);
        }
    }
    return received == -EAGAIN;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct sockaddr_un address;
    struct broker *broker = rig_broker();
    if (!broker->server.serve)
        start_server(broker, &address);

    struct varlink_client client = {.socket = socket(AF_UNIX, SOCK_STREAM, 0)};
    assert(connect(client.socket, (struct sockaddr *)&address, sizeof address) == 0);
    assert(write(client.socket, data, size) == (ssize_t)size && shutdown(client.socket, SHUT_WR) == 0);
    do {
        uv_run(uv_default_loop(), UV_RUN_NOWAIT);
        publish_all(&broker->monitor.publisher);
    } while (check_replies(&client));
    varlink_client_close(&client);
    rig_check_and_reset();
    return 0;
}

/* Framing and replies, as a client reads them. The first byte is the size of the pieces that the rest arrives
 * in. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/sys/text.h"
#include "proto/varlink.h"
#include "tests/fuzz/fuzz.h"

enum { MESSAGE_LIMIT = 5000 };

static void check_reply(const char *message)
{
    json_t *parameters = nullptr;
    int error = varlink_parse_reply(message, &parameters);
    assert(error == -EBADMSG ? !parameters : json_is_object(parameters));
    assert(error != -EREMOTEIO || json_is_string(json_object_get(parameters, "error")));
    json_decref(parameters);

    /* What a client shows of a reply goes through this. */
    char shown[64];
    json_t *valid = json_string(text_copy_inert(shown, sizeof shown, message));
    assert(valid && !strpbrk(shown, "\033\n\r\177"));
    json_decref(valid);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int sockets[2];
    if (!size)
        return 0;
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);

    struct varlink_inbox inbox = {};
    const char *sent = (const char *)data + 1, *end = (const char *)data + size, *expected = sent;
    ssize_t received = -EAGAIN;
    for (ssize_t piece = data[0] * 8 + 1; sent < end && received == -EAGAIN; sent += piece) {
        piece = piece < end - sent ? piece : end - sent;
        assert(varlink_send(sockets[0], sent, piece, nullptr, 0) == piece);
        while ((received = varlink_receive(&inbox, sockets[1], MESSAGE_LIMIT)) > 0) {
            for (const char *message; (message = varlink_next(&inbox)); expected += strlen(message) + 1) {
                assert(strcmp(message, expected) == 0);
                check_reply(message);
            }
        }
    }
    /* Every message came out whole, up to one that is too long or unfinished. */
    size_t left = strnlen(expected, end - expected);
    assert(received == -EMSGSIZE ? left >= MESSAGE_LIMIT : received == -EAGAIN && expected + left == end);

    varlink_inbox_clear(&inbox);
    close(sockets[0]);
    close(sockets[1]);
    return 0;
}

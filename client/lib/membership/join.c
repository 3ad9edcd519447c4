#include "client/lib/membership/join.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"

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
    admission->job = job_id_parse(json_string_value(json_object_get(reply, "job_id")));
    const char *version = json_string_value(json_object_get(reply, "version"));
    text_copy_inert(admission->daemon_version, sizeof admission->daemon_version, version ? version : "0.1.0");
    const json_t *numa = json_object_get(reply, "numa");
    admission->numa = numa ? (int)json_integer_value(numa) : NO_NUMA_NODE;
    const char *affinity = json_string_value(json_object_get(reply, "affinity"));
    if (affinity && cpuset_parse(&admission->affinity, affinity) < 0)
        return -EPROTO;
    if (admission->guest && !inbox->fd_count)
        return 0;
    struct stat status;
    if (inbox->fd_count != (admission->guest ? 1 : 2) || fstat(inbox->fds[0], &status) < 0 ||
        !(admission->page = page_map(inbox->fds[0])))
        return -EPROTO;
    admission->page_inode = status.st_ino;
    if (!admission->guest)
        admission->reports = inbox->fds[--inbox->fd_count];
    return 0;
}

int join_over(struct varlink_client *client, const struct request *request, int handle,
              struct admission *admission)
{
    *admission = NO_ADMISSION;
    json_t *reply = nullptr;
    json_t *parameters =
        request ? json_pack("{s:o, s:b}", "request", request_encode(request), "pages", true) : json_object();
    int error =
        parameters ? varlink_call(client, request ? "Join" : "GetPages", parameters, false, handle) : -ENOMEM;
    if (!error)
        error = varlink_reply(client, &reply);
    if (error == -EREMOTEIO)
        admission->refusal = json_incref(reply);
    if (!error)
        error = admit(admission, reply, &client->inbox);
    /* A daemon of 0.1.0 does not say what confines the process. */
    if (!error && request && !json_object_get(reply, "version"))
        admission->affinity = request->affinity;
    json_decref(reply);
    varlink_client_close(client);
    return error;
}

uint64_t join_pause(unsigned *failures)
{
    uint64_t longest = *failures < 4 ? JOIN_TIMEOUT << (*failures)++ : SECOND;
    return longest / 2 + text_hash(clock_now(), &(pid_t){getpid()}, sizeof(pid_t)) % (longest / 2);
}

void admission_release(struct admission *admission)
{
    page_unmap(admission->page);
    if (admission->reports >= 0)
        close(admission->reports);
    json_decref(admission->refusal);
    admission->page = nullptr;
    admission->reports = -1;
    admission->refusal = nullptr;
}

bool join_disabled(void)
{
    const char *value = getenv("ALLOT_DISABLE");
    return value && *value && strcmp(value, "0") != 0;
}

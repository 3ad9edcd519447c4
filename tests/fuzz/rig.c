#include "tests/fuzz/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/api/views.h"
#include "daemon/loop/publish.h"
#include "daemon/memory.h"
#include "tests/fuzz/fuzz.h"

/* A chain of three generations and three children of the first, since ancestry decides who joins which job.
 */
enum { PROCESSES = 6, GENERATIONS = 3 };
static pid_t pids[PROCESSES];

static void start_processes(void)
{
    int lifeline[2], announcements[2];
    assert(pipe(lifeline) == 0 && pipe(announcements) == 0);
    if (fork() == 0) {
        int index = 0;
        for (int next = GENERATIONS; next < PROCESSES && !index; next++)
            index = fork() == 0 ? next : 0;
        while (index + 1 < GENERATIONS && fork() == 0)
            index++;
        pid_t announcement[] = {index, getpid()};
        close(lifeline[1]);
        _exit(write(announcements[1], announcement, sizeof announcement) < 0 || read(lifeline[0], &index, 1));
    }
    for (int i = 0; i < PROCESSES; i++) {
        pid_t announcement[2];
        assert(read(announcements[0], announcement, sizeof announcement) == sizeof announcement);
        pids[announcement[0]] = announcement[1];
    }
}

pid_t rig_pid(uint64_t number)
{
    return pids[number % PROCESSES];
}

struct broker *rig_broker(void)
{
    static struct broker broker;
    struct ledger *ledger = &broker.ledger;
    if (broker.socket_path)
        return &broker;

    char error[ERROR_SIZE], state[PATH_MAX];
    start_processes();
    ledger_init(ledger);
    ledger->machine.config_path = "/dev/null";
    ledger->machine.topology_path = NODE_FILE;
    snprintf(state, sizeof state, "%s/state", fuzz_directory());
    assert(machine_load(&ledger->machine, error) && store_open(&ledger->store, state) == 0);
    monitor_init(&broker.monitor, uv_default_loop(), ledger);
    broker.socket_path = "fuzz";
    broker.members_per_user = 64;
    return &broker;
}

void rig_check_seats(void)
{
    struct ledger *ledger = &rig_broker()->ledger;
    publish_all(ledger);
    unsigned count = ledger->seat_count;
    struct outcome {
        struct seat seat;
        struct usage usage;
        unsigned guaranteed;
        int device;
    } *kept = NEW(struct outcome, count);
    for (unsigned i = 0; i < count; i++)
        kept[i] = (struct outcome){ledger->seats[i], ledger->usages[i], ledger->policy.grants[i].guaranteed,
                                   ledger->claims[i].device};
    ledger_mark_stale(ledger, NULL);
    publish_all(ledger);
    assert(ledger->seat_count == count);
    for (unsigned i = 0; i < count; i++) {
        const struct seat *seat = &ledger->seats[i];
        assert(seat->process == kept[i].seat.process && seat->rank == kept[i].seat.rank &&
               seat->reserved == kept[i].seat.reserved && seat->budget == kept[i].seat.budget);
        assert(ledger->policy.grants[i].guaranteed == kept[i].guaranteed &&
               ledger->claims[i].device == kept[i].device && ledger->usages[i].need == kept[i].usage.need);
    }
    free(kept);
}

static void check_status(struct ledger *ledger)
{
    char *text;
    size_t length, index;
    FILE *out = open_memstream(&text, &length);
    publish_all(ledger);
    view_status(out, ledger, "", true);
    assert(fclose(out) == 0);
    json_t *status = json_loads(text, 0, NULL), *member;
    assert(json_array_size(json_object_get(status, "members")) == ledger->seat_count && status);
    json_array_foreach(json_object_get(status, "members"), index, member) {
        json_int_t budget = json_integer_value(json_object_get(member, "budget"));
        assert(budget >= 1 && budget <= MAX_THREADS);
    }
    json_decref(status);
    free(text);
}

void rig_check_and_reset(void)
{
    struct broker *broker = rig_broker();
    check_status(&broker->ledger);
    for (struct process *process; (process = ledger_first(&broker->ledger));) {
        monitor_remove(&broker->monitor, process);
        rig_check_seats();
    }
    broker->ledger.cap_count = 0;
    uv_run(uv_default_loop(), UV_RUN_NOWAIT);
    check_status(&broker->ledger);
    assert(!broker->ledger.seat_count && TAILQ_EMPTY(&broker->ledger.jobs));
}

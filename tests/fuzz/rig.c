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
    ledger->members_per_user = 64;
    return &broker;
}

void rig_check_members(void)
{
    struct broker *broker = rig_broker();
    const struct roster *roster = &broker->ledger.roster;
    publish_all(&broker->monitor.publisher);
    unsigned count = roster->count;
    struct outcome {
        struct member member;
        unsigned guaranteed;
        int device;
    } *kept = NEW(struct outcome, count);
    for (unsigned i = 0; i < count; i++)
        kept[i] = (struct outcome){roster->members[i], roster->policy.grants[i].guaranteed,
                                   roster->claims[i].device};
    ledger_changed(&broker->ledger, CHANGE_MEMBERS);
    publish_all(&broker->monitor.publisher);
    assert(roster->count == count);
    for (unsigned i = 0; i < count; i++) {
        const struct member *member = &roster->members[i];
        assert(member->process == kept[i].member.process && member->rank == kept[i].member.rank &&
               member->reserved == kept[i].member.reserved);
        assert(roster->policy.grants[i].guaranteed == kept[i].guaranteed &&
               roster->claims[i].device == kept[i].device);
    }
    free(kept);
}

static void check_status(struct broker *broker)
{
    struct viewer viewer = viewer_of(0);
    publish_all(&broker->monitor.publisher);
    json_t *status = view_status(&broker->ledger, "", true, &viewer);
    size_t count;
    struct member_view *views = view_members(&broker->ledger, &viewer, &count);
    assert(status);
    for (size_t i = 0; i < count; i++) {
        json_t *member = view_encode_member(&views[i]);
        assert(member && views[i].budget >= 1 && views[i].budget <= MAX_THREADS);
        json_decref(member);
    }
    json_decref(status);
    free(views);
}

void rig_check_and_reset(void)
{
    struct broker *broker = rig_broker();
    check_status(broker);
    for (struct process *process; (process = ledger_first(&broker->ledger));) {
        monitor_remove(&broker->monitor, process);
        rig_check_members();
    }
    broker->ledger.cap_count = 0;
    uv_run(uv_default_loop(), UV_RUN_NOWAIT);
    check_status(broker);
    assert(!broker->ledger.roster.count && TAILQ_EMPTY(&broker->ledger.jobs));
}

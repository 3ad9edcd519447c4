#include "daemon/ledger/admission.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/ledger/members.h"
#include "daemon/memory.h"

struct terms terms_of(const struct request *request)
{
    struct terms terms = {
        .kind = request->kind,
        .ranks = request->ranks,
        .rank = request->rank,
        .threads = request->threads,
        .rank_per_device = request->rank_per_device,
        .script = request->script,
        .guessed = request->guessed,
        .elastic = request->elastic,
        .unbound = request->unbound,
        .affinity = request->affinity,
    };
    char program[TEXT_SIZE] = "unnamed";
    if (*request->command)
        snprintf(program, sizeof program, "%.*s", (int)strcspn(request->command, " "), request->command);
    text_copy_inert(terms.name, sizeof terms.name, *request->name ? request->name : basename(program));
    return terms;
}

static void choose_device(struct process *process, const struct node *node)
{
    struct facts *facts = &process->facts;
    int selected = visible_selected(&process->request, &facts->selected_by);
    facts->device = visible_picked(&facts->visibility, node->devices, node->device_count, &process->request);
    facts->picked = facts->device >= 0;
    if (facts->picked)
        return;
    int index = selected >= 0 ? selected : facts->identity.rank;
    facts->device = visible_device_of(&facts->visibility, index);
    /* It will say so once it uses one of the devices that it sees. */
    if (facts->device == UNKNOWN_DEVICE && index < 0 && facts->visibility.seen.count > 1 &&
        process->record.attached && process->request.provisional)
        facts->device = NO_DEVICE;
}

void process_interpret(struct ledger *ledger, struct process *process)
{
    const struct terms *terms = &process->record.terms;
    struct facts *facts = &process->facts;
    *facts = (struct facts){.starts = terms->ranks};
    process->activity.no_loans = process->request.no_loans;
    identity_read(&facts->identity, &process->request);
    if (facts->identity.rank < 0)
        facts->identity.rank = terms->rank;
    if (terms->threads)
        facts->identity.pin = terms->threads;
    machine_resolve_devices(&ledger->machine, &process->request, &facts->visibility);
    choose_device(process, ledger->machine.node);
    if (terms->rank_per_device)
        facts->starts =
            facts->visibility.seen.count ? facts->visibility.seen.count : at_least_one(facts->starts);
}

/* Any of them may join later, by when the processes in between may have ended. */
static void read_ancestors(struct process *process, pid_t parent)
{
    struct process_stat stat;
    for (; parent > 0 && process->ancestor_count < MAX_ANCESTORS - 1; parent = stat.parent) {
        process->ancestors[process->ancestor_count++] = parent;
        if (parent == 1 || process_read_stat(parent, &stat) < 0)
            break;
    }
}

struct process *process_new(struct ledger *ledger, pid_t pid, uid_t uid, const struct process_stat *stat,
                            struct request *request)
{
    struct process *process = NEW(struct process, 1);
    process->pid = pid;
    process->uid = uid;
    process->member = -1;
    process->request = *request;
    *request = EMPTY_REQUEST;
    process->record = (struct record){
        .version = RECORD_VERSION,
        .pid = pid,
        .boot = ledger->store.boot,
        .started = stat->started,
        .joined_at = clock_now(),
        .uid = uid,
        .slot = -1,
        .attached = process->request.kind == REQUEST_LIBRARY,
        .terms = terms_of(&process->request),
    };
    read_ancestors(process, stat->parent);
    process_interpret(ledger, process);
    return process;
}

bool process_follow_limits(struct ledger *ledger, struct process *process)
{
    struct cgroup_limits cgroups;
    struct confinement now;
    if (!machine_read_cgroups(&ledger->machine, process->pid, &cgroups))
        return false;
    machine_confine(&ledger->machine, &cgroups, &process->record.terms.affinity, &now);
    bool changed =
        memcmp(&now, &process->confinement, sizeof now) != 0; // NOLINT(bugprone-suspicious-memory-comparison)
    memcpy(&process->confinement, &now, sizeof now);
    return changed;
}

/* A client goes by its mark, which misses the masks of pool workers and of a move that is under way. */
static bool was_set_by_allot(const struct process *parent, const struct cpuset *affinity)
{
    const struct placement *placements = page_of(parent)->placements;
    for (const struct placement *placement = placements; placement < placements + 2; placement++)
        if (cpuset_equal(affinity, &placement->steady) || cpuset_equal(affinity, &placement->base) ||
            cpuset_equal(affinity, &placement->cpus))
            return true;
    return !cpuset_count(affinity);
}

void process_inherit(struct ledger *ledger, struct process *process, const struct process *parent)
{
    struct terms *terms = &process->record.terms;
    if (parent) {
        const struct terms *parents = &parent->record.terms;
        process->record.parent = parent->pid;
        terms->unbound |= parents->unbound;
        terms->elastic |= parents->elastic && terms->kind == REQUEST_FOUND;
        /* A rank that the helper found may have pinned a thread since it started, so its job's affinity
         * stands. */
        if ((terms->kind == REQUEST_FOUND && !process->request.placed) ||
            process->request.inherits_affinity || was_set_by_allot(parent, &terms->affinity))
            terms->affinity = parents->affinity;
    }
    struct cgroup_limits cgroups;
    machine_read_cgroups(&ledger->machine, process->pid, &cgroups);
    if (!machine_affinity_confines(&ledger->machine, &cgroups, &terms->affinity))
        terms->affinity = (struct cpuset){};
    machine_confine(&ledger->machine, &cgroups, &terms->affinity, &process->confinement);
}

bool process_is_guest(const struct process *process, const struct process *parent)
{
    const struct facts *facts = &process->facts;
    if (!parent || !parent->record.attached || process->request.kind != REQUEST_LIBRARY || facts->starts ||
        *process->request.device || process->request.rank >= 0)
        return false;
    /* Under a pinned job every process carries the pin. */
    if (facts->identity.pin &&
        !(process->request.provisional && facts->identity.pin == parent->facts.identity.pin))
        return false;
    /* It inherits its parent's variables, but not what the parent has picked among them. */
    const struct device_list *seen = &facts->visibility.seen, *parents = &parent->facts.visibility.seen;
    bool same_devices = seen->count == parents->count &&
                        memcmp(seen->devices, parents->devices, seen->count * sizeof *seen->devices) == 0;
    const struct identity *own = &facts->identity, *above = &parent->facts.identity;
    bool same_rank =
        own->rank < 0 || (own->rank == above->rank && own->rank_variable == above->rank_variable);
    return same_rank && !parent->facts.starts && (same_devices || facts->device == parent->facts.device);
}

uint64_t process_choose_job(const struct ledger *ledger, const struct process *process,
                            const struct process *parent)
{
    uint64_t token = process->request.job;
    if (token) {
        /* A token that names another user's job, as it does after sudo, stands for one of this user's own. */
        uint64_t own = text_hash(token, &process->uid, sizeof process->uid) | 1;
        const struct job *named = ledger_find_job(ledger, token, ANY_USER);
        return ledger_find_job(ledger, own, process->uid) || (named && named->uid != process->uid) ? own
                                                                                                   : token;
    }
    /* It has lost its token, as it does under `env -i`. */
    if (parent && !process->facts.starts)
        return parent->job->id;
    uint64_t launchers = identity_job(&process->facts.identity, process->uid, process->facts.starts);
    return launchers ? launchers : text_hash(process->record.started, &process->pid, sizeof process->pid) | 1;
}

void trial_begin(struct ledger *ledger, struct process *process)
{
    /* As a job of its own and nobody's descendant, it leaves no trace in a real job. */
    process->record.job = 1;
    process->ancestor_count = 0;
    if (process->pid)
        process_inherit(ledger, process, nullptr);
    ledger_insert(ledger, process);
    ledger_update(ledger);
}

void trial_end(struct ledger *ledger, struct process *process)
{
    ledger_extract(ledger, process);
    process_free(process);
}

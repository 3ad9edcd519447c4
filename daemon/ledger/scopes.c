#include "daemon/ledger/scopes.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/memory.h"

struct origin {
    uint64_t key;
    bool may_be_shared; /* others may have been given the same CPUs */
    unsigned stated_cpus;
};

static bool sees_no_device(const struct visibility *visibility)
{
    return !visibility->seen.count && !visibility->scheduled;
}

/* No mask shows a job that has every CPU. What tells it from stale variables is that it runs in its task. */
static bool has_whole_node(const struct node *node, const struct process *process)
{
    const struct identity *identity = &process->facts.identity;
    bool in_task = process->pid && process->pid == identity->slurm_task;
    for (unsigned i = 0; i < process->ancestor_count; i++)
        in_task |= process->ancestors[i] == identity->slurm_task;
    return in_task && identity->slurm_cpus >= node->processors;
}

/* A key of 0 means that the process belongs to the node at large. */
static struct origin origin_of(const struct node *node, const struct process *process)
{
    const struct identity *identity = &process->facts.identity;
    const struct visibility *visibility = &process->facts.visibility;
    const struct confinement *confinement = &process->confinement;
    bool own_devices = visibility->given.count < node->device_count;
    /* Variables outlive their job, as in a terminal multiplexer, so the kernel has to bear them out. */
    if (identity->slurm_job >= 0 && (confinement->allowed_key || has_whole_node(node, process)) &&
        (own_devices || visibility->scheduled || sees_no_device(visibility)))
        return (struct origin){text_hash(process->uid, &identity->slurm_job, sizeof identity->slurm_job) | 1,
                               !confinement->allowed_key, identity->slurm_cpus};
    if (confinement->own_cpuset && own_devices && visibility->given.count)
        return (struct origin){text_hash(confinement->limits[0].key, visibility->given.devices,
                                         visibility->given.count * sizeof *visibility->given.devices) |
                                   1,
                               true, confinement->limits[0].threads};
    return (struct origin){};
}

/* Slurm binds each task to its own part, so the job's CPUs are what its tasks have between them. */
static void add_to_scope(struct scope *scope, const struct node *node, const struct process *process)
{
    const struct visibility *visibility = &process->facts.visibility;
    cpuset_or(&scope->cpus, process->confinement.allowed_key ? &process->confinement.allowed : &node->cpus);
    scope->device_count = larger(scope->device_count, visibility->scheduled_count);
    for (unsigned i = 0; i < visibility->given.count && !sees_no_device(visibility); i++)
        scope->devices[visibility->given.devices[i]] = true;
}

/* CPUs that two containers have in common are neither's own, and nor is a node that Slurm has given to two
 * jobs. */
static void dissolve_shared(struct ledger *ledger, const struct scope *scopes, const struct origin *origins,
                            unsigned count)
{
    struct cpuset used = {}, shared = {};
    for (unsigned i = 0; i < count; i++) {
        struct cpuset overlap = scopes[i].cpus;
        if (!origins[i].may_be_shared)
            continue;
        cpuset_and(&overlap, &used);
        cpuset_or(&shared, &overlap);
        cpuset_or(&used, &scopes[i].cpus);
    }
    for (struct claim *claim = ledger->roster.claims; claim < ledger->roster.claims + ledger->roster.count;
         claim++)
        if (claim->scope >= 0 && origins[claim->scope].may_be_shared &&
            cpuset_intersects(&scopes[claim->scope].cpus, &shared))
            claim->scope = -1;
}

struct scope *scopes_assign(struct ledger *ledger, unsigned *count)
{
    const struct node *node = ledger->machine.node;
    struct scope *scopes = nullptr;
    struct origin *origins = nullptr;
    unsigned found = 0, scope_capacity = 0, origin_capacity = 0;
    for (unsigned member = 0; member < ledger->roster.count; member++) {
        const struct process *process = ledger->roster.members[member].process;
        struct origin origin = origin_of(node, process);
        if (!origin.key)
            continue;
        unsigned index = 0;
        while (index < found && origins[index].key != origin.key)
            index++;
        if (index == found) {
            found++;
            RESERVE(scopes, scope_capacity, found);
            RESERVE(origins, origin_capacity, found);
            scopes[index] = (struct scope){};
            origins[index] = origin;
        }
        origins[index].stated_cpus = larger(origins[index].stated_cpus, origin.stated_cpus);
        add_to_scope(&scopes[index], node, process);
        ledger->roster.claims[member].scope = (int)index;
    }
    for (unsigned i = 0; i < found; i++)
        scopes[i].processors =
            larger(cpuset_count(&scopes[i].cpus), smaller(origins[i].stated_cpus, node->processors));
    if (found)
        dissolve_shared(ledger, scopes, origins, found);
    free(origins);
    *count = found;
    return scopes;
}

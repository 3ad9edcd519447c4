#include "daemon/api/explain.h"

#include <stdarg.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/api/views.h"
#include "proto/request.h"

struct subject {
    const struct ledger *ledger;
    const struct process *process;
    const struct claim *claim;
    const struct grant *grant;
    const struct viewer *viewer;
    json_t *steps;
};

[[gnu::format(printf, 4, 5)]] static void step(const struct subject *subject, const char *name, json_t *value,
                                               const char *format, ...)
{
    char source[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(source, sizeof source, format, arguments);
    va_end(arguments);
    json_array_append_new(subject->steps, json_pack("{s:s, s:o, s:s}", "name", name, "value", value, "source",
                                                    text_copy_inert(source, sizeof source, source)));
}

static json_t *number(unsigned value)
{
    return json_sprintf("%u", value);
}

static const char *value_of(const struct subject *subject, const char *variable)
{
    /* /proc shows a process's variables only to its own user. */
    return viewer_sees(subject->viewer, subject->process->uid)
               ? request_variable(&subject->process->request, variable)
               : "(hidden)";
}

static void explain_share(const struct subject *subject)
{
    const struct machine *machine = &subject->ledger->machine;
    const struct arithmetic *sum = &subject->grant->arithmetic;
    const char *owner = subject->process->facts.identity.slurm_job >= 0 ? "its Slurm job" : "its container";
    char reserved[CPUSET_TEXT_SIZE];
    if (subject->claim->scope >= 0) {
        step(subject, "processors", number(sum->processors), "the CPUs of %s, which is a node of its own",
             owner);
        step(subject, "devices", number(at_least_one(sum->devices)),
             sum->devices ? "those of %s" : "%s has none, which counts as one", owner);
    } else {
        cpuset_format(&machine->config.reserved, reserved);
        step(subject, "processors", number(sum->processors), "%s%s%s",
             machine->topology_path ? "the CPUs in the topology file" : "the node's online CPUs",
             *reserved ? ", less the reserved " : "", reserved);
        step(subject, "devices", number(at_least_one(sum->devices)), "%s",
             !sum->devices                  ? "a node without accelerators counts as one"
             : machine->config.devices >= 0 ? "the setting `devices`"
                                            : "the accelerators on the PCI bus");
    }
    if (sum->per_core) {
        step(subject, "cores", number(sum->cores), "physical cores; without a device, each gets a thread");
        step(subject, "share", number(formula(sum->cores, sum->devices, 1, 1, 1)), "%u / %u", sum->cores,
             at_least_one(sum->devices));
        return;
    }
    step(subject, "divisor", number(machine->node->divisor),
         machine->node->divisor_for_all ? "the setting `divisor`" : "the default");
    step(subject, "share", number(formula(sum->processors, sum->devices, machine->node->divisor, 1, 1)),
         "%u / %u / %u", sum->processors, at_least_one(sum->devices), machine->node->divisor);
}

static void explain_device(const struct subject *subject, const struct member *member)
{
    const struct facts *facts = &subject->process->facts;
    const char *list = facts->visibility.variable,
               *chooser = facts->selected_by ? facts->selected_by : facts->identity.rank_variable;
    char among[512], by[128] = "";
    if (!subject->grant->arithmetic.devices)
        return;
    if (list)
        snprintf(among, sizeof among, "%s=%s", list, value_of(subject, list));
    else
        snprintf(among, sizeof among, "the %u devices that it may open", facts->visibility.given.count);
    if (member->reserved)
        snprintf(by, sizeof by, "reserved rank %d of ", member->rank);
    else if (facts->picked)
        snprintf(by, sizeof by, "the one that it has picked of ");
    else if (chooser)
        snprintf(by, sizeof by, "%s=%s in ", chooser, value_of(subject, chooser));
    int device = subject->claim->device;
    step(subject, "device",
         json_string(device >= 0           ? subject->ledger->machine.node->devices[device].pci.address
                     : device == NO_DEVICE ? "none"
                                           : "unknown"),
         "%s%s", by, among);
}

static void explain_split(const struct subject *subject)
{
    const struct arithmetic *sum = &subject->grant->arithmetic;
    bool spare = sum->devices && subject->claim->device < 0;
    if (spare)
        step(subject, "spare shares", number(sum->shares), "those that nobody holds, and at least one%s",
             subject->claim->device == UNKNOWN_DEVICE ? "; a process that sees devices takes at most one"
                                                      : "");
    step(subject, "split", number(sum->formula), "%s among %u user%s, then %u job%s, then %u member%s%s",
         spare ? "those" : "the share", sum->users, sum->users == 1 ? "" : "s", sum->jobs,
         sum->jobs == 1 ? "" : "s", sum->members, sum->members == 1 ? "" : "s",
         subject->grant->resting ? "; while it rests, the others count without it" : "");
}

static void explain_limits(const struct subject *subject)
{
    static const char *const names[] = {[LIMIT_AFFINITY] = "affinity",
                                        [LIMIT_CPUSET] = "cpuset",
                                        [LIMIT_QUOTA] = "quota",
                                        [LIMIT_JOB_CAP] = "job cap",
                                        [LIMIT_USER_CAP] = "user cap"};
    struct cgroup_limits cgroups;
    machine_read_cgroups(&subject->ledger->machine, subject->process->pid, &cgroups);
    for (unsigned i = 0, quota = 0; i < subject->claim->limit_count; i++) {
        const struct limit *limit = &subject->claim->limits[i];
        const char *effect =
            (int)i == subject->grant->arithmetic.limit ? "lowers the budget" : "does not lower the budget";
        json_t *value = number(at_least_one(limit->threads));
        char cpus[CPUSET_TEXT_SIZE];
        if (limit->kind == LIMIT_QUOTA && quota < cgroups.quota_count) {
            step(subject, "quota", value, "%g CPUs for all under %.*s; %s",
                 cgroups.quotas[quota].millicpus / 1000.0, (int)cgroups.quotas[quota].directory_length,
                 cgroups.quota_directory, effect);
            quota++;
        } else if (limit->kind <= LIMIT_CPUSET) {
            cpuset_format(
                limit->kind == LIMIT_CPUSET ? &cgroups.cpus : &subject->process->confinement.allowed, cpus);
            step(subject, names[limit->kind], value, "CPUs %s for all who have them; %s", cpus, effect);
        } else {
            step(subject, names[limit->kind], value, "%s; %s",
                 limit->kind == LIMIT_QUOTA ? "its cgroup" : "`allot set`", effect);
        }
    }
}

static void explain_count(const struct subject *subject, unsigned member)
{
    const struct identity *identity = &subject->process->facts.identity;
    const struct grant *grant = subject->grant;
    if (grant->arithmetic.room)
        step(subject, "room", number(grant->arithmetic.room), "the threads that its own cores hold");
    if (identity->ceiling)
        step(subject, "ceiling", number(identity->ceiling), "the user's %s%s",
             strcmp(identity->ceiling_variable, USER_COUNT_VARIABLE) == 0 ? "count at launch"
                                                                          : identity->ceiling_variable,
             identity->ceiling > grant->budget && !identity->pin ? ", which does not fit its home and limits"
                                                                 : "");
    if (identity->launcher_default)
        step(subject, "ceiling", json_string("none"),
             "OMP_NUM_THREADS=1 is its launcher's default, not the user's");
    const char *note = view_note(subject->ledger, member, subject->viewer);
    step(subject, "budget", number(grant->budget),
         grant->budget > grant->available ? "the user's count, as far as its home and limits hold it"
                                          : "the least of the above, and at least 1");
    if (identity->pin)
        step(subject, "threads", number(grant->guaranteed), "pinned by --threads or " PIN_VARIABLE);
    else if (subject->claim->running)
        step(subject, "threads", number(grant->guaranteed), "fixed at the count that it started with");
    else
        step(subject, "threads", number(grant->guaranteed + grant->lent.count), "the budget and a loan of %u",
             grant->lent.count);
    if (note)
        step(subject, "note", json_string("-"), "%s", note);
}

json_t *explain_member(const struct ledger *ledger, unsigned member, const struct viewer *viewer)
{
    const struct roster *roster = &ledger->roster;
    struct subject subject = {ledger,
                              roster->members[member].process,
                              &roster->claims[member],
                              &roster->policy.grants[member],
                              viewer,
                              json_array()};
    explain_share(&subject);
    explain_device(&subject, &roster->members[member]);
    explain_split(&subject);
    explain_limits(&subject);
    explain_count(&subject, member);
    return subject.steps;
}

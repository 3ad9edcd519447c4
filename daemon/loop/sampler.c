#include "daemon/loop/sampler.h"

#include <unistd.h>

#include "daemon/ledger/admission.h"
#include "daemon/ledger/members.h"

constexpr uint64_t SURVEY_PERIOD = SECOND;
constexpr uint64_t AVERAGE_PERIOD = 500 * MILLISECOND;
constexpr uint64_t LOAD_PERIOD = 200 * MILLISECOND;
/* Surveys stop for this sample once they have held up the loop for this long. */
constexpr uint64_t SURVEY_SLICE = 2 * MILLISECOND;
/* Routine surveys take at most one part in this many of a CPU, however many threads the members have. */
enum { SURVEY_DUTY = 200, URGENT_SURVEY_DUTY = 50 };

static bool is_in_ledger(void *ledger, pid_t pid)
{
    return ledger_find(ledger, pid) != nullptr;
}

static void survey_masks(const struct ledger *ledger, struct process *process, uint64_t now)
{
    struct masks *masks = &process->masks;
    if (process->member < 0 || now - masks->read_at < SURVEY_PERIOD)
        return;
    masks->read_at = now;
    masks_check_helper(masks, process->pid);
    if (!ledger->machine.topology_path)
        masks_read(masks, &process->meter, &page_placement(page_of(process))->cpus);
}

static void survey(struct ledger *ledger, struct process *process, pid_t last_pid)
{
    struct meter *meter = &process->meter;
    /* Its cost is CPU time: on a busy node, the time that passes is mostly other processes'. */
    uint64_t start = clock_now(), cpu_before = clock_read(CLOCK_THREAD_CPUTIME_ID);
    meter_survey(meter, process->pid, is_in_ledger, ledger, start);
    survey_masks(ledger, process, start);
    if (process_follow_limits(ledger, process))
        ledger_changed(ledger, CHANGE_MEMBERS);
    meter->survey_cost = clock_read(CLOCK_THREAD_CPUTIME_ID) - cpu_before;
    uint64_t pause = meter->survey_cost * ledger->process_count * SURVEY_DUTY;
    meter->survey_due = start + (pause > SURVEY_PERIOD ? pause : SURVEY_PERIOD);
    meter->last_pid_at_survey = last_pid;
}

/* Whether a member's threads may be waiting for CPUs while other cores are idle. */
static bool fills_its_cpus(const struct ledger *ledger, const struct process *process, float used)
{
    const struct node *node = ledger->machine.node;
    const struct grant *grant = grant_of(ledger, process);
    const struct cpuset *allowed = ledger->roster.claims[process->member].allowed;
    unsigned cpus =
        node_count_cpus(node, grant->cores, allowed) + node_count_cpus(node, grant->spread, allowed);
    return used >= 0.75F * (float)cpus && !grant->lent.count && cpuset_count(&ledger->roster.policy.free);
}

/* Only a survey finds new children, and only a survey reads how long threads have waited. */
static bool needs_early_survey(const struct ledger *ledger, const struct process *process, float used,
                               pid_t last_pid, uint64_t now)
{
    const struct meter *meter = &process->meter;
    uint64_t since = now - meter->surveyed_at;
    if (process->member < 0 || used == 0 || process->activity.pool_lately)
        return false;
    return (last_pid != meter->last_pid_at_survey && since > meter->survey_cost * SURVEY_DUTY) ||
           (since > meter->survey_cost * URGENT_SURVEY_DUTY && fills_its_cpus(ledger, process, used));
}

static void sample_process(struct sampler *sampler, struct ledger *ledger, struct process *process,
                           pid_t last_pid, uint64_t now)
{
    struct meter *meter = &process->meter;
    const struct grant *grant = grant_of(ledger, process);
    uint64_t cpu = meter_sample(meter), elapsed = now - sampler->sampled_at + 1;
    if ((now >= meter->survey_due ||
         needs_early_survey(ledger, process, (float)cpu / (float)elapsed, last_pid, now)) &&
        clock_now() - now < SURVEY_SLICE) {
        survey(ledger, process, last_pid);
        cpu += meter_sample(meter);
    }
    if (now - meter->averaged_at >= AVERAGE_PERIOD)
        meter_average(meter, now);
    float used = (float)cpu / (float)elapsed + meter->unseen;
    bool rested = process->activity.resting;
    activity_sample(&process->activity, grant, &(struct measurement){now, elapsed, used, meter->waiting});
    if (grant && process->activity.resting != rested)
        ledger_changed(ledger, CHANGE_MEMBERS);
    if (grant || process->job->reserved)
        sampler->members_cpu += (uint64_t)(used * (float)elapsed);
}

/* What the cores did, less what the members did. Two readings must agree, since both clocks move in ticks. */
static void measure_outside_load(struct sampler *sampler, struct ledger *ledger, uint64_t now)
{
    float members = (float)sampler->members_cpu / (float)(now - sampler->load.read_at);
    cpu_load_read(&sampler->load, ledger->machine.node, now);
    float outside = sampler->load.total > members ? sampler->load.total - members : 0;
    ledger->outside.cpus = outside < sampler->last_outside ? outside : sampler->last_outside;
    sampler->last_outside = outside;
    sampler->members_cpu = 0;
    float certain = ledger->outside.cpus + 0.7F - 0.02F * members;
    unsigned cores = certain > 0 ? (unsigned)certain : 0;
    if (cores != ledger->outside.cores)
        ledger_changed(ledger, CHANGE_LOAD);
    ledger->outside.cores = cores;
}

static bool usage_has_changed(const struct roster *roster)
{
    for (unsigned i = 0; i < roster->count; i++) {
        const struct member *member = &roster->members[i];
        struct usage now =
            activity_usage(&member->process->activity, &roster->policy.grants[i], member->reserved);
        if (!usage_equal(&now, &roster->usages[i]))
            return true;
    }
    return false;
}

void sampler_run(struct sampler *sampler, struct ledger *ledger, uint64_t now)
{
    pid_t last_pid = process_last_pid(sampler->last_pid_file);
    ledger_update(ledger);
    FOREACH_PROCESS(process, ledger)
        sample_process(sampler, ledger, process, last_pid, now);
    sampler->sampled_at = now;
    if (usage_has_changed(&ledger->roster))
        ledger_changed(ledger, CHANGE_LOAD);
    if (now - sampler->load.read_at >= LOAD_PERIOD)
        measure_outside_load(sampler, ledger, now);
}

void sampler_init(struct sampler *sampler, struct ledger *ledger)
{
    sampler->last_pid_file = process_open_last_pid();
    ledger->outside.core_busy = sampler->load.core_busy;
}

void sampler_rest(struct sampler *sampler, struct ledger *ledger)
{
    ledger->outside.cpus = sampler->last_outside = 0;
    ledger->outside.cores = 0;
}

void sampler_close(struct sampler *sampler)
{
    close(sampler->last_pid_file);
}

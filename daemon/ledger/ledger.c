#include "daemon/ledger/ledger.h"

#include "daemon/memory.h"

void ledger_init(struct ledger *ledger)
{
    TAILQ_INIT(&ledger->jobs);
    ledger->members_per_user = MAX_MEMBERS_PER_USER;
    ledger_changed(ledger, CHANGE_MEMBERS);
}

struct process *ledger_find(const struct ledger *ledger, pid_t pid)
{
    struct process *process;
    LIST_FOREACH(process, &ledger->processes_by_pid[(unsigned)pid % BUCKETS], in_bucket)
        if (process->pid == pid)
            break;
    return process;
}

struct job *ledger_find_job(const struct ledger *ledger, uint64_t id, uid_t uid)
{
    struct job *job;
    LIST_FOREACH(job, &ledger->jobs_by_id[id % BUCKETS], in_bucket)
        if (job->id == id && (job->uid == uid || uid == ANY_USER))
            break;
    return job;
}

static struct process *first_of(const struct job *job)
{
    return job ? TAILQ_FIRST(&job->processes) : nullptr;
}

struct process *ledger_first(const struct ledger *ledger)
{
    return first_of(TAILQ_FIRST(&ledger->jobs));
}

struct process *ledger_next(const struct process *process)
{
    return TAILQ_NEXT(process, in_job) ? TAILQ_NEXT(process, in_job)
                                       : first_of(TAILQ_NEXT(process->job, in_ledger));
}

struct process *ledger_find_parent(const struct ledger *ledger, const struct process *process)
{
    for (unsigned i = 0; i < process->ancestor_count; i++) {
        struct process *found = ledger_find(ledger, process->ancestors[i]);
        /* One that started later has only been given an ancestor's pid. */
        if (found && found != process && found->uid == process->uid &&
            found->record.started <= process->record.started)
            return found;
    }
    return nullptr;
}

void ledger_insert(struct ledger *ledger, struct process *process)
{
    const struct record *record = &process->record;
    struct job *job = ledger_find_job(ledger, record->job, process->uid);
    if (!job) {
        job = NEW(struct job, 1);
        *job = (struct job){.id = record->job, .uid = process->uid};
        TAILQ_INIT(&job->processes);
        TAILQ_INSERT_TAIL(&ledger->jobs, job, in_ledger);
        LIST_INSERT_HEAD(&ledger->jobs_by_id[job->id % BUCKETS], job, in_bucket);
    }
    for (size_t i = 0; i < MAX_RANKS / 64; i++)
        job->claimed[i] |= record->claimed[i];
    /* A launch names its job, even if its ranks reached the daemon first. */
    const struct process *first = first_of(job);
    if (!first || (record->terms.kind == REQUEST_RUN && first->record.terms.kind != REQUEST_RUN)) {
        TAILQ_INSERT_HEAD(&job->processes, process, in_job);
        memcpy(job->name, record->terms.name, sizeof job->name);
    } else {
        TAILQ_INSERT_TAIL(&job->processes, process, in_job);
    }
    LIST_INSERT_HEAD(&ledger->processes_by_pid[(unsigned)process->pid % BUCKETS], process, in_bucket);
    process->job = job;
    process->member = -1;
    process->user = users_get(&ledger->users, process->uid);
    process->user->processes++;
    process->user->request_bytes += request_bytes(&process->request);
    job->arrivals++;
    job->moved = true;
    ledger->process_count++;
    ledger_changed(ledger, CHANGE_MEMBERS);
}

void ledger_extract(struct ledger *ledger, struct process *process)
{
    struct job *job = process->job;
    TAILQ_REMOVE(&job->processes, process, in_job);
    LIST_REMOVE(process, in_bucket);
    job->moved = true;
    if (TAILQ_EMPTY(&job->processes)) {
        TAILQ_REMOVE(&ledger->jobs, job, in_ledger);
        LIST_REMOVE(job, in_bucket);
        free(job);
    }
    process->job = nullptr;
    if (!--process->user->processes)
        process->user->reserved_ranks = 0;
    process->user->request_bytes -= request_bytes(&process->request);
    ledger->process_count--;
    ledger_changed(ledger, CHANGE_MEMBERS);
}

void process_save(struct process *process)
{
    process->record.last_report = process->activity.last_report;
    memcpy(process->record.claimed, process->job->claimed, sizeof process->record.claimed);
    stored_save(&process->stored, &process->record);
}

void process_free(struct process *process)
{
    meter_clear(&process->meter);
    request_clear(&process->request);
    free(process);
}

void ledger_clear(struct ledger *ledger)
{
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
        for (struct process *process = LIST_FIRST(&ledger->processes_by_pid[bucket]), *next; process;
             process = next) {
            next = LIST_NEXT(process, in_bucket);
            ledger_extract(ledger, process);
            stored_close(&process->stored);
            process_free(process);
        }
    }
    users_clear(&ledger->users);
    policy_clear(&ledger->roster.policy);
    free(ledger->roster.members);
    free(ledger->roster.claims);
    free(ledger->roster.usages);
    free(ledger->caps);
    free(ledger->machine.node);
}

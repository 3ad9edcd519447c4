#include "daemon/ledger/ledger.h"

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/memory.h"

enum { MAX_ANCESTORS = 64 };

void ledger_init(struct ledger *ledger)
{
    TAILQ_INIT(&ledger->jobs);
    ledger->stale = true;
}

void ledger_mark_stale(struct ledger *ledger, const struct job *job)
{
    ledger->stale = true;
    ledger->sound_seats = job ? smaller(ledger->sound_seats, job->first_seat) : 0;
}

/* Whether a launcher has a seat depends on its children, in whichever job they are. */
static void mark_family_stale(struct ledger *ledger, const struct process *process)
{
    ledger_mark_stale(ledger, process->job);
    if (process->parent)
        ledger_mark_stale(ledger, process->parent->job);
}

struct process *ledger_find(const struct ledger *ledger, pid_t pid)
{
    struct process *process;
    LIST_FOREACH(process, &ledger->processes_by_pid[(unsigned)pid % PID_BUCKETS], in_bucket)
        if (process->pid == pid)
            break;
    return process;
}

struct job *ledger_find_job(const struct ledger *ledger, uint64_t id, uid_t uid)
{
    struct job *job;
    LIST_FOREACH(job, &ledger->jobs_by_id[id % PID_BUCKETS], in_bucket)
        if (job->id == id && job->uid == uid)
            break;
    return job;
}

static struct process *first_of(const struct job *job)
{
    return job ? TAILQ_FIRST(&job->processes) : NULL;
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

struct process *ledger_find_ancestor(const struct ledger *ledger, pid_t pid, uid_t uid)
{
    struct process_stat stat;
    for (int depth = 0; ledger->process_count && pid > 0 && depth < MAX_ANCESTORS;
         depth++, pid = stat.parent) {
        if (process_read_stat(pid, &stat) < 0 || stat.started < ledger->earliest_start)
            break;
        struct process *process = ledger_find(ledger, pid);
        if (process && process->uid == uid && record_of(process)->started == stat.started)
            return process;
    }
    return NULL;
}

/* The name that was given, else the program's. */
static void name_job(struct job *job, const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "name"));
    const char *command = json_string_value(json_object_get(request, "command"));
    char program[256] = "unnamed";
    if (command && *command)
        snprintf(program, sizeof program, "%.*s", (int)strcspn(command, " "), command);
    text_copy_inert(job->name, sizeof job->name, name && *name ? name : basename(program));
    json_t *string = json_string(job->name);
    free(job->quoted_name);
    job->quoted_name = must(json_dumps(string, JSON_ENCODE_ANY));
    json_decref(string);
}

/* Ranks that reached the daemon before their launcher are restored before it too. */
static void lead_early_ranks(struct ledger *ledger, struct process *launcher)
{
    struct job *job = launcher->job;
    struct process *rank;
    struct process_stat stat;
    TAILQ_FOREACH(rank, &job->processes, in_job) {
        if (!rank->parent && rank->facts.kind == KIND_LIBRARY && process_read_stat(rank->pid, &stat) == 0 &&
            ledger_find_ancestor(ledger, stat.parent, rank->uid) == launcher) {
            rank->parent = launcher;
            record_of(rank)->parent = launcher->pid;
            launcher->children++;
        }
    }
    if (launcher->children) {
        TAILQ_REMOVE(&job->processes, launcher, in_job);
        TAILQ_INSERT_HEAD(&job->processes, launcher, in_job);
        name_job(job, launcher->request);
    }
}

void ledger_insert(struct ledger *ledger, struct process *process)
{
    const struct record *record = record_of(process);
    struct job *job = ledger_find_job(ledger, record->job, process->uid);
    if (!job) {
        job = NEW(struct job, 1);
        *job = (struct job){.id = record->job, .uid = process->uid, .first_seat = ledger->seat_count};
        name_job(job, process->request);
        TAILQ_INIT(&job->processes);
        TAILQ_INSERT_TAIL(&ledger->jobs, job, in_ledger);
        LIST_INSERT_HEAD(&ledger->jobs_by_id[job->id % PID_BUCKETS], job, in_bucket);
    }
    for (size_t i = 0; i < MAX_RANKS / 64; i++)
        job->claimed[i] |= record->claimed[i];
    process->job = job;
    process->seat = -1;
    process->parent = record->parent ? ledger_find(ledger, record->parent) : NULL;
    if (process->parent)
        process->parent->children++;
    TAILQ_INSERT_TAIL(&job->processes, process, in_job);
    LIST_INSERT_HEAD(&ledger->processes_by_pid[(unsigned)process->pid % PID_BUCKETS], process, in_bucket);
    /* A trial has no start time. */
    if (!ledger->process_count++ || (record->started && record->started < ledger->earliest_start))
        ledger->earliest_start = record->started;
    mark_family_stale(ledger, process);
    /* The record of a newcomer or a trial has no pid yet. */
    if (process->facts.kind == KIND_RUN && record->pid)
        lead_early_ranks(ledger, process);
}

void ledger_extract(struct ledger *ledger, struct process *process)
{
    struct job *job = process->job;
    mark_family_stale(ledger, process);
    if (process->parent)
        process->parent->children += process->children - 1;
    for (struct process *other = ledger_first(ledger); other && process->children;
         other = ledger_next(other)) {
        if (other->parent == process) {
            other->parent = process->parent;
            record_of(other)->parent = process->parent ? process->parent->pid : 0;
            process->children--;
        }
    }
    TAILQ_REMOVE(&job->processes, process, in_job);
    LIST_REMOVE(process, in_bucket);
    if (TAILQ_EMPTY(&job->processes)) {
        TAILQ_REMOVE(&ledger->jobs, job, in_ledger);
        LIST_REMOVE(job, in_bucket);
        free(job->quoted_name);
        free(job);
    }
    process->job = NULL;
    process->parent = NULL;
    ledger->process_count--;
}

void process_free(struct process *process)
{
    meter_clear(&process->activity.meter);
    json_decref(process->request);
    free(process->view);
    free(process);
}

void ledger_clear(struct ledger *ledger)
{
    /* Cut the links first, so that extracting does not rewrite the records. */
    FOREACH_PROCESS(process, ledger) {
        process->parent = NULL;
        process->children = 0;
    }
    for (size_t bucket = 0; bucket < PID_BUCKETS; bucket++) {
        for (struct process *process = LIST_FIRST(&ledger->processes_by_pid[bucket]), *next; process;
             process = next) {
            next = LIST_NEXT(process, in_bucket);
            ledger_extract(ledger, process);
            stored_close(&process->stored);
            process_free(process);
        }
    }
    policy_clear(&ledger->policy);
    free(ledger->seats);
    free(ledger->claims);
    free(ledger->usages);
    free(ledger->caps);
    free(ledger->machine.node);
}

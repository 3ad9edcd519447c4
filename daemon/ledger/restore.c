#include "daemon/ledger/restore.h"

#include <unistd.h>

#include "common/sys/process_handle.h"
#include "common/sys/text.h"
#include "daemon/ledger/admission.h"
#include "daemon/ledger/caps.h"
#include "daemon/log.h"

struct restorer {
    struct ledger *ledger;
    restored_fn *restored;
    void *context;
};

static bool is_sane(const struct record *record)
{
    const struct report *report = &record->last_report;
    const struct terms *terms = &record->terms;
    return record->pid > 0 && record->job && record->slot >= -1 && record->slot < MAX_RANKS &&
           record->running <= MAX_THREADS && report->kind <= REPORT_FIXED && report->demand <= MAX_THREADS &&
           report->applied <= MAX_THREADS && !report->reason[REASON_SIZE - 1] &&
           terms->kind <= REQUEST_FOUND && terms->ranks <= MAX_RANKS && terms->rank >= -1 &&
           terms->rank < MAX_RANKS && terms->threads <= MAX_THREADS && !terms->name[NAME_SIZE - 1];
}

/* Version 1 had no terms. Its daemon wrote them into the stored request instead. */
static void migrate(struct record *record, const struct request *request)
{
    if (record->version == 1)
        record->terms = terms_of(request);
    record->version = RECORD_VERSION;
}

static int take_back(const struct restorer *restorer, struct stored *stored, struct request *request)
{
    struct ledger *ledger = restorer->ledger;
    struct record record = stored->file->record;
    migrate(&record, request);
    if (!is_sane(&record) || ledger_find(ledger, record.pid))
        return -EBADMSG;
    /* The start time is read after the handle is open, so it vouches for the process behind that. */
    struct process_stat stat;
    int handle = process_open(record.pid), error = handle < 0 ? handle : process_read_stat(record.pid, &stat);
    if (error || stat.started != record.started) {
        if (handle >= 0)
            close(handle);
        if (is_shortage(error))
            return error;
        store_remove(&ledger->store, stored);
        return 0;
    }
    text_copy_inert(record.terms.name, NAME_SIZE, record.terms.name);
    text_copy_inert(record.last_report.reason, REASON_SIZE, record.last_report.reason);
    struct process *process = process_new(ledger, record.pid, record.uid, &stat, request);
    process->record = record;
    process->stored = *stored;
    process->activity.last_report = record.last_report;
    /* It may have been orphaned since it joined. */
    if (record.parent > 0)
        process->ancestors[process->ancestor_count++] = record.parent;
    process_interpret(ledger, process);
    process_follow_limits(ledger, process);
    ledger_insert(ledger, process);
    restorer->restored(restorer->context, process, handle);
    return 0;
}

static int restore_process(void *restorer, struct stored *stored, const json_t *json)
{
    struct request request = EMPTY_REQUEST;
    int error =
        request_decode(&request, json, variable_matters) ? -EBADMSG : take_back(restorer, stored, &request);
    request_clear(&request);
    return error;
}

void ledger_restore(struct ledger *ledger, restored_fn *restored, void *context)
{
    store_restore(&ledger->store, restore_process, &(struct restorer){ledger, restored, context});
    caps_restore(ledger);
    if (ledger->process_count)
        log_line(LOG_INFO, "took back %u processes", ledger->process_count);
}

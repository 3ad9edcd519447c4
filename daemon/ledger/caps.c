#include "daemon/ledger/caps.h"

#include "daemon/memory.h"

static const char FILE_NAME[] = "caps.json";

static void put(struct ledger *ledger, struct cap cap)
{
    unsigned i = 0;
    while (i < ledger->cap_count && (ledger->caps[i].job != cap.job || ledger->caps[i].uid != cap.uid))
        i++;
    RESERVE(ledger->caps, ledger->cap_capacity, i + 1);
    if (i == ledger->cap_count)
        ledger->cap_count++;
    ledger->caps[i] = cap.threads ? cap : ledger->caps[--ledger->cap_count];
    ledger_changed(ledger, CHANGE_MEMBERS);
}

int caps_save(struct ledger *ledger)
{
    json_t *list = json_array();
    for (const struct cap *each = ledger->caps; each < ledger->caps + ledger->cap_count; each++)
        json_array_append_new(list, json_pack("{s:I, s:I, s:i}", "job", (json_int_t)each->job, "uid",
                                              (json_int_t)each->uid, "threads", each->threads));
    int error = store_write_json(&ledger->store, FILE_NAME, list);
    json_decref(list);
    return error;
}

int caps_set(struct ledger *ledger, struct cap cap)
{
    put(ledger, cap);
    return caps_save(ledger);
}

void caps_forget_ended_jobs(struct ledger *ledger)
{
    for (unsigned i = ledger->cap_count; i--;)
        if (ledger->caps[i].job && !ledger_find_job(ledger, ledger->caps[i].job, ledger->caps[i].uid))
            caps_set(ledger, (struct cap){ledger->caps[i].job, ledger->caps[i].uid, 0});
}

void caps_restore(struct ledger *ledger)
{
    json_t *list = store_read_json(&ledger->store, FILE_NAME), *entry;
    size_t index;
    json_array_foreach(list, index, entry) {
        json_int_t job, uid, threads;
        if (json_unpack(entry, "{s:I, s:I, s:I}", "job", &job, "uid", &uid, "threads", &threads) == 0 &&
            threads > 0 && threads <= MAX_THREADS)
            put(ledger, (struct cap){job, uid, threads});
    }
    json_decref(list);
    caps_forget_ended_jobs(ledger);
}

/* Saved state. The input is the caps file, then records, all separated by '|'.
 *
 * A record is its request, optionally followed by '@' and bytes that are XORed into a valid record: first its
 * own fields, then its page, then its length. So most inputs get past the first checks. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rig.h"

enum { MAX_RECORDS = 8 };

static void damage(void *target, size_t size, const char **bytes, const char *end)
{
    for (size_t i = 0; i < size && *bytes < end; i++)
        ((uint8_t *)target)[i] ^= (uint8_t)(*(*bytes)++ ^ '0');
}

static void write_record(const struct store *store, unsigned index, const char *text, const char *end)
{
    const char *at = memchr(text, '@', end - text), *bytes = at ? at + 1 : end;
    size_t request_length = (at ? at : end) - text, length = PAGE_BYTES + request_length;
    struct process_stat stat;
    assert(process_read_stat(rig_pid(index), &stat) == 0);

    struct page_file *file = calloc(1, length);
    assert(file);
    struct record *record = &file->record;
    file->page.magic = PAGE_MAGIC;
    file->page.version = PAGE_VERSION;
    *record = (struct record){.version = 1 + index % RECORD_VERSION,
                              .pid = 1,
                              .boot = store->boot,
                              .started = stat.started,
                              .request_at = (uint64_t)PAGE_BYTES << 32 | request_length,
                              .job = 1,
                              .parent = index,
                              .slot = -1};
    memcpy((char *)file + PAGE_BYTES, text, request_length);
    damage(record, offsetof(struct record, terms.affinity), &bytes, end);
    damage(&file->page, offsetof(struct grant_page, gap), &bytes, end);
    damage(file->page.placements, sizeof(uint64_t), &bytes, end);
    size_t cut = 0;
    damage(&cut, 2, &bytes, end);
    record->pid = record->pid > 0 ? rig_pid(index + record->pid - 1) : record->pid;
    record->parent = record->parent > 0 ? rig_pid(record->parent - 1) : record->parent;

    char name[32];
    snprintf(name, sizeof name, "state/%u.page", index + 1);
    fuzz_write(name, file, cut < length ? length - cut : 0);
    free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct broker *broker = rig_broker();
    const char *text = (const char *)data, *end = text + size;
    for (unsigned part = 0; part <= MAX_RECORDS && text <= end; part++) {
        const char *bar = memchr(text, '|', end - text);
        bar = bar ? bar : end;
        if (part == 0)
            fuzz_write("state/caps.json", text, bar - text);
        else
            write_record(&broker->ledger.store, part - 1, text, bar);
        text = bar + 1;
    }
    monitor_restore(&broker->monitor);
    rig_check_and_reset();
    return 0;
}

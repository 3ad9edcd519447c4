/* The ledger on disk: for each process N.page and N.fifo, in a directory that only the daemon can enter.
 *
 * There is no saving step. The daemon works on the mapped records themselves, so whatever ends it, they are
 * current. N.page holds a struct record, and further on the request as JSON. */
#pragma once

#include <errno.h>
#include <jansson.h>

#include "common/rules/identity.h"
#include "proto/page.h"

/* Changes whenever struct record does. Clients care only for PAGE_VERSION. */
enum { RECORD_VERSION = 1 };

struct record {
    struct grant_page page;
    uint32_t version;
    _Atomic int32_t pid; /* written last: 0 marks a spare, or a join that was cut short */
    uint64_t boot, started;
    _Atomic uint64_t request_at; /* offset << 32 | length */
    uint64_t job;
    uint64_t joined_at;
    uint32_t uid;
    int32_t parent;    /* the nearest ancestor in the ledger, or 0 */
    int32_t slot;      /* which of its job's declared ranks it is, or -1 */
    uint32_t running;  /* the count that it was started with, or 0 if unknown */
    uint32_t attached; /* it has joined through the library */
    struct report last_report;
    uint64_t claimed[MAX_RANKS / 64]; /* its job's slots that have had a process */
};

struct stored {
    struct record *record;
    uint64_t serial;
    int reports; /* the daemon's end of the FIFO */
    /* Open only until the join has been answered. */
    int writable, for_client[2];
};

struct store {
    int directory;
    uint64_t boot, next_serial;
    struct stored spare; /* made ahead, so that a join does not wait for the file system */
};

/* Makes the directory if need be, and locks it. Returns 0 or -errno: -EWOULDBLOCK if another daemon has it,
 * and -EPERM if it is not this user's alone. */
int store_open(struct store *store, const char *path);
void store_close(struct store *store);

/* Returns 0 once it has taken over `stored`, -EBADMSG if the record makes no sense, or another -errno. */
typedef int restore_fn(void *context, struct stored *stored, json_t *request);

/* Hands each intact record, and its request, to `restore`. One that is unusable is renamed to N.bad. One that
 * this daemon lacks the descriptors or memory for is left for the next. */
void store_restore(struct store *store, restore_fn *restore, void *context);

static inline bool is_shortage(int error)
{
    return error == -EMFILE || error == -ENFILE || error == -ENOMEM;
}

/* These return 0 or -errno. */
int store_prepare(struct store *store);
int store_create(struct store *store, struct stored *stored);
int store_write_request(const struct store *store, struct stored *stored, const json_t *request);
int store_open_for_client(const struct store *store, struct stored *stored);

void stored_finish_join(struct stored *stored);
void stored_close(struct stored *stored);
void store_remove(const struct store *store, struct stored *stored);

/* A small JSON file beside the records, replaced as a whole. A missing one reads as NULL. */
int store_write_json(const struct store *store, const char *name, const json_t *value);
json_t *store_read_json(const struct store *store, const char *name);

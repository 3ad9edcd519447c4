/* The state folder: for each process N.page and N.fifo, in a directory that only the daemon can enter.
 *
 * N.page starts with a struct page_file, which is mapped, and holds the request as JSON further on. The
 * ledger keeps its own copy of both, so files that someone deletes or cuts short can be written again. */
#pragma once

#include <errno.h>
#include <limits.h>

#include "daemon/ledger/record.h"

/* One process's files. */
struct stored {
    struct page_file *file;
    uint64_t serial;
    ino_t page_inode, fifo_inode;
    int reports; /* the daemon's end of the FIFO */
    /* Open only until the join has been answered. */
    int writable, for_client[2];
};

struct store {
    char path[PATH_MAX];
    int directory;
    uint64_t boot, next_serial;
    struct stored spare; /* made ahead, so that a join does not wait for the file system */
};

/* Makes the directory if need be, and locks it. Returns 0 or -errno: -EWOULDBLOCK if another daemon has it,
 * and -EPERM if it is not this user's alone. */
int store_open(struct store *store, const char *path);
void store_close(struct store *store);

/* Whether the directory has been deleted or moved away. store_open() may then be called again. */
bool store_is_lost(const struct store *store);

/* Returns 0 once it has taken over `stored`, -EBADMSG if the record makes no sense, or another -errno. */
typedef int restore_fn(void *context, struct stored *stored, const json_t *request);

/* Hands each intact file, and its request, to `restore`. One that is unusable is renamed to N.bad. One that
 * this daemon lacks the descriptors or memory for is left for the next. */
void store_restore(struct store *store, restore_fn *restore, void *context);

static inline bool is_shortage(int error)
{
    return error == -EMFILE || error == -ENFILE || error == -ENOMEM;
}

/* These return 0 or -errno. Writing a request notes its place in `record`, which the caller then saves. */
int store_prepare(struct store *store);
int store_create(struct store *store, struct stored *stored);
int store_write_request(const struct store *store, struct stored *stored, struct record *record,
                        const struct request *request);
int store_open_for_client(const struct store *store, struct stored *stored);

/* Copies a record into its file. That takes no system call, and the copy outlives a killed daemon. */
void stored_save(struct stored *stored, const struct record *record);

enum damage { INTACT, CUT_SHORT, GONE };

/* A file that was cut short has its length back afterwards, but must be written again. */
enum damage store_check(const struct store *store, struct stored *stored, const struct record *record);

void stored_finish_join(struct stored *stored);
void stored_close(struct stored *stored);
void store_remove(const struct store *store, struct stored *stored);

/* A small JSON file beside the records, replaced as a whole. A missing one reads as null. */
int store_write_json(const struct store *store, const char *name, const json_t *value);
json_t *store_read_json(const struct store *store, const char *name);

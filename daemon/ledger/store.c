#include "daemon/ledger/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"
#include "daemon/ledger/users.h"
#include "daemon/log.h"
#include "daemon/memory.h"

/* A new request goes into the place that the old one is not in, so that one of the two is always whole. */
enum {
    REQUEST_ROOM = 4 * MAX_MESSAGE_BYTES,
    FIRST_PLACE = PAGE_BYTES,
    SECOND_PLACE = FIRST_PLACE + REQUEST_ROOM
};

static const struct stored CLOSED = {.reports = -1, .writable = -1, .for_client = {-1, -1}};

struct name {
    char text[40];
};

static struct name name_of(uint64_t serial, const char *suffix)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "%" PRIu64 ".%s", serial, suffix);
    return name;
}

static int open_in(const struct store *store, const char *name, int flags)
{
    return openat(store->directory, name, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
}

static void close_fd(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static int lock_directory(const char *path)
{
    struct stat status;
    if (mkdir(path, 0700) < 0 && errno != EEXIST)
        return -errno;
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
    int error = directory < 0 || fstat(directory, &status) < 0                       ? -errno
                : status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH) ? -EPERM
                : flock(directory, LOCK_EX | LOCK_NB) < 0                            ? -errno
                                                                                     : 0;
    if (error)
        close_fd(&directory);
    return error ? error : directory;
}

int store_open(struct store *store, const char *path)
{
    int directory = lock_directory(path);
    if (directory < 0)
        return directory;
    if (*store->path) {
        store_close(store);
    } else {
        char boot[64];
        file_read(boot, sizeof boot, "/proc/sys/kernel/random/boot_id");
        *store = (struct store){.boot = text_hash(0, boot, strlen(boot)), .spare = CLOSED};
        snprintf(store->path, sizeof store->path, "%s", path);
        page_survive_faults();
    }
    store->directory = directory;
    return 0;
}

bool store_is_lost(const struct store *store)
{
    struct stat held, named;
    return fstat(store->directory, &held) == 0 &&
           (lstat(store->path, &named) < 0 ? errno == ENOENT : named.st_ino != held.st_ino);
}

void store_close(struct store *store)
{
    if (store->spare.file)
        store_remove(store, &store->spare);
    close_fd(&store->directory);
}

void stored_finish_join(struct stored *stored)
{
    close_fd(&stored->writable);
    close_fd(&stored->for_client[0]);
    close_fd(&stored->for_client[1]);
}

void stored_close(struct stored *stored)
{
    stored_finish_join(stored);
    close_fd(&stored->reports);
    if (stored->file)
        munmap(stored->file, PAGE_BYTES);
    stored->file = nullptr;
}

void store_remove(const struct store *store, struct stored *stored)
{
    /* The page last: a restart finds a stray FIFO through it. */
    unlinkat(store->directory, name_of(stored->serial, "fifo").text, 0);
    unlinkat(store->directory, name_of(stored->serial, "page").text, 0);
    stored_close(stored);
}

/* Maps the open page file, in the place of any earlier mapping. */
static bool map_page(struct stored *stored)
{
    struct stat status;
    void *mapped = mmap(stored->file, PAGE_BYTES, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_POPULATE | (stored->file ? MAP_FIXED : 0), stored->writable, 0);
    if (mapped == MAP_FAILED || fstat(stored->writable, &status) < 0)
        return false;
    stored->file = mapped;
    stored->page_inode = status.st_ino;
    return true;
}

/* The file is allocated first: on a full disk that is an error, where a store would be SIGBUS. */
static bool allocate_page(struct stored *stored)
{
    if (stored->writable < 0 || (errno = posix_fallocate(stored->writable, 0, 2 * PAGE_BYTES)) ||
        !map_page(stored))
        return false;
    stored->file->page.magic = PAGE_MAGIC;
    stored->file->page.version = PAGE_VERSION;
    return true;
}

/* The FIFO is opened for writing too, so that it never reads as closed. */
static bool open_fifo(const struct store *store, struct stored *stored)
{
    struct name fifo = name_of(stored->serial, "fifo");
    if (mkfifoat(store->directory, fifo.text, 0600) < 0 && errno != EEXIST)
        return false;
    stored->reports = open_in(store, fifo.text, O_RDWR | O_NOATIME);
    struct stat status;
    if (stored->reports < 0 || fstat(stored->reports, &status) < 0)
        return false;
    stored->fifo_inode = status.st_ino;
    errno = EBADMSG;
    return S_ISFIFO(status.st_mode);
}

static bool open_writable(const struct store *store, struct stored *stored)
{
    if (stored->writable < 0)
        stored->writable = open_in(store, name_of(stored->serial, "page").text, O_RDWR);
    return stored->writable >= 0;
}

static bool is_there(const struct store *store, uint64_t serial, const char *suffix, ino_t inode,
                     struct stat *status)
{
    return fstatat(store->directory, name_of(serial, suffix).text, status, AT_SYMLINK_NOFOLLOW) == 0 &&
           status->st_ino == inode;
}

enum damage store_check(const struct store *store, struct stored *stored, const struct record *record)
{
    struct stat status;
    if (!is_there(store, stored->serial, "fifo", stored->fifo_inode, &status) ||
        !is_there(store, stored->serial, "page", stored->page_inode, &status))
        return GONE;
    if ((uint64_t)status.st_size >= (record->request_at >> 32) + (uint32_t)record->request_at &&
        stored->file->page.magic == PAGE_MAGIC)
        return INTACT;
    /* Clients have this very file mapped, so it is mended in place. */
    return open_writable(store, stored) && allocate_page(stored) ? CUT_SHORT : GONE;
}

void stored_save(struct stored *stored, const struct record *record)
{
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the file holds the padding too
    if (memcmp(&stored->file->record, record, sizeof *record) == 0)
        return;
    /* The daemon may be killed at any point, so each word goes whole, and the version and the pid go last. */
    volatile uint64_t *words = (volatile uint64_t *)&stored->file->record;
    for (size_t i = sizeof *record / sizeof *words; i--;) {
        uint64_t word;
        memcpy(&word, (const char *)record + i * sizeof word, sizeof word);
        words[i] = word;
    }
}

int store_open_for_client(const struct store *store, struct stored *stored)
{
    if (stored->for_client[0] < 0)
        stored->for_client[0] = open_in(store, name_of(stored->serial, "page").text, O_RDONLY);
    if (stored->for_client[0] >= 0 && stored->for_client[1] < 0)
        stored->for_client[1] = open_in(store, name_of(stored->serial, "fifo").text, O_RDWR);
    return stored->for_client[1] < 0 ? -errno : 0;
}

int store_prepare(struct store *store)
{
    struct stored *spare = &store->spare;
    if (spare->file)
        return 0;
    *spare = CLOSED;
    spare->serial = ++store->next_serial;
    spare->writable = open_in(store, name_of(spare->serial, "page").text, O_RDWR | O_CREAT | O_EXCL);
    if (allocate_page(spare) && open_fifo(store, spare) && store_open_for_client(store, spare) == 0)
        return 0;
    int error = -errno;
    store_remove(store, spare);
    return error;
}

int store_create(struct store *store, struct stored *stored)
{
    /* The spare may have waited for days. */
    if (store->spare.file &&
        store_check(store, &store->spare, &(struct record){.request_at = PAGE_BYTES}) == GONE)
        store_remove(store, &store->spare);
    int error = store_prepare(store);
    if (!error) {
        *stored = store->spare;
        store->spare = CLOSED;
    }
    return error;
}

int store_write_request(const struct store *store, struct stored *stored, struct record *record,
                        const struct request *request)
{
    if (!open_writable(store, stored))
        return -errno;
    json_t *json = request_encode(request);
    char *text = must(json_dumps(json, JSON_COMPACT));
    size_t length = strlen(text);
    uint64_t place = stored->file->record.request_at >> 32 == FIRST_PLACE ? SECOND_PLACE : FIRST_PLACE;
    bool written =
        length <= REQUEST_ROOM && pwrite(stored->writable, text, length, (off_t)place) == (ssize_t)length;
    free(text);
    json_decref(json);
    if (written)
        record->request_at = place << 32 | length;
    return written ? 0 : -ENOSPC;
}

static json_t *read_request(const struct stored *stored)
{
    uint64_t at = stored->file->record.request_at;
    size_t length = (uint32_t)at;
    if (length > REQUEST_ROOM)
        return nullptr;
    char *text = NEW(char, length);
    ssize_t got = pread(stored->writable, text, length, (off_t)(at >> 32));
    json_t *request = got == (ssize_t)length ? json_loadb(text, length, 0, nullptr) : nullptr;
    free(text);
    return request;
}

static void set_aside(const struct store *store, const char *name, const char *new_name, const char *why)
{
    log_line(LOG_WARNING, "setting aside saved state %s as %s: %s", name, new_name, why);
    renameat(store->directory, name, store->directory, new_name);
}

/* Returns 0 or -errno. For -EBADMSG, `fault` may say more. */
static int restore_one(struct store *store, struct stored *stored, restore_fn *restore, void *context,
                       const char **fault)
{
    struct stat status;
    if (!open_writable(store, stored) || fstat(stored->writable, &status) < 0)
        return -errno;
    if (status.st_size && status.st_size < PAGE_BYTES) {
        *fault = "it is cut short";
        return -EBADMSG;
    }
    if (status.st_size && !(map_page(stored) && open_fifo(store, stored)))
        return -errno;
    const struct record *record = stored->file ? &stored->file->record : nullptr;
    bool known = record && stored->file->page.magic == PAGE_MAGIC;
    if (known && record->pid &&
        (stored->file->page.version != PAGE_VERSION || !record->version ||
         record->version > RECORD_VERSION)) {
        *fault = "it is from another version";
        return -EBADMSG;
    }
    if (!record || !record->pid || (known && record->boot != store->boot)) {
        store_remove(store, stored);
        return 0;
    }
    json_t *request = known ? read_request(stored) : nullptr;
    stored_finish_join(stored);
    int error = request ? restore(context, stored, request) : -EBADMSG;
    json_decref(request);
    return error;
}

void store_restore(struct store *store, restore_fn *restore, void *context)
{
    struct dirent **entries;
    unsigned left = 0;
    int count = scandirat(store->directory, ".", &entries, nullptr, versionsort);
    for (int i = 0; i < count; i++) {
        struct stored stored = CLOSED;
        stored.serial = strtoull(entries[i]->d_name, nullptr, 10) % INT64_MAX;
        if (stored.serial > store->next_serial)
            store->next_serial = stored.serial;
        bool is_page = strcmp(entries[i]->d_name, name_of(stored.serial, "page").text) == 0;
        const char *fault = "it is corrupt";
        int error = is_page ? restore_one(store, &stored, restore, context, &fault) : 0;
        if (is_shortage(error)) {
            stored_close(&stored);
            left++;
        } else if (error) {
            set_aside(store, entries[i]->d_name, name_of(stored.serial, "bad").text,
                      error == -EBADMSG ? fault : strerror(-error));
            store_remove(store, &stored);
        }
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
    if (left)
        log_line(LOG_ERR,
                 "too few descriptors or too little memory to take back %u processes; raise the limit "
                 "and restart",
                 left);
}

int store_write_json(const struct store *store, const char *name, const json_t *value)
{
    int fd = open_in(store, "new", O_WRONLY | O_CREAT | O_TRUNC);
    bool written = fd >= 0 && json_dumpfd(value, fd, JSON_COMPACT) == 0 &&
                   renameat(store->directory, "new", store->directory, name) == 0;
    int error = written ? 0 : -errno;
    close_fd(&fd);
    return error;
}

json_t *store_read_json(const struct store *store, const char *name)
{
    int fd = open_in(store, name, O_RDONLY);
    json_t *value = fd < 0 ? nullptr : json_loadfd(fd, 0, nullptr);
    if (fd >= 0 && !value)
        set_aside(store, name, "json.bad", "it is corrupt");
    close_fd(&fd);
    return value;
}

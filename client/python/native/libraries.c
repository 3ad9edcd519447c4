#include "client/python/native/libraries.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/thread.h"

/* The thread that forks may itself hold the lock that a scan is waiting for. */
enum { LONGEST_FORK_WAIT_MS = 2000 };
constexpr uint64_t LONGEST_TRIAL_WAIT = 200 * MILLISECOND;

struct sighting {
    const void *headers; /* tells one loaded library from another */
    char *path;
    struct library library;
    struct sighting *next;
};

struct scan {
    unsigned long long loads;
    struct sighting *first, **end;
};

/* It only ever grows at its head, so scans read it without a lock. */
static struct sighting *_Atomic published;
static atomic_ullong loads_seen;

static atomic_uint scans_running, forks_expected;
static thread_local bool expects_fork;

/* If any thread is walking the libraries at a fork, the child's copy of the loader's lock stays taken for
 * ever. The program may never notice, since it needs that lock only to load a library. */
enum { LOCK_WORKS, LOCK_UNTRIED, LOCK_ON_TRIAL };
static atomic_int loader_lock;

static bool is_published(const void *headers)
{
    for (const struct sighting *each = published; each; each = each->next)
        if (each->headers == headers)
            return true;
    return false;
}

static int read_loads(struct dl_phdr_info *info, [[maybe_unused]] size_t size, void *loads)
{
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

static struct words find_bss(const struct dl_phdr_info *info)
{
    for (const ElfW(Phdr) *each = info->dlpi_phdr; each < info->dlpi_phdr + info->dlpi_phnum; each++) {
        ElfW(Addr) start = info->dlpi_addr + each->p_vaddr;
        ElfW(Addr) first = roundup(start + each->p_filesz, sizeof(int)), end = start + each->p_memsz;
        if (each->p_type == PT_LOAD && each->p_flags & PF_W && first < end)
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            return (struct words){(int *)first, (end - first) / sizeof(int)};
    }
    return (struct words){};
}

/* It runs under the loader's lock, where opening a library could deadlock, so it only takes notes. */
static int sight_library(struct dl_phdr_info *info, [[maybe_unused]] size_t size, void *argument)
{
    struct scan *scan = argument;
    struct sighting *sighting = is_published(info->dlpi_phdr) ? nullptr : malloc(sizeof *sighting);
    if (sighting) {
        *sighting =
            (struct sighting){info->dlpi_phdr, strdup(info->dlpi_name), .library.bss = find_bss(info)};
        *scan->end = sighting;
        scan->end = &sighting->next;
    }
    return 0;
}

static bool find_names(struct library *library)
{
    struct link_map *map;
    if (dlinfo(library->handle, RTLD_DI_LINKMAP, (void *)&map) != 0)
        return false;
    size_t soname = 0;
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
        ElfW(Addr) value = entry->d_un.d_ptr;
        if (entry->d_tag == DT_SONAME)
            soname = value;
        if (entry->d_tag == DT_STRSZ)
            library->names_size = value;
        /* Only some loaders relocate the entry in place. */
        if (entry->d_tag == DT_STRTAB) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            library->names = (const char *)(value < map->l_addr ? map->l_addr + value : value);
    }
    if (library->names && soname)
        library->file = library->names + soname;
    return library->names;
}

static struct scan *scan_new(bool (*inspect)(struct library *library))
{
    unsigned long long loads = 0;
    dl_iterate_phdr(read_loads, &loads);
    struct scan *scan = loads == loads_seen ? nullptr : malloc(sizeof *scan);
    if (!scan)
        return nullptr;
    *scan = (struct scan){loads, nullptr, &scan->first};
    dl_iterate_phdr(sight_library, scan);
    for (struct sighting *each = scan->first; each; each = each->next) {
        const char *slash = each->path ? strrchr(each->path, '/') : nullptr;
        if (!slash)
            continue;
        struct library *library = &each->library;
        *library = (struct library){each->path, slash + 1, dlopen(each->path, RTLD_LAZY | RTLD_NOLOAD),
                                    .bss = library->bss};
        if (library->handle && !(find_names(library) && inspect(library)))
            dlclose(library->handle);
    }
    return scan;
}

static void *try_loader_lock(void *unused)
{
    /* The kernel may still list it at the next fork, after it has been joined. */
    pthread_setname_np(pthread_self(), "allot-trial");
    dl_iterate_phdr(read_loads, &(unsigned long long){});
    loader_lock = LOCK_WORKS;
    return unused;
}

/* The lock can only be tried by taking it, so a thread that can be left behind does that. */
static bool loader_lock_works(void)
{
    if (!atomic_compare_exchange_strong(&loader_lock, &(int){LOCK_UNTRIED}, LOCK_ON_TRIAL))
        return loader_lock == LOCK_WORKS;
    pthread_t thread;
    struct timespec until = clock_timespec(clock_read(CLOCK_REALTIME) + LONGEST_TRIAL_WAIT);
    if (!thread_start(&thread, nullptr, try_loader_lock, nullptr))
        loader_lock = LOCK_UNTRIED;
    else if (pthread_timedjoin_np(thread, nullptr, &until) != 0)
        pthread_detach(thread);
    return loader_lock == LOCK_WORKS;
}

struct scan *libraries_scan(bool (*inspect)(struct library *library))
{
    scans_running++;
    struct scan *scan = !forks_expected && loader_lock_works() ? scan_new(inspect) : nullptr;
    scans_running--;
    return scan;
}

void library_note(struct library *library, void (*adopt)(const void *finding), const void *finding,
                  size_t size)
{
    library->adopt = adopt;
    library->finding = malloc(size);
    if (library->finding)
        memcpy(library->finding, finding, size);
}

void libraries_publish(struct scan *scan)
{
    if (!scan)
        return;
    for (struct sighting *each = scan->first, *next; each; each = next) {
        next = each->next;
        bool is_new = !is_published(each->headers);
        if (is_new && each->library.finding)
            each->library.adopt(each->library.finding);
        free(each->library.finding);
        free(each->path);
        if (is_new) {
            *each = (struct sighting){.headers = each->headers, .next = published};
            published = each;
        } else {
            free(each);
        }
    }
    loads_seen = scan->loads;
    free(scan);
}

void libraries_expect_fork(void)
{
    forks_expected += !expects_fork;
    expects_fork = true;
    for (int waited = 0; scans_running && waited < LONGEST_FORK_WAIT_MS; waited++)
        usleep(1000);
}

static void after_fork_in_parent(void)
{
    forks_expected -= expects_fork;
    expects_fork = false;
}

static void after_fork_in_child(void)
{
    scans_running = forks_expected = 0;
    loader_lock = LOCK_UNTRIED;
    expects_fork = false;
}

[[gnu::constructor]] static void watch_forks(void)
{
    pthread_atfork(nullptr, after_fork_in_parent, after_fork_in_child);
}

bool library_mentions(const struct library *library, const char *name)
{
    return memmem(library->names, library->names_size, name, strlen(name) + 1);
}

void *library_provider(const struct library *library, const char *symbol)
{
    /* PyTorch loads its OpenMP globally, and a library that comes later uses that one instead of its own. */
    void *address = dlsym(RTLD_DEFAULT, symbol);
    Dl_info info;
    if (!address)
        address = dlsym(library->handle, symbol);
    return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
}

#include "client/python/native/libraries.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

struct known {
    const void *headers; /* tells one loaded library from another */
    char *unvisited_path;
};

static struct known *known;
static size_t known_count;
static unsigned long long loads_seen;

static int read_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* It runs under the loader's lock, where opening a library could deadlock, so it only takes notes. */
static int note_library(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)size;
    (void)unused;
    for (size_t i = 0; i < known_count; i++)
        if (known[i].headers == info->dlpi_phdr)
            return 0;
    struct known *longer = realloc(known, (known_count + 1) * sizeof *known);
    if (longer) {
        known = longer;
        known[known_count++] = (struct known){info->dlpi_phdr, strdup(info->dlpi_name)};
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

void libraries_visit_new(bool (*visit)(const struct library *library))
{
    unsigned long long loads = 0;
    dl_iterate_phdr(read_loads, &loads);
    if (loads == loads_seen)
        return;
    loads_seen = loads;
    size_t first = known_count;
    dl_iterate_phdr(note_library, NULL);
    for (size_t i = first; i < known_count; i++) {
        char *path = known[i].unvisited_path;
        const char *slash = path ? strrchr(path, '/') : NULL;
        if (slash) {
            struct library library = {path, slash + 1, dlopen(path, RTLD_LAZY | RTLD_NOLOAD)};
            if (library.handle && !(find_names(&library) && visit(&library)))
                dlclose(library.handle);
        }
        free(path);
    }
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
    return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* The shared libraries in this process.
 *
 * A thread of the program may hold the loader's lock while it waits for the GIL, as threadpoolctl's callback
 * does. So whatever enters the loader, dlsym() included, is done in a scan, which holds neither the GIL nor
 * any lock. What a scan has found takes effect when it is published. */
#pragma once

#include <stddef.h>

struct words {
    int *first;
    size_t count;
};

struct library {
    const char *path;
    const char *file; /* the name that it gives itself, since conda loads MKL through a link named libblas */
    void *handle;
    const char *names; /* its dynamic string table */
    size_t names_size;
    struct words bss; /* its variables that start as zero */

    void (*adopt)(const void *finding);
    void *finding;
};

struct scan;

/* Inspects each library that no published scan has seen. If `inspect` returns true, the library's handle
 * stays open. Scans may overlap, so it must change nothing but through library_note(). Returns null, at next
 * to no cost, if there is nothing new, a fork is expected, or a fork has left the loader locked. */
struct scan *libraries_scan(bool (*inspect)(struct library *library));

/* Has `adopt` called with a copy of `finding` when the scan is published, once for each library. */
void library_note(struct library *library, void (*adopt)(const void *finding), const void *finding,
                  size_t size);

/* Frees the scan, which may be null. It does not enter the loader. */
void libraries_publish(struct scan *scan);

/* A child would inherit the loader's lock from a scan, so this keeps scans out until the calling thread has
 * forked. Call it without the GIL. */
void libraries_expect_fork(void);

/* Whether it defines, imports or links to something whose name ends in `name`. Unlike dlsym(), this shows its
 * imports and leaves out its dependencies. */
bool library_mentions(const struct library *library, const char *name);

/* A handle to the library that its references to `symbol` are bound to, or null. */
void *library_provider(const struct library *library, const char *symbol);

/* The shared libraries in this process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct library {
    const char *path;
    const char *file; /* the name that it gives itself, since conda loads MKL through a link named libblas */
    void *handle;
    const char *names; /* its dynamic string table */
    size_t names_size;
};

/* Visits each library that has been loaded since the last call. If `visit` returns true, the library's handle
 * stays open. Costs next to nothing while there is none. */
void libraries_visit_new(bool (*visit)(const struct library *library));

/* Whether it defines, imports or links to something whose name ends in `name`. Unlike dlsym(), this shows its
 * imports and leaves out its dependencies. */
bool library_mentions(const struct library *library, const char *name);

/* A handle to the library that its references to `symbol` are bound to, or NULL. */
void *library_provider(const struct library *library, const char *symbol);

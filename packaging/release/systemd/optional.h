/* The release files call the host's libsystemd where it has one, and so run in images that have none.
 * Without the library there is no service manager either, and for that case each function returns 0. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>

static inline void *systemd_function(const char *name)
{
    static void *library;
    static int tried;
    if (!tried)
        library = dlopen("libsystemd.so.0", RTLD_LAZY);
    tried = 1;
    return library ? dlsym(library, name) : nullptr;
}

#define SYSTEMD_CALL(name, ...)                                                                              \
    (systemd_function(#name) ? ((typeof(name) *)systemd_function(#name))(__VA_ARGS__) : 0)

/* A job finds this program under the name numactl. It takes its user's affinity back, for the reason in
 * numactl.h, and becomes the real numactl. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/rules/affinity.h"
#include "common/sys/mark.h"
#include "common/sys/text.h"

int main([[maybe_unused]] int argc, char **argv)
{
    /* Any later move knows this process by its name, and leaves it alone. */
    mark_await_move();
    struct cpuset affinity;
    if (affinity_read_users(0, &affinity)) {
        struct cpuset mask = affinity_as_mask(&affinity);
        cpuset_set_affinity(0, &mask);
    }

    /* Jobs of different installations may nest, so every stand-in is passed over, not only this one. */
    const char *given = getenv("PATH");
    char *search = strdup(given ? given : "/usr/bin"), path[PATH_MAX];
    for (char *rest = search, *directory; (directory = strsep(&rest, ":"));) {
        char program[PATH_MAX];
        snprintf(path, sizeof path, "%s/numactl", *directory ? directory : ".");
        if (realpath(path, program) && !text_ends_with(program, "/libexec/allot/bin/numactl"))
            execv(path, argv);
    }
    free(search);
    fputs("numactl: command not found on PATH\n", stderr);
    return 127;
}

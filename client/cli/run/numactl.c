#include "client/cli/run/numactl.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "client/cli/run/programs.h"
#include "client/cli/shared/cli.h"
#include "common/sys/file.h"
#include "common/sys/text.h"

void numactl_put_stand_in_on_path(export_fn *set)
{
    char found[PATH_MAX], installed[PATH_MAX], directory[PATH_MAX], *path;
    if (program_find("numactl", found) &&
        realpath(cli_installed_path(installed, "../libexec/allot/bin"), directory) &&
        !strchr(directory, ':') && !text_starts_with(found, directory) &&
        asprintf(&path, "%s:%s", directory, getenv("PATH")) > 0) {
        set("PATH", path);
        free(path);
    }
}

bool numactl_is_in_script(char *const *argv)
{
    static char text[1 << 16];
    for (; *argv; argv++) {
        struct stat status;
        if (strchr(*argv, ' ') && strstr(*argv, "numactl "))
            return true;
        /* Reading a pipe would take away the program's input. */
        if (stat(*argv, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0 &&
            status.st_size < (off_t)sizeof text && file_read(text, sizeof text, "%s", *argv) > 0 &&
            (text_starts_with(text, "#!") || text_ends_with(*argv, ".sh")) && strstr(text, "numactl "))
            return true;
    }
    return false;
}

bool numactl_is_running_in(pid_t pid)
{
    char name[32];
    return file_read(name, sizeof name, "/proc/%d/comm", pid) > 0 && strcmp(name, "numactl\n") == 0;
}

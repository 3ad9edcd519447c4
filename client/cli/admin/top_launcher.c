/* allot top is a program of its own, so that `allot run` does not pay for loading ncurses. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"

int command_top([[maybe_unused]] int argc, char **argv)
{
    char path[PATH_MAX];
    execv(cli_installed_path(path, "../libexec/allot/allot-top"), argv);
    cli_fail(EXIT_ERROR, "cannot run %s: %s; reinstall allot", path, strerror(errno));
}

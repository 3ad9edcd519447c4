#include "client/cli/run/programs.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/membership/gather.h"
#include "common/rules/visible.h"
#include "common/sys/file.h"
#include "common/sys/text.h"

bool program_is_wrapper(const char *path)
{
    return text_is_one_of(basename(path),
                          "env nohup timeout time nice ionice chrt stdbuf setsid taskset numactl");
}

bool program_find(const char *name, char path[PATH_MAX])
{
    const char *search = strchr(name, '/') ? "" : getenv("PATH");
    for (size_t length; search; search = search[length] ? search + length + 1 : nullptr) {
        struct stat status;
        length = strcspn(search, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", (int)length, search, length ? "/" : "", name);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            return true;
    }
    return false;
}

/* The first word past any wrappers and their arguments that names a program. */
static char *const *past_wrappers(char *const *argv)
{
    char path[PATH_MAX];
    if (program_is_wrapper(*argv))
        while (argv[1] && (program_is_wrapper(*argv) || !program_find(*argv, path)))
            argv++;
    return argv;
}

struct launch command_read(char *const *argv)
{
    struct launch launch = launch_read(argv);
    char path[PATH_MAX], head[128], *rest = head + 2;
    /* Version managers such as pyenv stand a shell script in for each program. */
    if (launch.launcher || !program_find(*past_wrappers(argv), path) || strstr(path, "/shims/") ||
        file_read(head, sizeof head, "%s", path) < 3 || !text_starts_with(head, "#!"))
        return launch;
    head[strcspn(head, "\n")] = '\0';
    for (char *word; (word = strsep(&rest, " \t\r"));) {
        struct launch interpreter = launch_read((char *[]){word, nullptr});
        launch.script |= interpreter.script;
        launch.python |= interpreter.python;
    }
    return launch;
}

void command_read_wrappers(char *const *argv, struct request *request)
{
    struct strings variables = {};
    const char *wrapper = "";
    for (char *const *program = past_wrappers(argv); argv < program; argv++) {
        wrapper = program_is_wrapper(*argv) ? basename(*argv) : wrapper;
        gather_variable(&variables, *argv);
        if (strcmp(wrapper, "taskset") == 0 ? text_is_one_of(*argv, "-c --cpu-list")
                                            : strcmp(wrapper, "numactl") == 0 && strcmp(*argv, "-C") == 0)
            request->inherits_affinity &= cpuset_parse(&request->affinity, argv[1]) < 0;
    }
    visible_adopt(&request->environment, &variables);
    free(variables.text);
}

#include "client/cli/run/programs.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"

bool is_one_of(const char *word, const char *list)
{
    size_t length = strlen(word);
    for (const char *at = list; length && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}

bool program_is_shell(const char *path)
{
    return is_one_of(basename(path), "sh bash dash zsh ksh csh tcsh fish");
}

bool program_is_wrapper(const char *path)
{
    return is_one_of(basename(path), "env nohup timeout time nice ionice chrt stdbuf setsid taskset numactl");
}

bool program_is_bystander(const char *path)
{
    return is_one_of(basename(path),
                     "tee ts logger grep sed awk gawk mawk tr cut gzip pv less watch nvidia-smi "
                     "nvtop rocm-smi amd-smi xpu-smi hl-smi npu-smi");
}

bool is_assignment(const char *word)
{
    size_t length = strspn(word, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_");
    return length && word[length] == '=';
}

static bool starts_with_shell_line(const char *path)
{
    char head[128], *rest = head + 2;
    if (file_read(head, sizeof head, "%s", path) < 3 || !text_starts_with(head, "#!"))
        return false;
    head[strcspn(head, "\n")] = '\0';
    for (const char *word; (word = strsep(&rest, " \t\r"));)
        if (program_is_shell(word))
            return true;
    return false;
}

/* Where the shell would find `name`. */
static bool find_program(const char *name, char path[PATH_MAX])
{
    const char *search = strchr(name, '/') ? "" : getenv("PATH");
    for (size_t length; search; search = search[length] ? search + length + 1 : NULL) {
        struct stat status;
        length = strcspn(search, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", (int)length, search, length ? "/" : "", name);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            return true;
    }
    return false;
}

char *const *program_past_wrappers(char *const *argv)
{
    char path[PATH_MAX];
    if (program_is_wrapper(*argv))
        while (argv[1] && (program_is_wrapper(*argv) || is_assignment(*argv) || !find_program(*argv, path)))
            argv++;
    return argv;
}

bool program_is_script(const char *name)
{
    char path[PATH_MAX];
    /* Version managers such as pyenv stand a script in for each program. */
    return is_one_of(basename(name), "make gmake just xargs parallel") ||
           (find_program(name, path) && !strstr(path, "/shims/") && starts_with_shell_line(path));
}

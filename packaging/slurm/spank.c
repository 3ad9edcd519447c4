/* A SPANK plugin that runs allot's task prolog for each task. Slurm runs its own TaskProlog only after other
 * plugins have moved the task into a container, and ends the task if the script is not in there. This plugin
 * runs the script earlier, and lets the task start whatever happens.
 *
 * Slurm loads only plugins that were built for its own release, so this one ships as source:
 *
 *     cc -shared -fPIC -o /usr/local/lib/allot-spank.so spank.c
 *
 * In plugstack.conf, before any container plugin:
 *
 *     optional /usr/local/lib/allot-spank.so [PATH OF THE PROLOG] */
#include <slurm/spank.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

SPANK_PLUGIN(allot, 1)

static char default_prolog[] = "/usr/share/allot/slurm/task-prolog";

/* Does what Slurm does with a prolog's line, except that a message does not get into the task's output. */
static void apply(spank_t spank, char *line)
{
    line[strcspn(line, "\n")] = '\0';
    char *verb = strsep(&line, " ");
    if (!line)
        return;
    if (strcmp(verb, "print") == 0) {
        dprintf(STDERR_FILENO, "%s\n", line);
    } else if (strcmp(verb, "unset") == 0) {
        spank_unsetenv(spank, line);
    } else if (strcmp(verb, "export") == 0 && strchr(line, '=')) {
        char *name = strsep(&line, "=");
        spank_setenv(spank, name, line, 1);
    }
}

/* Returns its pid, or 0 if it could not be started. */
static pid_t start_prolog(char *path, char **environment, int output)
{
    pid_t prolog;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    int error = posix_spawn(&prolog, path, &actions, NULL, (char *[]){path, NULL}, environment);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        dprintf(STDERR_FILENO, "allot: this task gets no budget, since %s cannot be run: %s\n", path,
                strerror(error));
    return error ? 0 : prolog;
}

/* Slurm calls this in the task's own process, which has its user, CPUs, devices and variables by now. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    char **environment, *line = NULL;
    int ends[2];
    if (spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS || pipe(ends) < 0)
        return ESPANK_SUCCESS;
    pid_t prolog = start_prolog(argc ? argv[0] : default_prolog, environment, ends[1]);
    close(ends[1]);
    FILE *output = fdopen(ends[0], "r");
    for (size_t size = 0; output && getline(&line, &size, output) > 0;)
        apply(spank, line);
    free(line);
    if (output)
        fclose(output);
    else
        close(ends[0]);
    if (prolog)
        waitpid(prolog, NULL, 0);
    return ESPANK_SUCCESS;
}

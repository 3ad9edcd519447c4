/* What kind of program a word of a command line names. */
#pragma once

#include <stdbool.h>

/* `list` is words between blanks. */
bool is_one_of(const char *word, const char *list);

bool program_is_shell(const char *path);

/* Whether a program only runs the command that follows it, as nohup does. */
bool program_is_wrapper(const char *path);

/* Whether a program only filters a job's output or watches its devices, as tee and nvidia-smi do. */
bool program_is_bystander(const char *path);

/* "NAME=value", as env takes them. */
bool is_assignment(const char *word);

/* Goes past any wrappers and their arguments, to the first word that names a program. */
char *const *program_past_wrappers(char *const *argv);

/* Whether the program that the shell would run for `name` is a shell script, or runs commands as make does.
 */
bool program_is_script(const char *name);

/* `allot env` as Slurm runs it, from the task prolog, just before a task starts its command. */
#pragma once

#include <sys/types.h>

#include "client/cli/run/hook.h"

/* A step's tasks all ask at once, and one that gave up early would get another count than the rest. */
constexpr uint64_t PROLOG_PATIENCE = 2 * SECOND;

/* Whether `pid` is the task that Slurm is starting. */
bool slurm_is_starting(pid_t pid);

/* The count that allot exported to a batch script may happen to be the one that the script then sets for its
 * tasks, from SLURM_CPUS_PER_TASK. This changes the caller's variables so that it counts as the user's. */
void slurm_respect_users_count(void);

/* A prolog has no options, so the user chooses with the variables that those options export. */
enum hook_mode slurm_hook_mode(void);

/* Prints the line that makes Slurm set a variable, or unset it for null. */
void slurm_print_export(const char *name, const char *value);

/* What the words of a command line say about the job, beyond its launcher. */
#pragma once

#include <limits.h>

#include "common/rules/launchers.h"
#include "proto/request.h"

/* Whether a program only runs the command that follows it, as nohup does. */
bool program_is_wrapper(const char *path);

/* Where the shell would find `name`. */
bool program_find(const char *name, char path[PATH_MAX]);

/* launch_read(), and also whether the program is a shell or Python script without saying so in its name. */
struct launch command_read(char *const *argv);

/* A native program reads its count before it could say anything itself, so the devices that `env` gives it
 * and the CPUs that `taskset -c` or `numactl -C` leave it go into the request. */
void command_read_wrappers(char *const *argv, struct request *request);

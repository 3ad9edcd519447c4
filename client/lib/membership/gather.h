/* Gathers the raw facts that a Join carries. Whatever cannot be read is left out. A pid of 0 is this process.
 */
#pragma once

#include "proto/request.h"

/* Adds "NAME=value" if it is a variable that the daemon reads. */
void gather_variable(struct strings *variables, const char *assignment);

/* Those of a process's variables, and the job that they name. For another process, they are the ones that it
 * was started with. */
void gather_variables(struct request *request, pid_t pid);

/* Its command, device nodes, affinity and launcher. The variables must be there already. */
void gather_process(struct request *request, pid_t pid);

/* Both, in a new request. */
struct request gather_request(pid_t pid);

/* What is hurting a process now, for `allot explain`. Each call appends {"kind", "text"} objects to
 * `findings`. */
#pragma once

#include "client/cli/shared/ledger.h"
#include "proto/request.h"

/* The flags of `allot status`. */
void findings_of_member(json_t *findings, const struct member *member);

/* `member` is what the process would get, and `request` is from request_gather(). Watches it for 250 ms. */
void findings_of_outsider(json_t *findings, pid_t pid, const struct member *member,
                          const struct request *request);

/* Returns 0, or -errno if the process's environment cannot be read. */
int findings_of_variables(json_t *findings, pid_t pid, int budget);

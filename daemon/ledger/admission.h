/* Turns a request into a process of the ledger: what it means on this node, and whose job it is. */
#pragma once

#include "daemon/ledger/ledger.h"

/* A process that is not in the ledger yet and has no files. It takes over `request`. With a pid of 0 it is an
 * imaginary one, which nothing confines. */
struct process *process_new(struct ledger *ledger, pid_t pid, uid_t uid, const struct process_stat *stat,
                            struct request *request);

/* The terms that a request states. */
struct terms terms_of(const struct request *request);

/* Derives its facts from its request and terms again. */
void process_interpret(struct ledger *ledger, struct process *process);

/* Reads its cgroups again, and returns whether its confinement has changed. */
bool process_follow_limits(struct ledger *ledger, struct process *process);

/* Completes a newcomer's terms with what it inherits from `parent`, which may be null. */
void process_inherit(struct ledger *ledger, struct process *process, const struct process *parent);

/* Whether a newcomer is part of a member that is already running its threads. */
bool process_is_guest(const struct process *process, const struct process *parent);

uint64_t process_choose_job(const struct ledger *ledger, const struct process *process,
                            const struct process *parent);

/* Enters a process without files, to see what it would get, and takes it out and frees it. */
void trial_begin(struct ledger *ledger, struct process *process);
void trial_end(struct ledger *ledger, struct process *process);

/* Turns a request into a place in the ledger: what it means, whose job it is, and which rank. */
#pragma once

#include "daemon/ledger/ledger.h"

/* NULL if `request` is a well-formed Request, else the name of the field at fault. */
const char *request_fault(const json_t *request);

/* A process that is not in the ledger yet and has no record. It keeps a reference to `request`. */
struct process *process_new(struct ledger *ledger, pid_t pid, uid_t uid, json_t *request);

/* Reads its request against the node, and its cgroups, again. Returns whether its confinement has changed. */
void process_interpret(struct ledger *ledger, struct process *process);
bool process_follow_limits(struct ledger *ledger, struct process *process);

/* Reads a newcomer's confinement. Its affinity is dropped from the request unless it is the user's own doing.
 * `ancestor` may be NULL. */
void process_read_affinity(struct ledger *ledger, struct process *process, const struct process *ancestor);

/* Whether a newcomer is part of a member that is already running its threads. */
bool process_is_guest(const struct process *process, const struct process *ancestor);

/* Chooses a job and a slot, notes them in the record, and enters the process in the ledger. */
void process_enrol(struct ledger *ledger, struct process *process, struct process *ancestor);

/* The same for a process that is in the ledger and has a new request. Only a new launch can change its job.
 */
void process_reenrol(struct ledger *ledger, struct process *process, bool launches);

/* The request for a process that is in the ledger and asks again, made from the old and the new. */
void request_carry_over(json_t *request, const struct process *process);

/* Enters a process without files, to see what it would get, and takes it out again. */
struct process *trial_begin(struct ledger *ledger, pid_t pid, uid_t uid, json_t *request);
void trial_end(struct ledger *ledger, struct process *process);

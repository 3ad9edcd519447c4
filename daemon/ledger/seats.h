/* Derives the policy's input from the ledger, and runs the policy. */
#pragma once

#include "daemon/ledger/ledger.h"

/* The ranks that a job has said it will have on this node. */
struct declaration {
    unsigned ranks;
    struct process *by; /* a launcher if there is one, else a rank */
};

struct declaration job_declaration(const struct job *job);

/* The device that a declared rank is expected on. */
int declared_device(const struct declaration *declaration, unsigned slot);

/* The device that a process works on: an index, NO_DEVICE or UNKNOWN_DEVICE. */
int process_device(const struct process *process);

/* Whether a launcher is one of several alike that an outer launcher starts on the same CPUs and devices. */
bool launches_side_by_side(const struct process *process);

/* Brings seats, budgets and loans up to date, if anything has changed. Publishes nothing. */
void seats_grant(struct ledger *ledger);

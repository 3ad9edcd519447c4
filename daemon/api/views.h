/* The ledger as the Varlink interface shows it. The grants must be up to date. */
#pragma once

#include <stdio.h>

#include "daemon/ledger/ledger.h"

enum { JOB_ID_SIZE = 17 };

char *view_job_id(char text[JOB_ID_SIZE], uint64_t job);

/* A Member, as text that the caller frees. `seat` is -1 for a process that has handed its place on. */
char *view_member(const struct ledger *ledger, const struct process *process, int seat);

/* Why a seat is fixed, has no home or gets no loans, or NULL. */
const char *view_note(const struct ledger *ledger, unsigned seat);

/* The parameters of a Status reply. */
void view_status(FILE *out, const struct ledger *ledger, const char *socket_path, bool with_cores);

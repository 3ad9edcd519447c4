/* A broker inside the fuzzer, on a generated node, with a few idle processes to enter in its ledger. */
#pragma once

#include "daemon/api/broker.h"

/* The same broker at every call, with its state in the fuzz directory's "state". */
struct broker *rig_broker(void);

/* Maps any number to one of the rig's processes, so that inputs mean the same on every run. */
pid_t rig_pid(uint64_t number);

/* Checks that deriving the members again changes nothing. */
void rig_check_members(void);

/* Checks the ledger, then empties it. */
void rig_check_and_reset(void);

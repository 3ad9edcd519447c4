/* The arithmetic behind a seat's budget, and the source of each number. */
#pragma once

#include "daemon/ledger/ledger.h"

/* A list of Steps. */
json_t *explain_seat(const struct ledger *ledger, unsigned seat);

/* The arithmetic behind a member's budget, and the source of each number. */
#pragma once

#include "daemon/api/views.h"

/* A list of Steps. */
json_t *explain_member(const struct ledger *ledger, unsigned member, const struct viewer *viewer);

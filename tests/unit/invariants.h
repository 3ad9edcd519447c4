/* What must hold after every pass of the policy. Each check returns the rule that is broken, or null. */
#pragma once

#include "daemon/policy/policy.h"

const char *broken_budget_rule(const struct policy *policy);
const char *broken_lending_rule(const struct policy *policy, const struct load *load);
const char *broken_placement_rule(const struct policy *policy, const struct load *load);

/* Marks the cores that their owners need now, and returns how many there are. */
unsigned mark_needed_cores(const struct policy *policy, const struct load *load, bool needed[MAX_CPUS]);

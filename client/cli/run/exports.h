/* The variables that carry a budget to an unmodified program. */
#pragma once

#include "client/lib/membership/join.h"

/* Calls `set` for each; a NULL value removes the variable. Says on stderr where the user's own count matters.
 */
void exports_apply(const json_t *request, const struct admission *admission,
                   void (*set)(const char *name, const char *value));

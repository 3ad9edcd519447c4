/* The variables that carry a budget to an unmodified program. */
#pragma once

#include "client/lib/membership/join.h"

/* Sets a variable, or prints the line that does. A null value removes it. */
typedef void export_fn(const char *name, const char *value);

/* Also says on stderr where the user's own count matters. A count that allot has chosen is at most
 * `rank_cpus`, unless that is 0. */
void exports_apply(const struct request *request, const struct admission *admission, unsigned rank_cpus,
                   export_fn *set);

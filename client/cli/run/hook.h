/* The variables that make Python load allot's start-up hook, and tell the hook what the job wants. */
#pragma once

#include "client/cli/run/exports.h"

enum hook_mode { HOOK_OFF, HOOK_FOLLOWS, HOOK_BORROWS };

/* `threads` is the count that has been exported for `request`, or 0. */
void hook_apply(enum hook_mode mode, const struct request *request, unsigned threads, export_fn *set);

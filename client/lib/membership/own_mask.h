/* What a member of a job does about its own CPU mask. Everything between these two is its helper's work. */
#pragma once

#include "client/lib/membership/join.h"

/* Moves the process to its CPUs now, before it loads runtimes or touches memory, unless nobody would move it
 * later. Returns the helper that will, or 0. `is_inherited` is what affinity_read_users() has said. */
uint32_t own_mask_take(const struct admission *admission, const struct grant_page *page, bool is_inherited);

/* Gives the process and its descendants the user's `affinity` back, if `helper` has ended without that being
 * done. Returns whether the helper has ended. */
bool own_mask_return_if_orphaned(uint32_t helper, const struct cpuset *affinity);

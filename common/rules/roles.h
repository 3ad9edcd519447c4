/* What a process does for the member that it belongs to. The daemon's meter and the job's helper share this.
 */
#pragma once

#include <string.h>

/* PyTorch gives a DataLoader's workers this name from 2.5 on, and allot's hook does so for older releases. */
#define LOADER_NAME "pt_data_worker"

enum role {
    ROLE_MEMBER, /* the member's own process */
    ROLE_LOADER, /* a loader's worker, or something that one has started */
    ROLE_OTHER,  /* any other child: a checkpoint writer, a compile worker, an evaluation */
};

/* The role of a member's descendant, from its name as the kernel shows it. */
static inline enum role role_of_child(const char *name, enum role parents)
{
    return parents == ROLE_LOADER || strcmp(name, LOADER_NAME) == 0 ? ROLE_LOADER : ROLE_OTHER;
}

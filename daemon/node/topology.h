/* Builds the policy's node from hwloc and the PCI bus. */
#pragma once

#include "daemon/config.h"
#include "daemon/policy/node.h"

/* This machine, or the one in an hwloc XML file. The caller frees it. null, with `error`, on failure. */
struct node *topology_load(const char *xml, const struct config *config, char error[ERROR_SIZE]);

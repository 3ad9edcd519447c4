/* The admin's settings, from an INI file. */
#pragma once

#include "common/rules/devices.h"
#include "common/sys/cpuset.h"

#define DEFAULT_CONFIG "/etc/allot/allot.conf"

enum { MAX_FURTHER_IDS = 32, ERROR_SIZE = 512 };

struct config {
    unsigned divisor;
    bool divisor_set; /* by the file, even if to the default */
    struct cpuset reserved;
    int devices; /* the stated count, or -1 to count them */
    struct pci_id further_ids[MAX_FURTHER_IDS];
    unsigned further_count;
    bool lending;
};

/* Reads `path`, or DEFAULT_CONFIG if that is null and the file exists. On failure `config` is untouched and
 * `error` names the file, the line and the cause. */
bool config_load(struct config *config, const char *path, char error[ERROR_SIZE]);

/* The same for a file's contents. */
bool config_parse(struct config *config, const char *text, size_t length, const char *path,
                  char error[ERROR_SIZE]);

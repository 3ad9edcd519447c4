/* Stands in front of libsystemd's header. A function that is not listed here fails to link. */
#pragma once

#define SD_JOURNAL_SUPPRESS_LOCATION
#include_next <systemd/sd-journal.h>

#include "optional.h"

#define sd_journal_print(...) SYSTEMD_CALL(sd_journal_print, __VA_ARGS__)
#define sd_journal_send(...) SYSTEMD_CALL(sd_journal_send, __VA_ARGS__)

/* One line to stderr, or a structured entry if stderr is the journal. Users' text is made inert. */
#pragma once

#include <sys/types.h>
#include <syslog.h>

[[gnu::format(printf, 2, 3)]] void log_line(int priority, const char *format, ...);

/* A member has joined or left. Only the journal gets these. */
void log_member(const char *event, pid_t pid, uid_t uid, const char *job, unsigned budget);

#include "daemon/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

#include "common/sys/text.h"

/* The variable is inherited, so it counts only if it names our own stderr. */
static bool on_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char own[48];
    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    sprintf(own, "%llu:%llu", (unsigned long long)status.st_dev, (unsigned long long)status.st_ino);
    return strcmp(own, stream) == 0;
}

void log_line(int priority, const char *format, ...)
{
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    text_copy_inert(line, sizeof line, line);
    if (on_journal())
        sd_journal_print(priority, "%s", line);
    else
        fprintf(stderr, "allotd: %s\n", line);
}

void log_member(const char *event, pid_t pid, uid_t uid, const char *job, unsigned budget)
{
    if (on_journal())
        sd_journal_send("MESSAGE=%d of job %s %s, budget %u", pid, job, event, budget, "PRIORITY=%d",
                        LOG_INFO, "ALLOT_EVENT=%s", event, "ALLOT_PID=%d", pid, "ALLOT_UID=%u", uid,
                        "ALLOT_JOB=%s", job, "ALLOT_BUDGET=%u", budget, nullptr);
}

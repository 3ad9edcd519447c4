/* What a job can run without, though less well. Each of these prints one line with the remedy, or nothing. */
#pragma once

void warn_of_missing_kernel_files(void);
void warn_of_daemon_version(const char *version);

/* Called when the job has to start a daemon of its own. */
void warn_of_missing_mount(void);

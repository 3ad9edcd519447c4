#pragma once

/* Forks a process that is nobody's child, in a session of its own, with no descriptors but `kept` and
 * /dev/null as stdio. True in that process. The caller returns only once all of that holds. */
bool detach(int kept);

/* False where that would leave the command unable to fork. detach() then does nothing. */
bool may_detach(void);

/* The standard three become /dev/null. */
void close_all_but(int kept);

/* For a forked child: else ps would show the job's command twice, and pkill -f would take the child for it.
 */
void rename_self(const char *name);

/* Lets a pool's busy workers use the threads of its idle ones, as when a large pool has only a few tasks.
 *
 * A worker must not gain a thread for this. So a timer on its main thread's CPU time sends it SIGURG, which
 * by default is ignored, and which a sleeping worker never gets. The handler notes in a roll call that the
 * worker is busy, and counts the running siblings that have done so lately. */
#pragma once

/* Starts the timer, on the main thread. The workers share `budget`, and each has `least` threads in any case.
 * Python's handler for SIGURG must be in place. It is called whenever there may be a count to apply. */
void siblings_watch(unsigned least, unsigned budget);
bool siblings_are_watched(void);

/* The threads that this worker may run now, or 0 if it is not watching. */
unsigned siblings_part(void);

/* No count rises while a runtime is being imported, since the siblings may not have got so far yet. */
void siblings_note_loading(bool begins);

/* Any thread may call this. */
void siblings_stop(void);

/* Also for a forked child, which inherits the roll call and no timer. */
void siblings_forget(void);

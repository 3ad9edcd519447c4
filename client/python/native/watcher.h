/* A thread that waits for the grant to change, and has the main thread apply it between two Python
 * instructions. Neither runs any Python code, so debuggers, profilers and signal handlers see nothing. The
 * one exception is the reading of the wait for data, on the watcher, once the program has used a DataLoader.
 */
#pragma once

struct scan;

struct watch {
    /* Called without the GIL. Returns true as soon as the grant changes, or false after `milliseconds`. */
    bool (*wait)(int milliseconds);
    /* Called without the GIL, before each look. */
    struct scan *(*scan)(void);
    /* Called on the watcher with the GIL. `overdue`: the main thread has not taken its last step yet. `idle`:
     * the process has used next to no CPU since the last look. */
    void (*look)(struct scan *scan, bool overdue, bool idle);
    /* Called on the main thread after each look. */
    void (*step)(void);
};

/* Does nothing if it is running. */
void watcher_start(const struct watch *wanted);
bool watcher_is_running(void);

/* Once this has returned, the watcher never touches the interpreter again. Call it without the GIL. */
void watcher_stop(void);

void watcher_in_forked_child(void);

/* Lets a pool that has fewer tasks than workers divide its budget among the tasks.
 *
 * The pool's owner states how many tasks are unfinished, as the length of a lock on the pipe that carries
 * them. A worker reads that before each task. So a worker needs no thread and no signal for this, and the
 * messages in the pipe stay as they are. */
#pragma once

/* For the owner. `pipe` is the end that the workers read. */
void backlog_state(int pipe, unsigned tasks);

/* For a worker that runs `present` threads: its next task's part of `budget`, and at least `least`. Before a
 * rise it waits a moment, in case the owner is submitting a batch. */
unsigned backlog_choose_count(int pipe, unsigned budget, unsigned least, unsigned present);

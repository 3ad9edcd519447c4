/* The counts in the C environment, which a runtime reads as it loads and a child process inherits.
 *
 * After the first export, values are only replaced. That is safe beside another thread's getenv(), and adding
 * a variable is not. */
#pragma once

/* Names the nearest Python that is a member, or else the outermost Python of the job. */
#define PYTHON_PID_VARIABLE "ALLOT_PYTHON_PID"

/* `list` names those that `allot run` exports for runtimes that ignore OMP_NUM_THREADS, between blanks. Until
 * this is called, the functions below change nothing. */
void variables_start(const char *list);

/* Sets the variables that are allot's to `threads`, and OMP_NUM_THREADS to `openmp` unless that is 0. */
void variables_export(unsigned threads, unsigned openmp);

/* Lowers the variables that outrank OMP_NUM_THREADS, where they are set. */
void variables_lower_others(unsigned threads);

/* Runs `call` in an environment from which the daemon reads `users` (0: none) as the user's own count. */
int variables_present(unsigned users, int (*call)(void));

/* The positive number that a variable starts with, or 0. */
unsigned variables_number(const char *name);
void variables_replace(const char *name, unsigned value);

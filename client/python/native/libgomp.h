/* libgomp decides once, as it loads, how long its idle threads spin. */
#pragma once

#include "client/python/native/runtimes.h"

/* `allot run` exports a short spin, so that a program with a fixed count survives on fewer CPUs than it has
 * threads. A process that has joined is watched instead, and would only lose speed to that. This gives it the
 * usual spin while `on`, or under --elastic one that is just long enough to bridge two operations. */
void libgomp_allow_spinning(bool on, bool elastic);

/* Loads a wheel's own libgomp from `directory`, on a throwaway thread that is not bound. libgomp all but
 * stops spinning whenever it has more threads than it then counted CPUs. A member may be bound to its home by
 * now, and with small operations any larger count would be slower than the present one. It enters the
 * loader, so call it without the GIL. */
void libgomp_load_unbound(const char *directory);

/* Whether it would also place threads on the CPUs that it counts, and so must be loaded as usual. */
bool libgomp_places_threads(void);

/* Keeps libgomp from spinning while the process has fewer CPUs than threads, which would make it 80 times
 * slower. `threads` is its fixed count, or 0 if that follows the grant. Threads other than the main one
 * cannot follow, and may still have the `largest` count that it has had. Call this regularly. */
void libgomp_throttle_if_squeezed(const struct openmp *openmp, unsigned threads, unsigned largest);

void libgomp_in_forked_child(void);

/* The short spin that a job's libgomp gets. With its default, a program on fewer CPUs than it has threads
 * runs 70 times slower. */
#pragma once

#define SPIN_VARIABLE "GOMP_SPINCOUNT"
#define SHORT_SPIN "1000"
/* Set beside it, so that it is not taken for the user's. */
#define SPIN_MARK "ALLOT_SHORT_SPIN"

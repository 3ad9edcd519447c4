/* Which process `allot env` speaks for. */
#pragma once

#include <sys/types.h>

/* The process that will read this one's output, if that is an ancestor; else the parent. */
pid_t find_caller(void);

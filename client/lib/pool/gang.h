/* Gangs: tasks that must all run at once. */
#pragma once

#include "client/lib/pool/team.h"

/* Keeps the first result that is not 0. */
static inline void keep_first_failure(_Atomic int *first, int result)
{
    int none = 0;
    if (result != 0)
        atomic_compare_exchange_strong(first, &none, result);
}

/* Runs the task that a gang has assigned to the worker. */
void gang_work(struct worker *worker);

#include "client/cli/run/slurm.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rules/identity.h"
#include "common/sys/text.h"

/* Slurm 22.05 cuts a longer line of a prolog's output. */
enum { LONGEST_LINE = 4095 };

static long number_in(const char *variable)
{
    return text_number(getenv(variable), INT_MAX);
}

bool slurm_is_starting(pid_t pid)
{
    return pid && number_in("SLURM_TASK_PID") == pid;
}

void slurm_respect_users_count(void)
{
    long task_cpus = number_in("SLURM_CPUS_PER_TASK");
    if (task_cpus > 1 && number_in("OMP_NUM_THREADS") == task_cpus)
        unsetenv(EXPORTED_VARIABLE);
}

enum hook_mode slurm_hook_mode(void)
{
    return number_in("ALLOT_STATIC") > 0    ? HOOK_OFF
           : number_in("ALLOT_ELASTIC") > 0 ? HOOK_BORROWS
                                            : HOOK_FOLLOWS;
}

/* Slurm reads these lines without a shell, so it takes a value as it stands, up to the end of the line. A
 * variable whose value would not arrive whole is left as it is. */
void slurm_print_export(const char *name, const char *value)
{
    if (!value)
        printf("unset %s\n", name);
    else if (!strchr(value, '\n') && strlen("export =\n") + strlen(name) + strlen(value) <= LONGEST_LINE)
        printf("export %s=%s\n", name, value);
}

#include "client/python/native/guests.h"

#include <unistd.h>

#include "client/python/native/census.h"
#include "common/sys/clock.h"

enum roll { ALIVE, BUSY };

/* A guest is busy if it has used a tenth of a CPU over this time. */
constexpr uint64_t BUSY_WINDOW = 500 * MILLISECOND;

static struct census census;
static bool busy;
static uint64_t window_start, cpu_at_start;

void guests_enter(pid_t member)
{
    if (census_is_open(&census) || !census_open(&census, member))
        return;
    window_start = clock_now();
    cpu_at_start = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    busy = true;
    census_mark(&census, ALIVE, true);
    census_mark(&census, BUSY, true);
}

void guests_leave(void)
{
    census_close(&census);
}

static bool is_not_parent(pid_t pid)
{
    return pid != getppid();
}

unsigned guests_count(unsigned most)
{
    if (!census_is_open(&census))
        return 1;
    uint64_t now = clock_now(), used = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    bool worked = used - cpu_at_start > BUSY_WINDOW / 10;
    if (worked || now - window_start > BUSY_WINDOW) {
        busy = worked;
        census_mark(&census, BUSY, busy);
        window_start = now;
        cpu_at_start = used;
    }
    return 1 + census_count(&census, busy ? BUSY : ALIVE, 1, is_not_parent, most - 1);
}

#include "client/python/native/guests.h"

#include <unistd.h>

#include "client/python/native/roll_call.h"
#include "common/sys/clock.h"

enum roll { ALIVE, BUSY };

/* A guest is busy if it has used a tenth of a CPU over this time. */
constexpr uint64_t BUSY_WINDOW = 500 * MILLISECOND;

static struct roll_call call;
static bool busy;
static uint64_t window_start, cpu_at_start;

void guests_enter(pid_t member)
{
    if (roll_call_is_open(&call) || !roll_call_open(&call, member))
        return;
    window_start = clock_now();
    cpu_at_start = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    busy = true;
    roll_call_mark(&call, ALIVE, true);
    roll_call_mark(&call, BUSY, true);
}

void guests_leave(void)
{
    roll_call_close(&call);
}

static bool is_not_parent(pid_t pid)
{
    return pid != getppid();
}

unsigned guests_count(unsigned most)
{
    if (!roll_call_is_open(&call))
        return 1;
    uint64_t now = clock_now(), used = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    bool worked = used - cpu_at_start > BUSY_WINDOW / 10;
    if (worked || now - window_start > BUSY_WINDOW) {
        busy = worked;
        roll_call_mark(&call, BUSY, busy);
        window_start = now;
        cpu_at_start = used;
    }
    return 1 + roll_call_count(&call, busy ? BUSY : ALIVE, 1, is_not_parent, most - 1);
}

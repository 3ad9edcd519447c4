#include "client/python/native/siblings.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/python/native/roll_call.h"
#include "common/rules/formula.h"
#include "common/sys/clock.h"
#include "common/sys/cpuset.h"

constexpr uint64_t TICK = 25 * MILLISECOND; /* of CPU time */
/* A worker is on the roll for the period of its last tick. The period's number is far above the guests'
 * rolls. */
constexpr uint64_t PERIOD = 100 * MILLISECOND;
enum { RECENT_PERIODS = 5 };
/* A sibling may be between two tasks, so a count rises only after this many ticks. It falls at once. */
enum { TICKS_BEFORE_RISING = 4 };

static struct roll_call call;
static void (*pythons_handler)(int);
static _Atomic pid_t watched_pid;
static atomic_bool stopped, loading;
static int timer;
static unsigned least_threads, shared_threads, ticks_with_room, least_room;
static uint64_t marked_period;
static atomic_uint part;

/* It is set anew for each tick, so a program that takes over the signal gets it at most once. */
static void set_timer(void)
{
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_nsec = TICK}, nullptr);
}

/* process_read_stat() is not fit for a signal handler. */
static bool is_running(pid_t pid)
{
    char path[] = "/proc/0000000/stat", text[48], *digit = path + strlen("/proc/0000000");
    for (; pid; pid /= 10)
        *--digit = (char)('0' + pid % 10);
    int file = open(memcpy(digit - strlen("/proc/"), "/proc/", strlen("/proc/")), O_RDONLY | O_CLOEXEC);
    ssize_t length = read(file, text, sizeof text);
    close(file);
    const char *name_end = length > 2 ? memrchr(text, ')', length - 2) : nullptr;
    return !name_end || name_end[2] == 'R';
}

static unsigned count_room(void)
{
    uint64_t period = clock_now() / PERIOD;
    if (!roll_call_is_open(&call))
        return least_threads;
    if (period != marked_period) {
        roll_call_mark(&call, period, true);
        if (marked_period)
            roll_call_mark(&call, marked_period, false);
        marked_period = period;
    }
    /* The budget is from when the pool started. If a neighbour has arrived since, the mask has narrowed. */
    struct cpuset mask;
    unsigned threads = cpuset_get_affinity(0, &mask) == 0 ? smaller(shared_threads, cpuset_count(&mask)) : 0;
    unsigned others =
        roll_call_count(&call, period - RECENT_PERIODS, RECENT_PERIODS + 2, is_running, threads / (least_threads + 1));
    return larger(least_threads, threads / (1 + others));
}

static void on_tick(int number)
{
    if (!siblings_are_watched() || gettid() != getpid())
        return;
    int saved_errno = errno;
    unsigned before = part, room = count_room();
    least_room = ticks_with_room ? smaller(least_room, room) : room;
    ticks_with_room = room > before && !loading ? ticks_with_room + 1 : 0;
    if (room < before || ticks_with_room == TICKS_BEFORE_RISING) {
        part = least_room;
        ticks_with_room = 0;
    }
    if (larger(before, part) > least_threads)
        pythons_handler(number);
    set_timer();
    errno = saved_errno;
}

void siblings_watch(unsigned least, unsigned budget)
{
    struct sigaction action;
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG, ._sigev_un._tid = gettid()};
    siblings_forget();
    if (!roll_call_open(&call, getppid()) ||
        syscall(SYS_timer_create, CLOCK_THREAD_CPUTIME_ID, &event, &timer) < 0)
        return;
    part = least_threads = least;
    shared_threads = budget;
    marked_period = ticks_with_room = 0;
    sigaction(SIGURG, nullptr, &action);
    pythons_handler = action.sa_handler;
    action.sa_handler = on_tick;
    action.sa_flags |= SA_RESTART;
    sigaction(SIGURG, &action, nullptr);
    stopped = false;
    watched_pid = getpid();
    set_timer();
}

bool siblings_are_watched(void)
{
    return watched_pid == getpid() && !stopped;
}

void siblings_note_loading(bool begins)
{
    loading = begins;
}

void siblings_stop(void)
{
    stopped = true;
}

unsigned siblings_part(void)
{
    return siblings_are_watched() ? part : 0;
}

void siblings_forget(void)
{
    if (atomic_exchange(&watched_pid, 0) == getpid())
        syscall(SYS_timer_delete, timer);
    roll_call_close(&call);
}

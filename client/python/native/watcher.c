#include "client/python/native/watcher.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "client/python/native/driver.h"
#include "common/rules/formula.h"
#include "common/sys/clock.h"
#include "common/sys/thread.h"

/* These are in CPython's stable ABI, so one build serves every version without its headers. */
int Py_AddPendingCall(int (*function)(void *), void *argument);
int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);

/* New libraries, devices and guests announce nothing, so it looks: soon after a change, then less often. */
enum { SHORTEST_PAUSE_MS = 30, LONGEST_PAUSE_MS = 250 };

static const struct watch *watch;
static pid_t watched_pid;
static pthread_mutex_t visiting = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool stopped, queued;

static int step_on_main_thread(void *)
{
    queued = false;
    /* A child that native code has forked inherits the call, and nothing that it needs. */
    if (!stopped && getpid() == watched_pid)
        watch->step();
    return 0;
}

/* Up to Python 3.12, the main thread notices a call from another thread only when it takes the GIL back, so
 * the call is queued with the GIL. That also keeps os.fork() from copying half a look. */
static void visit(bool changed, bool idle)
{
    struct scan *scan = watch->scan();
    driver_poll();
    int state = PyGILState_Ensure();
    watch->look(scan, queued && !changed, idle);
    if (!atomic_exchange(&queued, true) && Py_AddPendingCall(step_on_main_thread, nullptr) != 0)
        queued = false;
    PyGILState_Release(state);
}

static void *keep_watching(void *unused)
{
    for (int pause = SHORTEST_PAUSE_MS; !stopped;) {
        uint64_t cpu_before = clock_read(CLOCK_PROCESS_CPUTIME_ID);
        bool changed = watch->wait(pause);
        bool idle = clock_read(CLOCK_PROCESS_CPUTIME_ID) - cpu_before < pause * MILLISECOND / 10;
        pause = changed ? SHORTEST_PAUSE_MS : (int)smaller(2 * pause, LONGEST_PAUSE_MS);
        pthread_mutex_lock(&visiting);
        if (!stopped && Py_IsInitialized())
            visit(changed, idle);
        pthread_mutex_unlock(&visiting);
    }
    return unused;
}

void watcher_start(const struct watch *wanted)
{
    if (watcher_is_running())
        return;
    watch = wanted;
    pthread_t thread;
    if (thread_start(&thread, "allot-watcher", keep_watching, nullptr)) {
        watched_pid = getpid();
        pthread_detach(thread);
    }
}

bool watcher_is_running(void)
{
    return watched_pid == getpid();
}

void watcher_stop(void)
{
    if (!watcher_is_running())
        return;
    pthread_mutex_lock(&visiting);
    stopped = true;
    pthread_mutex_unlock(&visiting);
}

void watcher_in_forked_child(void)
{
    pthread_mutex_init(&visiting, nullptr);
    queued = false;
}

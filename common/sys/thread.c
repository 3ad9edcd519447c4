#include "common/sys/thread.h"

#include <signal.h>

bool thread_start(pthread_t *thread, const char *name, void *(*main)(void *), void *arg)
{
    /* Faults stay unblocked, or the program's crash handlers and guard pages would not work in its loops. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = pthread_create(thread, nullptr, main, arg) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started && name)
        pthread_setname_np(*thread, name);
    return started;
}

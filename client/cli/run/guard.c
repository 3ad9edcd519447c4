/* The guard is the helper's child. It sleeps until the helper has died, then gives every mask back. The
 * helper in turn replaces a guard that has died, so that no single kill leaves a job stuck on the CPUs that
 * it had. */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/run/detach.h"
#include "client/cli/run/job.h"

static void stand_guard(struct job *job, pid_t helper, const sigset_t *blocked)
{
    close_all_but(-1);
    rename_self("allot-guard");
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    while (getppid() == helper)
        sigwaitinfo(blocked, nullptr);
    job_abandon(job);
    _exit(EXIT_SUCCESS);
}

void job_keep_guard(struct job *job)
{
    if (job->guard > 0 && waitpid(job->guard, nullptr, WNOHANG) == 0)
        return;
    /* Whoever asks all of allot's processes to end gets the masks back first. */
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    pid_t helper = getpid();
    if ((job->guard = fork()) == 0)
        stand_guard(job, helper, &all);
    sigprocmask(SIG_SETMASK, &before, nullptr);
}

void job_dismiss_guard(struct job *job)
{
    if (job->guard > 0 && waitpid(job->guard, nullptr, WNOHANG) == 0 && kill(job->guard, SIGKILL) == 0)
        waitpid(job->guard, nullptr, 0);
}

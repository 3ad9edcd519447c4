/* The parent of `allot run --report`. To whoever started it, it must seem to be the command itself: it passes
 * on the signals that were meant for the command, takes the command along if it is killed, and ends as the
 * command did. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/run/own_daemon.h"
#include "client/cli/run/report.h"
#include "client/cli/run/witness.h"
#include "client/cli/shared/cli.h"
#include "client/lib/membership/join.h"
#include "common/sys/clock.h"
#include "common/sys/file.h"

enum { RECONNECT_MS = 500 };

/* Lets a blocked signal take its default action on this process. */
static void suffer(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &only, nullptr);
    sigprocmask(SIG_BLOCK, &only, nullptr);
}

/* `stop` is the signal of job control that is waiting to stop this process, or 0. Returns its new value. */
static int forward_signals(int signals, pid_t command, struct witness *witness, int stop)
{
    for (struct signalfd_siginfo info; read(signals, &info, sizeof info) == sizeof info;) {
        int number = info.ssi_signo;
        /* The terminal signals the whole process group, command included. Only its hang-up and the wake-up
         * that follows go to the session's leader alone. */
        bool from_process = info.ssi_code <= 0 && (pid_t)info.ssi_pid != command;
        bool hang_up =
            info.ssi_code == SI_KERNEL && (number == SIGHUP || number == SIGCONT) && getsid(0) == getpid();
        if (number == SIGCONT && witness->pid > 0)
            kill(witness->pid, SIGCONT);
        bool has_it = number != SIGCONT && number != SIGCHLD && witness_also_got(witness, number);
        if ((from_process || hang_up) && !has_it)
            kill(command, number);
        stop = number == SIGTSTP || number == SIGTTIN || number == SIGTTOU ? number
               : number == SIGCONT                                         ? 0
                                                                           : stop;
    }
    return stop;
}

static bool is_stopped(pid_t command)
{
    siginfo_t info = {};
    return waitid(P_PID, command, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid;
}

static bool has_ended(pid_t command)
{
    siginfo_t info = {};
    return waitid(P_PID, command, &info, WEXITED | WNOHANG | WNOWAIT) < 0 || info.si_pid;
}

/* A child that still has our name never got as far as the command, and has said why. */
static bool has_executed(pid_t command)
{
    char ours[32] = "", theirs[32] = "";
    return file_read(ours, sizeof ours, "/proc/self/comm") < 0 ||
           file_read(theirs, sizeof theirs, "/proc/%d/comm", command) < 0 || strcmp(ours, theirs) != 0;
}

[[noreturn]] static void supervise(struct job_report *report, int signals)
{
    /* The other ends of these must see them close when the command closes them. */
    for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO; fd++)
        if (fd != signals && fd != report->client.socket)
            close(fd);

    struct witness witness = witness_start();
    for (int stop = 0; !has_ended(report->command);) {
        report_receive(report);
        struct pollfd sources[] = {{.fd = signals, .events = POLLIN},
                                   {.fd = report->client.socket, .events = POLLIN}};
        if (poll(sources, 2, report->client.socket < 0 ? RECONNECT_MS : -1) == 0)
            report_connect(report);
        stop = forward_signals(signals, report->command, &witness, stop);
        /* A command that is the first process of a PID namespace cannot end while the witness is a zombie
         * there. */
        if (witness.pid > 0 && waitpid(witness.pid, nullptr, WNOHANG) > 0)
            witness.pid = -1;
        /* The command may ignore Ctrl-Z. */
        if (stop && is_stopped(report->command)) {
            suffer(stop);
            stop = 0;
        }
    }

    uint64_t ended = clock_now();
    bool executed = has_executed(report->command);
    report_settle(report);
    int status;
    struct rusage usage;
    if (wait4(report->command, &status, 0, &usage) < 0)
        cli_fail(EXIT_ERROR, "cannot wait for the command: %s", strerror(errno));
    if (executed)
        report_print(report, &usage, ended);
    report_clear(report);

    if (WIFEXITED(status))
        exit(WEXITSTATUS(status));
    prctl(PR_SET_DUMPABLE, 0); /* our core would overwrite the command's */
    signal(WTERMSIG(status), SIG_DFL);
    suffer(WTERMSIG(status));
    exit(128 + WTERMSIG(status)); /* a container's first process cannot kill itself */
}

void report_fork(uint64_t job)
{
    struct job_report report = {.job = job, .running = json_object(), .ended = json_array()};
    char path[SOCKET_PATH_SIZE];
    if (connect_or_start_daemon(&report.client, JOIN_TIMEOUT, path) == 0)
        varlink_client_close(&report.client);
    report_connect(&report);

    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &mask);
    sighandler_t on_child = signal(SIGCHLD, SIG_DFL); /* if it was ignored, the status would be lost */
    int signals = signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
    pid_t parent = getpid();
    report.started = clock_now();
    if (signals < 0 || (report.command = fork()) < 0)
        cli_fail(EXIT_ERROR, "cannot start the command: %s; try without --report", strerror(errno));
    if (report.command > 0)
        supervise(&report, signals);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* The first process of a new PID namespace has no parent that it can see. */
    if (getppid() != parent && getppid() != 0)
        raise(SIGKILL);
    close(signals);
    report_clear(&report);
    signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &mask, nullptr);
}

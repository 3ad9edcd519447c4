/* A stand-in for a training loop: trainer WORKERS MILLISECONDS_PER_BATCH BUSY_CHILDREN
 *
 * The main thread queues kernels on a clock that stands for a device, and workers prepare its batches. Under
 * allot, a PyTorch program has its wait for data reported for it; this one calls allot_loading() itself. */
#include <allot.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { KERNELS = 100, WARM_UP_SECONDS = 1, SECONDS = 4 };
static const double STEP_SECONDS = 0.05, ISSUING_SECONDS = 0.04;

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double now(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

static void compute(double seconds)
{
    for (double end = seconds_on(CLOCK_THREAD_CPUTIME_ID) + seconds;
         seconds_on(CLOCK_THREAD_CPUTIME_ID) < end;)
        ;
}

/* The child answers each byte of `orders` with one in `batches`, after computing for `seconds`. */
static void start_child(const char *name, int orders, int batches, double seconds)
{
    if (fork() != 0)
        return;
    prctl(PR_SET_NAME, name);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    char byte = 0;
    do
        compute(seconds);
    while (write(batches, &byte, 1) == 1 && read(orders, &byte, 1) == 1);
    _exit(EXIT_SUCCESS);
}

static void step(void)
{
    double device_is_done = 0;
    for (int kernel = 0; kernel < KERNELS; kernel++) {
        compute(ISSUING_SECONDS / KERNELS);
        device_is_done = (device_is_done > now() ? device_is_done : now()) + STEP_SECONDS / KERNELS;
    }
    while (now() < device_is_done)
        ;
}

int main(int argc, char **argv)
{
    int orders[2], batches[2];
    allot_member *member;
    if (argc != 4 || pipe(orders) < 0 || pipe(batches) < 0 || allot_join(NULL, &member) < 0)
        return EXIT_FAILURE;
    unsigned workers = strtoul(argv[1], NULL, 10);
    for (unsigned i = 0; i < workers; i++)
        start_child("pt_data_worker", orders[0], batches[1], strtod(argv[2], NULL) / 1000);
    for (long i = strtol(argv[3], NULL, 10); i > 0; i--)
        start_child("checkpoint", -1, -1, 2 * SECONDS);

    double start = now(), waited = 0, busy = 0;
    for (double asked; (asked = now()) < start + SECONDS;) {
        char byte = 0;
        if (write(orders[1], &byte, 1) != 1 || read(batches[0], &byte, 1) != 1)
            return EXIT_FAILURE;
        waited += now() - asked;
        allot_loading(member, waited, workers, 0);
        step();
        busy += asked > start + WARM_UP_SECONDS ? STEP_SECONDS : 0;
    }
    printf("  the device was busy %.0f%% of the time\n", 100 * busy / (now() - start - WARM_UP_SECONDS));
    return EXIT_SUCCESS;
}

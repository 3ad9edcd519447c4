#include "client/python/native/libgomp.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/rules/spin.h"
#include "common/sys/clock.h"
#include "common/sys/cpuset.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

#define USUAL_SPIN "300000"
#define ELASTIC_SPIN "10000"

void libgomp_allow_spinning(bool on, bool elastic)
{
    const char *longer = elastic ? ELASTIC_SPIN : USUAL_SPIN, *spin = getenv(SPIN_VARIABLE);
    if (spin && strcmp(spin, on ? SHORT_SPIN : longer) == 0 && getenv(SPIN_MARK))
        setenv(SPIN_VARIABLE, on ? longer : SHORT_SPIN, true);
}

static void *load(void *path)
{
    /* If either call is refused, PyTorch loads the library as usual. */
    struct cpuset all;
    memset(&all, 0xff, sizeof all);
    if (cpuset_set_affinity(0, &all) == 0)
        dlopen(path, RTLD_NOW);
    return nullptr;
}

bool libgomp_places_threads(void)
{
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY");
}

void libgomp_load_unbound(const char *directory)
{
    DIR *files = opendir(directory);
    for (const struct dirent *file; files && (file = readdir(files));) {
        char path[PATH_MAX];
        pthread_t thread;
        if (text_starts_with(file->d_name, "libgomp") &&
            snprintf(path, sizeof path, "%s/%s", directory, file->d_name) < PATH_MAX &&
            pthread_create(&thread, nullptr, load, path) == 0) {
            pthread_join(thread, nullptr);
            break;
        }
    }
    if (files)
        closedir(files);
}

/* libgomp has no call that stops its spinning, but it stops while it manages more threads than it counted
 * CPUs. So a thread of allot's starts a team that tips that balance, and leaves it parked. */

/* Masks follow a neighbour's bursts, and a team is not started anew for each. */
constexpr uint64_t THROTTLE_LINGERS = 2 * SECOND;

static void (*run_team)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
static unsigned team_size;
static atomic_bool has_team;
static _Atomic uint64_t throttled_until;

static void do_nothing(void *)
{
}

static void *await_lock(void *lock)
{
    pthread_mutex_lock(lock);
    pthread_mutex_unlock(lock);
    return nullptr;
}

/* libgomp ends the process if it cannot start a thread, as under a limit on tasks or on address space. */
static bool can_start_threads(unsigned count)
{
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_t *threads = calloc(count, sizeof *threads);
    unsigned started = 0;
    pthread_mutex_lock(&lock);
    while (threads && started < count && pthread_create(&threads[started], nullptr, await_lock, &lock) == 0)
        started++;
    pthread_mutex_unlock(&lock);
    for (unsigned i = 0; i < started; i++)
        pthread_join(threads[i], nullptr);
    free(threads);
    return started == count;
}

/* The team ends with this thread. */
static void *keep_team(void *unused)
{
    pthread_setname_np(pthread_self(), "allot-parked"); /* before the team inherits its name */
    if (can_start_threads(2 * team_size))
        run_team(do_nothing, nullptr, team_size, 0);
    while (clock_now() < throttled_until)
        usleep(THROTTLE_LINGERS / MICROSECOND / 4);
    has_team = false;
    return unused;
}

static unsigned count_other_runnable_threads(void)
{
    struct pid_list threads = {};
    struct process_stat stat;
    unsigned count = 0;
    process_list_threads(getpid(), &threads);
    for (unsigned i = 0; i < threads.count; i++)
        count +=
            threads.pids[i] != gettid() && thread_read_stat(threads.pids[i], &stat) == 0 && stat.state == 'R';
    free(threads.pids);
    return count;
}

void libgomp_throttle_if_squeezed(const struct openmp *openmp, unsigned threads, unsigned largest)
{
    struct cpuset mask;
    if (!openmp->is_libgomp || cpuset_get_affinity(getpid(), &mask) < 0)
        return;
    unsigned own = cpuset_count(&mask);
    if (threads <= own && largest > own && count_other_runnable_threads() > own)
        threads = own + 1;
    /* With more threads than the node has CPUs, it is throttled already. */
    unsigned cpus = threads > own ? sysconf(_SC_NPROCESSORS_ONLN) : 0;
    if (threads > cpus || !cpus)
        return;
    throttled_until = clock_now() + THROTTLE_LINGERS;
    if (has_team || !(run_team = openmp->run_team))
        return;
    /* A team's first thread is not counted. */
    team_size = cpus - threads + 2;
    pthread_t thread;
    has_team = pthread_create(&thread, nullptr, keep_team, nullptr) == 0;
    if (has_team)
        pthread_detach(thread);
}

void libgomp_in_forked_child(void)
{
    has_team = false;
}

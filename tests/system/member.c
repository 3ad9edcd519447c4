/* A program on liballot that tests drive: one command a line in, one number a line out. */
#include <allot.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static allot_member *member;
static atomic_bool stuck, loop_sticks;
static atomic_int stuck_items;

static long join(unsigned threads)
{
    return allot_join(&(allot_request){sizeof(allot_request), nullptr, threads}, &member);
}

static void compute_for(long nanoseconds)
{
    struct timespec began, now;
    clock_gettime(CLOCK_MONOTONIC, &began);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - began.tv_sec) * 1000000000 + now.tv_nsec - began.tv_nsec < nanoseconds);
}

/* Items sleep, so that a pool of any size asks for loans without loading the machine. The caller's also
 * compute a little, because the demand of a pool that uses no CPU is ignored. */
static void doze(void *unused, size_t begin, size_t end, unsigned worker)
{
    (void)unused, (void)begin, (void)end;
    bool is_stuck = loop_sticks && stuck;
    stuck_items += is_stuck;
    do {
        compute_for(worker == 0 ? 2000000 : 0);
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, nullptr);
    } while (is_stuck && stuck);
}

static void *loop_for_ever(void *pool)
{
    for (;;) {
        /* Only a whole loop sticks. One that is under way may have few items left, or an earlier grant. */
        loop_sticks = stuck;
        allot_for(pool, 256, doze, nullptr);
    }
    return nullptr;
}

static long work(void)
{
    allot_pool *pool;
    pthread_t thread;
    int error = allot_pool_new(member, &pool);
    return error ? error : pthread_create(&thread, nullptr, loop_for_ever, pool);
}

static _Atomic pid_t offspring;

static void *note_id_and_sleep(void *unused)
{
    offspring = (pid_t)syscall(SYS_gettid);
    for (;;)
        pause();
    return unused;
}

static void start_thread_on_worker(void *started, size_t begin, size_t end, unsigned worker)
{
    (void)begin, (void)end;
    pthread_t thread;
    if (worker && !atomic_exchange((atomic_bool *)started, true))
        pthread_create(&thread, nullptr, note_id_and_sleep, nullptr);
    compute_for(100000);
}

/* The id of a thread that one of a pool's workers has started. */
static long start_offspring(void)
{
    allot_pool *pool;
    atomic_bool started = false;
    int error = allot_pool_new(member, &pool);
    while (!error && !offspring)
        allot_for(pool, 256, start_thread_on_worker, &started);
    return error ? error : offspring;
}

/* The count in a child that joins, and leaves as often as it can. */
static long count_in_child(bool execs)
{
    int status;
    pid_t child = fork();
    if (child == 0 && execs)
        _exit(execl("/proc/self/exe", "member", "child", nullptr));
    if (child == 0) {
        unsigned threads = join(0) ? 0 : allot_threads(member);
        allot_leave(member);
        allot_leave(member);
        _exit((int)threads);
    }
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static long leave_child_behind(void)
{
    pid_t child = fork();
    if (child == 0)
        for (;;)
            pause();
    return child;
}

static void *join_and_store(void *result)
{
    *(long *)result = join(0);
    return nullptr;
}

static long join_on_small_stack(void)
{
    long result = -1;
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN > 32768 ? PTHREAD_STACK_MIN : 32768);
    return pthread_create(&thread, &small, join_and_store, &result) || pthread_join(thread, nullptr) ? -1
                                                                                                     : result;
}

/* As a program does that turns into a daemon. Returns the last file's descriptor. */
static long replace_descriptors(void)
{
    int fd = STDERR_FILENO;
    for (int other = fd + 1; other < 64; other++)
        close(other);
    while (fd >= 0 && fd < 63)
        fd = open("log", O_WRONLY | O_CREAT | O_APPEND, 0600);
    return fd;
}

static long join_without_stderr(void)
{
    int input = dup(STDIN_FILENO);
    close(STDIN_FILENO);
    close(STDERR_FILENO);
    long taken = join(0) || fcntl(STDIN_FILENO, F_GETFD) >= 0 || fcntl(STDERR_FILENO, F_GETFD) >= 0;
    dup2(input, STDIN_FILENO);
    return taken;
}

static long say(const char *command, unsigned number)
{
    char device[16];
    snprintf(device, sizeof device, "%u", number);
    allot_request request = {sizeof request, .flags = ALLOT_NO_LOANS};
    if (strcmp(command, "pick") == 0)
        request.device = device;
    else if (strcmp(command, "rank") == 0)
        request.flags |= ALLOT_HAS_RANK;
    else
        request.flags |= ALLOT_PROVISIONAL;
    request.rank = number;
    return member ? allot_update(member, &request) : allot_join(&request, &member);
}

/* The child takes over the commands until it is told to "end". Both answer with its pid. */
static long hand_over_to_child(void)
{
    pid_t child = fork();
    return child == 0 ? getpid() : waitpid(child, nullptr, 0);
}

static long obey(const char *command, unsigned number)
{
    if (strcmp(command, "join") == 0)
        return join(number);
    if (strcmp(command, "load") == 0 || strcmp(command, "pick") == 0 || strcmp(command, "rank") == 0)
        return say(command, number);
    if (strcmp(command, "stuck") == 0)
        return stuck_items;
    if (strcmp(command, "guest") == 0)
        return allot_is_guest(member);
    if (strcmp(command, "child") == 0)
        return hand_over_to_child();
    if (strcmp(command, "end") == 0)
        _exit(0);
    if (strcmp(command, "exit") == 0)
        pthread_exit(nullptr);
    if (strcmp(command, "small") == 0)
        return join_on_small_stack();
    if (strcmp(command, "daemonise") == 0)
        return replace_descriptors();
    if (strcmp(command, "closed") == 0)
        return join_without_stderr();
    if (strcmp(command, "threads") == 0)
        return allot_threads(member);
    if (strcmp(command, "budget") == 0)
        return allot_budget(member);
    if (strcmp(command, "wait") == 0)
        return allot_wait(member, number, 20000);
    if (strcmp(command, "work") == 0)
        return work();
    if (strcmp(command, "fork") == 0 || strcmp(command, "exec") == 0)
        return count_in_child(*command == 'e');
    if (strcmp(command, "offspring") == 0)
        return start_offspring();
    if (strcmp(command, "linger") == 0)
        return leave_child_behind();

    if (strcmp(command, "leave") == 0)
        allot_leave(member);
    else if (strcmp(command, "applied") == 0)
        allot_applied(member, number);
    else if (strcmp(command, "fix") == 0)
        allot_fix(member, number, "told to");
    else if (strcmp(command, "become") == 0)
        return execl("/bin/sh", "sh", "-c", "echo 0; while :; do :; done", nullptr);
    else if (strcmp(command, "stick") == 0)
        stuck = number;
    else
        abort();
    return 0;
}

int main(int argc, [[maybe_unused]] char **argv)
{
    if (argc > 1)
        return join(0) ? 0 : (int)allot_threads(member);
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        char *number = line, *command = strsep(&number, " \n");
        printf("%ld\n", obey(command, number ? strtoul(number, nullptr, 10) : 0));
        fflush(stdout);
    }
    return 0;
}

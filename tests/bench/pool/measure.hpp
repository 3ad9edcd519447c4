// What the pool benchmarks share: a pinned pool, synthetic work, and ratios from interleaved rounds.
#pragma once

#include <algorithm>
#include <allot.h>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <sched.h>
#include <string>
#include <thread>
#include <vector>

inline double now_us()
{
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

inline void sleep_us(double duration)
{
    std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(duration));
}

inline void check(bool ok, const char *what)
{
    if (!ok) {
        std::fprintf(stderr, "failed: %s\n", what);
        std::exit(2);
    }
}

inline unsigned count_cpus() noexcept
{
    cpu_set_t cpus;
    check(sched_getaffinity(0, sizeof cpus, &cpus) == 0, "reading the affinity");
    return CPU_COUNT(&cpus);
}

// On a larger machine, crowding needs the processes to share these few CPUs.
inline void keep_to_cpus(int count)
{
    cpu_set_t cpus;
    check(sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) >= count, "finding enough CPUs");
    for (int cpu = CPU_SETSIZE - 1; CPU_COUNT(&cpus) > count; cpu--)
        CPU_CLR(cpu, &cpus);
    check(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "setting the affinity");
}

// A pool pinned at `threads`, or following its grant for 0.
struct Pool {
    allot_member *member = nullptr;
    allot_pool *pool = nullptr;

    explicit Pool(unsigned threads)
    {
        allot_request request{};
        request.size = sizeof request;
        request.threads = threads;
        check(allot_join(&request, &member) == 0 && allot_pool_new(member, &pool) == 0, "creating a pool");
    }
    Pool(const Pool &) = delete;
    ~Pool()
    {
        allot_pool_free(pool);
        allot_leave(member);
    }
    operator allot_pool *() const
    {
        return pool;
    }
};

// A chain of dependent multiplications, about a nanosecond a step. One copy serves every runtime.
[[gnu::noinline, gnu::aligned(64)]] inline void burn(unsigned steps)
{
    for (unsigned long value = steps; steps > 0; steps--) {
        value = value * 6364136223846793005UL + 1;
        asm volatile("" : "+r"(value));
    }
}

using Samples = std::vector<double>;

inline double median(Samples samples)
{
    std::nth_element(samples.begin(), samples.begin() + samples.size() / 2, samples.end());
    return samples[samples.size() / 2];
}

// The median of a[i] / b[i], which cancels drift between rounds.
inline double paired_ratio(const Samples &a, const Samples &b)
{
    Samples ratios;
    for (size_t i = 0; i < a.size(); i++)
        ratios.push_back(a[i] / b[i]);
    return median(ratios);
}

// Takes one sample from each contender in each round, starting each round one further on.
inline std::vector<Samples> interleave(const std::vector<std::function<double()>> &contenders, int rounds)
{
    std::vector<Samples> samples(contenders.size());
    for (int round = 0; round < rounds; round++)
        for (size_t step = 0; step < contenders.size(); step++) {
            size_t index = (round + step) % contenders.size();
            samples[index].push_back(contenders[index]());
        }
    return samples;
}

// Microseconds for each call of `once`, over about `duration` microseconds and after a warm-up.
template <class Function>
double time_each(Function once, double duration)
{
    long calls = 0;
    for (double end = now_us() + duration / 4; calls == 0 || now_us() < end; calls++)
        once();
    long repeats = std::max(calls * 3, 1L);
    double began = now_us();
    for (long i = 0; i < repeats; i++)
        once();
    return (now_us() - began) / repeats;
}

inline double other_threads_cpu_us()
{
    timespec process, thread;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &thread);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &process);
    return (process.tv_sec - thread.tv_sec) * 1e6 + (process.tv_nsec - thread.tv_nsec) / 1e3;
}

// The error in a difference of two such readings.
constexpr double CLOCK_READING_US = 2;

// The CPU time of the other threads from 1 to 21 ms after a burst of calls.
template <class Function>
double idle_cpu_us(Function once)
{
    time_each(once, 4000);
    sleep_us(900); // and about 60 more of timer slack
    double before = other_threads_cpu_us();
    sleep_us(20000);
    return std::max(other_threads_cpu_us() - before, 0.0);
}

inline int missed_targets;

inline const char *verdict(bool met)
{
    missed_targets += !met;
    return met ? "ok" : "MISSED";
}

// With arguments, a benchmark runs only the sections that they name.
inline bool wanted(int argc, char **argv, const std::string &section)
{
    return argc == 1 || std::find(argv + 1, argv + argc, section) != argv + argc;
}

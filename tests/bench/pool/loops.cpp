// Fork-join loops on a thread for each CPU: allot, its peers with their defaults, and the hardware's limit.
// Sections: hot, gap, both, forms, gangs, crowded, idle.
#include <atomic>
#include <deque>
#include <dlfcn.h>
#include <pthreadpool.h>
#include <tbb/global_control.h>
#include <tbb/parallel_for.h>

#include "contender.hpp"

namespace
{

const unsigned THREADS = count_cpus();
constexpr double SAMPLE_US = 4000, GAP_US = 2000, CROWDED_US = 200000;

// A difference within this, or within the control's own, is noise.
constexpr double NOISE = 0.03;

using Item = void(void *arg, size_t item);
using Loop = std::function<void(size_t n, Item *item, void *arg)>;

struct Work {
    const char *name;
    size_t n;
    unsigned steps;
    enum { EVEN, RAMP, HEAVY_START, MEETING } shape;
};

const Work works[] = {
    {"2 empty items", 2, 0, Work::EVEN},
    {"64 x 10 ns", 64, 10, Work::EVEN},
    {"64 x 200 ns", 64, 200, Work::EVEN},
    {"64 x 200 ns, ramp", 64, 200, Work::RAMP},
    {"1,024 x 100 ns", 1024, 100, Work::EVEN},
    {"1,024 x 100 ns, heavy start", 1024, 100, Work::HEAVY_START},
    {"256 x 4 us", 256, 4000, Work::EVEN},
    {"256 x 4 us, ramp", 256, 4000, Work::RAMP},
    {"100,000 x 100 ns", 100000, 100, Work::EVEN},
    {"1,000 x 10 us, heavy start", 1000, 10000, Work::HEAVY_START},
    {"2 items that meet", 2, 0, Work::MEETING},
};
constexpr int WORKS = std::size(works), SMALL = 2, MEDIUM = 6, MEETING = WORKS - 1;

// Item 0 cannot end until item 1 has run, so both threads must take part.
alignas(128) std::atomic<unsigned long> arrivals;
alignas(128) unsigned long meetings;

void meet(void *, size_t item)
{
    if (item == 1)
        arrivals.fetch_add(1, std::memory_order_relaxed);
    else
        while (arrivals.load(std::memory_order_relaxed) < meetings)
            continue;
}

void compute(void *arg, size_t item)
{
    const Work &work = *static_cast<const Work *>(arg);
    if (work.shape == Work::RAMP)
        burn(2 * work.steps * item / work.n);
    else if (work.shape == Work::HEAVY_START)
        burn(item < work.n / 8 ? work.steps * 7 : work.steps / 7);
    else
        burn(work.steps);
}

void run(const Loop &loop, const Work &work)
{
    meetings += work.shape == Work::MEETING;
    loop(work.n, work.shape == Work::MEETING ? meet : compute, const_cast<Work *>(&work));
}

template <Item *item>
void each(void *arg, size_t begin, size_t end, unsigned)
{
    for (; begin < end; begin++)
        item(arg, begin);
}

allot_range_fn *as_range(Item *item)
{
    return item == meet ? each<meet> : each<compute>;
}

Loop on_allot(unsigned threads = THREADS, allot_split split = ALLOT_ADAPTIVE)
{
    return [pool = new Pool(threads), options = allot_loop{nullptr, 0, 0, split}](
               size_t n, Item *item, void *arg) { allot_for_with(*pool, &options, n, as_range(item), arg); };
}

struct Call {
    size_t n;
    Item *item;
    void *arg;
};

int run_share(int task, int tasks, void *arg)
{
    const Call &call = *static_cast<Call *>(arg);
    as_range(call.item)(call.arg, call.n * task / tasks, call.n * (task + 1) / tasks, 0);
    return 0;
}

// Runs `form` on a Call that stays where it is, as a framework's kernel arguments do.
Loop on_allot_form(void (*form)(allot_pool *, Call *))
{
    return [pool = new Pool(THREADS), form, call = new Call{}](size_t n, Item *item, void *arg) {
        if (call->arg != arg)
            *call = {n, item, arg};
        form(*pool, call);
    };
}

void as_launch(allot_pool *pool, Call *call)
{
    allot_launch(pool, nullptr, 0, run_share, call);
}

void as_gang(allot_pool *pool, Call *call)
{
    allot_gang(pool, nullptr, 0, run_share, call, nullptr);
}

void as_tiles(allot_pool *pool, Call *call)
{
    auto tile = [](void *arg, const allot_tile *area, unsigned) {
        for (size_t row = area->row_begin; row < area->row_end; row++)
            each<compute>(arg, row * 8 + area->column_begin, row * 8 + area->column_end, 0);
    };
    allot_for_tiles(pool, nullptr, call->n / 8, 8, 2, 2, tile, call->arg);
}

void as_reduction(allot_pool *pool, Call *call)
{
    auto fold = [](void *arg, size_t begin, size_t end, void *sum) {
        each<compute>(arg, begin, end, 0);
        *static_cast<double *>(sum) += end - begin;
    };
    auto merge = [](void *, void *sum, const void *part) {
        *static_cast<double *>(sum) += *static_cast<const double *>(part);
    };
    double sum = 0;
    allot_reduce(pool, nullptr, call->n, fold, merge, call->arg, &sum, sizeof sum);
}

void as_detached(allot_pool *pool, Call *call)
{
    static allot_group *group;
    check(group || allot_group_new(pool, &group) == 0, "creating a group");
    allot_for_detached(pool, group, nullptr, call->n, each<compute>, call->arg);
    allot_group_wait(group);
}

void as_profiled(allot_pool *pool, Call *call)
{
    allot_pool_profile(pool, [](void *, const allot_span *) {}, nullptr);
    allot_for(pool, call->n, each<compute>, call->arg);
}

Loop on_openmp(const char *module, const char *schedule)
{
    void *library = dlopen(beside_this_program(module).c_str(), RTLD_NOW);
    check(library, module);
    return reinterpret_cast<void (*)(size_t, Item *, void *)>(dlsym(library, schedule));
}

Loop on_tbb()
{
    static tbb::global_control control(tbb::global_control::max_allowed_parallelism, THREADS);
    return [](size_t n, Item *item, void *arg) {
        tbb::parallel_for(tbb::blocked_range<size_t>(0, n),
                          [=](const auto &range) { as_range(item)(arg, range.begin(), range.end(), 0); });
    };
}

Loop on_pthreadpool()
{
    return [pool = pthreadpool_create(THREADS)](size_t n, Item *item, void *arg) {
        pthreadpool_parallelize_1d(pool, item, arg, n, 0);
    };
}

// The limit: other threads spin on one atomic, do an equal part of the items, and each answer on their own.
Loop on_bare_atomics()
{
    struct alignas(128) Answer : std::atomic<unsigned long> {
    };
    struct Shared {
        alignas(128) std::atomic<unsigned long> started;
        Call call;
        alignas(128) std::vector<Answer> finished = std::vector<Answer>(THREADS - 1);
    } *shared = new Shared{};
    for (int thread = 1; thread < int(THREADS); thread++)
        std::thread([shared, thread] {
            for (unsigned long round = 1;; round++) {
                while (shared->started.load(std::memory_order_acquire) != round)
                    continue;
                run_share(thread, THREADS, &shared->call);
                shared->finished[thread - 1].store(round, std::memory_order_release);
            }
        }).detach();
    return [shared, round = 0UL](size_t n, Item *item, void *arg) mutable {
        Call call = shared->call = {n, item, arg};
        shared->started.store(++round, std::memory_order_release);
        run_share(0, THREADS, &call);
        for (const Answer &answer : shared->finished)
            while (answer.load(std::memory_order_acquire) != round)
                continue;
    };
}

struct Runtime {
    const char *name;
    std::function<Loop()> make;
};

const Runtime allot = {"allot", [] { return on_allot(); }};
const Runtime limit = {"limit", on_bare_atomics};
const std::vector<Runtime> peers = {
    {"gomp", [] { return on_openmp("libgomp-loops.so", "openmp_static"); }},
    {"gomp dyn", [] { return on_openmp("libgomp-loops.so", "openmp_dynamic"); }},
    {"omp", [] { return on_openmp("libomp-loops.so", "openmp_static"); }},
    {"omp dyn", [] { return on_openmp("libomp-loops.so", "openmp_dynamic"); }},
    {"oneTBB", on_tbb},
    {"pthreadp", on_pthreadpool},
};

enum Mode { HOT, AFTER_GAP, CROWDED, IDLE_CPU };

double measure(const Loop &loop, const Work &work, Mode mode)
{
    auto once = [&] { run(loop, work); };
    if (mode == HOT)
        return time_each(once, SAMPLE_US);
    if (mode == CROWDED)
        return rate(once, CROWDED_US);
    if (mode == IDLE_CPU)
        return idle_cpu_us(once);
    Samples times;
    for (int i = 0; i < 3; i++) {
        sleep_us(GAP_US);
        double began = now_us();
        once();
        times.push_back(now_us() - began);
    }
    return median(times);
}

struct Field : std::deque<Contender> {
    void add(const Runtime &runtime)
    {
        emplace_back([&] {
            return [loop = runtime.make()](int request) {
                return measure(loop, works[request % WORKS], Mode(request / WORKS));
            };
        });
        back()(HOT * WORKS + SMALL);
    }

    std::vector<Samples> race(int work, Mode mode, int rounds) const
    {
        std::vector<std::function<double()>> contenders;
        for (const Contender &contender : *this)
            contenders.emplace_back([&] { return contender(mode * WORKS + work); });
        return interleave(contenders, rounds);
    }
};

// The field's order: allot, allot again as the control, the limit, and the peers.
enum { OURS, CONTROL, LIMIT, FIRST_PEER };

void print_heading(const char *title)
{
    std::printf("\n%-30s %9s %9s", title, "allot", "limit");
    for (const Runtime &peer : peers)
        std::printf(" %9s", peer.name);
    std::printf("  control  result\n");
}

void print_row(const char *name, const std::vector<Samples> &samples)
{
    std::printf("%-30s", name);
    for (size_t i = 0; i < samples.size(); i++)
        if (i != CONTROL)
            std::printf(" %9.3f", median(samples[i]));
}

const Samples &best_peer(const std::vector<Samples> &samples, const std::vector<bool> &eligible = {})
{
    size_t best = 0;
    for (size_t i = FIRST_PEER; i < FIRST_PEER + peers.size(); i++)
        if ((eligible.empty() || eligible[i]) && (!best || median(samples[i]) < median(samples[best])))
            best = i;
    check(best, "finding a peer to compare with");
    return samples[best];
}

void print_against(const std::vector<Samples> &samples, const Samples &peer, const char *label)
{
    double control = paired_ratio(samples[CONTROL], samples[OURS]), ratio = paired_ratio(samples[OURS], peer);
    std::printf("  %.2f of %s %s", ratio, label,
                verdict(ratio <= 1 + std::max(NOISE, std::abs(control - 1))));
}

void compare_loops(const Field &field, Mode mode)
{
    print_heading(mode == HOT ? "hot, us a loop" : "after 2 ms idle, us a loop");
    // A peer that spins through the gap has no wake-up to pay for. allot's idle target rules that out, so the
    // ratio to the best peer is shown, and the one to the best peer that sleeps is judged.
    std::vector<bool> sleeps;
    if (mode == AFTER_GAP)
        for (const Samples &cpu : field.race(SMALL, IDLE_CPU, 3))
            sleeps.push_back(median(cpu) < GAP_US / 2);
    for (int work = 0; work < MEETING; work++) {
        auto samples = field.race(work, mode, mode == HOT ? 15 : 7);
        print_row(works[work].name, samples);
        std::printf("  %7.2f", paired_ratio(samples[CONTROL], samples[OURS]));
        if (mode == AFTER_GAP)
            std::printf("  %.2f of best,", paired_ratio(samples[OURS], best_peer(samples)));
        print_against(samples, best_peer(samples, sleeps), mode == HOT ? "best" : "best that sleeps");
        std::printf("\n");
    }
}

void compare_meeting(const Field &field)
{
    print_heading("both threads, us a loop");
    auto samples = field.race(MEETING, HOT, 41);
    print_row(works[MEETING].name, samples);
    Samples ours, theirs;
    for (size_t i = 0; i < samples[OURS].size(); i++) {
        ours.push_back(samples[OURS][i] - samples[LIMIT][i]);
        theirs.push_back(best_peer(samples)[i] - samples[LIMIT][i]);
    }
    double ratio = median(ours) / median(theirs);
    std::printf("  %7.2f  overhead %.2f of best's (target 0.5) %s\n",
                paired_ratio(samples[CONTROL], samples[OURS]), ratio, verdict(ratio <= 0.5));
}

void compare_forms(Field &field)
{
    const Runtime forms[] = {
        {"static", [] { return on_allot(THREADS, ALLOT_STATIC); }},
        {"dynamic", [] { return on_allot(THREADS, ALLOT_DYNAMIC); }},
        {"launch", [] { return on_allot_form(as_launch); }},
        {"gang", [] { return on_allot_form(as_gang); }},
        {"tiles", [] { return on_allot_form(as_tiles); }},
        {"reduce", [] { return on_allot_form(as_reduction); }},
        {"profiled", [] { return on_allot_form(as_profiled); }},
        {"detached", [] { return on_allot_form(as_detached); }},
    };
    size_t first = field.size();
    std::printf("\n%-30s", "forms, of the best peer's loop");
    for (const Runtime &form : forms) {
        field.add(form);
        std::printf(" %9s", form.name);
    }
    for (int work : {1, SMALL, MEDIUM}) {
        auto samples = field.race(work, HOT, 15);
        std::printf("\n%-30s", works[work].name);
        for (size_t i = first; i < samples.size(); i++)
            std::printf(" %9.2f", paired_ratio(samples[i], best_peer(samples)));
    }
    std::printf("\n");
    while (field.size() > first)
        field.pop_back();
}

// Puts both threads of a busy gang on one CPU, frees them, and returns how long they stay together.
double us_until_parted(allot_pool *pool)
{
    constexpr int PAIR = 2;
    static int cpus[PAIR];
    auto gang = [=] {
        auto note_cpu = [](int task, int, void *) { return cpus[task] = sched_getcpu(), 0; };
        allot_gang(pool, nullptr, PAIR, note_cpu, nullptr, nullptr);
    };
    auto confine = [=](cpu_set_t set) {
        auto apply = [](int, int, void *arg) {
            return sched_setaffinity(0, sizeof(cpu_set_t), static_cast<cpu_set_t *>(arg));
        };
        allot_gang(pool, nullptr, PAIR, apply, &set, nullptr);
    };
    cpu_set_t all, one = {};
    sched_getaffinity(0, sizeof all, &all);
    // The kernel is slowest to part them when all CPUs have just been busy.
    time_each(gang, 100000);
    CPU_SET(sched_getcpu(), &one);
    confine(one);
    time_each(gang, 400);
    confine(all);
    double began = now_us();
    do
        gang();
    while (cpus[0] == cpus[1]);
    return now_us() - began;
}

// A gang cannot steal, so it is many times slower while its threads take turns on one CPU.
void check_gang_placement()
{
    constexpr int TRIALS = 60;
    Contender gangs([] { return [pool = new Pool(2)](int) { return us_until_parted(*pool); }; });
    int stuck = 0;
    for (int trial = 0; trial < TRIALS; trial++)
        stuck += gangs(0) > 1000;
    std::printf("\ngangs left on one CPU for over 1 ms: %d of %d (target 5%%) %s\n", stuck, TRIALS,
                verdict(stuck * 20 <= TRIALS));
}

void compare_idle(const Field &field)
{
    print_heading("CPU us from 1 to 21 ms idle");
    auto samples = field.race(SMALL, IDLE_CPU, 5);
    print_row(works[SMALL].name, samples);
    std::printf("           target 0 %s\n", verdict(median(samples[OURS]) < CLOCK_READING_US));
}

void compare_crowded()
{
    static unsigned fair_threads;
    const Runtime fair = {"fair", [] { return on_allot(fair_threads); }};
    const Runtime runtimes[] = {fair, fair, allot, peers[0], peers[2], peers[4], peers[5]};
    std::printf("\n%-30s %9s", "crowded, of an even split", "control");
    for (size_t i = 2; i < std::size(runtimes); i++)
        std::printf(" %9s", runtimes[i].name);
    std::printf("\n");
    for (int processes : {2, 4})
        for (int work : {SMALL, MEDIUM}) {
            fair_threads = std::max(THREADS / processes, 1U);
            std::deque<Field> crowds(std::size(runtimes));
            std::vector<std::function<double()>> contenders;
            for (size_t i = 0; i < crowds.size(); i++) {
                for (int process = 0; process < processes; process++)
                    crowds[i].add(runtimes[i]);
                contenders.emplace_back([&, i] { return ask_together(crowds[i], CROWDED * WORKS + work); });
            }
            auto samples = interleave(contenders, 5);
            std::printf("%d processes, %-17s", processes, works[work].name);
            for (size_t i = 1; i < samples.size(); i++)
                std::printf(" %9.3f", paired_ratio(samples[i], samples[0]));
            std::printf("  target 0.95 %s\n", verdict(paired_ratio(samples[2], samples[0]) >= 0.95));
        }
}

} // namespace

int main(int argc, char **argv)
{
    Field field;
    for (const Runtime &runtime : {allot, allot, limit})
        field.add(runtime);
    for (const Runtime &peer : peers)
        field.add(peer);
    if (wanted(argc, argv, "hot"))
        compare_loops(field, HOT);
    if (wanted(argc, argv, "gap"))
        compare_loops(field, AFTER_GAP);
    if (wanted(argc, argv, "both") && THREADS == 2)
        compare_meeting(field);
    if (wanted(argc, argv, "forms"))
        compare_forms(field);
    if (wanted(argc, argv, "gangs"))
        check_gang_placement();
    if (wanted(argc, argv, "idle"))
        compare_idle(field);
    if (wanted(argc, argv, "crowded"))
        compare_crowded();
    return missed_targets > 0;
}

// Task throughput on a thread for each CPU, from the first submit to the end of the wait.
#define EIGEN_USE_THREADS
#include <atomic>
#include <deque>
#include <tbb/global_control.h>
#include <tbb/task_group.h>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "contender.hpp"

namespace
{

const unsigned THREADS = count_cpus();

// Layers of tasks, each of which waits for two in the layer before. One layer is a flat batch.
struct Shape {
    const char *name;
    size_t width, depth;
    unsigned steps;
};

const Shape shapes[] = {
    {"batch of 100", 100, 1, 0},          {"batch of 100,000", 100000, 1, 0},
    {"graph of 8 x 16", 8, 16, 0},        {"graph of 256 x 256", 256, 256, 0},
    {"batch, 1 us tasks", 4096, 1, 1000}, {"graph, 1 us tasks", 64, 64, 1000},
};

struct Allot {
    Pool pool{THREADS};
    allot_queue *queue;
    allot_group *group;

    Allot()
    {
        check(allot_queue_new(pool, 0, &queue) == 0 && allot_group_new(pool, &group) == 0,
              "creating a queue");
    }
    template <allot_task_fn *fn>
    void submit(void *arg)
    {
        allot_submit(queue, group, nullptr, fn, arg);
    }
    void expect(size_t)
    {
    }
    void note_last_layer()
    {
    }
    void wait()
    {
        allot_group_wait(group);
    }
};

struct Tbb {
    tbb::global_control control{tbb::global_control::max_allowed_parallelism, THREADS};
    tbb::task_group group;

    template <allot_task_fn *fn>
    void submit(void *arg)
    {
        group.run([arg] { fn(arg); });
    }
    void expect(size_t)
    {
    }
    void note_last_layer()
    {
    }
    void wait()
    {
        group.wait();
    }
};

// Eigen has no groups, so the last layer counts down a barrier.
struct EigenPool {
    Eigen::ThreadPool pool{int(THREADS)};
    std::unique_ptr<Eigen::Barrier> barrier;

    template <allot_task_fn *fn>
    void submit(void *arg)
    {
        pool.Schedule([arg] { fn(arg); });
    }
    void expect(size_t tasks)
    {
        barrier = std::make_unique<Eigen::Barrier>(tasks);
    }
    void note_last_layer()
    {
        barrier->Notify();
    }
    void wait()
    {
        barrier->Wait();
    }
};

// What the tasks themselves cost: one thread and a plain stack.
struct NoPool {
    std::vector<std::pair<allot_task_fn *, void *>> stack;

    template <allot_task_fn *fn>
    void submit(void *arg)
    {
        stack.emplace_back(fn, arg);
    }
    void expect(size_t)
    {
    }
    void note_last_layer()
    {
    }
    void wait()
    {
        while (!stack.empty()) {
            auto [fn, arg] = stack.back();
            stack.pop_back();
            fn(arg);
        }
    }
};

template <class Runtime>
class Graph
{
public:
    Graph(Runtime &runner, const Shape &wanted)
        : runtime(runner), shape(wanted), nodes(shape.width * shape.depth)
    {
        for (size_t i = 0; i < nodes.size(); i++) {
            nodes[i].graph = this;
            size_t next_layer = (i / shape.width + 1) * shape.width;
            for (size_t k = 0; k < 2 && next_layer < nodes.size(); k++)
                nodes[i].successors[k] = &nodes[next_layer + (i + k) % shape.width];
        }
    }

    void run()
    {
        runtime.expect(shape.width);
        for (size_t i = 0; i < shape.width; i++)
            runtime.template submit<visit>(&nodes[i]);
        runtime.wait();
    }

private:
    struct Node {
        Graph *graph;
        Node *successors[2];
        std::atomic<unsigned> inputs; // even when both have arrived
    };

    static void visit(void *arg)
    {
        const Node &node = *static_cast<Node *>(arg);
        Runtime &runtime = node.graph->runtime;
        burn(node.graph->shape.steps);
        if (!node.successors[0])
            return runtime.note_last_layer();
        for (Node *successor : node.successors)
            if (successor->inputs.fetch_add(1, std::memory_order_acq_rel) % 2)
                runtime.template submit<visit>(successor);
    }

    Runtime &runtime;
    Shape shape;
    std::vector<Node> nodes;
};

template <class Runtime>
Contender::Answer prepare()
{
    return [runtime = new Runtime](int request) {
        const Shape &shape = shapes[request];
        Graph<Runtime> graph(*runtime, shape);
        return time_each([&] { graph.run(); }, 10000) * 1000 / (shape.width * shape.depth);
    };
}

} // namespace

int main()
{
    const Contender field[] = {Contender(prepare<Allot>), Contender(prepare<Allot>), Contender(prepare<Tbb>),
                               Contender(prepare<EigenPool>), Contender(prepare<NoPool>)};
    std::printf("%-22s %8s %8s %8s %8s  control  throughput, of the better peer's\n", "ns a task", "allot",
                "oneTBB", "Eigen", "no pool");
    for (size_t index = 0; index < std::size(shapes); index++) {
        std::vector<std::function<double()>> contenders;
        for (const Contender &contender : field)
            contenders.emplace_back([&] { return contender(index); });
        auto samples = interleave(contenders, 15);
        double ratio = paired_ratio(samples[median(samples[2]) < median(samples[3]) ? 2 : 3], samples[0]);
        std::printf("%-22s %8.1f %8.1f %8.1f %8.1f  %7.2f  %.2f", shapes[index].name, median(samples[0]),
                    median(samples[2]), median(samples[3]), median(samples[4]),
                    paired_ratio(samples[1], samples[0]), ratio);
        // Tasks that take time measure the processor, so the target is for empty ones.
        if (shapes[index].steps == 0)
            std::printf(" (target 2) %s", verdict(ratio >= 2));
        std::printf("\n");
    }
    return missed_targets > 0;
}

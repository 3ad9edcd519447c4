// Runs Arm Compute Library on an allot pool. The pool's profile times each kernel under its own name.
//
//     arm_compute::Scheduler::set(std::make_shared<allot::ArmComputeScheduler>(pool));
#ifndef ALLOT_ARM_COMPUTE_HPP
#define ALLOT_ARM_COMPUTE_HPP

#include <algorithm>
#include <allot.h>

// Arm Compute 20.08 uses this header without including it.
#include <cstdint>

#include <arm_compute/core/CPP/ICPPKernel.h>
#include <arm_compute/core/Window.h>
#include <arm_compute/runtime/IScheduler.h>
#include <arm_compute/runtime/Scheduler.h>
#include <atomic>
#include <exception>

namespace allot
{

class ArmComputeScheduler final : public arm_compute::IScheduler
{
    using Kernel = arm_compute::ICPPKernel;
    using Tensors = arm_compute::ITensorPack;
    using ThreadInfo = arm_compute::ThreadInfo;
    using Window = arm_compute::Window;

public:
    explicit ArmComputeScheduler(allot_pool *pool, unsigned parts = 0) : pool_(pool)
    {
        set_num_threads(parts);
    }

    // The library cuts its work into `parts`, or for 0 the present grant, and they run on however many
    // threads are granted. Functions size their buffers by it, so set it before configuring any.
    void set_num_threads(unsigned parts) override
    {
        parts_ = parts ? std::min(parts, allot_pool_workers(pool_)) : allot_pool_threads(pool_);
    }

    unsigned num_threads() const override
    {
        return parts_;
    }

    void schedule(Kernel *kernel, const Hints &hints) override
    {
        split(*kernel, hints, kernel->window(), nullptr);
    }

    // The library has one or the other of these two, depending on its release.
    void schedule_op(Kernel *kernel, const Hints &hints, Tensors &tensors)
    {
        split(*kernel, hints, kernel->window(), &tensors);
    }

    void schedule_op(Kernel *kernel, const Hints &hints, const Window &window, Tensors &tensors)
    {
        split(*kernel, hints, window, &tensors);
    }

    void run_tagged_workloads(std::vector<Workload> &workloads, const char *tag) override
    {
        run(tag, workloads.size(), [&](size_t index, const ThreadInfo &info) { workloads[index](info); });
    }

protected:
    void run_workloads(std::vector<Workload> &workloads) override
    {
        run_tagged_workloads(workloads, "workloads");
    }

private:
    void split(Kernel &kernel, const Hints &hints, const Window &whole, Tensors *tensors)
    {
        bool is_2d = hints.split_dimension() == split_dimensions_all;
        size_t first = is_2d ? size_t{Window::DimX} : hints.split_dimension();
        size_t most = kernel.is_parallelisable() ? parts_ : 1;
        size_t across = std::min(most, whole.num_iterations(first));
        size_t down = is_2d && across ? std::min(most / across, whole.num_iterations(Window::DimY)) : 1;
        run(kernel.name(), across * down, [&](size_t index, const ThreadInfo &info) {
            int x = static_cast<int>(index % across), y = static_cast<int>(index / across);
            Window part = whole.split_window(first, x, across);
            if (is_2d)
                part = part.split_window(Window::DimY, y, down);
            if (tensors && !tensors->empty()) {
                kernel.run_op(*tensors, part, info);
            } else if (is_2d) {
                Window locator;
                locator.set(Window::DimX, Window::Dimension(x, static_cast<int>(across)));
                locator.set(Window::DimY, Window::Dimension(y, static_cast<int>(down)));
                kernel.run_nd(part, info, locator);
            } else {
                kernel.run(part, info);
            }
        });
    }

    // Some kernels divide their work by thread id, so the split is static: every id occurs, whatever the
    // grant.
    template <class Body>
    void run(const char *name, size_t count, const Body &body)
    {
        struct Call {
            const Body &body;
            ThreadInfo info;
            std::atomic<bool> failed;
            std::exception_ptr failure;
        } call{body, {}, {false}, nullptr};
        allot_loop options = {name, 1, static_cast<unsigned>(std::min<size_t>(count, parts_)), ALLOT_STATIC};
        call.info.num_threads = static_cast<int>(options.threads);
        call.info.cpu_info = &cpu_info();
        auto run_part = [](void *arg, size_t begin, size_t end, unsigned part) {
            Call &shared = *static_cast<Call *>(arg);
            ThreadInfo info = shared.info;
            info.thread_id = static_cast<int>(part);
            try {
                for (; begin < end; begin++)
                    shared.body(begin, info);
            } catch (...) {
                if (!shared.failed.exchange(true))
                    shared.failure = std::current_exception();
            }
        };
        allot_for_with(pool_, &options, count, run_part, &call);
        if (call.failure)
            std::rethrow_exception(call.failure);
    }

    allot_pool *pool_;
    unsigned parts_ = 1;
};

} // namespace allot

#endif

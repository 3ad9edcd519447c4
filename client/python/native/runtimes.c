#include "client/python/native/runtimes.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/sys/text.h"

enum { OPENBLAS_PTHREADS = 1, OMP_PAUSE_SOFT = 1 };

struct runtime runtimes[MOST_RUNTIMES];
unsigned runtime_count;

static void *mkl_openmp;

static struct runtime *add(enum runtime_kind kind, const char *name, void *handle)
{
    static struct runtime overflow;
    struct runtime *runtime = runtime_count < MOST_RUNTIMES ? &runtimes[runtime_count++] : &overflow;
    *runtime = (struct runtime){.kind = kind, .handle = handle};
    snprintf(runtime->name, sizeof runtime->name, "%.*s", (int)strcspn(name, "/"), name);
    return runtime;
}

void runtimes_add_other(const char *name)
{
    FOREACH_RUNTIME(runtime)
        if (strcmp(runtime->name, name) == 0)
            return;
    add(RUNTIME_OTHER, name, NULL);
}

static const char *if_set(const char *variable)
{
    return text_number(getenv(variable), INT32_MAX) > 0 ? variable : NULL;
}

static void add_resizable(struct runtime *runtime, const char *getter, const char *setter,
                          const char *variable)
{
    runtime->get = dlsym(runtime->handle, getter);
    runtime->set = dlsym(runtime->handle, setter);
    runtime->own_variable = if_set(variable);
    if (!runtime->get || !runtime->set)
        runtime->kind = RUNTIME_OTHER;
}

static void add_torch(const struct library *library)
{
    struct runtime *torch = add(RUNTIME_TORCH, "PyTorch", library->handle);
    /* Only its own setter also drops the oneDNN plans that were made for the old count. */
    add_resizable(torch, "_ZN2at15get_num_threadsEv", "_ZN2at15set_num_threadsEi", "MKL_NUM_THREADS");
    if (library_mentions(library, "omp_get_max_threads"))
        torch->openmp = library_provider(library, "omp_get_max_threads");
    if (!torch->openmp)
        torch->kind = RUNTIME_OTHER;
}

static bool add_openblas(const struct library *library)
{
    static const char *const spellings[][2] = {{"", ""},       {"", "64_"},       {"", "_64"},
                                               {"scipy_", ""}, {"scipy_", "64_"}, {"scipy_", "_64"}};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        const char *prefix = spellings[i][0], *suffix = spellings[i][1];
        char query[64], getter[64], setter[64];
        snprintf(query, sizeof query, "%sopenblas_get_parallel%s", prefix, suffix);
        int (*parallel)(void) = dlsym(library->handle, query);
        if (!parallel || parallel() != OPENBLAS_PTHREADS)
            continue;
        snprintf(getter, sizeof getter, "%sopenblas_get_num_threads%s", prefix, suffix);
        snprintf(setter, sizeof setter, "%sopenblas_set_num_threads%s", prefix, suffix);
        add_resizable(add(RUNTIME_OPENBLAS, "OpenBLAS", library->handle), getter, setter,
                      "OPENBLAS_NUM_THREADS");
        return true;
    }
    return false;
}

static bool add_openmp_user(const struct library *library)
{
    const char *entry = library_mentions(library, "__kmpc_fork_call")      ? "__kmpc_fork_call"
                        : library_mentions(library, "GOMP_parallel")       ? "GOMP_parallel"
                        : library_mentions(library, "GOMP_parallel_start") ? "GOMP_parallel_start"
                                                                           : NULL;
    if (!entry)
        return false;
    bool is_openmp_itself = library_mentions(library, "omp_get_wtick") &&
                            library_mentions(library, "omp_get_ancestor_thread_num");
    /* PyTorch's extensions are written for a count that torch.set_num_threads() may change. */
    if (is_openmp_itself || library_mentions(library, "libc10.so"))
        return false;
    void *openmp = library_provider(library, entry);
    bool sizes_by_count = library_mentions(library, "omp_get_max_threads");
    FOREACH_RUNTIME(known)
        if (known->kind == RUNTIME_OTHER && known->openmp == openmp &&
            known->sizes_by_count >= sizes_by_count)
            return false;
    const char *package = strstr(library->path, "-packages/");
    struct runtime *user = add(RUNTIME_OTHER, package ? strchr(package, '/') + 1 : library->file, NULL);
    user->openmp = openmp;
    user->sizes_by_count = sizes_by_count;
    return false;
}

bool runtimes_identify(const struct library *library)
{
    if (strcmp(library->file, "libtorch_cpu.so") == 0) {
        add_torch(library);
        return true;
    }
    if (text_starts_with(library->file, "libmkl_rt.")) {
        add_resizable(add(RUNTIME_MKL, "MKL", library->handle), "MKL_Get_Max_Threads",
                      "MKL_Set_Num_Threads_Local", "MKL_NUM_THREADS");
        return true;
    }
    if (text_starts_with(library->file, "libmkl_")) {
        if (text_starts_with(library->file, "libmkl_gnu_thread."))
            mkl_openmp = library_provider(library, "GOMP_parallel");
        if (text_starts_with(library->file, "libmkl_tbb_thread."))
            FOREACH_RUNTIME(runtime)
                if (runtime->kind == RUNTIME_MKL)
                    runtime->kind = RUNTIME_OTHER;
        return false;
    }
    if (library_mentions(library, "bli_thread_set_num_threads")) {
        runtimes_add_other("BLIS");
        return false;
    }
    /* Only OpenBLAS itself has this call. Whatever links to it would answer dlsym() too. */
    static const char mark[] = "openblas_get_parallel";
    if (memmem(library->names, library->names_size, mark, sizeof mark - 1) && add_openblas(library))
        return true;
    return add_openmp_user(library);
}

struct runtime *runtimes_torch(void)
{
    FOREACH_RUNTIME(runtime)
        if (runtime->kind == RUNTIME_TORCH)
            return runtime;
    return NULL;
}

const struct runtime *runtimes_binding_torch(void)
{
    const struct runtime *torch = runtimes_torch();
    FOREACH_RUNTIME(runtime)
        if (torch && runtime->sizes_by_count && runtime->openmp == torch->openmp)
            return runtime;
    return NULL;
}

bool runtimes_in_operation(void)
{
    const struct runtime *torch = runtimes_torch();
    int (*level)(void) = torch ? dlsym(torch->openmp, "omp_get_level") : NULL;
    return level && level();
}

bool runtime_is_per_thread(const struct runtime *runtime)
{
    return runtime->kind == RUNTIME_TORCH || runtime->kind == RUNTIME_MKL;
}

static void call_if_present(void *handle, const char *name, unsigned value)
{
    void (*function)(int) = dlsym(handle, name);
    if (function)
        function((int)value);
}

void runtime_resize(struct runtime *runtime, unsigned threads)
{
    /* MKL's dynamic mode would keep it within the cores that it saw at start-up. */
    if (runtime->kind == RUNTIME_MKL)
        call_if_present(runtime->handle, "MKL_Set_Dynamic", false);
    runtime->set((int)threads);
}

void runtime_narrow(struct runtime *runtime, unsigned threads)
{
    /* A thread's first call also overwrites its count with PyTorch's default, so it has to come first. */
    if ((unsigned)runtime->get() == threads)
        return;
    if (runtime->kind == RUNTIME_TORCH) {
        call_if_present(runtime->openmp, "omp_set_num_threads", threads);
        call_if_present(runtime->handle, "MKL_Set_Num_Threads_Local", threads);
        return;
    }
    /* After a fork, OpenBLAS's setter starts the whole pool again, however few threads it is given. */
    int *stored = runtime->kind == RUNTIME_OPENBLAS ? dlsym(runtime->handle, "blas_cpu_number") : NULL;
    if (stored)
        *stored = (int)threads;
    else
        runtime->set((int)threads);
}

struct setting {
    void (*set)(int threads);
    unsigned threads;
};

static void *apply_setting(void *argument)
{
    const struct setting *setting = argument;
    setting->set((int)setting->threads);
    return NULL;
}

void torch_set_default(const struct runtime *torch, unsigned threads)
{
    /* The setter changes the default and its caller's count together, so a throwaway thread calls it. */
    pthread_t thread;
    struct setting setting = {torch->set, threads};
    if (pthread_create(&thread, NULL, apply_setting, &setting) == 0)
        pthread_join(thread, NULL);
}

bool torch_is_deterministic(const struct runtime *torch)
{
    static const char *const flags[] = {"_ZNK2at7Context23deterministicAlgorithmsEv",
                                        "_ZNK2at7Context18deterministicCuDNNEv",
                                        "_ZNK2at7Context19deterministicMkldnnEv"};
    void *(*context)(void) = dlsym(torch->handle, "_ZN2at13globalContextEv");
    for (size_t i = 0; context && i < sizeof flags / sizeof *flags; i++) {
        bool (*is_set)(void *) = dlsym(torch->handle, flags[i]);
        if (is_set && is_set(context()))
            return true;
    }
    return false;
}

/* libgomp looks for devices before it pauses, and with one of these plug-ins that initialises the driver. */
static bool libgomp_can_offload(void)
{
    return dlopen("libgomp-plugin-nvptx.so.1", RTLD_LAZY) || dlopen("libgomp-plugin-gcn.so.1", RTLD_LAZY);
}

static bool end_threads(void *openmp)
{
    bool handles_fork = !openmp || dlsym(openmp, "__kmpc_fork_call");
    if (handles_fork)
        return true;
    int (*pause_all)(int kind) = dlsym(openmp, "omp_pause_resource_all");
    return pause_all && !libgomp_can_offload() && pause_all(OMP_PAUSE_SOFT) == 0;
}

bool runtimes_prepare_fork(void)
{
    const struct runtime *torch = runtimes_torch();
    return end_threads(torch ? torch->openmp : NULL) && end_threads(mkl_openmp);
}

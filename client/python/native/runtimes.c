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

static struct openmp mkl_openmp;

/* Publishing what a scan has found */

static const char *const MKL_VARIABLES[] = {"MKL_NUM_THREADS", nullptr};
static const char *const OPENBLAS_VARIABLES[] = {"OPENBLAS_NUM_THREADS", "OPENBLAS_DEFAULT_NUM_THREADS",
                                                 "GOTO_NUM_THREADS", nullptr};

static struct runtime named(enum runtime_kind kind, const char *name)
{
    struct runtime runtime = {.kind = kind};
    snprintf(runtime.name, sizeof runtime.name, "%.*s", (int)strcspn(name, "/"), name);
    return runtime;
}

static void add(const void *found)
{
    if (runtime_count == MOST_RUNTIMES)
        return;
    struct runtime *runtime = &runtimes[runtime_count++];
    *runtime = *(const struct runtime *)found;
    for (const char *const *name = runtime->variables; name && *name && !runtime->own_variable; name++)
        if (text_number(getenv(*name), INT32_MAX) > 0)
            runtime->own_variable = *name;
}

static void add_by_name(const void *name)
{
    runtimes_add_other(name);
}

void runtimes_add_other(const char *name)
{
    FOREACH_RUNTIME(runtime)
        if (strcmp(runtime->name, name) == 0)
            return;
    struct runtime other = named(RUNTIME_OTHER, name);
    add(&other);
}

static void add_openmp_user(const void *found)
{
    const struct runtime *user = found;
    FOREACH_RUNTIME(known)
        if (known->kind == RUNTIME_OTHER && known->openmp.handle == user->openmp.handle &&
            known->sizes_by_count >= user->sizes_by_count)
            return;
    add(user);
}

static void adopt_mkl_openmp(const void *found)
{
    mkl_openmp = *(const struct openmp *)found;
}

static void give_up_mkl(const void *)
{
    FOREACH_RUNTIME(runtime)
        if (runtime->kind == RUNTIME_MKL)
            runtime->kind = RUNTIME_OTHER;
}

/* Scanning */

static struct openmp find_openmp(const struct library *library, const char *symbol)
{
    void *handle = library_provider(library, symbol);
    if (!handle)
        return (struct openmp){};
    return (struct openmp){handle,
                           !dlsym(handle, "__kmpc_fork_call"),
                           dlsym(handle, "omp_get_level"),
                           dlsym(handle, "omp_set_num_threads"),
                           dlsym(handle, "omp_pause_resource_all"),
                           dlsym(handle, "GOMP_parallel")};
}

static void note_resizable(struct library *library, struct runtime *runtime, const char *getter,
                           const char *setter, const char *const *variables)
{
    runtime->get = dlsym(library->handle, getter);
    runtime->set = dlsym(library->handle, setter);
    runtime->variables = variables;
    if (!runtime->get || !runtime->set)
        runtime->kind = RUNTIME_OTHER;
    library_note(library, add, runtime, sizeof *runtime);
}

static void note_torch(struct library *library)
{
    static const char *const flags[DETERMINISM_FLAGS] = {"_ZNK2at7Context23deterministicAlgorithmsEv",
                                                         "_ZNK2at7Context18deterministicCuDNNEv",
                                                         "_ZNK2at7Context19deterministicMkldnnEv"};
    struct runtime torch = named(RUNTIME_TORCH, "PyTorch");
    if (library_mentions(library, "omp_get_max_threads"))
        torch.openmp = find_openmp(library, "omp_get_max_threads");
    if (!torch.openmp.handle)
        torch.kind = RUNTIME_OTHER;
    torch.set_mkl_local = dlsym(library->handle, "MKL_Set_Num_Threads_Local");
    torch.torch_context = dlsym(library->handle, "_ZN2at13globalContextEv");
    for (size_t i = 0; i < DETERMINISM_FLAGS; i++)
        torch.torch_flags[i] = dlsym(library->handle, flags[i]);
    /* Only its own setter also drops the oneDNN plans that were made for the old count. */
    note_resizable(library, &torch, "_ZN2at15get_num_threadsEv", "_ZN2at15set_num_threadsEi", MKL_VARIABLES);
}

static bool note_openblas(struct library *library)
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
        struct runtime openblas = named(RUNTIME_OPENBLAS, "OpenBLAS");
        openblas.openblas_count = dlsym(library->handle, "blas_cpu_number");
        openblas.openblas_variables = library->bss;
        note_resizable(library, &openblas, getter, setter, OPENBLAS_VARIABLES);
        return true;
    }
    return false;
}

static void note_openmp_user(struct library *library)
{
    const char *entry = library_mentions(library, "__kmpc_fork_call")      ? "__kmpc_fork_call"
                        : library_mentions(library, "GOMP_parallel")       ? "GOMP_parallel"
                        : library_mentions(library, "GOMP_parallel_start") ? "GOMP_parallel_start"
                                                                           : nullptr;
    if (!entry)
        return;
    bool is_openmp_itself = library_mentions(library, "omp_get_wtick") &&
                            library_mentions(library, "omp_get_ancestor_thread_num");
    /* PyTorch's extensions are written for a count that torch.set_num_threads() may change. */
    if (is_openmp_itself || library_mentions(library, "libc10.so"))
        return;
    const char *package = strstr(library->path, "-packages/");
    struct runtime user = named(RUNTIME_OTHER, package ? strchr(package, '/') + 1 : library->file);
    user.openmp = find_openmp(library, entry);
    user.sizes_by_count = library_mentions(library, "omp_get_max_threads");
    library_note(library, add_openmp_user, &user, sizeof user);
}

bool runtimes_identify(struct library *library)
{
    if (strcmp(library->file, "libtorch_cpu.so") == 0) {
        note_torch(library);
        return true;
    }
    if (text_starts_with(library->file, "libmkl_rt.")) {
        struct runtime mkl = named(RUNTIME_MKL, "MKL");
        mkl.set_mkl_dynamic = dlsym(library->handle, "MKL_Set_Dynamic");
        note_resizable(library, &mkl, "MKL_Get_Max_Threads", "MKL_Set_Num_Threads_Local", MKL_VARIABLES);
        return true;
    }
    if (text_starts_with(library->file, "libmkl_")) {
        if (text_starts_with(library->file, "libmkl_gnu_thread.")) {
            struct openmp openmp = find_openmp(library, "GOMP_parallel");
            library_note(library, adopt_mkl_openmp, &openmp, sizeof openmp);
        }
        if (text_starts_with(library->file, "libmkl_tbb_thread."))
            library_note(library, give_up_mkl, "", 1);
        return false;
    }
    if (library_mentions(library, "bli_thread_set_num_threads")) {
        library_note(library, add_by_name, "BLIS", sizeof "BLIS");
        return false;
    }
    /* Only OpenBLAS itself has this call. Whatever links to it would answer dlsym() too. */
    static const char mark[] = "openblas_get_parallel";
    if (memmem(library->names, library->names_size, mark, sizeof mark - 1) && note_openblas(library))
        return true;
    note_openmp_user(library);
    return false;
}

bool runtimes_probe_offloading(void)
{
    return dlopen("libgomp-plugin-nvptx.so.1", RTLD_LAZY) || dlopen("libgomp-plugin-gcn.so.1", RTLD_LAZY);
}

/* Using the runtimes */

struct runtime *runtimes_torch(void)
{
    FOREACH_RUNTIME(runtime)
        if (runtime->kind == RUNTIME_TORCH)
            return runtime;
    return nullptr;
}

const struct runtime *runtimes_binding_torch(void)
{
    const struct runtime *torch = runtimes_torch();
    FOREACH_RUNTIME(runtime)
        if (torch && runtime->sizes_by_count && runtime->openmp.handle == torch->openmp.handle)
            return runtime;
    return nullptr;
}

bool runtimes_in_operation(void)
{
    const struct runtime *torch = runtimes_torch();
    return torch && torch->openmp.level && torch->openmp.level();
}

bool runtime_is_per_thread(const struct runtime *runtime)
{
    return runtime->kind == RUNTIME_TORCH || runtime->kind == RUNTIME_MKL;
}

static void call_if_present(void (*function)(int), unsigned value)
{
    if (function)
        function((int)value);
}

void runtime_resize(struct runtime *runtime, unsigned threads)
{
    /* MKL's dynamic mode would keep it within the cores that it saw at start-up. */
    call_if_present(runtime->set_mkl_dynamic, false);
    if (runtime->openblas_count && threads <= runtime->largest)
        runtime_narrow(runtime, threads);
    else
        runtime->set((int)threads);
}

void runtime_narrow(struct runtime *runtime, unsigned threads)
{
    /* A thread's first call also overwrites its count with PyTorch's default, so it has to come first. */
    if ((unsigned)runtime->get() == threads)
        return;
    if (runtime->kind == RUNTIME_TORCH) {
        call_if_present(runtime->openmp.set, threads);
        call_if_present(runtime->set_mkl_local, threads);
        return;
    }
    /* After a fork, OpenBLAS's setter starts the whole pool again, however few threads it is given. */
    if (runtime->openblas_count)
        *runtime->openblas_count = (int)threads;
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
    return nullptr;
}

void torch_set_default(const struct runtime *torch, unsigned threads)
{
    /* The setter changes the default and its caller's count together, so a throwaway thread calls it. */
    pthread_t thread;
    struct setting setting = {torch->set, threads};
    if (pthread_create(&thread, nullptr, apply_setting, &setting) == 0)
        pthread_join(thread, nullptr);
}

bool torch_is_deterministic(const struct runtime *torch)
{
    for (size_t i = 0; torch->torch_context && i < DETERMINISM_FLAGS; i++)
        if (torch->torch_flags[i] && torch->torch_flags[i](torch->torch_context()))
            return true;
    return false;
}

/* runtime_narrow() needs the variable that holds OpenBLAS's count, and newer builds do not export it. It is
 * the one whose change the getter shows. No other thread can see the others change for a moment. */
static int *find_openblas_count(const struct runtime *openblas)
{
    int count = openblas->get();
    struct words variables = openblas->openblas_variables;
    for (volatile int *each = variables.first; each < variables.first + variables.count; each++) {
        if (*each != count)
            continue;
        *each = count + 1;
        bool found = openblas->get() == count + 1;
        *each = count;
        if (found)
            return (int *)each;
    }
    return nullptr;
}

void runtimes_in_forked_child(void)
{
    FOREACH_RUNTIME(runtime)
        if (runtime->kind == RUNTIME_OPENBLAS && !runtime->openblas_count)
            runtime->openblas_count = find_openblas_count(runtime);
}

bool runtimes_use_libgomp(void)
{
    const struct runtime *torch = runtimes_torch();
    return (torch && torch->openmp.is_libgomp) || mkl_openmp.is_libgomp;
}

static bool end_threads(const struct openmp *openmp, bool can_offload)
{
    return !openmp->is_libgomp ||
           (openmp->pause_all && !can_offload && openmp->pause_all(OMP_PAUSE_SOFT) == 0);
}

bool runtimes_prepare_fork(bool libgomp_can_offload)
{
    const struct runtime *torch = runtimes_torch();
    return (!torch || end_threads(&torch->openmp, libgomp_can_offload)) &&
           end_threads(&mkl_openmp, libgomp_can_offload);
}

/* The threading runtimes in this process: which are safe to resize, and how.
 *
 * Wheels rename their private copies and conda links one name to another, so symbols identify a runtime. */
#pragma once

#include "client/python/native/libraries.h"

enum runtime_kind {
    RUNTIME_TORCH,    /* its OpenMP, MKL and oneDNN */
    RUNTIME_MKL,      /* under NumPy or SciPy */
    RUNTIME_OPENBLAS, /* the pthreads build */
    RUNTIME_OTHER,    /* it cannot be resized, and keeps the count that it was loaded with */
};

/* What OMP_NUM_THREADS said when a runtime was loaded. Each is 0 if there was none. */
struct limits {
    unsigned users;     /* the user's own count */
    unsigned launchers; /* a default that a launcher or framework had set */
};

/* An OpenMP library, and its calls. Any of them may be null. */
struct openmp {
    void *handle;
    bool is_libgomp;
    int (*level)(void);
    void (*set)(int threads);
    int (*pause_all)(int kind);
    void (*run_team)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
};

enum { DETERMINISM_FLAGS = 3 };

struct runtime {
    enum runtime_kind kind;
    char name[47];
    bool sizes_by_count; /* it opens OpenMP regions and asks for the count, so it may size buffers by it */
    struct limits limits;
    unsigned count;   /* when it was last looked at */
    unsigned largest; /* the most threads that it has been seen to have */

    const char *const *variables; /* those that it prefers to OMP_NUM_THREADS, up to a null */
    const char *own_variable;     /* the one with which the user has given it a count, or null */
    struct openmp openmp;
    int (*get)(void);
    void (*set)(int threads);

    /* These are null where the runtime has none. */
    void (*set_mkl_local)(int threads), (*set_mkl_dynamic)(int on);
    int *openblas_count;
    struct words openblas_variables;
    void *(*torch_context)(void);
    bool (*torch_flags[DETERMINISM_FLAGS])(void *context);
};

enum { MOST_RUNTIMES = 24 };
extern struct runtime runtimes[MOST_RUNTIMES];
extern unsigned runtime_count;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `each` is declared here */
#define FOREACH_RUNTIME(each) for (struct runtime *each = runtimes; each < runtimes + runtime_count; each++)

/* Part of a scan. Notes the library's runtime, if it has one, and returns whether its handle must stay open.
 */
bool runtimes_identify(struct library *library);
void runtimes_add_other(const char *name);
struct runtime *runtimes_torch(void);

/* A library that runs on PyTorch's OpenMP and must not see its count change, or null. */
const struct runtime *runtimes_binding_torch(void);

/* Whether the calling thread is inside a parallel region, from which native code has called Python. */
bool runtimes_in_operation(void);

/* Whether each thread has a count of its own, which only that thread can change. */
bool runtime_is_per_thread(const struct runtime *runtime);
void runtime_resize(struct runtime *runtime, unsigned threads);

/* Changes the calling thread's count and nothing else: it starts no thread and leaves PyTorch's default and
 * caches alone. The count must not exceed one that the runtime has had. */
void runtime_narrow(struct runtime *runtime, unsigned threads);

/* Sets the count that threads started later will keep for PyTorch. */
void torch_set_default(const struct runtime *torch, unsigned threads);
bool torch_is_deterministic(const struct runtime *torch);

/* libgomp's threads do not survive a fork, and a child's first team would wait for them for ever. This ends
 * the calling thread's, which libgomp starts again when it needs them. False if it cannot. */
bool runtimes_prepare_fork(bool libgomp_can_offload);

/* Call it while the child has only one thread. */
void runtimes_in_forked_child(void);

bool runtimes_use_libgomp(void);

/* libgomp looks for devices before it pauses, which initialises the driver if it can offload. This enters the
 * loader, as a scan does. */
bool runtimes_probe_offloading(void);

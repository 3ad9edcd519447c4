/* Built once for libgomp and once for LLVM's libomp, and loaded by the loops benchmark. */
#include <stddef.h>

typedef void item_fn(void *arg, size_t item);

void openmp_static(size_t n, item_fn *fn, void *arg)
{
#pragma omp parallel for schedule(static)
    for (size_t item = 0; item < n; item++)
        fn(arg, item);
}

void openmp_dynamic(size_t n, item_fn *fn, void *arg)
{
#pragma omp parallel for schedule(dynamic)
    for (size_t item = 0; item < n; item++)
        fn(arg, item);
}

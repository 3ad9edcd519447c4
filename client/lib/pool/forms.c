/* The public forms of loop, each a thin layer over loop_run(). */
#include <errno.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/pool/float_mode.h"
#include "client/lib/pool/gang.h"
#include "client/lib/pool/handles.h"
#include "client/lib/pool/loop.h"

enum {
    MAX_BLOCKS = 1024,
    PARTIAL_ALIGNMENT = 64,
    STACK_PARTIAL_BYTES = 16 * MAX_BLOCKS,
};

static const allot_loop default_options;

/* The end of a piece that starts at `begin`, safe up to SIZE_MAX. */
static size_t piece_end(size_t begin, size_t size, size_t n)
{
    return n - begin > size ? begin + size : n;
}

struct split {
    allot_range_fn *fn;
    void *arg;
    size_t n, grain;
    size_t grains_per_part, longer_parts;
};

static void run_parts(void *arg, size_t first, size_t last, [[maybe_unused]] unsigned worker)
{
    const struct split *split = arg;
    for (size_t part = first; part < last; part++) {
        size_t begin = (part * split->grains_per_part + MIN(part, split->longer_parts)) * split->grain;
        size_t grains = split->grains_per_part + (part < split->longer_parts);
        size_t last_grain = begin + (grains - 1) * split->grain;
        split->fn(split->arg, begin, piece_end(last_grain, split->grain, split->n), part);
    }
}

static void run_grains(void *arg, size_t begin, size_t end, unsigned worker)
{
    const struct split *split = arg;
    for (size_t next; begin < end; begin = next) {
        next = piece_end(begin, split->grain, end);
        split->fn(split->arg, begin, next, worker);
    }
}

void allot_for_with(allot_pool *pool, const allot_loop *options, size_t n, allot_range_fn *fn, void *arg)
{
    if (n == 0)
        return;
    if (!options)
        options = &default_options;
    uint64_t began = span_begin(pool);
    struct loop loop = {fn, arg, n, MAX(options->grain, 1), pool ? pool_limit(pool) : 1};
    if (options->threads)
        loop.threads = MIN(loop.threads, options->threads);
    struct split split;
    if (options->split == ALLOT_STATIC) {
        size_t grains = pieces(n, loop.grain), bound = allot_pool_workers(pool);
        size_t parts = options->threads ? MIN(options->threads, bound) : allot_pool_threads(pool);
        parts = MIN(parts, grains);
        split = (struct split){fn, arg, n, loop.grain, grains / parts, grains % parts};
        loop = (struct loop){run_parts, &split, parts, 1, loop.threads, .one_by_one = true};
        if (!options->threads)
            pool_note_width(pool, grains);
    } else if (options->split == ALLOT_DYNAMIC) {
        split = (struct split){fn, arg, n, loop.grain};
        loop = (struct loop){run_grains, &split, n, loop.grain, loop.threads, .one_by_one = true};
    }
    if (pool) {
        loop_run(&loop);
    } else {
        this_thread.loops++;
        loop.fn(loop.arg, 0, loop.n, 0);
        this_thread.loops--;
    }
    span_end(pool, began, options->name ? options->name : "loop", n);
}

void allot_for(allot_pool *pool, size_t n, allot_range_fn *fn, void *arg)
{
    allot_for_with(pool, nullptr, n, fn, arg);
}

bool allot_in_loop(void)
{
    return this_thread.loops > 0;
}

struct grid {
    allot_tile_fn *fn;
    void *arg;
    size_t rows, columns, tile_rows, tile_columns, across;
};

static void run_tiles(void *arg, size_t begin, size_t end, unsigned worker)
{
    const struct grid *grid = arg;
    size_t row = begin / grid->across * grid->tile_rows, column = begin % grid->across * grid->tile_columns;
    for (size_t left = end - begin; left > 0; left--) {
        allot_tile tile = {row, piece_end(row, grid->tile_rows, grid->rows), column,
                           piece_end(column, grid->tile_columns, grid->columns)};
        grid->fn(grid->arg, &tile, worker);
        column = tile.column_end;
        if (column == grid->columns) {
            column = 0;
            row = tile.row_end;
        }
    }
}

int allot_for_tiles(allot_pool *pool, const allot_loop *options, size_t rows, size_t columns,
                    size_t tile_rows, size_t tile_columns, allot_tile_fn *fn, void *arg)
{
    if (tile_rows == 0 || tile_columns == 0)
        return -EINVAL;
    struct grid grid = {fn, arg, rows, columns, tile_rows, tile_columns, pieces(columns, tile_columns)};
    size_t tiles;
    if (ckd_mul(&tiles, pieces(rows, tile_rows), grid.across))
        return -EOVERFLOW;
    allot_for_with(pool, options, tiles, run_tiles, &grid);
    return 0;
}

struct reduction {
    allot_fold_fn *fold;
    void *arg;
    size_t n, block, size;
    const void *identity;
    char *partials;
};

static void fold_blocks(void *arg, size_t first, size_t last, [[maybe_unused]] unsigned worker)
{
    const struct reduction *reduction = arg;
    for (size_t index = first; index < last; index++) {
        void *partial =
            memcpy(reduction->partials + index * reduction->size, reduction->identity, reduction->size);
        size_t begin = index * reduction->block;
        reduction->fold(reduction->arg, begin, piece_end(begin, reduction->block, reduction->n), partial);
    }
}

/* Without a grain, about the square root of n. */
static size_t block_size(size_t n, size_t grain)
{
    if (grain == 0)
        grain = (size_t)1 << (64 - __builtin_clzll(n)) / 2;
    return grain * pieces(pieces(n, grain), MAX_BLOCKS);
}

int allot_reduce(allot_pool *pool, const allot_loop *options, size_t n, allot_fold_fn *fold,
                 allot_merge_fn *merge, void *arg, void *result, size_t size)
{
    if (size == 0)
        return -EINVAL;
    if (n == 0)
        return 0;
    allot_loop by_block = options ? *options : default_options;
    size_t block = block_size(n, by_block.grain), blocks = pieces(n, block), bytes;
    by_block.grain = 1;

    alignas(PARTIAL_ALIGNMENT) char on_stack[STACK_PARTIAL_BYTES];
    void *on_heap = nullptr;
    if (ckd_mul(&bytes, blocks, size) ||
        (bytes > sizeof on_stack && posix_memalign(&on_heap, PARTIAL_ALIGNMENT, bytes) != 0))
        return -ENOMEM;
    struct reduction reduction = {fold, arg, n, block, size, result, on_heap ? on_heap : on_stack};
    allot_for_with(pool, &by_block, blocks, fold_blocks, &reduction);
    for (size_t index = 0; index < blocks; index++)
        merge(arg, result, reduction.partials + index * size);
    free(on_heap);
    return 0;
}

struct launch {
    allot_launch_fn *fn;
    void *arg;
    int tasks;
    _Atomic int result;
};

static void run_launch_tasks(void *arg, size_t begin, size_t end, [[maybe_unused]] unsigned worker)
{
    struct launch *launch = arg;
    for (size_t task = begin; task < end; task++)
        keep_first_failure(&launch->result, launch->fn((int)task, launch->tasks, launch->arg));
}

int allot_launch(allot_pool *pool, const char *name, int tasks, allot_launch_fn *fn, void *arg)
{
    if (tasks < 0)
        return -EINVAL;
    struct launch launch = {fn, arg, tasks ? tasks : (int)allot_pool_threads(pool)};
    if (tasks == 0)
        pool_note_width(pool, SIZE_MAX);
    allot_for_with(pool, &(allot_loop){.name = name ? name : "launch"}, launch.tasks, run_launch_tasks,
                   &launch);
    return launch.result;
}

struct detached_loop {
    allot_pool *pool;
    allot_loop options;
    size_t n;
    allot_range_fn *fn;
    void *arg;
    uint32_t float_mode;
};

static void run_detached(void *arg)
{
    struct detached_loop loop = *(struct detached_loop *)arg;
    free(arg);
    uint32_t own_mode = float_mode_swap(loop.float_mode);
    allot_for_with(loop.pool, &loop.options, loop.n, loop.fn, loop.arg);
    float_mode_swap(own_mode);
}

int allot_for_detached(allot_pool *pool, allot_group *group, const allot_loop *options, size_t n,
                       allot_range_fn *fn, void *arg)
{
    if (!pool || !group || !fn)
        return -EINVAL;
    if (n == 0)
        return 0;
    struct detached_loop *loop = malloc(sizeof *loop);
    if (!loop)
        return -ENOMEM;
    *loop = (struct detached_loop){pool, options ? *options : default_options, n, fn, arg, float_mode_get()};
    int error = allot_submit(pool->detached_loops, group, "detached", run_detached, loop);
    if (error)
        free(loop);
    return error;
}

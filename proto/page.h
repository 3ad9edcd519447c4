/* The two channels between the daemon and a member, once it has joined.
 *
 * The grant page is the start of a runtime file that only the daemon writes and that clients map read-only.
 * Reports travel back through a FIFO beside it. Both outlive the daemon, so neither side reconnects after a
 * restart.
 *
 * A grant is published by filling the placement that is not in use, then storing `word`. Readers therefore
 * never wait for the writer, and a daemon that dies in mid-write leaves the previous grant whole. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/sys/clock.h"
#include "common/sys/cpuset.h"

enum {
    PAGE_VERSION = 1,
    PAGE_BYTES = 4096,
    MAX_THREADS = 4096,
    REASON_SIZE = 56,
};

constexpr uint32_t PAGE_MAGIC = 0x746c6c61;

enum page_flag {
    PAGE_BINDS = 1,     /* apply the placement */
    PAGE_LENDS = 2,     /* demand reports are acted on */
    PAGE_COUNTED = 4,   /* the process is a member now, not a launcher whose ranks are */
    PAGE_ENDED = 8,     /* it has left the ledger */
    PAGE_REPLACED = 16, /* the daemon no longer uses this page or its FIFO: join again */
};

struct placement {
    struct cpuset base;   /* the home, widened to the thread count: what remains when the lease runs out */
    struct cpuset steady; /* base, plus cores whose owners are absent or have been idle for a while */
    struct cpuset cpus;   /* steady, plus cores lent for the moment */
};

struct grant_page {
    uint32_t magic;
    uint32_t version;
    _Atomic uint64_t word;       /* threads << 48 | guaranteed << 32 | generation */
    _Atomic uint64_t lease_ends; /* a page_time(); loans are void from then on */
    _Atomic uint32_t flags;
    _Atomic uint32_t job_moves;    /* in a job's first process: counts changes to its members' steady sets */
    _Atomic uint32_t job_arrivals; /* changes when another process enters its job */
    /* A busy pool polls the fields above, so no placement shares their pair of cache lines. */
    uint8_t gap[92];
    struct placement placements[2]; /* indexed by the generation's parity */
};

enum report_kind {
    REPORT_DEMAND = 1, /* a pool: `demand` and `applied` */
    REPORT_APPLIED,    /* a runtime resized by hand: `applied`; its demand is measured */
    REPORT_FIXED,      /* `applied` threads for good, because of `reason` */
    REPORT_LEAVE,
    REPORT_LOADING, /* `loading` */
};

/* A pool repeats a standing demand this often, so that one which is stopped or has called exec loses it. */
constexpr uint64_t DEMAND_RENEWAL = 400 * MILLISECOND;

/* What allot_loading() says. */
struct loading {
    uint32_t waited_ms; /* a total, so that a lost report loses nothing */
    uint32_t workers, tuned;
};

/* Smaller than PIPE_BUF, so it is written whole or not at all. */
struct report {
    uint16_t kind;
    uint16_t demand;
    uint32_t applied;
    union {
        char reason[REASON_SIZE];
        struct loading loading;
    };
};

static inline uint64_t page_word(const struct grant_page *page)
{
    /* Acquire: pairs with the release in page_publish(), which makes the placement visible. */
    return atomic_load_explicit(&page->word, memory_order_acquire);
}

static inline unsigned word_threads(uint64_t word)
{
    return word >> 48;
}

static inline unsigned word_guaranteed(uint64_t word)
{
    return word >> 32 & 0xffff;
}

static inline bool page_has(const struct grant_page *page, enum page_flag flag)
{
    return atomic_load_explicit(&page->flags, memory_order_relaxed) & flag;
}

/* How far this process's time namespace is ahead. page_map() reads it, and so must a page's writer. */
[[gnu::visibility("hidden")]] extern _Atomic uint64_t page_clock_offset;
void page_read_clock_offset(void);

/* A monotonic time as the first time namespace has it, which is the clock that all processes can agree on. */
static inline uint64_t page_time(uint64_t own_time)
{
    return own_time - atomic_load_explicit(&page_clock_offset, memory_order_relaxed);
}

static inline bool page_leased(const struct grant_page *page)
{
    return page_time(clock_coarse()) < atomic_load_explicit(&page->lease_ends, memory_order_relaxed);
}

/* One load, and a look at the coarse clock only while there is a loan. */
static inline unsigned page_threads(const struct grant_page *page)
{
    uint64_t word = page_word(page);
    if (word_threads(word) > word_guaranteed(word) && !page_leased(page))
        return word_guaranteed(word);
    return word_threads(word);
}

/* Maps a page that the daemon passed. null if it cannot be mapped or is of another version. */
const struct grant_page *page_map(int fd);
void page_unmap(const struct grant_page *page);

/* Touching a page whose file has been cut short raises SIGBUS. After this call, blank memory takes such a
 * page's place, which reads as a lease that has run out. It is for allot's own processes: a library must
 * leave signals alone.
 */
void page_survive_faults(void);
bool page_has_faulted(void); /* since the last call */

/* Copies the current placement; once the lease has run out, all three sets are the base. False if the daemon
 * kept changing it meanwhile, in which case the word has changed and the caller will be back. */
bool page_read_placement(const struct grant_page *page, struct placement *placement);

/* Sleep until the word, or job_moves, differs from `seen`, or for `timeout` nanoseconds. They may return
 * early, and a change of the placement alone wakes nobody. */
void page_wait(const struct grant_page *page, uint64_t seen, uint64_t timeout);
void page_wait_for_moves(const struct grant_page *page, uint32_t seen, uint64_t timeout);

/* For the page's one writer. A null placement is empty. */
const struct placement *page_placement(const struct grant_page *page);
void page_publish(struct grant_page *page, unsigned threads, unsigned guaranteed,
                  const struct placement *placement);
void page_announce_move(struct grant_page *page);

/* Makes every page_wait() on it return. */
void page_wake(const struct grant_page *page);

#include "proto/page.h"

#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"

static_assert(sizeof(struct grant_page) <= PAGE_BYTES, "a grant fits its page");
static_assert(offsetof(struct grant_page, placements) == 128, "the gap fills two cache lines");
static_assert(sizeof(struct report) <= PIPE_BUF, "a report is written atomically");

_Atomic uint64_t page_clock_offset;

void page_read_clock_offset(void)
{
    char text[128], *rest = text + strlen("monotonic");
    if (file_read(text, sizeof text, "/proc/self/timens_offsets") <= 0 ||
        !text_starts_with(text, "monotonic"))
        return;
    uint64_t seconds = (uint64_t)strtoll(rest, &rest, 10);
    page_clock_offset = seconds * SECOND + strtoull(rest, nullptr, 10);
}

const struct grant_page *page_map(int fd)
{
    struct stat status;
    page_read_clock_offset();
    if (fstat(fd, &status) < 0 || status.st_size < PAGE_BYTES)
        return nullptr;
    const struct grant_page *page = mmap(nullptr, PAGE_BYTES, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (page == MAP_FAILED)
        return nullptr;
    if (page->magic == PAGE_MAGIC && page->version == PAGE_VERSION)
        return page;
    page_unmap(page);
    return nullptr;
}

void page_unmap(const struct grant_page *page)
{
    if (page)
        munmap((void *)page, PAGE_BYTES);
}

static volatile sig_atomic_t faulted;

static void on_fault(int number, siginfo_t *info, void *)
{
    void *page = (char *)info->si_addr - (uintptr_t)info->si_addr % (uintptr_t)getpagesize();
    faulted = true;
    if (info->si_code != BUS_ADRERR || mmap(page, PAGE_BYTES, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
        signal(number, SIG_DFL); /* any other fault comes back at once, and ends the process */
}

void page_survive_faults(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, nullptr);
}

bool page_has_faulted(void)
{
    bool has = faulted;
    faulted = false;
    return has;
}

bool page_read_placement(const struct grant_page *page, struct placement *placement)
{
    for (int attempt = 0; attempt < 8; attempt++) {
        uint64_t word = page_word(page);
        *placement = page->placements[word & 1];
        /* Keeps the copy ahead of the second look; pairs with the fence in page_publish(). */
        atomic_thread_fence(memory_order_acquire);
        if (page_word(page) != word)
            continue;
        if (!page_leased(page))
            placement->cpus = placement->steady = placement->base;
        return true;
    }
    return false;
}

/* A futex is 32 bits wide: the half of the word that holds the generation. */
static const uint32_t *generation_of(const struct grant_page *page)
{
    return (const uint32_t *)&page->word + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__);
}

static void futex_wait(const void *address, uint32_t seen, uint64_t timeout)
{
    struct timespec relative = clock_timespec(timeout);
    syscall(SYS_futex, address, FUTEX_WAIT, seen, &relative, nullptr, 0);
}

static void futex_wake(const void *address)
{
    syscall(SYS_futex, address, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void page_wait(const struct grant_page *page, uint64_t seen, uint64_t timeout)
{
    futex_wait(generation_of(page), (uint32_t)seen, timeout);
}

void page_wait_for_moves(const struct grant_page *page, uint32_t seen, uint64_t timeout)
{
    futex_wait((const void *)&page->job_moves, seen, timeout);
}

void page_wake(const struct grant_page *page)
{
    futex_wake(generation_of(page));
}

const struct placement *page_placement(const struct grant_page *page)
{
    return &page->placements[page_word(page) & 1];
}

void page_publish(struct grant_page *page, unsigned threads, unsigned guaranteed,
                  const struct placement *placement)
{
    uint64_t before = page_word(page);
    uint32_t generation = (uint32_t)before + 1;
    /* A reader that is still copying this slot must see that the word moved on before the slot did. */
    atomic_thread_fence(memory_order_release);
    if (placement)
        page->placements[generation & 1] = *placement;
    uint64_t word = (uint64_t)threads << 48 | (uint64_t)guaranteed << 32 | generation;
    atomic_store_explicit(&page->word, word, memory_order_release);
    /* One idle core moves every member's placement, and a system call for each would be most of the cost. */
    if (word >> 32 != before >> 32)
        page_wake(page);
}

void page_announce_move(struct grant_page *page)
{
    atomic_fetch_add_explicit(&page->job_moves, 1, memory_order_release);
    futex_wake((const void *)&page->job_moves);
}

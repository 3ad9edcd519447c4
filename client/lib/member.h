/* What the pool needs from the membership, beyond the public calls. */
#pragma once

#include <allot.h>
#include <stdatomic.h>

#include "common/sys/cpuset.h"
#include "proto/page.h"

/* The start of every allot_member, visible here so that a loop reads its grant without a call. */
struct member_head {
    /* The daemon's page, or a private one while there is no daemon, once fixed, and in a forked child. A
     * page stays mapped until the member is freed. */
    _Atomic(const struct grant_page *) page;
    unsigned max_threads; /* no grant ever exceeds it; never changes */
};

static inline const struct grant_page *member_page(const allot_member *member)
{
    /* Acquire: pairs with the release that publishes a newly mapped page. */
    return atomic_load_explicit(&((const struct member_head *)member)->page, memory_order_acquire);
}

static inline unsigned member_max_threads(const allot_member *member)
{
    return ((const struct member_head *)member)->max_threads;
}

/* allot_threads(), inlined. */
static inline unsigned member_threads(const allot_member *member)
{
    unsigned threads = page_threads(member_page(member));
    return threads < member_max_threads(member) ? threads : member_max_threads(member);
}

/* Changes whenever the daemon changes the grant's count or CPUs. */
static inline uint64_t member_version(const allot_member *member)
{
    return page_word(member_page(member));
}

/* The CPUs that workers should run on now, loans included. False if they are not to be bound. */
bool member_cpus(const allot_member *member, struct cpuset *cpus);

/* Whether anyone listens to member_report(): false without a daemon, in a forked child, for a pinned or
 * fixed count, and while lending is off. */
static inline bool member_lends(const allot_member *member)
{
    return page_has(member_page(member), PAGE_LENDS);
}

/* Tells the daemon how many threads the pool could use now (0: it is idle, and its cores may be lent) and
 * how many it runs. One write that never blocks and wakes the daemon, so call it only on a change: when the
 * pool turns busy or idle, when `demand` moves a lot, and after shedding a loan. False if it was not sent. */
bool member_report(allot_member *member, unsigned demand, unsigned applied);

/* The process's one membership.
 *
 * Readers go through `head.page` and take no lock. `lock` orders the rare things: joining, leaving, fixing,
 * fork, and a late admission. It is never held across a wait longer than JOIN_TIMEOUT. */
#include "client/lib/member.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/lib/membership/join.h"
#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "proto/request.h"

#define FIRST_RETRY (100 * MILLISECOND)
#define LONGEST_RETRY SECOND
/* A waiter looks again this often even if nothing wakes it: a lease runs out silently. */
#define LONGEST_WAIT (250 * MILLISECOND)

struct allot_member {
    struct member_head head;
    unsigned joins;
    const struct grant_page *granted; /* the daemon's page, or NULL */
    _Atomic int reports;              /* the FIFO, or -1 */
    struct report last_manual;        /* the latest applied or fixed count, for a late admission */

    json_t *request; /* kept while `retrier` runs */
    pthread_t retrier;
    bool has_retrier;
    _Atomic bool leaving;
    struct grant_page own; /* the grant while the daemon's does not apply */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;
static allot_member *current;
/* The last membership's FIFO. Closing it would drop a leave that the daemon has not read because it is dead.
 */
static int parted_reports = -1;

static void switch_page(allot_member *member, const struct grant_page *page)
{
    const struct grant_page *previous =
        atomic_exchange_explicit(&member->head.page, page, memory_order_acq_rel);
    if (previous)
        page_wake(previous);
}

static void run_on_own_count(allot_member *member, unsigned threads)
{
    page_publish(&member->own, threads, threads, NULL);
    switch_page(member, &member->own);
}

static bool send_report(allot_member *member, const struct report *report)
{
    /* The descriptor is open for reading too, so this cannot raise SIGPIPE. */
    int reports = atomic_load_explicit(&member->reports, memory_order_acquire);
    return reports >= 0 && write(reports, report, sizeof *report) == sizeof *report;
}

/* For a report that is not repeated. If the daemon is behind, the oldest ones make room: it needs only the
 * latest. */
static void send_lasting_report(allot_member *member, const struct report *report)
{
    char oldest[PIPE_BUF];
    while (!send_report(member, report) && member->reports >= 0 && errno == EAGAIN &&
           (read(member->reports, oldest, sizeof oldest) > 0 || errno == EAGAIN))
        ;
}

static void accept_admission(allot_member *member, const struct admission *admission)
{
    if (parted_reports >= 0)
        close(parted_reports);
    parted_reports = -1;
    member->granted = admission->page;
    atomic_store_explicit(&member->reports, admission->reports, memory_order_release);
    if (member->last_manual.kind)
        send_report(member, &member->last_manual);
    if (member->last_manual.kind == REPORT_FIXED)
        return;
    if (admission->guest)
        run_on_own_count(member, at_least_one(admission->threads));
    else
        switch_page(member, admission->page);
}

/* Exists only while no daemon has answered. */
static void *retry_join(void *argument)
{
    allot_member *member = argument;
    pthread_setname_np(pthread_self(), "allot-join");
    for (uint64_t pause = FIRST_RETRY;; pause = pause * 2 < LONGEST_RETRY ? pause * 2 : LONGEST_RETRY) {
        /* allot_leave() sets the flag and then moves the word, so one of the two ends this wait. */
        uint64_t word = page_word(&member->own);
        if (!atomic_load(&member->leaving))
            page_wait(&member->own, word, pause);
        /* Under the lock, so that fork never copies a connection in flight, and leave never misses one. */
        pthread_mutex_lock(&lock);
        struct admission admission = {.reports = -1};
        bool leaving = atomic_load(&member->leaving);
        bool admitted = !leaving && join_daemon(member->request, -1, &admission) == 0;
        if (admitted)
            accept_admission(member, &admission);
        else
            admission_release(&admission);
        pthread_mutex_unlock(&lock);
        if (admitted || leaving)
            return NULL;
    }
}

static void start_retrier(allot_member *member, json_t *request)
{
    sigset_t all, previous;
    member->request = json_incref(request);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    member->has_retrier = pthread_create(&member->retrier, NULL, retry_join, member) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    if (current) {
        int reports = atomic_exchange(&current->reports, -1);
        if (reports >= 0)
            close(reports);
        current->has_retrier = false;
        page_publish(&current->own, 1, 1, NULL);
        atomic_store(&current->head.page, &current->own);
    }
    pthread_mutex_unlock(&lock);
}

static void register_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static json_t *describe(const allot_request *wishes)
{
    json_t *request = request_gather(0);
    if (wishes && wishes->name)
        request_set_text(request, "name", wishes->name);
    if (wishes && wishes->threads)
        json_object_set_new(request, "threads", json_integer(wishes->threads));
    return request;
}

static allot_member *new_member(const allot_request *wishes)
{
    json_t *request = describe(wishes);
    allot_member *member = request ? calloc(1, sizeof *member) : NULL;
    if (member) {
        struct admission admission = {.reports = -1};
        bool disabled = join_disabled();
        bool admitted = !disabled && join_daemon(request, -1, &admission) == 0;
        atomic_init(&member->reports, -1);
        if (admitted) {
            accept_admission(member, &admission);
        } else {
            admission_release(&admission);
            join_fallback(request, &admission);
            run_on_own_count(member, admission.threads);
        }
        member->head.max_threads = at_least_one(larger(admission.processors, admission.threads));
        if (!admitted && !disabled)
            start_retrier(member, request);
    }
    json_decref(request);
    return member;
}

int allot_join(const allot_request *request, allot_member **member)
{
    if (!member || (request && (request->size < sizeof *request || request->threads > MAX_THREADS)))
        return -EINVAL;
    pthread_once(&fork_handlers_once, register_fork_handlers);
    pthread_mutex_lock(&lock);
    if (!current)
        current = new_member(request);
    allot_member *joined = current;
    if (joined) {
        joined->joins++;
        *member = joined;
    }
    pthread_mutex_unlock(&lock);
    return joined ? 0 : -ENOMEM;
}

void allot_leave(allot_member *member)
{
    if (!member)
        return;
    pthread_mutex_lock(&lock);
    bool last = --member->joins == 0;
    if (last) {
        /* Sent under the lock, so that it precedes any later join by this process. */
        send_lasting_report(member, &(struct report){.kind = REPORT_LEAVE});
        if (member->reports >= 0)
            parted_reports = member->reports;
        atomic_store(&member->leaving, true);
        if (member->has_retrier)
            run_on_own_count(member, 1);
        current = NULL;
    }
    pthread_mutex_unlock(&lock);
    if (!last)
        return;

    if (member->has_retrier)
        pthread_join(member->retrier, NULL);
    page_unmap(member->granted);
    json_decref(member->request);
    free(member);
}

unsigned allot_threads(const allot_member *member)
{
    return member_threads(member);
}

unsigned allot_budget(const allot_member *member)
{
    return smaller(word_guaranteed(member_version(member)), member_max_threads(member));
}

unsigned allot_wait(const allot_member *member, unsigned seen, int timeout_ms)
{
    uint64_t deadline = timeout_ms < 0 ? UINT64_MAX : clock_now() + timeout_ms * MILLISECOND;
    for (;;) {
        const struct grant_page *page = member_page(member);
        uint64_t word = page_word(page), now = clock_now();
        unsigned threads = member_threads(member);
        if (threads != seen || now >= deadline)
            return threads;
        bool only_daemon_changes_it = page != &member->own && word_threads(word) == word_guaranteed(word);
        uint64_t longest = only_daemon_changes_it ? 8 * LONGEST_WAIT : LONGEST_WAIT;
        page_wait(page, word, deadline - now < longest ? deadline - now : longest);
    }
}

void allot_applied(allot_member *member, unsigned threads)
{
    pthread_mutex_lock(&lock);
    if (member->last_manual.kind != REPORT_FIXED) {
        member->last_manual = (struct report){.kind = REPORT_APPLIED, .applied = threads};
        send_lasting_report(member, &member->last_manual);
    }
    pthread_mutex_unlock(&lock);
}

void allot_fix(allot_member *member, unsigned threads, const char *reason)
{
    pthread_mutex_lock(&lock);
    threads = threads ? smaller(threads, MAX_THREADS) : allot_budget(member);
    member->last_manual = (struct report){.kind = REPORT_FIXED, .applied = threads};
    text_copy_inert(member->last_manual.reason, REASON_SIZE, reason ? reason : "");
    send_lasting_report(member, &member->last_manual);
    run_on_own_count(member, threads);
    pthread_mutex_unlock(&lock);
}

bool member_cpus(const allot_member *member, struct cpuset *cpus)
{
    const struct grant_page *page = member_page(member);
    struct placement placement;
    if (!page_has(page, PAGE_BINDS) || !page_read_placement(page, &placement))
        return false;
    *cpus = placement.cpus;
    return true;
}

bool member_report(allot_member *member, unsigned demand, unsigned applied)
{
    return send_report(
        member,
        &(struct report){.kind = REPORT_DEMAND, .demand = smaller(demand, MAX_THREADS), .applied = applied});
}

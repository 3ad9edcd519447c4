/* The process's one membership.
 *
 * Readers go through `head.page` and take no lock. `lock` orders the rare things: joining, updating, leaving,
 * fixing and fork. It is never held across a wait longer than JOIN_TIMEOUT.
 *
 * A thread, the keeper, joins again whenever the process is not in a daemon's ledger: because none answered
 * at first, or because the daemon has lost its record. It also gives the process its CPUs back
 * if the job's helper and that helper's guard are killed together. */
#include "client/lib/member.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/membership/gather.h"
#include "client/lib/membership/join.h"
#include "client/lib/membership/own_mask.h"
#include "client/lib/membership/reports.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/rules/openmpi.h"
#include "common/sys/process.h"
#include "common/sys/text.h"
#include "common/sys/thread.h"

/* A waiter looks again this often even if nothing wakes it: a lease runs out silently. */
constexpr uint64_t LONGEST_WAIT = 250 * MILLISECOND;
constexpr uint64_t KEEPER_PERIOD = SECOND;

/* Readers may hold a page at any time, so each stays mapped until the member is freed. */
struct mapped_page {
    const struct grant_page *page;
    ino_t inode;
    struct mapped_page *next;
};

struct allot_member {
    struct member_head head;
    unsigned joins;
    struct request request;
    struct address_hints hints;
    bool disabled;
    bool admitted; /* a daemon has answered that request */
    _Atomic bool guest;
    const struct grant_page *granted; /* the daemon's page, or null */
    struct mapped_page *pages;
    struct reports reports;
    struct report last_manual; /* the latest applied or fixed count, for the next admission */
    uint32_t helper;           /* the one that looks after its mask, or 0 */
    struct cpuset affinity;    /* what its user has confined it to, as a daemon has it */

    pthread_t keeper;
    bool has_keeper, leaving;
    pthread_cond_t left;
    struct grant_page own; /* the grant while the daemon's does not apply */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;
static allot_member *current;
/* The last membership's FIFO. Closing it would drop a leave that the daemon has not read because it is dead.
 */
static struct reports parted_reports = {-1};

static void switch_page(allot_member *member, const struct grant_page *page)
{
    const struct grant_page *previous =
        atomic_exchange_explicit(&member->head.page, page, memory_order_acq_rel);
    if (previous)
        page_wake(previous);
}

static void run_on_own_count(allot_member *member, unsigned threads)
{
    page_publish(&member->own, threads, threads, nullptr);
    switch_page(member, &member->own);
}

/* Takes the admission's page, unless that file is mapped already. null if there is none, or no memory. */
static const struct grant_page *keep_page(allot_member *member, struct admission *admission)
{
    struct mapped_page *mapped = admission->page ? member->pages : nullptr;
    while (mapped && mapped->inode != admission->page_inode)
        mapped = mapped->next;
    if (!mapped && admission->page && (mapped = malloc(sizeof *mapped))) {
        *mapped = (struct mapped_page){admission->page, admission->page_inode, member->pages};
        member->pages = mapped;
        admission->page = nullptr;
    }
    return mapped ? mapped->page : nullptr;
}

static void accept_admission(allot_member *member, struct admission *admission)
{
    reports_replace(&parted_reports, -1);
    member->guest = admission->guest;
    member->affinity = admission->affinity;
    member->granted = keep_page(member, admission);
    if (admission->reports >= 0)
        reports_replace(&member->reports, admission->reports);
    admission->reports = -1;
    if (member->last_manual.kind)
        reports_send_lasting(&member->reports, &member->last_manual);
    if (member->last_manual.kind == REPORT_FIXED)
        return;
    if (member->granted)
        switch_page(member, member->granted);
    else
        run_on_own_count(member, at_least_one(admission->threads));
}

/* Called with the lock held, so that fork never copies a connection in flight, and leave never misses one.
 * Release the admission afterwards. */
static bool ask_daemon(allot_member *member, struct admission *admission)
{
    struct varlink_client client;
    char path[SOCKET_PATH_SIZE];
    *admission = NO_ADMISSION;
    member->admitted = !member->disabled &&
                       address_connect_with(&client, &member->hints, JOIN_TIMEOUT, path) == 0 &&
                       join_over(&client, &member->request, -1, admission) == 0;
    if (member->admitted)
        accept_admission(member, admission);
    member->request.running = member->granted ? (int)word_guaranteed(page_word(member->granted)) : -1;
    return member->admitted;
}

static bool must_join_again(const allot_member *member)
{
    if (!member->admitted || !member->granted)
        return !member->admitted;
    /* A guest outlives its member. A member that someone has taken out of the ledger stays out. */
    if (page_has(member->granted, PAGE_ENDED))
        return member->guest;
    return !page_leased(member->granted) || (!member->guest && !reports_are_open(&member->reports));
}

/* Asked without the lock, so that a daemon that hangs holds up nothing in the program. */
static bool daemon_answers(const struct address_hints *hints)
{
    struct varlink_client client;
    char path[SOCKET_PATH_SIZE];
    json_t *reply = nullptr;
    if (address_connect_with(&client, hints, JOIN_TIMEOUT, path) < 0)
        return false;
    bool answers = varlink_call(&client, "org.varlink.service.GetInfo", nullptr, false, -1) == 0 &&
                   varlink_reply(&client, &reply) == 0;
    json_decref(reply);
    shutdown(client.socket, SHUT_RDWR); /* a child that was forked meanwhile has a copy */
    varlink_client_close(&client);
    return answers;
}

/* After pthread_exit() in main, a process ends with its last thread. The keeper must not be the one that
 * stays. */
static bool is_last_thread(void)
{
    struct process_stat stat;
    return process_read_stat(getpid(), &stat) == 0 && stat.state == 'Z' && stat.threads == 2;
}

static void *keep_membership(void *argument)
{
    allot_member *member = argument;
    unsigned failures = 0;
    pthread_mutex_lock(&lock);
    while (!member->leaving) {
        failures = must_join_again(member) ? failures : 0;
        struct timespec until =
            clock_timespec(clock_now() + (must_join_again(member) ? join_pause(&failures) : KEEPER_PERIOD));
        pthread_cond_timedwait(&member->left, &lock, &until);
        if (member->leaving || is_last_thread())
            break;
        if (member->helper && own_mask_return_if_orphaned(member->helper, &member->affinity))
            member->helper = 0;
        if (!must_join_again(member))
            continue;
        struct address_hints hints = member->hints;
        pthread_mutex_unlock(&lock);
        bool answers = daemon_answers(&hints);
        pthread_mutex_lock(&lock);
        if (answers && !member->leaving && must_join_again(member)) {
            struct admission admission;
            member->request.running = (int)allot_budget(member);
            ask_daemon(member, &admission);
            admission_release(&admission);
        }
    }
    pthread_mutex_unlock(&lock);
    return nullptr;
}

static void start_keeper(allot_member *member)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&member->left, &monotonic);
    member->has_keeper = thread_start(&member->keeper, "allot-keeper", keep_membership, member);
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
        reports_replace(&current->reports, -1);
        current->has_keeper = false;
        current->guest = true;
        current->granted = nullptr;
        current->last_manual = (struct report){};
        page_publish(&current->own, 1, 1, nullptr);
        atomic_store(&current->head.page, &current->own);
    }
    pthread_mutex_unlock(&lock);
}

static void register_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Copies as much as the caller's version of the struct has. False if it is not valid. */
static bool read_wishes(allot_request *wishes, const allot_request *given)
{
    *wishes = (allot_request){};
    if (given && given->size >= offsetof(allot_request, device))
        memcpy(wishes, given,
               given->size < sizeof *wishes ? offsetof(allot_request, device) : sizeof *wishes);
    return !given || (wishes->size && wishes->threads <= MAX_THREADS && wishes->rank < MAX_RANKS);
}

static void describe(struct request *request, const allot_request *wishes)
{
    int running = request->running;
    request_clear(request);
    gather_variables(request, 0);
    gather_process(request, 0);
    text_copy_inert(request->name, sizeof request->name, wishes->name ? wishes->name : "");
    text_copy_inert(request->device, sizeof request->device, wishes->device ? wishes->device : "");
    text_copy_inert(request->note, sizeof request->note, wishes->note ? wishes->note : "");
    request->running = running;
    request->threads = (int)wishes->threads;
    request->rank = wishes->flags & ALLOT_HAS_RANK ? (int)wishes->rank : -1;
    request->provisional = wishes->flags & ALLOT_PROVISIONAL;
    request->no_loans = wishes->flags & ALLOT_NO_LOANS;
}

/* Joins with new wishes, and returns the most threads that the process can ever be granted. */
static unsigned join_with(allot_member *member, const allot_request *wishes)
{
    struct admission admission;
    describe(&member->request, wishes);
    member->hints = address_read_hints();
    member->disabled = join_disabled();
    /* Its mask no longer shows what confines it, and a daemon that has lost its record needs to know. */
    bool is_inherited = member->request.inherits_affinity;
    if (is_inherited && cpuset_count(&member->affinity)) {
        member->request.affinity = member->affinity;
        member->request.inherits_affinity = false;
    }
    if (ask_daemon(member, &admission)) {
        member->helper = member->granted ? own_mask_take(&admission, member->granted, is_inherited) : 0;
    } else if (!member->granted) {
        join_fallback(&member->request, &admission);
        member->guest = false;
        run_on_own_count(member, admission.threads);
    }
    admission_release(&admission);
    if (!member->has_keeper && !member->disabled && (member->granted || !member->admitted))
        start_keeper(member);
    return at_least_one(larger(admission.processors, admission.threads));
}

int allot_join(const allot_request *request, allot_member **member)
{
    allot_request wishes;
    if (!member || !read_wishes(&wishes, request))
        return -EINVAL;
    pthread_once(&fork_handlers_once, register_fork_handlers);
    pthread_mutex_lock(&lock);
    if (!current && (current = calloc(1, sizeof *current))) {
        current->request = EMPTY_REQUEST;
        current->reports.fd = -1;
        if (getenv(OPENMPI_RANK_VARIABLE) && getenv(JOB_VARIABLE) && !join_disabled())
            openmpi_unbind(getpid());
        current->head.max_threads = join_with(current, &wishes);
    }
    allot_member *joined = current;
    if (joined) {
        joined->joins++;
        *member = joined;
    }
    pthread_mutex_unlock(&lock);
    return joined ? 0 : -ENOMEM;
}

int allot_update(allot_member *member, const allot_request *request)
{
    allot_request wishes;
    if (!member || !read_wishes(&wishes, request))
        return -EINVAL;
    pthread_mutex_lock(&lock);
    if (member->last_manual.kind == REPORT_FIXED) {
        member->last_manual = (struct report){};
        member->request.running = -1; /* so that the daemon drops that report too */
        if (member->granted)
            switch_page(member, member->granted);
    }
    join_with(member, &wishes);
    pthread_mutex_unlock(&lock);
    return 0;
}

void allot_leave(allot_member *member)
{
    if (!member)
        return;
    pthread_mutex_lock(&lock);
    bool last = --member->joins == 0;
    if (last) {
        /* A leave can only go through a FIFO that the daemon still reads. */
        if (member->granted && !member->guest && !page_has(member->granted, PAGE_ENDED) &&
            (page_has(member->granted, PAGE_REPLACED) || !reports_are_open(&member->reports))) {
            struct admission admission;
            ask_daemon(member, &admission);
            admission_release(&admission);
        }
        /* Sent under the lock, so that it precedes any later join by this process. */
        reports_send_lasting(&member->reports, &(struct report){.kind = REPORT_LEAVE});
        if (reports_are_open(&member->reports))
            reports_replace(&parted_reports, member->reports.fd);
        member->leaving = true;
        if (member->has_keeper)
            pthread_cond_signal(&member->left);
        current = nullptr;
    }
    pthread_mutex_unlock(&lock);
    if (!last)
        return;

    if (member->has_keeper)
        pthread_join(member->keeper, nullptr);
    for (struct mapped_page *mapped = member->pages, *next; mapped; mapped = next) {
        next = mapped->next;
        page_unmap(mapped->page);
        free(mapped);
    }
    request_clear(&member->request);
    free(member);
}

int allot_is_guest(const allot_member *member)
{
    return member->guest;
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
        reports_send_lasting(&member->reports, &member->last_manual);
    }
    pthread_mutex_unlock(&lock);
}

void allot_fix(allot_member *member, unsigned threads, const char *reason)
{
    pthread_mutex_lock(&lock);
    threads = threads ? smaller(threads, MAX_THREADS) : allot_budget(member);
    member->last_manual = (struct report){.kind = REPORT_FIXED, .applied = threads};
    text_copy_inert(member->last_manual.reason, REASON_SIZE, reason ? reason : "");
    reports_send_lasting(&member->reports, &member->last_manual);
    run_on_own_count(member, threads);
    pthread_mutex_unlock(&lock);
}

void allot_loading(allot_member *member, double waited_seconds, unsigned workers, int tuned)
{
    /* The total wraps after 49 days, which costs the daemon one report. */
    uint32_t waited_ms = waited_seconds > 0 && waited_seconds < 1e15 ? (uint64_t)(waited_seconds * 1000) : 0;
    reports_send(&member->reports,
                 &(struct report){.kind = REPORT_LOADING, .loading = {waited_ms, workers, tuned != 0}});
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
    return reports_send(
        &member->reports,
        &(struct report){.kind = REPORT_DEMAND, .demand = smaller(demand, MAX_THREADS), .applied = applied});
}

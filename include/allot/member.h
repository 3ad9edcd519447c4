/* Membership: this process's entry in the node's ledger, and the grant that comes with it. Include
 * <allot.h> rather than this file. */
#ifndef ALLOT_MEMBER_H
#define ALLOT_MEMBER_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct allot_member allot_member;

/* What the environment cannot say. Zero and NULL mean "as the environment says". */
typedef struct allot_request {
    size_t size;      /* sizeof(allot_request), so that fields can be added */
    const char *name; /* the job's name in `allot status` */
    unsigned threads; /* pins the count, as ALLOT_NUM_THREADS does */
    /* The device that it has picked: a PCI address such as "0000:18:00.0", or an index among those it sees.
     */
    const char *device;
    const char *note; /* up to 255 bytes for its user to see in `allot status` */
    unsigned flags;
    unsigned rank; /* with ALLOT_HAS_RANK. A launcher's rank variable outranks it. */
} allot_request;

enum {
    /* It has loaded a runtime, but may yet turn out to be a launcher or to pick a device. It has no device
     * unless its variables name one, and it hands its place to any member that it starts. As a guest it reads
     * its member's whole grant, and must itself take only its part. */
    ALLOT_PROVISIONAL = 1,
    ALLOT_NO_LOANS = 2, /* it follows its budget, and does not borrow */
    ALLOT_HAS_RANK = 4,
};

/* Enters this process in the ledger. `request` may be NULL.
 *
 * Blocks for at most 100 ms. If no daemon answers by then, the call still succeeds: the member starts with a
 * count worked out locally, and enters the ledger once a daemon answers. A second join in one process
 * returns the same member and ignores `request`. A member's child is its guest: it counts as part of it, and
 * runs on one thread, unless it has another rank or device.
 *
 * The library starts one thread, which sleeps, and joins again if the daemon should lose the member.
 *
 * Fails with -EINVAL (bad `size`, `threads` above 4096, or `rank` above 1023) or -ENOMEM. */
int allot_join(const allot_request *request, allot_member **member);

/* States everything anew, with the environment as it is now: after picking a device, say. A forked child
 * calls it to join for itself. It ends an earlier allot_fix(), and blocks and fails as allot_join() does. */
int allot_update(allot_member *member, const allot_request *request);

/* Whether the process is part of another member, and not in the ledger itself. */
int allot_is_guest(const allot_member *member);

/* Undoes one join; the last returns the budget. Free the member's pools first. NULL is ignored. A process
 * that exits or is killed need not call this, and a forked child cannot end its parent's membership. */
void allot_leave(allot_member *member);

/* The threads that the member may use now: its budget plus any loan. At least 1. Makes no system call. */
unsigned allot_threads(const allot_member *member);

/* The threads that the member keeps when every loan is recalled. */
unsigned allot_budget(const allot_member *member);

/* Blocks until allot_threads() differs from `seen` or `timeout_ms` has passed, and returns allot_threads().
 * A negative timeout waits without limit. */
unsigned allot_wait(const allot_member *member, unsigned seen, int timeout_ms);

/* For programs that resize another runtime by hand: states how many threads now run. From the first call
 * on, the member is offered loans while it keeps its threads busy. Call it after every resize; a member that
 * has not shed a recalled loan within a second gets no new ones. allot's own pools need no such call. */
void allot_applied(allot_member *member, unsigned threads);

/* States that the process runs `threads` threads (0: its budget) from now on and cannot be resized.
 * allot_threads() returns that count, up to the node's CPUs, and `allot status` shows the first 55 bytes of
 * `reason`. */
void allot_fix(allot_member *member, unsigned threads, const char *reason);

/* For `allot explain`: states how many seconds the training loop has waited for data so far, a wait that is
 * under way included, and how many workers load that data. `tuned` is non-zero if that number is not the
 * user's to choose. Call it a few times a second. It never blocks, and changes no grant. */
void allot_loading(allot_member *member, double waited_seconds, unsigned workers, int tuned);

#ifdef __cplusplus
}
#endif

#endif

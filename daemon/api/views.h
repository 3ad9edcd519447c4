/* The ledger as the Varlink interface shows it. The grants must be up to date. */
#pragma once

#include "daemon/ledger/ledger.h"

/* Who is looking. Root and the daemon's user see everything. Anyone else sees of another user's process no
 * more than /proc would show: its program without the arguments, or under `hidepid` not even that or its pid.
 */
struct viewer {
    uid_t uid;
    bool sees_all, proc_hides;
    const char *only_job; /* what Status is to list, or null for all jobs */
};

struct viewer viewer_of(uid_t uid);

static inline bool viewer_sees(const struct viewer *viewer, uid_t owner)
{
    return viewer->sees_all || viewer->uid == owner;
}

/* A copy of what a Member shows, which stays true while the ledger moves on. */
struct member_view {
    pid_t pid;
    uid_t uid;
    uint64_t job;
    int rank, applied; /* -1: unknown */
    const char *mode;
    unsigned budget, loan, threads;
    bool bound, helper_gone;
    char name[NAME_SIZE], device[sizeof((struct pci_function *)0)->address], command[TEXT_SIZE],
        note[TEXT_SIZE];
    struct cpuset cpus, home, lent, mask, intrudes;
    double cpu_use, cpu_wait, seconds, cpu_seconds, wait_seconds, loan_seconds, saturated_seconds;
    struct work work, work_seconds;
};

/* `member` is an index into the roster, or -1 for a process that has handed its place on. */
void view_member(struct member_view *view, const struct ledger *ledger, const struct process *process,
                 int member, const struct viewer *viewer);
json_t *view_encode_member(const void *view);

/* Why a member is fixed, has no home or gets no loans, or null. */
const char *view_note(const struct ledger *ledger, unsigned member, const struct viewer *viewer);

/* The parameters of a Status reply, but for the members. */
json_t *view_status(const struct ledger *ledger, const char *socket_path, bool with_cores,
                    const struct viewer *viewer);

/* One view for each member of the jobs that the viewer has asked for. The caller frees them. */
struct member_view *view_members(const struct ledger *ledger, const struct viewer *viewer, size_t *count);

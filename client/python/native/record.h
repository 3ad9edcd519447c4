/* This process's record in the ledger: what it says about itself, and the count that it aims at in return. */
#pragma once

#include <allot.h>

#include "client/python/native/counts.h"
#include "client/python/native/driver.h"

/* Whether variables give the process a rank or a device. _allot/native.py mirrors these. */
enum place { PLACE_NONE, PLACE_INHERITED, PLACE_OWN };

/* Change these, then call record_tell(). */
extern struct facts {
    enum place place;
    int rank;                  /* in a process group, or -1 */
    char device[ADDRESS_SIZE]; /* as the driver gives it, or empty */
    unsigned users_count;      /* or 0 */
    bool borrows;

    /* The `allot` package has joined, with a name and a pinned count if they are not empty. */
    bool declared;
    char name[NOTE_SIZE];
    unsigned pin;
} facts;

/* Joins, or tells the daemon the facts anew. Returns 0 or a negative errno. */
int record_tell(void);
void record_leave(void);

/* null unless this process has joined, as a member or as a guest. */
allot_member *record_member(void);

/* Only while it has joined. */
struct aim record_aim(bool with_loan);

/* The count to stay at for good: the budget, or the one before it if that was larger and has only just gone.
 */
unsigned record_usual_budget(void);

void record_report(const struct standing *standing);
bool record_is_fixed(void);
bool record_is_pinned(void);

void record_in_forked_child(void);

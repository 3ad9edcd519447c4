/* What the daemon stores about a process, beside its request. This layout is a released format: add fields
 * only at the end, raise RECORD_VERSION, and fill them in for older records in restore.c. */
#pragma once

#include "proto/page.h"
#include "proto/request.h"

enum { RECORD_VERSION = 2 };

/* What a process entered its job with. It outlasts the request: a program that `allot run` has entered joins
 * again through the library, knowing none of this. */
struct terms {
    uint32_t kind;    /* an enum request_kind: who entered it */
    uint32_t ranks;   /* that it starts, or 0 */
    int32_t rank;     /* or -1 */
    uint32_t threads; /* its pinned count, or 0 */
    uint8_t rank_per_device, script, guessed, elastic, unbound, spare[3];
    char name[NAME_SIZE];   /* for its job */
    struct cpuset affinity; /* what its user confined it to; empty for nothing */
};

struct record {
    uint32_t version;
    int32_t pid; /* 0 marks a spare file, or a join that was cut short */
    uint64_t boot, started;
    uint64_t request_at; /* in the file: offset << 32 | length */
    uint64_t job;
    uint64_t joined_at;
    uint32_t uid;
    int32_t parent;    /* its nearest ancestor in the ledger when it joined, or 0 */
    int32_t slot;      /* which of its job's declared ranks it is, or -1 */
    uint32_t running;  /* the count that it was started with, or 0 if unknown */
    uint32_t attached; /* it has joined through the library */
    struct report last_report;
    uint64_t claimed[MAX_RANKS / 64]; /* its job's slots that have had a process */

    struct terms terms; /* since version 2 */
};

/* The start of a process's file. */
struct page_file {
    struct grant_page page;
    struct record record;
};

static_assert(sizeof(struct page_file) <= PAGE_BYTES, "a record fits the mapped page");
static_assert(offsetof(struct page_file, record.terms) == 3464, "version 1 ends here");

/* The daemon's Status reply, decoded once for the commands that show it. Strings point into the reply. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

#include "client/cli/shared/diagnosis.h"
#include "proto/address.h"

enum concern {
    CONCERN_OVERUSE,
    CONCERN_STARVED,
    CONCERN_ABOVE_BUDGET,
    CONCERN_INTRUDING,
    CONCERN_HELPER_GONE,
    CONCERN_COUNT
};
enum { CONCERN_SIZE = 96 };

struct member {
    json_t *json;
    struct job *job;
    const char *command, *mode, *note, *home, *lent, *intrudes;
    const char *cpus;      /* its threads' masks, or its grant's CPUs where it has no threads on this node */
    const char *address;   /* of its device, or "" */
    int pid, rank, device; /* a rank or device that is not known is -1 */
    int budget, loan, threads;
    int applied; /* the count that its runtimes have, or 0 if it has not said */
    double use, wait;
    struct work work; /* as means over the last few seconds */
    bool reserved, helper_gone;
};

struct job {
    json_t *json;
    const char *id, *name, *user;
    uid_t uid;
    int pid, ranks;
};

struct device {
    const char *address, *vendor, *home;
    int numa, share;
    int members, threads; /* these and `use` count every member, whatever the filter */
    double use;
};

struct ledger {
    json_t *reply, *node, *cores, *caps;
    json_t *users; /* names by uid, so that each is looked up once */
    struct device *devices;
    struct job *jobs;
    struct member *members; /* by job, then by rank */
    size_t device_count, job_count, member_count;
};

/* What a user typed to choose members. null matches all. */
struct filter {
    const char *user, *job, *device;
};

/* A missing field reads as "", or as 0. */
const char *field_text(const json_t *object, const char *name);
double field_number(const json_t *object, const char *name);

/* Asks for the status, for callers that outlive a failure. Returns 0 or -errno, and the socket in `path`. */
int ledger_ask(json_t **reply, bool cores, uint64_t timeout, char path[SOCKET_PATH_SIZE]);

/* Takes over `reply` in place of the ledger's last one. Start from {0}. */
void ledger_load(struct ledger *ledger, json_t *reply);
void ledger_clear(struct ledger *ledger);

/* Drops the members that do not match. Fails if the filter names a user, job or device that does not exist.
 */
void ledger_filter(struct ledger *ledger, const struct filter *filter);

/* A user's name, or the number of one who has none. */
const char *ledger_user(struct ledger *ledger, uid_t uid);

/* The uid for a name or a number, or fails. */
uid_t user_parse(const char *text);

/* Decodes one Member, but for `job` and `device`. */
struct member member_decode(json_t *json);
bool member_has(const struct member *member, enum concern concern);
const char *concern_name(enum concern concern);
char *concern_text(char text[CONCERN_SIZE], const struct member *member, enum concern concern);

/* What diagnose() needs, but for a quota. */
struct situation member_situation(const struct member *member);

/* The rank that the others wait for. If none stands out, the one that loses the most time. `count` is not 0.
 */
const struct member *members_find_slowest(const struct member *ranks, size_t count, bool *stands_out);

enum { SLOWEST_SIZE = 128 };
char *slowest_text(char text[SLOWEST_SIZE], const struct member *rank, bool stands_out);

/* calloc() that fails the command when memory has run out. */
void *allocate(size_t count, size_t size);

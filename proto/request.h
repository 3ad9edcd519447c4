/* The Request of the Varlink interface, as a struct. The interface file says what each field means. */
#pragma once

#include <jansson.h>

#include "common/sys/cpuset.h"

enum {
    MAX_RANKS = 1024,
    MAX_VALUE_BYTES = 4096, /* of one variable; the rest is cut off */
    NAME_SIZE = 64,
    TEXT_SIZE = 256,
    JOB_ID_SIZE = 17,
};

/* Strings laid end to end, as in argz(3) and envz(3). Start from {0}. */
struct strings {
    char *text;
    size_t length;
};

enum request_kind { REQUEST_LIBRARY, REQUEST_RUN, REQUEST_FOUND };

/* Start from EMPTY_REQUEST. All text is inert. A CPU set that is empty is unknown. */
struct request {
    enum request_kind kind;
    uint64_t job; /* 0: none */
    char name[NAME_SIZE], command[TEXT_SIZE], note[TEXT_SIZE], device[NAME_SIZE];
    struct strings environment;
    struct strings device_nodes;
    bool lists_device_nodes; /* an empty list means that it may open none, and no list that it cannot tell */
    struct cpuset affinity;
    struct request_launcher {
        int pid;
        struct strings environment;
        struct cpuset affinity;
    } launcher;
    int ranks, threads; /* 0: not stated */
    int rank, running;  /* -1: not stated */
    bool rank_per_device, script, guessed, execed, elastic, unbound, provisional, no_loans, inherits_affinity,
        placed;
};

#define EMPTY_REQUEST ((struct request){.rank = -1, .running = -1})

/* Fills an empty request. Unknown fields are dropped, and so are the variables that `wanted` refuses. Returns
 * null, or the name of the field at fault. Clear the request either way. */
const char *request_decode(struct request *request, const json_t *json, bool (*wanted)(const char *name));

/* null if memory ran out. */
json_t *request_encode(const struct request *request);

void request_clear(struct request *request);

/* The memory that it holds beyond the struct. */
size_t request_bytes(const struct request *request);

/* A variable's value, or null. */
const char *variables_get(const struct strings *variables, const char *name);
void variables_set(struct strings *variables, const char *name, const char *value);

static inline const char *request_variable(const struct request *request, const char *name)
{
    return variables_get(&request->environment, name);
}

#define FOREACH_STRING(each, strings)                                                                        \
    for (const char *(each) = (strings)->text; (each) && (each) < (strings)->text + (strings)->length;       \
         (each) += strlen(each) + 1)

/* A job's id is written as 16 hexadecimal digits. Anything else, or null, reads as 0. */
char *job_id_format(uint64_t job, char text[JOB_ID_SIZE]);
uint64_t job_id_parse(const char *text);

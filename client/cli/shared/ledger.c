#include "client/cli/shared/ledger.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/shared/cli.h"
#include "common/sys/cpuset.h"
#include "common/sys/text.h"

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        cli_fail(EXIT_ERROR, "out of memory");
    return memory;
}

const char *field_text(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

double field_number(const json_t *object, const char *name)
{
    return json_number_value(json_object_get(object, name));
}

int ledger_ask(json_t **reply, bool cores, uint64_t timeout, char path[SOCKET_PATH_SIZE])
{
    struct varlink_client client;
    int result = address_connect(&client, timeout, path);
    if (result < 0)
        return result;
    *reply = nullptr;
    result = varlink_call(&client, "Status", json_pack("{sb}", "cores", cores), false, -1);
    if (result == 0)
        result = varlink_reply(&client, reply);
    if (result < 0)
        json_decref(*reply);
    varlink_client_close(&client);
    return result;
}

const char *ledger_user(struct ledger *ledger, uid_t uid)
{
    char number[16], name[64];
    snprintf(number, sizeof number, "%u", uid);
    if (!ledger->users)
        ledger->users = json_object();
    if (!json_object_get(ledger->users, number)) {
        const struct passwd *entry = getpwuid(uid);
        text_copy_inert(name, sizeof name, entry ? entry->pw_name : number);
        json_object_set_new(ledger->users, number, json_string(name));
    }
    return field_text(ledger->users, number);
}

uid_t user_parse(const char *text)
{
    const struct passwd *entry = getpwnam(text);
    long uid = entry ? entry->pw_uid : text_number(text, UINT32_MAX - 1);
    if (uid < 0)
        cli_fail(EXIT_NOT_FOUND, "there is no user '%s'; give a login name or a uid", text);
    return uid;
}

struct member member_decode(json_t *json)
{
    const json_t *rank = json_object_get(json, "rank");
    const char *address = json_string_value(json_array_get(json_object_get(json, "devices"), 0));
    const char *mode = field_text(json, "mode");
    return (struct member){
        .json = json,
        .command = field_text(json, "command"),
        .mode = mode,
        .note = field_text(json, "note"),
        .cpus = field_text(json, json_object_get(json, "mask") ? "mask" : "cpus"),
        .intrudes = field_text(json, "intrudes"),
        .helper_gone = json_is_true(json_object_get(json, "helper_gone")),
        .home = field_text(json, "home"),
        .lent = field_text(json, "lent"),
        .address = address ? address : "",
        .pid = field_number(json, "pid"),
        .rank = json_is_integer(rank) ? json_integer_value(rank) : -1,
        .device = -1,
        .budget = field_number(json, "budget"),
        .loan = field_number(json, "loan"),
        .threads = field_number(json, "threads"),
        .applied = field_number(json, "applied"),
        .use = field_number(json, "cpu_use"),
        .wait = field_number(json, "cpu_wait"),
        .work = work_decode(json_object_get(json, "work")),
        .reserved = strcmp(mode, "reserved") == 0,
    };
}

struct situation member_situation(const struct member *member)
{
    struct cpuset cpus;
    int count = cpuset_parse(&cpus, member->cpus) == 0 ? (int)cpuset_count(&cpus) : 0;
    return (struct situation){member->work, count ? count : member->threads, member->threads,
                              .borrows = strcmp(member->mode, "elastic") == 0};
}

const struct member *members_find_slowest(const struct member *ranks, size_t count, bool *stands_out)
{
    struct work *works = allocate(count, sizeof *works);
    for (size_t i = 0; i < count; i++)
        works[i] = ranks[i].work;
    const struct member *slowest = &ranks[find_slowest(works, count, stands_out)];
    free(works);
    return slowest;
}

char *slowest_text(char text[SLOWEST_SIZE], const struct member *rank, bool stands_out)
{
    char name[48];
    if (rank->rank >= 0)
        snprintf(name, sizeof name, "rank %d (process %d)", rank->rank, rank->pid);
    else
        snprintf(name, sizeof name, "process %d", rank->pid);
    snprintf(text, SLOWEST_SIZE,
             stands_out ? "The slowest rank, which the others wait for, is %s."
                        : "No rank is clearly slower than the others; this is %s.",
             name);
    return text;
}

/* A member that follows its grant may still have a runtime that cannot be resized. */
static int threads_kept(const struct member *member)
{
    return member->applied > member->threads ? member->applied : member->threads;
}

bool member_has(const struct member *member, enum concern concern)
{
    double demand = member->use + member->wait;
    double due = demand < member->threads ? demand : member->threads;
    switch (concern) {
    case CONCERN_OVERUSE:
        /* A share is half of a home, so that loaders and the like have room for as much again. */
        return demand > 2 * member->threads + 0.5;
    case CONCERN_STARVED:
        return member->wait >= 0.25 && member->use < 0.75 * due;
    case CONCERN_INTRUDING:
        return *member->intrudes;
    case CONCERN_HELPER_GONE:
        return member->helper_gone;
    default:
        return !member->reserved && threads_kept(member) > member->budget + member->loan;
    }
}

const char *concern_name(enum concern concern)
{
    static const char *const names[CONCERN_COUNT] = {"overuse", "starved", "above_budget", "intruding",
                                                     "helper_gone"};
    return names[concern];
}

char *concern_text(char text[CONCERN_SIZE], const struct member *member, enum concern concern)
{
    if (concern == CONCERN_OVERUSE)
        snprintf(text, CONCERN_SIZE, "%.1f threads run or wait, on a grant of %d", member->use + member->wait,
                 member->threads);
    else if (concern == CONCERN_STARVED)
        snprintf(text, CONCERN_SIZE, "it gets %.1f CPUs while %.1f threads wait", member->use, member->wait);
    else if (concern == CONCERN_INTRUDING)
        snprintf(text, CONCERN_SIZE, "it runs on a busy member's home, on CPU %s", member->intrudes);
    else if (concern == CONCERN_HELPER_GONE)
        snprintf(text, CONCERN_SIZE, "its job's helper has died, so nothing binds it");
    else
        snprintf(text, CONCERN_SIZE, "it keeps %d threads on a budget of %d", threads_kept(member),
                 member->budget);
    return text;
}

static int compare_members(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    if (a->job != b->job)
        return a->job < b->job ? -1 : 1;
    if (a->reserved != b->reserved)
        return a->reserved - b->reserved;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return a->device != b->device ? a->device - b->device : a->pid - b->pid;
}

static int place_of(const json_t *places, const char *key)
{
    const json_t *place = json_object_get(places, key);
    return place ? json_integer_value(place) : -1;
}

static void load_devices(struct ledger *ledger, json_t *places)
{
    json_t *devices = json_object_get(ledger->reply, "devices"), *json;
    size_t i;
    ledger->device_count = json_array_size(devices);
    ledger->devices = allocate(ledger->device_count, sizeof *ledger->devices);
    json_array_foreach(devices, i, json) {
        ledger->devices[i] = (struct device){
            .address = field_text(json, "address"),
            .vendor = field_text(json, "vendor"),
            .home = field_text(json, "home"),
            .numa = field_number(json, "numa"),
            .share = field_number(json, "share"),
        };
        json_object_set_new(places, ledger->devices[i].address, json_integer(i));
    }
}

static void load_jobs(struct ledger *ledger, json_t *places)
{
    json_t *jobs = json_object_get(ledger->reply, "jobs"), *json;
    size_t i;
    ledger->job_count = json_array_size(jobs);
    ledger->jobs = allocate(ledger->job_count, sizeof *ledger->jobs);
    json_array_foreach(jobs, i, json) {
        uid_t uid = field_number(json, "uid");
        ledger->jobs[i] = (struct job){
            .json = json,
            .id = field_text(json, "id"),
            .name = field_text(json, "name"),
            .user = ledger_user(ledger, uid),
            .uid = uid,
            .pid = field_number(json, "pid"),
            .ranks = field_number(json, "ranks"),
        };
        json_object_set_new(places, ledger->jobs[i].id, json_integer(i));
    }
}

static void load_members(struct ledger *ledger, const json_t *job_places, const json_t *device_places)
{
    json_t *members = json_object_get(ledger->reply, "members"), *json;
    size_t i;
    ledger->member_count = json_array_size(members);
    ledger->members = allocate(ledger->member_count, sizeof *ledger->members);
    json_array_foreach(members, i, json) {
        struct member *member = &ledger->members[i];
        *member = member_decode(json);
        int job = place_of(job_places, field_text(json, "job_id"));
        if (job < 0)
            cli_fail(EXIT_ERROR, "the daemon listed member %d without its job; restart allotd", member->pid);
        member->job = &ledger->jobs[job];
        member->device = place_of(device_places, member->address);
        if (member->device >= 0) {
            struct device *device = &ledger->devices[member->device];
            device->members++;
            device->threads += member->threads;
            device->use += member->use;
        }
    }
    qsort(ledger->members, ledger->member_count, sizeof *ledger->members, compare_members);
}

static void drop_reply(struct ledger *ledger)
{
    json_decref(ledger->reply);
    free(ledger->devices);
    free(ledger->jobs);
    free(ledger->members);
    *ledger = (struct ledger){.users = ledger->users};
}

void ledger_load(struct ledger *ledger, json_t *reply)
{
    drop_reply(ledger);
    ledger->reply = reply;
    ledger->node = json_object_get(reply, "node");
    ledger->cores = json_object_get(reply, "cores");
    ledger->caps = json_object_get(reply, "caps");
    json_t *device_places = json_object(), *job_places = json_object();
    load_devices(ledger, device_places);
    load_jobs(ledger, job_places);
    load_members(ledger, job_places, device_places);
    json_decref(device_places);
    json_decref(job_places);
}

void ledger_clear(struct ledger *ledger)
{
    drop_reply(ledger);
    json_decref(ledger->users);
    ledger->users = nullptr;
}

static int find_device(const struct ledger *ledger, const char *text)
{
    long index = text_number(text, INT_MAX);
    const char *wanted =
        text_starts_with(text, "0000") && strcspn(text, ":") == 8 ? text + 4 : text; /* nvidia-smi's */
    for (size_t i = 0; i < ledger->device_count; i++) {
        const char *address = ledger->devices[i].address;
        const char *domain_end = strchr(address, ':'); /* lspci leaves the domain out */
        if ((long)i == index || strcasecmp(address, wanted) == 0 ||
            (domain_end && strcasecmp(domain_end + 1, text) == 0))
            return i;
    }
    cli_fail(EXIT_NOT_FOUND, "there is no device '%s'; give an index or an address from 'allot status'",
             text);
}

/* For each job, whether `text` is its id, its name or the pid of one of its members. */
static bool *find_jobs(const struct ledger *ledger, const char *text)
{
    bool *chosen = allocate(ledger->job_count, sizeof *chosen), found = false;
    long pid = text_number(text, INT_MAX);
    for (size_t i = 0; i < ledger->member_count; i++) {
        const struct job *job = ledger->members[i].job;
        if (!strcmp(job->id, text) || !strcmp(job->name, text) || job->pid == pid ||
            ledger->members[i].pid == pid)
            found = chosen[job - ledger->jobs] = true;
    }
    if (!found)
        cli_fail(EXIT_NOT_FOUND, "there is no job '%s'; 'allot status' lists the jobs", text);
    return chosen;
}

void ledger_filter(struct ledger *ledger, const struct filter *filter)
{
    uid_t uid = filter->user ? user_parse(filter->user) : 0;
    int device = filter->device ? find_device(ledger, filter->device) : -1;
    bool *jobs = filter->job ? find_jobs(ledger, filter->job) : nullptr;
    size_t kept = 0;
    for (size_t i = 0; i < ledger->member_count; i++) {
        const struct member *member = &ledger->members[i];
        if ((!filter->user || member->job->uid == uid) && (!filter->device || member->device == device) &&
            (!jobs || jobs[member->job - ledger->jobs]))
            ledger->members[kept++] = *member;
    }
    ledger->member_count = kept;
    free(jobs);
}

#include "common/sys/mark.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"
#include "common/sys/text.h"

/* From the top, the limit holds the bits 01, the helper's salt and pid, `lowered`, `confined`, and the mask's
 * hash. */
enum {
    PID_BITS = 22,
    SALT_BITS = 6,
    CONFINED_SHIFT = 32,
    LOWERED_SHIFT = 33,
    HELPER_SHIFT = 34,
    SIGNATURE_SHIFT = 62
};

/* The salt tells apart helpers that have the same pid, at different times or in different namespaces. */
uint32_t mark_new_helper(void)
{
    return (uint32_t)(clock_now() / MICROSECOND % (1 << SALT_BITS)) << PID_BITS | (uint32_t)getpid();
}

static pid_t pid_of(uint32_t helper)
{
    return (pid_t)(helper % (1 << PID_BITS));
}

pid_t mark_find_helper(uint32_t helper)
{
    char text[sizeof "4194304 (" HELPER_NAME ") S"];
    pid_t pid = pid_of(helper);
    const char *name = pid && file_read(text, sizeof text, "/proc/%d/stat", pid) > 0
                           ? strstr(text, "(" HELPER_NAME ") ")
                           : nullptr;
    return name && name[strlen("(" HELPER_NAME ") ")] != 'Z' ? pid : 0;
}

/* A zombie has no program any more. */
bool mark_helper_has_ended(uint32_t helper)
{
    char path[32], program;
    sprintf(path, "/proc/%d/exe", pid_of(helper));
    return readlink(path, &program, 1) < 0 && errno == ENOENT;
}

uint32_t mark_hash(const struct cpuset *mask)
{
    uint64_t hash = 0;
    for (unsigned word = 0; word < CPUSET_WORDS; word++)
        if (mask->words[word])
            hash = text_hash(hash + word, &mask->words[word], sizeof *mask->words);
    return (uint32_t)(hash ^ hash >> 32) | 1;
}

static bool decode(uint64_t limit, struct mark *mark)
{
    bool is_mark = limit >> SIGNATURE_SHIFT == 1;
    limit = is_mark ? limit ^ UINT64_C(1) << SIGNATURE_SHIFT : 0;
    *mark = (struct mark){limit >> HELPER_SHIFT, (uint32_t)limit, limit >> CONFINED_SHIFT & 1,
                          limit >> LOWERED_SHIFT & 1};
    return is_mark;
}

bool mark_read(pid_t pid, struct mark *mark)
{
    struct rlimit limit;
    if (prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) == 0)
        return decode(limit.rlim_cur, mark);
    /* In a container, root may be refused the limits of a child that has become another user, and yet be able
     * to move it. */
    return errno == EPERM && geteuid() == 0 ? mark_inspect(pid, mark) : decode(0, mark);
}

bool mark_inspect(pid_t pid, struct mark *mark)
{
    static const char label[] = "Max file locks";
    char text[2048];
    const char *line =
        file_read(text, sizeof text, "/proc/%d/limits", pid) > 0 ? strstr(text, label) : nullptr;
    return decode(line ? strtoull(line + strlen(label), nullptr, 10) : 0, mark);
}

bool mark_write(pid_t pid, const struct mark *mark)
{
    struct rlimit limit;
    if (prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) < 0 || !(limit.rlim_cur >> SIGNATURE_SHIFT))
        return false;
    limit.rlim_cur = UINT64_C(1) << SIGNATURE_SHIFT | (uint64_t)mark->helper << HELPER_SHIFT |
                     (uint64_t)mark->lowered << LOWERED_SHIFT | (uint64_t)mark->confined << CONFINED_SHIFT |
                     mark->mask;
    return prlimit(pid, RLIMIT_LOCKS, &limit, nullptr) == 0;
}

void mark_set_moving(bool moving)
{
    mark_write(0, &(struct mark){MARK_EXEMPT, moving});
}

void mark_await_move(void)
{
    struct mark own, helpers;
    pid_t helper = mark_read(0, &own) ? mark_find_helper(own.helper) : 0;
    uint64_t deadline = clock_now() + SECOND; /* the helper may have been stopped */
    while (helper && mark_inspect(helper, &helpers) && helpers.mask && clock_now() < deadline)
        usleep(200);
}

#include "daemon/ledger/users.h"

#include "daemon/memory.h"

static bool has_nothing_to_count(const struct user *user, uint64_t now)
{
    return !user->connections && !user->processes && user->requests.paid_until < now &&
           user->calls.paid_until < now && user->reports.paid_until < now;
}

struct user *users_get(struct users *users, uid_t uid)
{
    struct user *found = nullptr;
    uint64_t now = clock_coarse();
    for (struct user *user = LIST_FIRST(users), *next; user; user = next) {
        next = LIST_NEXT(user, link);
        if (user->uid == uid) {
            found = user;
        } else if (has_nothing_to_count(user, now)) {
            LIST_REMOVE(user, link);
            free(user);
        }
    }
    if (!found) {
        found = NEW(struct user, 1);
        found->uid = uid;
        LIST_INSERT_HEAD(users, found, link);
    }
    return found;
}

void users_clear(struct users *users)
{
    for (struct user *user = LIST_FIRST(users), *next; user; user = next) {
        next = LIST_NEXT(user, link);
        free(user);
    }
    LIST_INIT(users);
}

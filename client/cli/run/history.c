#include "client/cli/run/history.h"

#include <sys/mman.h>

#include "common/sys/mark.h"

struct history *history_new(void)
{
    void *memory =
        mmap(nullptr, sizeof(struct history), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? nullptr : memory;
}

const struct given *history_add(struct history *history, pid_t member, const struct cpuset *mask,
                                const struct cpuset *affinity)
{
    uint32_t hash = mark_hash(mask);
    struct given *stalest = history->entries;
    bool is_first = true;
    FOREACH_GIVEN(given, history)
    {
        if (given->member == member && given->hash == hash) {
            given->used_at = ++history->uses;
            return nullptr;
        }
        is_first &= given->member != member;
        if (given->is_first != stalest->is_first ? stalest->is_first : given->used_at < stalest->used_at)
            stalest = given;
    }
    struct given *entry = history->count < HISTORY_LENGTH ? &history->entries[history->count++] : stalest;
    *entry = (struct given){member, hash, ++history->uses, is_first, *mask, *affinity};
    return entry;
}

void history_end(struct history *history, pid_t member)
{
    FOREACH_GIVEN(given, history)
    given->is_first &= given->member != member;
}

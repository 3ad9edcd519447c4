#include "client/cli/top/view.h"

#include <stdlib.h>
#include <string.h>

/* A job's reserved ranks share a pid, so their order tells them apart. */
static const char *identify(char *key, size_t size, const struct member *member, int ordinal)
{
    snprintf(key, size, "%d %d %s", member->pid, member->reserved ? ordinal : -1, member->job->id);
    return key;
}

void view_update(struct view *view, json_t *reply)
{
    ledger_load(&view->ledger, reply);
    const struct member *members = view->ledger.members;
    int count = view->ledger.member_count;
    struct trace *traces = allocate(count, sizeof *traces);
    bool *taken = allocate(count, sizeof *taken);
    json_t *places = json_object();

    for (int i = 0, ordinal = 0; i < count; i++) {
        char key[128];
        ordinal = i && members[i - 1].job == members[i].job ? ordinal + 1 : 0;
        const json_t *place = json_object_get(view->places, identify(key, sizeof key, &members[i], ordinal));
        json_object_set_new(places, key, json_integer(i));
        struct trace *trace = &traces[i];
        *trace = place ? view->traces[json_integer_value(place)] : (struct trace){.slot = -1};
        if (trace->slot >= 0 && trace->slot < count)
            taken[trace->slot] = true;
        memmove(trace->use + 1, trace->use, sizeof trace->use - sizeof *trace->use);
        trace->use[0] = members[i].threads ? (float)members[i].use / (float)members[i].threads : 0;
        trace->samples += trace->samples < HISTORY;
    }
    for (int i = 0, slot = 0; i < count; i++) {
        if (traces[i].slot >= 0)
            continue;
        while (taken[slot])
            slot++;
        traces[i].slot = slot++;
    }

    free(taken);
    free(view->traces);
    json_decref(view->places);
    view->traces = traces;
    view->places = places;
}

void view_clear(struct view *view)
{
    ledger_clear(&view->ledger);
    free(view->traces);
    json_decref(view->places);
}

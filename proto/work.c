#include "proto/work.h"

#include <stdint.h>

static const char *const names[WORK_FIGURES] = {"main",      "threads",     "loaders",  "others",
                                                "main_wait", "loader_wait", "data_wait"};

struct work work_means(struct work totals)
{
    for (int i = 0; i < WORK_FIGURES && totals.seconds > 0; i++)
        totals.figures[i] /= totals.seconds;
    return totals;
}

static json_t *thousandths(double value)
{
    return json_real((double)(int64_t)(value * 1000 + 0.5) / 1000);
}

json_t *work_encode(const struct work *work)
{
    if (work->seconds <= 0)
        return nullptr;
    json_t *json = json_pack("{s:o, s:i, s:i, s:b}", "seconds", thousandths(work->seconds), "workers",
                             work->workers, "worker_starts", work->worker_starts, "tuned", work->tuned);
    for (int i = 0; i < WORK_FIGURES; i++)
        if (i != WORK_DATA_WAIT || work->knows_data_wait)
            json_object_set_new_nocheck(json, names[i], thousandths(work->figures[i]));
    return json;
}

struct work work_decode(const json_t *json)
{
    struct work work = {
        .seconds = json_number_value(json_object_get(json, "seconds")),
        .knows_data_wait = json_object_get(json, names[WORK_DATA_WAIT]) != nullptr,
        .tuned = json_is_true(json_object_get(json, "tuned")),
        .workers = json_integer_value(json_object_get(json, "workers")),
        .worker_starts = json_integer_value(json_object_get(json, "worker_starts")),
    };
    for (int i = 0; i < WORK_FIGURES; i++)
        work.figures[i] = json_number_value(json_object_get(json, names[i]));
    return work;
}

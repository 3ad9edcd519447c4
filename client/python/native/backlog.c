#include "client/python/native/backlog.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/clock.h"
#include "common/sys/cpuset.h"

constexpr useconds_t WAIT_FOR_BATCH_US = 2000;
/* A count that has fallen stays down this long, so that short tasks spend little time in that wait. */
constexpr uint64_t PAUSE_AFTER_FALL = 200 * MILLISECOND;

void backlog_state(int pipe, unsigned tasks)
{
    fcntl(pipe, F_SETLK, &(struct flock){.l_type = F_RDLCK, .l_len = tasks});
    fcntl(pipe, F_SETLK, &(struct flock){.l_type = F_UNLCK, .l_start = tasks});
}

static unsigned divide(int pipe, unsigned budget, unsigned least)
{
    struct flock stated = {.l_type = F_WRLCK};
    if (fcntl(pipe, F_GETLK, &stated) < 0 || stated.l_type == F_UNLCK || !stated.l_len)
        return least;
    /* The budget is from when the pool started. If a neighbour has arrived since, the mask has narrowed. */
    struct cpuset mask;
    if (budget / stated.l_len > least && cpuset_get_affinity(0, &mask) == 0)
        budget = smaller(budget, cpuset_count(&mask));
    return larger(budget / stated.l_len, least);
}

unsigned backlog_choose_count(int pipe, unsigned budget, unsigned least, unsigned present)
{
    static uint64_t may_rise_at;
    unsigned count = divide(pipe, budget, least);
    if (count == present || (count > present && clock_now() < may_rise_at))
        return present;
    if (count > present) {
        usleep(WAIT_FOR_BATCH_US);
        count = divide(pipe, budget, least);
    }
    if (count <= present)
        may_rise_at = clock_now() + PAUSE_AFTER_FALL;
    return count;
}

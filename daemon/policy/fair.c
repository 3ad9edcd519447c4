#include "daemon/policy/fair.h"

#include "common/rules/formula.h"

struct claim_list fair_take(const struct claim *claims, struct claim_list *rest, enum fair_level level)
{
    const struct claim *first = &claims[rest->indices[0]];
    struct claim_list taken = {rest->indices, 1};
    for (; level != BY_MEMBER && taken.count < rest->count; taken.count++) {
        const struct claim *next = &claims[rest->indices[taken.count]];
        if (next->uid != first->uid || (level == BY_JOB && next->job != first->job))
            break;
    }
    rest->indices += taken.count;
    rest->count -= taken.count;
    return taken;
}

unsigned fair_count(const struct claim *claims, struct claim_list list, enum fair_level level)
{
    unsigned count = 0;
    for (; list.count; count++)
        fair_take(claims, &list, level);
    return count;
}

static unsigned sum(struct claim_list list, const unsigned *amounts)
{
    unsigned total = 0;
    for (unsigned i = 0; i < list.count; i++)
        total += amounts[list.indices[i]];
    return total;
}

static unsigned sum_up_to(const struct claim *claims, struct claim_list list, const unsigned *amounts,
                          enum fair_level level, unsigned most_each)
{
    unsigned total = 0;
    while (list.count)
        total += smaller(sum(fair_take(claims, &list, level), amounts), most_each);
    return total;
}

static void split(const struct claim *claims, struct claim_list list, unsigned *amounts, unsigned total,
                  bool use_all, enum fair_level level)
{
    if (sum(list, amounts) <= total)
        return;
    if (list.count == 1) {
        amounts[list.indices[0]] = total;
        return;
    }
    unsigned fits = 0;
    for (unsigned most = total; fits < most;) {
        unsigned middle = most - (most - fits) / 2;
        if (sum_up_to(claims, list, amounts, level, middle) <= total)
            fits = middle;
        else
            most = middle - 1;
    }
    unsigned remainder = use_all ? total - sum_up_to(claims, list, amounts, level, fits) : 0;
    while (list.count) {
        struct claim_list part = fair_take(claims, &list, level);
        bool one_more = remainder && sum(part, amounts) > fits;
        remainder -= one_more;
        split(claims, part, amounts, fits + one_more, use_all, level == BY_USER ? BY_JOB : BY_MEMBER);
    }
}

void fair_split(const struct claim *claims, struct claim_list list, unsigned *amounts, unsigned total,
                bool use_all)
{
    split(claims, list, amounts, total, use_all, BY_USER);
}

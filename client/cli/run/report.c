#include "client/cli/run/report.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/events.h"
#include "client/cli/shared/ledger.h"
#include "client/cli/shared/output.h"
#include "common/sys/clock.h"

enum { PATIENCE_MS = 100, SETTLE_MS = 500 };

/* Below this, start-up is most of the run and the daemon has hardly sampled it. */
constexpr double LEAST_SECONDS = 1;
/* Below this, a diagnosis would be one of the job's start-up. */
constexpr double LEAST_DIAGNOSED_SECONDS = 3;

static void note_event(struct job_report *report, json_t *event)
{
    json_t *json = json_object_get(event, "member");
    if (json) {
        struct member member = member_decode(json);
        char pid[NUMBER_SIZE];
        text_optional(pid, member.pid);
        if (strcmp(field_text(event, "event"), "left") != 0) {
            json_object_set(report->running, pid, json);
        } else {
            json_object_del(report->running, pid);
            /* One that leaves without a budget turned out to be the ranks' launcher. */
            if (member.budget)
                json_array_append(report->ended, json);
        }
    }
    json_decref(event);
}

void report_connect(struct job_report *report)
{
    char path[SOCKET_PATH_SIZE];
    json_t *first = nullptr;
    if (address_connect(&report->client, PATIENCE_MS * MILLISECOND, path) < 0)
        return;
    if (events_subscribe(&report->client, report->job) == 0 && varlink_reply(&report->client, &first) == 0) {
        /* The first reply proves the subscription, so no event of even the shortest job is missed. */
        note_event(report, first);
    } else {
        json_decref(first);
        varlink_client_close(&report->client);
    }
}

void report_receive(struct job_report *report)
{
    if (report->client.socket < 0)
        return;
    json_t *event;
    int result;
    while ((result = events_next(&report->client, &event)) == 0)
        note_event(report, event);
    if (result != -EAGAIN)
        varlink_client_close(&report->client);
}

void report_settle(struct job_report *report)
{
    uint64_t deadline = clock_now() + SETTLE_MS * MILLISECOND;
    if (report->client.socket < 0)
        report_connect(report);
    report_receive(report);
    for (uint64_t now;
         report->client.socket >= 0 && json_object_size(report->running) && (now = clock_now()) < deadline;) {
        poll(&(struct pollfd){.fd = report->client.socket, .events = POLLIN}, 1,
             (deadline - now) / MILLISECOND + 1);
        report_receive(report);
    }
}

enum verdict { TOO_SHORT, WAITED, SATURATED, IDLE };

static enum verdict judge(const json_t *rank)
{
    double seconds = field_number(rank, "seconds"), waited = field_number(rank, "wait_seconds");
    if (seconds < LEAST_SECONDS)
        return TOO_SHORT;
    if (waited > 0.25 * seconds && waited > 0.25 * field_number(rank, "cpu_seconds"))
        return WAITED;
    return field_number(rank, "saturated_seconds") >= 0.5 * seconds ? SATURATED : IDLE;
}

static void print_rank(const struct member *member)
{
    static const char *const verdicts[] = {
        [TOO_SHORT] = "too short to say",
        [WAITED] = "no, CPUs short",
        [SATURATED] = "likely",
        [IDLE] = "no, threads idle",
    };
    const json_t *json = member->json;
    double seconds = field_number(json, "seconds"), per_second = seconds > 0 ? 1 / seconds : 0;
    char rank[NUMBER_SIZE];
    fprintf(stderr, "%4s %7d %6d %7d %8.1f %5.1f %7.1f %5.1f %4.0f%% %s\n", text_optional(rank, member->rank),
            member->pid, member->budget, member->threads, field_number(json, "cpu_seconds"),
            field_number(json, "cpu_seconds") * per_second, field_number(json, "wait_seconds"),
            field_number(json, "loan_seconds") * per_second,
            100 * field_number(json, "saturated_seconds") * per_second, verdicts[judge(json)]);
}

static void print_work(const struct member *member)
{
    const double *figures = member->work.figures;
    char rank[NUMBER_SIZE], data[NUMBER_SIZE] = "-";
    if (member->work.knows_data_wait)
        snprintf(data, sizeof data, "%.0f%%", 100 * figures[WORK_DATA_WAIT]);
    fprintf(stderr, "%4s %7d %6.1f %7.1f %8.1f %6.1f %8.0f%% %9s\n", text_optional(rank, member->rank),
            member->pid, figures[WORK_MAIN], figures[WORK_THREADS], figures[WORK_LOADERS],
            figures[WORK_OTHERS], 100 * figures[WORK_MAIN_WAIT], data);
}

/* Where each rank's time went over the whole run, and the diagnosis of the one that mattered most. */
static void print_diagnosis(struct member *ranks, size_t count)
{
    size_t measured = 0;
    for (size_t i = 0; i < count; i++) {
        ranks[i].work = work_means(work_decode(json_object_get(ranks[i].json, "work_seconds")));
        if (ranks[i].work.seconds < LEAST_DIAGNOSED_SECONDS)
            continue;
        if (!measured)
            fputs("\nRANK     PID   MAIN THREADS  LOADERS OTHERS  CPU-WAIT DATA-WAIT\n", stderr);
        print_work(&ranks[i]);
        ranks[measured++] = ranks[i];
    }
    if (!measured)
        return;
    bool stands_out;
    const struct member *chosen = members_find_slowest(ranks, measured, &stands_out);
    struct situation situation = member_situation(chosen);
    struct diagnosis diagnosis = diagnose(&situation);
    char which[SLOWEST_SIZE] = "";
    if (measured > 1)
        slowest_text(which, chosen, stands_out);
    output_wrap(stderr, 0, "%s%s%s %s", which, *which ? " " : "", diagnosis.text, diagnosis.advice);
}

static int compare_ranks(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    return a->rank != b->rank ? (a->rank > b->rank) - (a->rank < b->rank) : a->pid - b->pid;
}

static double seconds_of(struct timeval time)
{
    return (double)time.tv_sec + (double)time.tv_usec / 1e6;
}

void report_print(const struct job_report *report, const struct rusage *usage, uint64_t ended)
{
    double elapsed = (double)(ended - report->started) / SECOND;
    double cpu = seconds_of(usage->ru_utime) + seconds_of(usage->ru_stime);
    fprintf(stderr, "allot: the job ran for %.2f s and used %.2f s of CPU time (%.1f CPUs)\n", elapsed, cpu,
            cpu / elapsed);

    size_t count = json_array_size(report->ended), running = json_object_size(report->running), i;
    struct member *ranks = allocate(count, sizeof *ranks);
    json_t *json;
    json_array_foreach(report->ended, i, json)
        ranks[i] = member_decode(json);
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    if (count)
        fputs("RANK     PID BUDGET THREADS    CPU-S   USE  WAIT-S  LOAN  BUSY MORE THREADS?\n", stderr);
    for (i = 0; i < count; i++)
        print_rank(&ranks[i]);
    for (i = 0; i < count; i++)
        if (*ranks[i].note && json_object_get(ranks[i].json, "applied"))
            cli_warn("process %d (%s): %s", ranks[i].pid, ranks[i].mode, ranks[i].note);
    print_diagnosis(ranks, count);
    free(ranks);

    if (running)
        fprintf(stderr, "allot: no figures for %zu rank%s that the daemon has not seen end\n", running,
                plural(running));
    else if (!count)
        fprintf(stderr, "allot: no figures by rank, since %s\n",
                report->client.socket >= 0 ? "none was found" : "no daemon followed the job");
}

void report_clear(struct job_report *report)
{
    varlink_client_close(&report->client);
    json_decref(report->running);
    json_decref(report->ended);
}

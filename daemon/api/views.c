#include "daemon/api/views.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "common/sys/text.h"
#include "daemon/memory.h"

char *view_job_id(char text[JOB_ID_SIZE], uint64_t job)
{
    sprintf(text, "%016" PRIx64, job);
    return text;
}

static char *view_text(json_t *value)
{
    char *text = must(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(12)));
    json_decref(value);
    return text;
}

static double rounded(double value)
{
    return round(value * 1000) / 1000;
}

static json_t *cpus_text(const struct cpuset *cpus)
{
    char text[CPUSET_TEXT_SIZE];
    return json_string(cpuset_format(cpus, text));
}

static json_t *cores_text(const struct node *node, struct core_list list)
{
    struct cpuset cpus = {0};
    node_add_cpus(node, list, NULL, &cpus);
    return cpus_text(&cpus);
}

static json_t *inert_text(const char *text)
{
    char copy[256];
    return json_string(text_copy_inert(copy, sizeof copy, text ? text : ""));
}

static json_t *view_node(const struct ledger *ledger)
{
    const struct node *node = ledger->machine.node;
    return json_pack("{s:i, s:i, s:i, s:i, s:o, s:b, s:b, s:f}", "processors", node->processors, "cores",
                     node->core_count, "devices", node->device_count, "divisor", node->divisor, "reserved",
                     cpus_text(&ledger->machine.config.reserved), "lending", node->lending, "simulated",
                     ledger->machine.topology_path != NULL, "outside_load", rounded(ledger->outside_load));
}

static json_t *view_devices(const struct node *node)
{
    json_t *devices = json_array();
    for (unsigned i = 0; i < node->device_count; i++)
        json_array_append_new(
            devices, json_pack("{s:s, s:s, s:i, s:i, s:o}", "address", node->devices[i].pci.address, "vendor",
                               vendors[node->devices[i].vendor].name, "numa", node->device_numa[i], "share",
                               formula(node->processors, node->device_count, node->divisor, 1, 1), "home",
                               cores_text(node, node->homes[i])));
    return devices;
}

static json_t *view_cores(const struct ledger *ledger)
{
    const struct node *node = ledger->machine.node;
    json_t *cores = json_array();
    for (unsigned i = 0; i < node->core_count; i++)
        json_array_append_new(
            cores,
            json_pack("{s:o, s:i, s:i, s:f}", "cpus", cores_text(node, (struct core_list){&(uint16_t){i}, 1}),
                      "numa", node->domains[node->cores[i].domain].numa, "device", -1, "busy",
                      ledger->core_busy && ledger->process_count ? rounded(ledger->core_busy[i]) : 0));
    for (unsigned device = node->device_count; device--;)
        for (unsigned i = 0; i < node->homes[device].count; i++)
            json_object_set_new(json_array_get(cores, node->homes[device].cores[i]), "device",
                                json_integer(device));
    return cores;
}

static json_t *view_caps(const struct ledger *ledger)
{
    char id[JOB_ID_SIZE];
    json_t *caps = json_array();
    for (const struct cap *cap = ledger->caps; cap < ledger->caps + ledger->cap_count; cap++)
        json_array_append_new(
            caps, cap->job
                      ? json_pack("{s:s, s:i}", "job_id", view_job_id(id, cap->job), "threads", cap->threads)
                      : json_pack("{s:I, s:i}", "uid", (json_int_t)cap->uid, "threads", cap->threads));
    return caps;
}

/* Jobs and members are most of the reply, and most are as they were, so their text is kept and spliced in. */
void view_status(FILE *out, const struct ledger *ledger, const char *socket_path, bool with_cores)
{
    char id[JOB_ID_SIZE];
    char *head = view_text(json_pack("{s:o, s:I, s:o, s:o, s:o*, s:o}", "ledger", inert_text(socket_path),
                                     "owner", (json_int_t)geteuid(), "node", view_node(ledger), "devices",
                                     view_devices(ledger->machine.node), "cores",
                                     with_cores ? view_cores(ledger) : NULL, "caps", view_caps(ledger)));
    fprintf(out, "%.*s,\"jobs\":[", (int)strlen(head) - 1, head);
    free(head);
    const struct job *job;
    TAILQ_FOREACH(job, &ledger->jobs, in_ledger)
        fprintf(out, "{\"id\":\"%s\",\"name\":%s,\"uid\":%u,\"pid\":%d,\"ranks\":%u}%s",
                view_job_id(id, job->id), job->quoted_name, job->uid, TAILQ_FIRST(&job->processes)->pid,
                job->seats, TAILQ_NEXT(job, in_ledger) ? "," : "");
    fputs("],\"members\":[", out);
    for (unsigned seat = 0; seat < ledger->seat_count; seat++) {
        struct process *process = ledger->seats[seat].process;
        char *unkept = NULL, **text = ledger->seats[seat].reserved ? &unkept : &process->view;
        if (!*text)
            *text = view_member(ledger, process, (int)seat);
        fputs(*text, out);
        fputs(seat + 1 < ledger->seat_count ? "," : "", out);
        free(unkept);
    }
    fputs("]}", out);
}

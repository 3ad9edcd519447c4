#include "daemon/node/cpu_load.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/sys/clock.h"
#include "common/sys/file.h"

void cpu_load_read(struct cpu_load *load, const struct node *node, uint64_t now)
{
    enum { BUSY_FIELDS = 3 }; /* user, nice and system: the time that some process is charged for */
    float busy[MAX_CPUS] = {};
    float ticks_passed = (float)(now - load->read_at + 1) / SECOND * (float)sysconf(_SC_CLK_TCK);
    char *text = file_load(nullptr, "/proc/stat");
    for (char *rest = text; rest && (rest = strstr(rest, "\ncpu"));) {
        unsigned long cpu = strtoul(rest + strlen("\ncpu"), &rest, 10) % MAX_CPUS;
        uint64_t ticks = 0;
        for (int field = 0; field < BUSY_FIELDS; field++)
            ticks += strtoull(rest, &rest, 10);
        if (load->busy_ticks[cpu] && ticks > load->busy_ticks[cpu])
            busy[cpu] = (float)(ticks - load->busy_ticks[cpu]) / ticks_passed;
        load->busy_ticks[cpu] = ticks;
    }
    free(text);

    load->read_at = now;
    load->total = 0;
    for (unsigned index = 0; index < node->core_count; index++) {
        float sum = 0;
        for (unsigned i = 0; i < node->cores[index].cpu_count; i++)
            sum += busy[node->cores[index].cpus[i]];
        load->core_busy[index] = sum < 1 ? sum : 1;
        load->total += sum;
    }
}

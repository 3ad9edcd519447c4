/* Cgroup files. The input is mountinfo, /proc/PID/cgroup, two quotas, a period and a cpuset, separated by
 * '|'. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/sys/cgroup.h"
#include "tests/fuzz/fuzz.h"

static const char *next_field(char **rest)
{
    const char *field = strsep(rest, "|");
    return field ? field : "";
}

static void write_both(const char *v1_name, const char *v2_name, const char *text)
{
    fuzz_write(v1_name, text, strlen(text));
    fuzz_write(v2_name, text, strlen(text));
}

static void check_cpu_list(const char *text)
{
    struct cpuset parsed, again;
    char formatted[CPUSET_TEXT_SIZE];
    if (cpuset_parse(&parsed, text) == 0)
        assert(cpuset_parse(&again, cpuset_format(&parsed, formatted)) == 0 && cpuset_equal(&parsed, &again));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = fuzz_text(data, size), *rest = text;
    struct cgroup_mounts mounts;
    cgroup_parse_mounts(&mounts, strsep(&rest, "|"), "");

    /* Whatever was mounted is moved to where the input's files are. */
    struct cgroup_mount *hierarchies[] = {&mounts.cpu, &mounts.cpuset, &mounts.unified};
    for (size_t i = 0; i < 3; i++)
        if (*hierarchies[i]->point)
            snprintf(hierarchies[i]->point, sizeof hierarchies[i]->point, "%s", fuzz_directory());
    char job[PATH_MAX];
    snprintf(job, sizeof job, "%s/job", fuzz_directory());
    mkdir(job, 0700);

    const char *membership = next_field(&rest);
    write_both("cpu.cfs_quota_us", "cpu.max", next_field(&rest));
    write_both("job/cpu.cfs_quota_us", "job/cpu.max", next_field(&rest));
    write_both("cpu.cfs_period_us", "job/cpu.cfs_period_us", next_field(&rest));
    const char *cpus = next_field(&rest);
    write_both("job/cpuset.effective_cpus", "job/cpuset.cpus.effective", cpus);
    check_cpu_list(cpus);

    struct cgroup_limits limits;
    cgroup_read_limits(&limits, &mounts, membership);
    assert(limits.quota_count <= MAX_QUOTAS);
    for (unsigned i = 0; i < limits.quota_count; i++) {
        const struct cgroup_quota *quota = &limits.quotas[i];
        assert(quota->millicpus && quota->directory_length <= strlen(limits.quota_directory));
        assert(i == 0 || quota->millicpus < quota[-1].millicpus);
    }
    free(text);
    return 0;
}

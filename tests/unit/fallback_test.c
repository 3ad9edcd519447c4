/* Budgets without a daemon, on a made-up node of 96 CPUs. The linker swaps in its CPUs, devices and quota. */
#include <errno.h>
#include <stdlib.h>

#include "client/lib/membership/join.h"
#include "common/rules/devices.h"
#include "common/rules/identity.h"
#include "common/sys/cgroup.h"
#include "tests/unit/unit.h"

static int devices_on_bus;
static unsigned quota_millicpus, cores = 48;

int __wrap_cpuset_online(struct cpuset *set)
{
    return cpuset_parse(set, "0-95");
}

/* The only such file that is read lists the CPUs of one core. */
int __wrap_cpuset_read_file(struct cpuset *set, const char *path)
{
    unsigned core = strtoul(path + strcspn(path, "0123456789"), nullptr, 10) % cores;
    *set = (struct cpuset){};
    for (unsigned cpu = core; cpu < 96; cpu += cores)
        cpuset_add(set, cpu);
    return 0;
}

int __wrap_devices_scan(struct device *devices, const char *directory, const struct pci_id *further,
                        size_t count)
{
    (void)directory, (void)further, (void)count;
    for (int i = 0; i < devices_on_bus; i++)
        devices[i] = (struct device){.vendor = NVIDIA};
    return devices_on_bus;
}

void __wrap_cgroup_read_limits(struct cgroup_limits *limits, const struct cgroup_mounts *mounts,
                               const char *membership)
{
    (void)mounts, (void)membership;
    limits->quota_count = quota_millicpus > 0;
    limits->quotas[0].millicpus = quota_millicpus;
}

/* `text` is a request in JSON, with ' for ". */
static unsigned threads(const char *text)
{
    char json[512] = "";
    for (size_t i = 0; text[i]; i++)
        json[i] = (char)(text[i] == '\'' ? '"' : text[i]);
    json_t *parsed = json_loads(json, 0, NULL);
    struct request request = EMPTY_REQUEST;
    assert_null(request_decode(&request, parsed, variable_matters));
    struct admission admission = {};
    join_fallback(&request, &admission);
    json_decref(parsed);
    request_clear(&request);
    return admission.threads;
}

static void the_formula_counts_the_nodes_devices(void **)
{
    devices_on_bus = 8;
    assert_int_equal(threads("{}"), 6);
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '3'}}"), 6);
    assert_int_equal(threads("{'ranks': 16}"), 3);
    assert_int_equal(threads("{'ranks': 4, 'environment': {'CUDA_VISIBLE_DEVICES': '0,1'}}"), 3);
}

#define SLURM_JOB "'environment': {'SLURM_JOB_ID': '1', 'SLURM_CPUS_ON_NODE': '32', 'SLURM_JOB_GPUS': '3'}"

static void a_slurm_job_is_a_node_of_its_own_only_if_it_is_confined(void **)
{
    devices_on_bus = 8;
    assert_int_equal(threads("{'affinity': '0-15,48-63', " SLURM_JOB "}"), 16);
    assert_int_equal(threads("{'affinity': '0-95', " SLURM_JOB "}"), 6);
}

static void only_a_process_that_sees_a_device_is_halved(void **)
{
    devices_on_bus = 0;
    assert_int_equal(threads("{'affinity': '0-3,48-51'}"), 4);
    cores = 96;
    assert_int_equal(threads("{}"), 96);
    devices_on_bus = 8;
    assert_int_equal(threads("{}"), 6);
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': ''}}"), 12);
    cores = 48;
}

static void without_accelerators_the_ranks_split_one_share(void **)
{
    devices_on_bus = 0;
    assert_int_equal(threads("{}"), 48);
    assert_int_equal(threads("{'environment': {'LOCAL_RANK': '1', 'LOCAL_WORLD_SIZE': '4'}}"), 12);
    assert_int_equal(threads("{'script': true}"), 0);
}

static void one_device_on_an_unreadable_bus_is_taken_for_one_of_eight(void **)
{
    devices_on_bus = -ENOENT;
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '0'}}"), 6);
    assert_int_equal(threads("{'device_nodes': ['nvidia7']}"), 6);
    assert_int_equal(threads("{'device_nodes': ['nvidia0', 'nvidia1']}"), 24);
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '0,1,2,3'}}"), 12);
}

static void the_users_count_stands(void **)
{
    devices_on_bus = 8;
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '20'}}"), 20);
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '20', 'CINN_NUM_THREADS': '2'}}"), 2);
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '1', 'TORCHELASTIC_RUN_ID': 'none'}}"), 6);
}

static void confinement_caps_the_sum(void **)
{
    devices_on_bus = 8;
    assert_int_equal(threads("{'ranks': 2, 'affinity': '8-15'}"), 4);
    quota_millicpus = 4000;
    assert_int_equal(threads("{'ranks': 2}"), 2);
    assert_int_equal(threads("{'script': true}"), 1);
    assert_int_equal(threads("{'guessed': true}"), 1);
    assert_int_equal(threads("{}"), 4);
    quota_millicpus = 500;
    assert_int_equal(threads("{}"), 1);
    quota_millicpus = 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_formula_counts_the_nodes_devices),
        cmocka_unit_test(without_accelerators_the_ranks_split_one_share),
        cmocka_unit_test(one_device_on_an_unreadable_bus_is_taken_for_one_of_eight),
        cmocka_unit_test(a_slurm_job_is_a_node_of_its_own_only_if_it_is_confined),
        cmocka_unit_test(only_a_process_that_sees_a_device_is_halved),
        cmocka_unit_test(the_users_count_stands),
        cmocka_unit_test(confinement_caps_the_sum),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

/* Budgets without a daemon, on a made-up node of 96 CPUs. The linker swaps in its CPUs, devices and quota. */
#include <errno.h>
#include <unistd.h>

#include "client/lib/membership/join.h"
#include "common/rules/devices.h"
#include "common/rules/identity.h"
#include "common/sys/cgroup.h"
#include "tests/unit/unit.h"

static int devices_on_bus;
static unsigned quota_millicpus;

long __real_sysconf(int name);

long __wrap_sysconf(int name)
{
    return name == _SC_NPROCESSORS_ONLN ? 96 : __real_sysconf(name);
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
    struct admission admission = {0};
    join_fallback(&request, &admission);
    json_decref(parsed);
    request_clear(&request);
    return admission.threads;
}

static void the_formula_counts_the_nodes_devices(void **state)
{
    (void)state;
    devices_on_bus = 8;
    assert_int_equal(threads("{}"), 6);
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '3'}}"), 6);
    assert_int_equal(threads("{'ranks': 16}"), 3);
    assert_int_equal(threads("{'ranks': 4, 'environment': {'CUDA_VISIBLE_DEVICES': '0,1'}}"), 3);
    assert_int_equal(
        threads("{'environment': {'SLURM_JOB_ID': '1', 'SLURM_CPUS_ON_NODE': '32', 'SLURM_JOB_GPUS': '3'}}"),
        16);
}

static void without_accelerators_the_ranks_split_one_share(void **state)
{
    (void)state;
    devices_on_bus = 0;
    assert_int_equal(threads("{}"), 48);
    assert_int_equal(threads("{'environment': {'LOCAL_RANK': '1', 'LOCAL_WORLD_SIZE': '4'}}"), 12);
    assert_int_equal(threads("{'script': true}"), 0);
}

static void one_device_on_an_unreadable_bus_is_taken_for_one_of_eight(void **state)
{
    (void)state;
    devices_on_bus = -ENOENT;
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '0'}}"), 6);
    assert_int_equal(threads("{'device_nodes': ['nvidia7']}"), 6);
    assert_int_equal(threads("{'device_nodes': ['nvidia0', 'nvidia1']}"), 24);
    assert_int_equal(threads("{'environment': {'CUDA_VISIBLE_DEVICES': '0,1,2,3'}}"), 12);
}

static void the_users_count_stands(void **state)
{
    (void)state;
    devices_on_bus = 8;
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '20'}}"), 20);
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '20', 'CINN_NUM_THREADS': '2'}}"), 2);
    assert_int_equal(threads("{'environment': {'OMP_NUM_THREADS': '1', 'TORCHELASTIC_RUN_ID': 'none'}}"), 6);
}

static void confinement_caps_the_sum(void **state)
{
    (void)state;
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
        cmocka_unit_test(the_users_count_stands),
        cmocka_unit_test(confinement_caps_the_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Reading cgroups, the PCI bus and the drivers' files, from made-up trees. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/rules/devices.h"
#include "common/rules/visible.h"
#include "common/sys/cgroup.h"
#include "daemon/node/discovery.h"
#include "tests/unit/unit.h"

#define V2 "30 24 0:26 / %1$s/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1                                                                                                   \
    "31 24 0:27 / %1$s/cpuset rw - cgroup cgroup rw,cpuset\n"                                                \
    "32 24 0:28 / %1$s/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"

static char tree[64];
static struct cgroup_limits limits;

static int make_tree(void **)
{
    return mkdtemp(memcpy(tree, "/tmp/allot-tree-XXXXXX", 23)) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_tree(void **)
{
    return nftw(tree, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *directory, const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s", tree, directory, name);
    for (char *slash = path + strlen(tree); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    int file = creat(path, 0666);
    assert_true(dprintf(file, "%s\n", text) > 0);
    close(file);
}

/* Returns the tightest quota, in thousandths of a CPU, or 0. */
static unsigned read_limits(const char *mountinfo_format, const char *membership)
{
    char mountinfo[1024];
    struct cgroup_mounts mounts;
    snprintf(mountinfo, sizeof mountinfo, mountinfo_format, tree);
    cgroup_parse_mounts(&mounts, mountinfo, "0::/\n");
    cgroup_read_limits(&limits, &mounts, membership);
    return limits.quota_count ? limits.quotas[limits.quota_count - 1].millicpus : 0;
}

static const char *cpus(void)
{
    static char text[CPUSET_TEXT_SIZE];
    return cpuset_format(&limits.cpus, text);
}

static void a_parents_quota_applies_to_an_unlimited_leaf(void **)
{
    put("v2/pod", "cpu.max", "400000 100000");
    put("v2/pod/leaf", "cpu.max", "max 100000");
    assert_int_equal(read_limits(V2, "0::/pod/leaf\n"), 4000);
    assert_int_equal(limits.quotas[0].directory_length, strlen(tree) + strlen("/v2/pod"));
}

static void the_tightest_of_many_quotas_is_kept(void **)
{
    static const char *const quotas[] = {"90 10", "80 10", "99 10", "70 10",
                                         "60 10", "50 10", "15 10", "40 10"};
    char directory[64] = "v2", *end = directory + 2;
    for (size_t i = 0; i < COUNT(quotas); i++) {
        end = stpcpy(end, "/a");
        put(directory, "cpu.max", quotas[i]);
    }
    assert_int_equal(read_limits(V2, "0::/a/a/a/a/a/a/a/a\n"), 1500);
}

static void weights_and_unlimited_quotas_are_no_limit(void **)
{
    put("v2/job", "cpu.weight", "1");
    put("v2/job", "cpu.max", "max 100000");
    assert_int_equal(read_limits(V2, "0::/job\n"), 0);
    put("cpu,cpuacct/job", "cpu.shares", "2");
    put("cpu,cpuacct/job", "cpu.cfs_quota_us", "-1");
    put("cpu,cpuacct/job", "cpu.cfs_period_us", "100000");
    assert_int_equal(read_limits(V1, "3:cpu,cpuacct:/job\n"), 0);
    assert_string_equal(cpus(), "");
}

static void v1_controllers_outrank_an_empty_v2_hierarchy(void **)
{
    put("cpu,cpuacct/job", "cpu.cfs_quota_us", "50000");
    put("cpu,cpuacct/job", "cpu.cfs_period_us", "100000");
    put("cpuset/other", "cpuset.effective_cpus", "0-3,8-11");
    assert_int_equal(read_limits(V2 V1, "4:cpuset:/other\n3:cpu,cpuacct:/job\n0::/\n"), 500);
    assert_string_equal(cpus(), "0-3,8-11");
}

static void the_nearest_ancestor_with_a_cpuset_gives_it(void **)
{
    put("v2", "cpuset.cpus.effective", "0-2047");
    put("v2/job", "cpuset.cpus.effective", "1024-1030");
    put("v2/job/step:0", "cgroup.procs", "");
    read_limits(V2, "0::/job/step:0\n");
    assert_string_equal(cpus(), "1024-1030");
}

static void a_container_sees_its_own_cgroup_at_the_mount_point(void **)
{
    static const char mount[] = "30 24 0:26 /docker/c1 %1$s/my\\040mount rw - cgroup2 cgroup2 rw\n";
    put("my mount", "cpu.max", "200000 100000");
    assert_int_equal(read_limits(mount, "0::/docker/c1\n"), 2000);
    assert_int_equal(read_limits(mount, "0::/docker/c1/inner\n"), 2000);
    assert_int_equal(read_limits(mount, "0::/docker/c12\n"), 0);
    assert_int_equal(read_limits(mount, "0::/elsewhere\n"), 0);
}

static void a_container_finds_its_neighbours_in_the_hierarchy_of_the_host(void **)
{
    static const char mounts[] = "30 24 0:26 /../../.. %1$s/host ro - cgroup2 cgroup2 rw\n"
                                 "31 24 0:26 / %1$s/own ro - cgroup2 cgroup2 rw\n";
    put("own", "cpu.max", "100000 100000");
    put("host/pods/a/daemon", "cpu.max", "100000 100000");
    put("host/pods/b/job", "cpu.max", "300000 100000");
    put("host/pods/b/job", "cgroup.procs", "0");
    put("host/system", "cpu.max", "400000 100000");
    /* Until it finds itself there, it keeps to its own mount. */
    assert_int_equal(read_limits(mounts, "0::/\n"), 1000);
    assert_int_equal(read_limits(mounts, "0::/../../b/job\n"), 0);

    char pids[32];
    sprintf(pids, "0\n%d\n0", getpid());
    put("host/pods/a/daemon", "cgroup.procs", pids);
    assert_int_equal(read_limits(mounts, "0::/\n"), 1000);
    assert_int_equal(read_limits(mounts, "0::/../../b/job\n"), 3000);
    assert_int_equal(read_limits(mounts, "0::/../../../system\n"), 4000);
    assert_int_equal(read_limits(mounts, "0::/../../../../system\n"), 0);
}

static void put_function(const char *address, const char *vendor, const char *model, const char *class)
{
    put(address, "vendor", vendor);
    put(address, "device", model);
    put(address, "class", class);
}

/* "address vendor" for each device that is found. */
static const char *scan(const struct pci_id *further, size_t further_count)
{
    static char text[1024];
    struct device devices[MAX_DEVICES];
    int count = devices_scan(devices, tree, further, further_count), used = 0;
    *text = '\0';
    for (int i = 0; i < count; i++)
        used += sprintf(text + used, "%s%.19s %s", i ? ", " : "", devices[i].pci.address,
                        vendors[devices[i].vendor].name);
    return text;
}

static void every_vendor_is_found_in_address_order(void **)
{
    put_function("10000:01:00.0", "0x1d95", "0x0002", "0x120000");
    put_function("a000:01:00.0", "0x1d22", "0x3684", "0x078000");
    put_function("0000:c1:00.0", "0x19e5", "0xd802", "0x120000");
    put_function("0000:b3:00.0", "0x1da3", "0x1020", "0x120000");
    put_function("0000:29:00.0", "0x8086", "0x0bd6", "0x038000");
    put_function("0000:1b:00.0", "0x1002", "0x74a1", "0x120000");
    put_function("0000:18:00.0", "0x10de", "0x2330", "0x030200");
    assert_string_equal(scan(nullptr, 0),
                        "0000:18:00.0 NVIDIA, 0000:1b:00.0 AMD, 0000:29:00.0 Intel, 0000:b3:00.0 Habana, "
                        "0000:c1:00.0 Ascend, a000:01:00.0 Kunlun, 10000:01:00.0 Graphcore");
}

static void integrated_graphics_are_not_devices(void **)
{
    put_function("0000:00:02.0", "0x8086", "0x46a6", "0x030000");
    put_function("0000:06:00.0", "0x1002", "0x1638", "0x030000");
    put_function("0000:06:00.2", "0x1022", "0x15df", "0x108000");
    assert_string_equal(scan(nullptr, 0), "");
    put_function("0000:01:00.0", "0x10de", "0x2520", "0x030000");
    put_function("0000:01:00.1", "0x10de", "0x228e", "0x040300");
    put_function("0000:03:00.0", "0x1002", "0x744c", "0x030000");
    put_function("0000:03:00.1", "0x1002", "0xab30", "0x040300");
    put_function("0000:04:00.0", "0x8086", "0x56a0", "0x030000");
    assert_string_equal(scan(nullptr, 0), "0000:01:00.0 NVIDIA, 0000:03:00.0 AMD, 0000:04:00.0 Intel");
}

static void management_graphics_switches_and_virtual_functions_are_not_devices(void **)
{
    put_function("0000:02:00.0", "0x1a03", "0x2000", "0x030000");
    put_function("0000:03:00.0", "0x19e5", "0x1711", "0x030000");
    put_function("0000:04:00.0", "0x1002", "0x515e", "0x030000");
    put_function("0000:05:00.0", "0x10de", "0x22a3", "0x068000");
    put_function("0000:18:00.0", "0x10de", "0x20b5", "0x030200");
    put_function("0000:18:00.4", "0x10de", "0x20b5", "0x030200");
    put("0000:18:00.4", "physfn/vendor", "0x10de");
    assert_string_equal(scan(nullptr, 0), "0000:18:00.0 NVIDIA");
}

static void the_admins_ids_add_to_the_table(void **)
{
    put_function("0000:01:00.0", "0x1e36", "0xc033", "0x120000");
    put_function("0000:02:00.0", "0x1e36", "0xc035", "0x120000");
    assert_string_equal(scan(&(struct pci_id){0x1e36, 0xc035}, 1), "0000:02:00.0 other");
    assert_string_equal(scan(&(struct pci_id){0x1e36, ANY_MODEL}, 1),
                        "0000:01:00.0 other, 0000:02:00.0 other");
}

static void an_unreadable_bus_is_not_an_empty_one(void **)
{
    struct device devices[MAX_DEVICES];
    char missing[sizeof tree + 8];
    sprintf(missing, "%s/missing", tree);
    assert_int_equal(devices_scan(devices, tree, nullptr, 0), 0);
    assert_int_equal(devices_scan(devices, missing, nullptr, 0), -ENOENT);
}

static void neuron_and_tpu_are_told_from_their_makers_network_cards(void **)
{
    put_function("0000:00:04.0", "0x1ae0", "0x005e", "0xff0000");
    put_function("0000:00:05.0", "0x1ae0", "0x0042", "0x020000");
    put_function("0000:10:1c.0", "0x1d0f", "0x7164", "0x088000");
    put_function("0000:10:1d.0", "0x1d0f", "0xefa1", "0x020000");
    put_function("0000:10:1e.0", "0x1d0f", "0x8061", "0x010802");
    assert_string_equal(scan(nullptr, 0), "0000:00:04.0 TPU, 0000:10:1c.0 Neuron");
}

static struct node node;

/* Card i is at bus 0x10 + i, and its node has the number `first` + i. */
static void make_cards(enum vendor vendor, unsigned count, unsigned first)
{
    node.device_count = count;
    for (unsigned i = 0; i < count; i++) {
        node.devices[i] = (struct device){.vendor = vendor};
        sprintf(node.devices[i].pci.address, "0000:%02x:00.0", (0x10 + i) & 0xff);
        sprintf(node.devices[i].node, "%s%u", vendors[vendor].node_prefix, first + i);
    }
}

/* The cards that a process sees, in its order. It may open only `device_node`, unless that is null. */
static const char *seen_cards(char *device_node)
{
    static char text[MAX_DEVICES + 1];
    struct request request = EMPTY_REQUEST;
    struct visibility visibility;
    request.lists_device_nodes = device_node;
    request.device_nodes = (struct strings){device_node, device_node ? strlen(device_node) + 1 : 0};
    visible_resolve(&visibility, node.devices, node.device_count, &request);
    for (unsigned i = 0; i < visibility.seen.count; i++)
        text[i] = (char)('0' + visibility.seen.devices[i]);
    text[visibility.seen.count] = '\0';
    return text;
}

static void amd_cards_are_numbered_as_kfd_lists_them_or_else_by_render_node(void **)
{
    make_cards(AMD, 3, 128);
    sprintf(node.devices[0].node, "renderD140");
    put("0", "properties", "cpu_cores_count 64\nsimd_count 0\nlocation_id 0\ndomain 0");
    put("1", "properties", "cpu_cores_count 0\nsimd_count 440\nlocation_id 4608\ndomain 0");
    put("2", "properties", "cpu_cores_count 0\nsimd_count 440\nlocation_id 4096\ndomain 0");
    put("3", "properties", "");
    discover_amd_order(&node, tree);
    assert_string_equal(seen_cards(nullptr), "120");
    put("3", "properties", "cpu_cores_count 0\nsimd_count 440\nlocation_id 4352\ndomain 0");
    discover_amd_order(&node, tree);
    assert_string_equal(seen_cards(nullptr), "201");
}

static void a_card_that_a_container_is_shown_counts_once(void **)
{
    make_cards(NVIDIA, 4, 0);
    discover_nvidia_names(&node, "/nonexistent");
    assert_string_equal(seen_cards("nvidia1"), "1");
    put("0000:13:00.0", "information", "GPU UUID: \t GPU-5eed\nDevice Minor: \t 1");
    discover_nvidia_names(&node, tree);
    assert_string_equal(seen_cards("nvidia1"), "3");
}

#define IN_A_TREE(test) cmocka_unit_test_setup_teardown(test, make_tree, remove_tree)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_TREE(a_parents_quota_applies_to_an_unlimited_leaf),
        IN_A_TREE(the_tightest_of_many_quotas_is_kept),
        IN_A_TREE(weights_and_unlimited_quotas_are_no_limit),
        IN_A_TREE(v1_controllers_outrank_an_empty_v2_hierarchy),
        IN_A_TREE(the_nearest_ancestor_with_a_cpuset_gives_it),
        IN_A_TREE(a_container_sees_its_own_cgroup_at_the_mount_point),
        IN_A_TREE(a_container_finds_its_neighbours_in_the_hierarchy_of_the_host),
        IN_A_TREE(every_vendor_is_found_in_address_order),
        IN_A_TREE(integrated_graphics_are_not_devices),
        IN_A_TREE(management_graphics_switches_and_virtual_functions_are_not_devices),
        IN_A_TREE(the_admins_ids_add_to_the_table),
        IN_A_TREE(an_unreadable_bus_is_not_an_empty_one),
        IN_A_TREE(neuron_and_tpu_are_told_from_their_makers_network_cards),
        IN_A_TREE(amd_cards_are_numbered_as_kfd_lists_them_or_else_by_render_node),
        IN_A_TREE(a_card_that_a_container_is_shown_counts_once),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

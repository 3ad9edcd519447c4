#include "proto/request.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/cpuset.h"
#include "common/sys/file.h"
#include "common/sys/process.h"
#include "common/sys/text.h"

enum { MAX_TEXT = 256, MAX_VALUE = 4096, MAX_WRAPPERS = 8 };

const char *request_variable(const json_t *request, const char *name)
{
    return json_string_value(json_object_get(json_object_get(request, "environment"), name));
}

void request_set_text(json_t *request, const char *field, const char *text)
{
    char inert[MAX_TEXT];
    json_object_set_new(request, field, json_string(text_copy_inert(inert, sizeof inert, text)));
}

void request_add_variable(json_t *variables, const char *assignment)
{
    char name[32], value[MAX_VALUE];
    size_t length = strcspn(assignment, "=");
    if (length >= sizeof name || !assignment[length])
        return;
    *(char *)mempcpy(name, assignment, length) = '\0';
    if (identity_reads(name) || visible_reads(name))
        json_object_set_new(variables, name,
                            json_string(text_copy_inert(value, sizeof value, assignment + length + 1)));
}

json_t *request_gather_variables(pid_t pid)
{
    json_t *request = json_object();
    size_t length = 0;
    char *block = pid ? file_load(&length, "/proc/%d/environ", pid) : NULL;
    /* It is empty for an instant during exec, and for good in a zombie. */
    if (!pid || length) {
        json_t *variables = json_object();
        for (char **assignment = environ; !pid && assignment && *assignment; assignment++)
            request_add_variable(variables, *assignment);
        for (size_t at = 0; at < length; at += strlen(block + at) + 1)
            request_add_variable(variables, block + at);
        json_object_set_new(request, "environment", variables);
    }
    free(block);
    return request;
}

/* The number in a name like "nvidia3", or -1. */
static long node_number(const char *name, const char *prefix)
{
    return text_starts_with(name, prefix) ? text_number(name + strlen(prefix), 1 << 20) : -1;
}

/* access() consults the device cgroup as open() would, but does not wake the card. A container may rename a
 * node, so the minor number gives the name. */
static void add_device_node(json_t **nodes, int directory, const char *name, const char *prefix)
{
    struct stat status;
    if (!*nodes)
        *nodes = json_array();
    if (faccessat(directory, name, R_OK | W_OK, 0) < 0 || fstatat(directory, name, &status, 0) < 0)
        return;
    json_array_append_new(*nodes, S_ISCHR(status.st_mode)
                                      ? json_sprintf("%s%u", prefix, minor(status.st_rdev))
                                      : json_string(name));
}

json_t *request_gather_device_nodes(void)
{
    static const char directories[][12] = {"/dev", "/dev/dri", "/dev/accel"};
    json_t *nodes = NULL;
    for (size_t i = 0; i < sizeof directories / sizeof *directories; i++) {
        DIR *directory = opendir(directories[i]);
        if (!directory)
            continue;
        for (const struct dirent *entry; (entry = readdir(directory));) {
            for (const struct vendor_facts *vendor = vendors; *vendor->node_prefix; vendor++) {
                if (entry->d_name[0] == vendor->node_prefix[0] &&
                    node_number(entry->d_name, vendor->node_prefix) >= 0) {
                    add_device_node(&nodes, dirfd(directory), entry->d_name, vendor->node_prefix);
                    break;
                }
            }
        }
        closedir(directory);
    }
    return nodes;
}

static void add_affinity(json_t *facts, pid_t pid)
{
    struct cpuset affinity;
    char text[CPUSET_TEXT_SIZE];
    if (cpuset_get_affinity(pid, &affinity) == 0)
        json_object_set_new(facts, "affinity", json_string(cpuset_format(&affinity, text)));
}

/* Climbs past wrapper scripts, which carry the same rank. */
static void add_launcher(json_t *request, pid_t pid)
{
    struct identity identity;
    struct process_stat stat = {.parent = pid};
    identity_read(&identity, request);
    for (int depth = 0; identity.rank_variable && depth < MAX_WRAPPERS; depth++) {
        if (process_read_stat(stat.parent, &stat) < 0 || !stat.parent)
            return;
        json_t *launcher = request_gather_variables(stat.parent);
        json_object_set_new(launcher, "pid", json_integer(stat.parent));
        add_affinity(launcher, stat.parent);
        json_object_set_new(request, "launcher", launcher);
        if (!identity_inherits(request, identity.rank_variable))
            return;
    }
}

static void add_command(json_t *request, pid_t pid)
{
    char command[MAX_TEXT];
    ssize_t length = file_read(command, sizeof command, "/proc/%d/cmdline", pid);
    for (ssize_t i = 0; i < length - 1; i++)
        if (!command[i])
            command[i] = ' ';
    request_set_text(request, "command", command);
}

json_t *request_gather(pid_t pid)
{
    return request_complete(request_gather_variables(pid), pid);
}

json_t *request_complete(json_t *request, pid_t pid)
{
    /* For another process this is what the caller may open: the same, within one job. */
    json_t *nodes = request_gather_device_nodes();
    if (nodes)
        json_object_set_new(request, "device_nodes", nodes);
    pid = pid ? pid : getpid();
    add_command(request, pid);
    add_affinity(request, pid);
    add_launcher(request, pid);
    return request;
}

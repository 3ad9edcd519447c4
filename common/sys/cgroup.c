#include "common/sys/cgroup.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "common/sys/text.h"

static bool lists(const char *list, size_t length, const char *word)
{
    for (size_t at = 0, size = strlen(word); at + size <= length; at += strcspn(list + at, ",") + 1)
        if (memcmp(list + at, word, size) == 0 && (at + size == length || list[at + size] == ','))
            return true;
    return false;
}

/* mountinfo writes blanks and backslashes as \ooo. */
static bool unescape(char *copy, size_t size, const char *text)
{
    size_t used = 0;
    for (; *text && used + 1 < size; used++) {
        bool escaped = *text == '\\' && strspn(text + 1, "01234567") >= 3;
        copy[used] = (char)(escaped ? (text[1] - '0') << 6 | (text[2] - '0') << 3 | (text[3] - '0') : *text);
        text += escaped ? 4 : 1;
    }
    copy[used] = '\0';
    return !*text;
}

/* The process's cgroup for a v1 controller, or for v2 if that is "". */
static bool read_path(char path[PATH_MAX], const char *membership, const char *controller)
{
    for (const char *line = membership; *line;) {
        const char *end = strchrnul(line, '\n'), *controllers = memchr(line, ':', end - line);
        const char *colon = controllers ? memchr(controllers + 1, ':', end - controllers - 1) : nullptr;
        line = end + (*end != '\0');
        if (colon && (*controller ? lists(controllers + 1, colon - controllers - 1, controller)
                                  : colon == controllers + 1))
            return snprintf(path, PATH_MAX, "%.*s", (int)(end - colon - 1), colon + 1) < PATH_MAX;
    }
    return false;
}

/* The kernel writes paths from the root of the reader's cgroup namespace, with "/.." for each level above
 * it. This skips those, and counts them. */
static unsigned skip_levels_up(const char **path)
{
    unsigned levels = 0;
    for (; text_starts_with(*path, "/../") || strcmp(*path, "/..") == 0; levels++)
        *path += strlen("/..");
    return levels;
}

/* Extends `directory` by `levels` names, to the cgroup in which `own_path` leads to this process. */
static bool find_namespace_root(char directory[PATH_MAX], unsigned levels, const char *own_path)
{
    if (!levels) {
        char *pids = file_load(nullptr, "%s%s/cgroup.procs", directory, own_path), *rest = pids;
        long pid = 0;
        while (rest && pid != getpid())
            pid = strtol(strsep(&rest, "\n"), nullptr, 10);
        free(pids);
        return pid == getpid();
    }
    bool found = false;
    size_t length = strlen(directory);
    DIR *cgroup = opendir(directory);
    for (const struct dirent *entry; cgroup && !found && (entry = readdir(cgroup));)
        found = entry->d_type == DT_DIR && *entry->d_name != '.' &&
                (size_t)snprintf(directory + length, PATH_MAX - length, "/%s", entry->d_name) <
                    PATH_MAX - length &&
                find_namespace_root(directory, levels - 1, own_path);
    if (cgroup)
        closedir(cgroup);
    return found;
}

/* A container that is given the host's hierarchy, as the daemon's is under Kubernetes, is told how far up
 * that begins but not the way back down. Returns false if the way cannot be found. */
static bool place_namespace(struct cgroup_mount *mount, const char *own_membership, const char *controller)
{
    const char *root = mount->root;
    char directory[PATH_MAX], own_path[PATH_MAX];
    unsigned levels = skip_levels_up(&root);
    if (!levels)
        return true;
    snprintf(directory, sizeof directory, "%s", mount->point);
    if (*root || !read_path(own_path, own_membership, controller) ||
        !find_namespace_root(directory, levels, own_path))
        return false;
    memcpy(mount->root, "/", sizeof "/");
    return (size_t)snprintf(mount->namespace_root, sizeof mount->namespace_root, "%s",
                            directory + strlen(mount->point)) < sizeof mount->namespace_root;
}

/* Of several mounts of one hierarchy, the one that shows the most. */
static void offer(struct cgroup_mount *best, const char *root, const char *point, const char *own_membership,
                  const char *controller)
{
    struct cgroup_mount mount = {};
    if (unescape(mount.root, sizeof mount.root, root) && unescape(mount.point, sizeof mount.point, point) &&
        place_namespace(&mount, own_membership, controller) &&
        (!*best->point || (strlen(mount.root) <= strlen(best->root) &&
                           strlen(mount.namespace_root) >= strlen(best->namespace_root))))
        *best = mount;
}

void cgroup_parse_mounts(struct cgroup_mounts *mounts, char *mountinfo, const char *own_membership)
{
    enum { ROOT = 3, POINT = 4 };
    *mounts = (struct cgroup_mounts){};
    for (char *line; (line = strsep(&mountinfo, "\n"));) {
        const char *filesystem = strstr(line, " - cgroup"), *fields[POINT + 1];
        if (!filesystem)
            continue;
        const char *options = strrchr(filesystem, ' ') + 1;
        bool unified = filesystem[strlen(" - cgroup")] == '2';
        for (int field = 0; field <= POINT; field++)
            fields[field] = strsep(&line, " ");
        if (!fields[POINT])
            continue;
        if (unified)
            offer(&mounts->unified, fields[ROOT], fields[POINT], own_membership, "");
        if (!unified && lists(options, strlen(options), "cpu"))
            offer(&mounts->cpu, fields[ROOT], fields[POINT], own_membership, "cpu");
        if (!unified && lists(options, strlen(options), "cpuset"))
            offer(&mounts->cpuset, fields[ROOT], fields[POINT], own_membership, "cpuset");
    }
}

void cgroup_find_mounts(struct cgroup_mounts *mounts)
{
    char *mountinfo = file_load(nullptr, "/proc/self/mountinfo"),
         *membership = file_load(nullptr, "/proc/self/cgroup");
    cgroup_parse_mounts(mounts, mountinfo, membership ? membership : "");
    free(membership);
    free(mountinfo);
}

/* Finds the directory of the process's cgroup. False if that is outside what is mounted here. */
static bool locate(char directory[PATH_MAX], const struct cgroup_mount *mount, const char *membership,
                   const char *controller)
{
    char whole[PATH_MAX];
    const char *path = whole, *way_down = mount->namespace_root, *turn = strchr(way_down, '\0');
    if (!*mount->point || !read_path(whole, membership, controller))
        return false;
    for (unsigned levels = skip_levels_up(&path); levels; levels--)
        if (!(turn = memrchr(way_down, '/', turn - way_down)))
            return false;
    size_t shown = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);
    if (strncmp(path, mount->root, shown) != 0 || (path[shown] && path[shown] != '/'))
        return false;
    path += shown;
    return snprintf(directory, PATH_MAX, "%s%.*s%s", mount->point, (int)(turn - way_down), way_down,
                    strcmp(path, "/") == 0 ? "" : path) < PATH_MAX;
}

/* 0 for none. */
static unsigned read_quota(const char *directory, int length, bool unified)
{
    char quota[64], period[64], *rest;
    file_read(quota, sizeof quota, "%.*s/%s", length, directory, unified ? "cpu.max" : "cpu.cfs_quota_us");
    long long time = strtoll(quota, &rest, 10);
    if (time <= 0)
        return 0;
    if (!unified)
        file_read(rest = period, sizeof period, "%.*s/cpu.cfs_period_us", length, directory);
    long long interval = strtoll(rest, nullptr, 10);
    if (interval <= 0 || time / interval >= MAX_CPUS)
        return 0;
    unsigned millicpus = (unsigned)((double)time * 1000 / (double)interval);
    return millicpus ? millicpus : 1;
}

static void read_quotas(struct cgroup_limits *limits, const struct cgroup_mount *mount, bool unified)
{
    const char *directory = limits->quota_directory;
    for (size_t length = strlen(mount->point);; length += strcspn(directory + length + 1, "/") + 1) {
        unsigned millicpus = read_quota(directory, (int)length, unified), count = limits->quota_count;
        if (millicpus && (!count || millicpus < limits->quotas[count - 1].millicpus)) {
            limits->quota_count += count < MAX_QUOTAS;
            limits->quotas[limits->quota_count - 1] = (struct cgroup_quota){millicpus, length};
        }
        if (!directory[length])
            return;
    }
}

/* Under v2 a cgroup has the file only if its parent enables the controller, so an ancestor may hold it. */
static void read_cpus(struct cpuset *cpus, const struct cgroup_mount *mount, char *directory,
                      const char *name)
{
    char *text, *slash;
    while (!(text = file_load(nullptr, "%s/%s", directory, name))) {
        if (!(slash = strrchr(directory + strlen(mount->point), '/')))
            return;
        *slash = '\0';
    }
    cpuset_parse(cpus, text);
    free(text);
}

void cgroup_read_limits(struct cgroup_limits *limits, const struct cgroup_mounts *mounts,
                        const char *membership)
{
    char directory[PATH_MAX];
    limits->cpus = (struct cpuset){};
    limits->quota_count = 0;
    if (locate(limits->quota_directory, &mounts->cpu, membership, "cpu"))
        read_quotas(limits, &mounts->cpu, false);
    else if (locate(limits->quota_directory, &mounts->unified, membership, ""))
        read_quotas(limits, &mounts->unified, true);
    if (locate(directory, &mounts->cpuset, membership, "cpuset"))
        read_cpus(&limits->cpus, &mounts->cpuset, directory, "cpuset.effective_cpus");
    else if (locate(directory, &mounts->unified, membership, ""))
        read_cpus(&limits->cpus, &mounts->unified, directory, "cpuset.cpus.effective");
}

#include "common/sys/cgroup.h"

#include <stdio.h>
#include <stdlib.h>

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

/* Of several mounts of one hierarchy, the one that shows the most. */
static void offer(struct cgroup_mount *best, const char *root, const char *point)
{
    struct cgroup_mount mount;
    if (unescape(mount.root, sizeof mount.root, root) && unescape(mount.point, sizeof mount.point, point) &&
        (!*best->point || strlen(mount.root) <= strlen(best->root)))
        *best = mount;
}

void cgroup_parse_mounts(struct cgroup_mounts *mounts, char *mountinfo)
{
    enum { ROOT = 3, POINT = 4 };
    *mounts = (struct cgroup_mounts){0};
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
            offer(&mounts->unified, fields[ROOT], fields[POINT]);
        if (!unified && lists(options, strlen(options), "cpu"))
            offer(&mounts->cpu, fields[ROOT], fields[POINT]);
        if (!unified && lists(options, strlen(options), "cpuset"))
            offer(&mounts->cpuset, fields[ROOT], fields[POINT]);
    }
}

void cgroup_find_mounts(struct cgroup_mounts *mounts)
{
    char *mountinfo = file_load(NULL, "/proc/self/mountinfo");
    cgroup_parse_mounts(mounts, mountinfo);
    free(mountinfo);
}

/* Finds the directory of the process's cgroup for a v1 controller, or for v2 if that is "". */
static bool locate(char directory[PATH_MAX], const struct cgroup_mount *mount, const char *membership,
                   const char *controller)
{
    for (const char *line = membership; *mount->point && *line;) {
        const char *end = strchrnul(line, '\n'), *controllers = memchr(line, ':', end - line);
        const char *path = controllers ? memchr(controllers + 1, ':', end - controllers - 1) : NULL;
        line = end + (*end != '\0');
        if (!path || !(*controller ? lists(controllers + 1, path - controllers - 1, controller)
                                   : path == controllers + 1))
            continue;
        path++;
        size_t shown = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);
        if ((size_t)(end - path) < shown || memcmp(path, mount->root, shown) != 0 ||
            (path + shown < end && path[shown] != '/') || text_starts_with(path, "/.."))
            return false; /* outside what is mounted here */
        path += shown;
        int length = end - path == 1 ? 0 : (int)(end - path);
        return snprintf(directory, PATH_MAX, "%s%.*s", mount->point, length, path) < PATH_MAX;
    }
    return false;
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
    long long interval = strtoll(rest, NULL, 10);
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
    while (!(text = file_load(NULL, "%s/%s", directory, name))) {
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
    limits->cpus = (struct cpuset){0};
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

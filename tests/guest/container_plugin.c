/* A SPANK plugin that does to a task what pyxis does. In the same callback, it moves the task into new user
 * and mount namespaces and changes its root, to the directory that CONTAINER_ROOT names. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

SPANK_PLUGIN(container, 1)

static bool write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    return file && fputs(text, file) >= 0 && fclose(file) == 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    char root[PATH_MAX], users[32], groups[32];
    if (spank_getenv(spank, "CONTAINER_ROOT", root, sizeof root) != ESPANK_SUCCESS)
        return 0;
    sprintf(users, "0 %u 1", getuid());
    sprintf(groups, "0 %u 1", getgid());
    /* Slurm has changed the task's user, which has left its files in /proc to root. */
    prctl(PR_SET_DUMPABLE, 1);
    bool entered = unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_file("/proc/self/setgroups", "deny") &&
                   write_file("/proc/self/uid_map", users) && write_file("/proc/self/gid_map", groups) &&
                   chroot(root) == 0 && chdir("/") == 0;
    return entered ? 0 : -1;
}

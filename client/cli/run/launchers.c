#include "client/cli/run/launchers.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/run/programs.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/sys/text.h"

static bool ends_with(const char *text, const char *suffix)
{
    return strlen(text) >= strlen(suffix) && strcmp(text + strlen(text) - strlen(suffix), suffix) == 0;
}

/* What follows belongs to the user's program, whose flags may look like a launcher's. */
static bool is_users_program(const char *argument)
{
    return *argument != '-' && !is_assignment(argument) &&
           (ends_with(argument, ".py") || ends_with(argument, ".sh"));
}

/* Python's launchers take - and _ alike, and abbreviations: "--name*" stands for any flag that starts so. */
static bool is_flag(const char *argument, const char *flags)
{
    char flag[32];
    size_t length = strcspn(argument, "=");
    if (length >= sizeof flag)
        return false;
    for (size_t i = 0; i <= length; i++)
        flag[i] = (char)(i == length ? '\0' : argument[i] == '_' ? '-' : argument[i]);
    return ends_with(flags, "*") ? strncmp(flag, flags, strlen(flags) - 1) == 0 : is_one_of(flag, flags);
}

static unsigned values_after(const char *flag)
{
    if (strchr(flag, '=') ||
        is_flag(flag,
                "-m --module --no-python --standalone --multi-gpu --cpu --oversubscribe "
                "--allow-run-as-root --tag-output --timestamp-output --report-bindings --display-map "
                "--display-allocation --use-hwthread-cpus -oversubscribe --verbose -v --quiet -q -l --label "
                "-prepend-rank --exclusive --pty --unbuffered -u"))
        return 0;
    return is_flag(flag, "--mca -mca --gmca -gmca --prtemca --pmixmca -env -genv") ? 2 : 1;
}

/* After a flag that is not known to stand alone, this is the command, where "python_logs" is a value. */
static bool is_bare_python(const char *word)
{
    const char *version = text_starts_with(word, "python") ? word + strlen("python") : NULL;
    return version && !version[strspn(version, "0123456789.")];
}

/* Goes to the first of `flags` that has a value, else to the command that the launcher will start. */
static char *const *skip_to(char *const *arguments, const char *flags)
{
    for (unsigned values = 0; *arguments && !is_users_program(*arguments); arguments++) {
        if (is_flag(*arguments, flags) && (strchr(*arguments, '=') || arguments[1]))
            break;
        if (**arguments == '-')
            values = values_after(*arguments);
        else if (!values-- || is_bare_python(*arguments))
            break;
    }
    return arguments;
}

/* NULL if the launcher was given none of `flags`. */
static char *const *find_flag(char *const *arguments, const char *flags)
{
    arguments = skip_to(arguments, flags);
    return *arguments && **arguments == '-' ? arguments : NULL;
}

static const char *flag_value(char *const *arguments, const char *flags)
{
    char *const *flag = find_flag(arguments, flags);
    const char *equals = flag ? strchr(*flag, '=') : NULL;
    return equals ? equals + 1 : flag ? flag[1] : NULL;
}

/* Of a flag that is repeated, the largest number: more ranks can only make the count smaller. */
static unsigned flag_number(char *const *arguments, const char *flags)
{
    unsigned largest = 0;
    for (; (arguments = find_flag(arguments, flags)); arguments += strchr(*arguments, '=') ? 1 : 2) {
        long number = text_number(flag_value(arguments, flags), INT_MAX);
        largest = larger(largest, number > 0 ? number : 0);
    }
    return largest;
}

static unsigned entries_in(const char *list)
{
    unsigned count = 1;
    for (; *list; list++)
        count += *list == ',';
    return count;
}

static unsigned online_cpus(void)
{
    return at_least_one(sysconf(_SC_NPROCESSORS_ONLN));
}

static struct launch on_devices(unsigned ranks, const char *devices)
{
    devices = devices && isdigit((unsigned char)*devices) ? devices : NULL;
    ranks = ranks || !devices ? ranks : entries_in(devices);
    return (struct launch){.ranks = ranks, .per_device = !ranks, .devices = devices};
}

static struct launch read_torchrun(char *const *arguments)
{
    static const char flags[] = "--nproc*";
    const char *value = flag_value(arguments, flags);
    value = value ? value : getenv("PET_NPROC_PER_NODE");
    long ranks = value ? text_number(value, INT_MAX) : 1;
    if (ranks > 0)
        return (struct launch){.ranks = larger(ranks, flag_number(arguments, flags))};
    return (struct launch){.ranks = online_cpus(), .per_device = strcmp(value, "cpu") != 0};
}

static struct launch read_accelerate(char *const *arguments)
{
    unsigned machines = at_least_one(flag_number(arguments, "--num-machines"));
    struct launch launch = on_devices((flag_number(arguments, "--num-processes") + machines - 1) / machines,
                                      flag_value(arguments, "--gpu-ids"));
    /* Otherwise the number is in a config file. */
    return launch.per_device ? (struct launch){.script = true} : launch;
}

static struct launch read_deepspeed(char *const *arguments)
{
    const char *hosts = flag_value(arguments, "--include -i"),
               *slots = hosts && !strchr(hosts, '@') ? strchr(hosts, ':') : NULL;
    return on_devices(flag_number(arguments, "--num-gpus --num-accelerators"), slots ? slots + 1 : NULL);
}

static struct launch read_paddle(char *const *arguments)
{
    return on_devices(flag_number(arguments, "--nproc-per-node"),
                      flag_value(arguments, "--gpus --devices --xpus --npus"));
}

/* "-n 1 server : -n 7 worker" starts eight. */
static unsigned ranks_of_all_programs(char *const *arguments)
{
    static const char flags[] = "-n -np --n --np -c --num-proc";
    unsigned ranks = smaller(flag_number(arguments, flags), MAX_RANKS);
    for (; ranks && *arguments; arguments++)
        if (strcmp(*arguments, ":") == 0)
            ranks += at_least_one(smaller(flag_number(arguments + 1, flags), MAX_RANKS));
    return ranks;
}

/* Without a number for each node, all ranks are taken to be on this one: the count may be too small, never
 * too large. */
static struct launch read_mpirun(char *const *arguments)
{
    const char *map = flag_value(arguments, "--map-by -map-by");
    unsigned ranks = flag_number(arguments, "-N -npernode --npernode -ppn -perhost");
    if (!ranks && map && text_starts_with(map, "ppr:") && strstr(map, ":node"))
        ranks = strtoul(map + strlen("ppr:"), NULL, 10);
    if (!ranks)
        ranks = ranks_of_all_programs(arguments);
    return (struct launch){.ranks = ranks, .script = !ranks, .open_mpi = true};
}

static struct launch read_srun(char *const *arguments)
{
    unsigned ranks = flag_number(arguments, "--ntasks-per-node");
    return (struct launch){.ranks = ranks, .script = !ranks};
}

static const struct launcher {
    const char *names;
    struct launch (*read)(char *const *arguments);
    const char *subcommand;
    bool nests; /* its command may be another launcher */
} launchers[] = {
    {"torchrun torch.distributed.run torch.distributed.launch", read_torchrun},
    {"colossalai", read_torchrun, "run"},
    {"accelerate accelerate-launch accelerate.commands.launch accelerate.commands.accelerate_cli",
     read_accelerate, "launch"},
    {"deepspeed deepspeed.launcher.runner", read_deepspeed},
    {"paddle.distributed.launch fleetrun", read_paddle},
    {"mpirun mpiexec orterun prterun mpirun.openmpi mpiexec.openmpi mpirun.mpich mpiexec.mpich mpiexec.hydra "
     "horovodrun",
     read_mpirun, .nests = true},
    {"srun", read_srun, .nests = true},
};

static const struct launcher *launcher_named(const char *word)
{
    const char *name = text_starts_with(word, "-m") ? word + 2 : basename(word);
    if (ends_with(word, "torch/distributed/run.py") || ends_with(word, "torch/distributed/launch.py"))
        name = "torchrun";
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (is_one_of(name, launchers[i].names))
            return &launchers[i];
    return NULL;
}

/* A launcher's name may be only a value: `--strategy deepspeed`, `conda run -n deepspeed python`. Which flags
 * take one is not known for every wrapper, so this goes by what follows. */
static bool is_mere_value(const char *before, const struct launcher *launcher, char *const *arguments,
                          bool is_nested)
{
    if (!before || strcmp(before, "-m") == 0)
        return false;
    const char *command = *skip_to(arguments, "");
    struct launch given = launcher->read(arguments), bare = launcher->read((char *[]){NULL});
    if (given.ranks != bare.ranks || given.per_device != bare.per_device)
        return false;
    bool follows_flag = *before == '-' && strcmp(before, "--") != 0 && values_after(before);
    return !command || ((follows_flag || is_nested) && !is_users_program(command));
}

struct launch launch_read(char *const *argv)
{
    struct launch launch = {0};
    bool open_mpi = false, follows_python = false, in_module = false;
    for (const char *before = NULL; *argv; before = *argv++) {
        /* Only a tool such as cProfile goes on from one module to another. */
        bool is_module = follows_python && before && strcmp(before, "-m") == 0;
        if (is_assignment(*argv) || (in_module && !is_module && !is_users_program(*argv)))
            continue;
        if (!launch.known && !in_module && (program_is_shell(*argv) || ends_with(*argv, ".sh")))
            launch.script = true;
        const struct launcher *launcher = launcher_named(*argv);
        char *const *arguments = argv + 1;
        if (launcher && launcher->subcommand && *arguments && strcmp(*arguments, launcher->subcommand) == 0)
            arguments++;
        if (launcher && !is_mere_value(before, launcher, arguments, launch.known)) {
            launch = launcher->read(arguments);
            launch.known = true;
            open_mpi |= launch.open_mpi;
            if (!launcher->nests)
                break;
        } else if (is_users_program(*argv)) {
            break;
        }
        in_module |= is_module;
        follows_python |= text_starts_with(basename(*argv), "python");
    }
    launch.open_mpi = open_mpi;
    return launch;
}

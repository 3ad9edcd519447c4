/* `allot run` and `allot env`. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "client/cli/run/caller.h"
#include "client/cli/run/helper.h"
#include "client/cli/run/hook.h"
#include "client/cli/run/mpirun.h"
#include "client/cli/run/numactl.h"
#include "client/cli/run/own_daemon.h"
#include "client/cli/run/programs.h"
#include "client/cli/run/report.h"
#include "client/cli/run/slurm.h"
#include "client/cli/run/surroundings.h"
#include "client/cli/shared/cli.h"
#include "client/cli/shared/output.h"
#include "client/lib/membership/gather.h"
#include "common/rules/identity.h"
#include "common/rules/openmpi.h"
#include "common/sys/numa.h"
#include "common/sys/process.h"
#include "common/sys/process_handle.h"
#include "common/sys/text.h"

#define SHARED_FLAGS                                                                                         \
    "  --ranks N       the ranks that the job starts on this node\n"                                         \
    "  --threads N     pin each rank's count, whatever its budget\n"                                         \
    "  --elastic       let PyTorch and NumPy also borrow idle cores\n"                                       \
    "  --tune-loaders  choose each PyTorch DataLoader's number of workers\n"                                 \
    "  --static        let no code into the program: only export a count and bind it\n"                      \
    "  --no-bind       leave the job's CPU affinity alone\n"                                                 \
    "  --name NAME     the job's name in allot status\n"

static const char RUN_USAGE[] =
    "usage: allot run [OPTION...] -- COMMAND...\n\n"
    "Runs a command so that each of its ranks keeps to its thread budget and its cores.\n\n" SHARED_FLAGS
    "  --report        wait for the command, then show how each rank used its threads\n";
static const char ENV_USAGE[] = "usage: eval \"$(allot env [OPTION...])\"\n\n"
                                "Prints export lines for a budget that lasts as long as a process.\n\n"
                                "  --pid PID       that process (default: the caller)\n" SHARED_FLAGS;

struct options {
    int ranks, threads;
    const char *name;
    bool unbound, report, tune_loaders;
    enum hook_mode hook;
    pid_t pid;
};

/* `own` is the one option that the two commands do not share. */
static struct options read_options(int argc, char **argv, struct option own, const char *usage)
{
    const struct option known[] = {
        {"ranks", required_argument, nullptr, 'r'},
        {"threads", required_argument, nullptr, 't'},
        {"name", required_argument, nullptr, 'n'},
        {"no-bind", no_argument, nullptr, 'u'},
        {"elastic", no_argument, nullptr, 'e'},
        {"tune-loaders", no_argument, nullptr, 'l'},
        {"static", no_argument, nullptr, 's'},
        own,
        {nullptr},
    };
    struct options options = {};
    bool elastic = false, hookless = false;
    for (int option; (option = cli_option(argc, argv, known, usage)) != -1;) {
        if (option == 'r')
            options.ranks = (int)cli_number("--ranks", optarg, 1, MAX_RANKS);
        if (option == 't')
            options.threads = (int)cli_number("--threads", optarg, 1, MAX_THREADS);
        if (option == 'p')
            options.pid = (pid_t)cli_number("--pid", optarg, 1, INT_MAX);
        if (option == 'n')
            options.name = optarg;
        options.unbound |= option == 'u';
        options.report |= option == 'R';
        options.tune_loaders |= option == 'l';
        elastic |= option == 'e';
        hookless |= option == 's';
    }
    if (elastic && (options.threads || hookless))
        cli_fail(EXIT_USAGE, "%s keeps the count that --elastic would change; give only one",
                 hookless ? "--static" : "--threads");
    if (options.tune_loaders && hookless)
        cli_fail(EXIT_USAGE, "--static keeps out the code that --tune-loaders needs; give only one");
    options.hook = hookless ? HOOK_OFF : elastic ? HOOK_BORROWS : HOOK_FOLLOWS;
    return options;
}

/* A launch is a job of its own, unless it is itself a rank. Then it belongs with its launcher's other ranks.
 */
static uint64_t choose_job(const struct request *request)
{
    struct identity identity;
    identity_read(&identity, request);
    uint64_t job = identity_job(&identity, geteuid(), request->ranks);
    if (job && request->job && !request->ranks)
        return request->job;
    while (!job && getrandom(&job, sizeof job, 0) < 0 && errno == EINTR)
        ;
    return job | 1;
}

/* `request` has the facts about the job's first process. */
static void describe_launch(struct request *request, const struct options *options,
                            const struct launch *launch)
{
    request->kind = REQUEST_RUN;
    if (options->name)
        text_copy_inert(request->name, sizeof request->name, options->name);
    /* With one rank, a command that is no launcher is that rank itself. */
    request->ranks = !options->ranks                          ? (int)launch->ranks
                     : options->ranks > 1 || launch->launcher ? options->ranks
                                                              : 0;
    request->script = !options->ranks && launch->script;
    request->guessed = !options->ranks && (launch->ranks || launch->python);
    request->threads = options->threads;
    request->elastic = options->hook == HOOK_BORROWS;
    request->unbound |= options->unbound;
    request->job = choose_job(request);
}

/* The helper works from the root directory, and the job may change its own. */
static void anchor_socket_path(void)
{
    const char *chosen = getenv("ALLOT_SOCKET");
    char directory[SOCKET_PATH_SIZE], path[SOCKET_PATH_SIZE];
    if (chosen && *chosen && *chosen != '/' && getcwd(directory, sizeof directory) &&
        snprintf(path, sizeof path, "%s/%s", directory, chosen) < (int)sizeof path)
        setenv("ALLOT_SOCKET", path, true);
}

/* A job never fails for want of a daemon. Only a process that is not the caller's to enter is an error. */
static void obtain_budget(const struct request *request, int other_handle, uint64_t patience,
                          struct admission *admission, char path[SOCKET_PATH_SIZE])
{
    struct varlink_client client;
    char refusal[REFUSAL_SIZE];
    int error = 0;
    /* An idle daemon may leave between the connection and its answer. */
    for (int attempt = 0; attempt == 0 || (attempt == 1 && error == -ECONNRESET); attempt++) {
        *admission = NO_ADMISSION;
        if (!(error = connect_or_start_daemon(&client, patience, path)) &&
            !(error = join_over(&client, request, other_handle, admission))) {
            warn_of_daemon_version(admission->daemon_version);
            return;
        }
    }
    enum exit_status status =
        error == -EREMOTEIO ? cli_describe_refusal(admission->refusal, refusal) : EXIT_NO_DAEMON;
    admission_release(admission);
    if (status == EXIT_DENIED && other_handle >= 0)
        cli_fail(status, "%s", refusal);
    cli_warn("going on with a budget worked out locally, since %s: %s", path,
             error == -EREMOTEIO ? refusal : cli_connection_trouble(error));
    join_fallback(request, admission);
}

/* Enters the job's first process, leaves its helper and exports its variables. */
static void start_job(struct request *request, pid_t root, int other_handle, const struct options *options,
                      unsigned rank_cpus, export_fn *set)
{
    struct admission admission;
    char path[SOCKET_PATH_SIZE], id[JOB_ID_SIZE];
    warn_of_missing_kernel_files();
    anchor_socket_path();
    obtain_budget(request, other_handle,
                  slurm_is_starting(root) && root != getpid() ? PROLOG_PATIENCE : JOIN_TIMEOUT, &admission,
                  path);
    request->job = admission.job ? admission.job : request->job;
    helper_start(root, request, &admission, is_own_daemon(path));
    /* A script may start ranks for any device. */
    if (root == getpid())
        numa_prefer(request->script ? NO_NUMA_NODE : admission.numa);
    if (!admission.threads && options->hook == HOOK_OFF)
        cli_warn("no thread count is set, since this script may start any number of ranks; say how many with "
                 "--ranks N");
    exports_apply(request, &admission, rank_cpus, set);
    if (request->unbound)
        set(NO_BIND_VARIABLE, "1");
    else
        numactl_put_stand_in_on_path(set);
    set(JOB_VARIABLE, job_id_format(request->job, id));
    hook_apply(options->hook, request, admission.threads, set);
    if (options->tune_loaders || getenv("ALLOT_TUNE_LOADERS"))
        set("ALLOT_TUNE_LOADERS", options->tune_loaders ? "1" : nullptr);
    admission_release(&admission);
    request_clear(request);
}

static void set_variable(const char *name, const char *value)
{
    if (value)
        setenv(name, value, true);
    else
        unsetenv(name);
}

static void set_command(struct request *request, char **command)
{
    char line[TEXT_SIZE] = "";
    for (size_t used = 0; *command && used < sizeof line - 1; command++)
        used += snprintf(line + used, sizeof line - used, used ? " %s" : "%s", *command);
    text_copy_inert(request->command, sizeof request->command, line);
}

static void prepare(const struct options *options, char **command)
{
    struct launch launch = command_read(command);
    struct request request = gather_request(0);
    set_command(&request, command);
    command_read_wrappers(command, &request);
    request.unbound |= numactl_is_in_script(command);
    describe_launch(&request, options, &launch);
    if (options->report)
        report_fork(request.job);
    start_job(&request, getpid(), -1, options, mpirun_cpus_of_rank(command, &launch, options->unbound),
              set_variable);
}

int command_run(int argc, char **argv)
{
    struct options options =
        read_options(argc, argv, (struct option){"report", no_argument, nullptr, 'R'}, RUN_USAGE);
    char **command = argv + optind;
    if (!*command)
        cli_fail(EXIT_USAGE, "no command given; write allot run -- COMMAND...");
    if (!join_disabled())
        prepare(&options, command);
    execvp(command[0], command);
    cli_fail(errno == ENOENT ? EXIT_NO_COMMAND : EXIT_CANNOT_EXECUTE,
             "cannot run %s: %s; check its name, its mode and PATH", command[0], strerror(errno));
}

static void print_for_shell(const char *name, const char *value)
{
    static const char plain[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+.,/:";
    if (!value) {
        printf("unset %s\n", name);
        return;
    }
    if (!value[strspn(value, plain)]) {
        printf("export %s=%s\n", name, value);
        return;
    }
    printf("export %s='", name);
    for (; *value; value++)
        fputs(*value == '\'' ? "'\\''" : (char[]){*value, '\0'}, stdout);
    puts("'");
}

int command_env(int argc, char **argv)
{
    struct options options =
        read_options(argc, argv, (struct option){"pid", required_argument, nullptr, 'p'}, ENV_USAGE);
    if (optind < argc)
        cli_fail(EXIT_USAGE, "allot env takes no command; to run %s, use allot run", argv[optind]);
    if (join_disabled())
        return EXIT_OK;
    bool in_prolog = slurm_is_starting(options.pid);
    if (in_prolog)
        slurm_respect_users_count();
    pid_t pid = options.pid ? options.pid : find_caller();
    int handle = process_open(pid);
    if (handle < 0)
        cli_fail(EXIT_NOT_FOUND, "there is no process %d; give --pid one that is running", pid);

    /* The variables are this process's own: they are the ones that the caller has now. */
    struct request request = EMPTY_REQUEST;
    gather_variables(&request, 0);
    gather_process(&request, pid);
    /* In a task prolog the process is still Slurm's own, and may go on to run any command. Its variables are
     * from wherever the job was submitted. */
    if (in_prolog) {
        request.job = 0;
        options.name = options.name ? options.name : getenv("SLURM_JOB_NAME");
        options.hook = options.hook == HOOK_FOLLOWS ? slurm_hook_mode() : options.hook;
        options.tune_loaders |= text_number(getenv("ALLOT_TUNE_LOADERS"), INT_MAX) > 0;
    }
    describe_launch(&request, &options, &(struct launch){.script = in_prolog});
    start_job(&request, pid, handle, &options, 0, in_prolog ? slurm_print_export : print_for_shell);
    return output_flush();
}

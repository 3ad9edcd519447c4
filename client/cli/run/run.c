/* `allot run` and `allot env`. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/run/caller.h"
#include "client/cli/run/exports.h"
#include "client/cli/run/helper.h"
#include "client/cli/run/own_daemon.h"
#include "client/cli/run/programs.h"
#include "client/cli/shared/cli.h"
#include "client/cli/shared/output.h"
#include "common/rules/formula.h"
#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/process.h"
#include "common/sys/text.h"
#include "proto/request.h"

#define SHARED_FLAGS                                                                                         \
    "  --ranks N     the ranks that the job starts on this node\n"                                           \
    "  --threads N   pin each rank's count, whatever its budget\n"                                           \
    "  --no-bind     leave the job's CPU affinity alone\n"                                                   \
    "  --name NAME   the job's name in allot status\n"

static const char RUN_USAGE[] =
    "usage: allot run [OPTION...] -- COMMAND...\n\n"
    "Runs a command with one rank's thread budget exported, and keeps its ranks on their "
    "cores.\n\n" SHARED_FLAGS "  --elastic     let PyTorch and NumPy follow the grant as it changes\n"
    "  --report      wait for the command, then show how each rank used its threads\n";
static const char ENV_USAGE[] = "usage: eval \"$(allot env [OPTION...])\"\n\n"
                                "Prints export lines for a budget that lasts as long as a process.\n\n"
                                "  --pid PID     that process (default: the caller)\n" SHARED_FLAGS;

struct options {
    unsigned ranks, threads;
    const char *name;
    bool unbound, elastic, report;
    pid_t pid;
};

#define SHARED_OPTIONS                                                                                       \
    {"ranks", required_argument, NULL, 'r'}, {"threads", required_argument, NULL, 't'},                      \
        {"name", required_argument, NULL, 'n'},                                                              \
    {                                                                                                        \
        "no-bind", no_argument, NULL, 'u'                                                                    \
    }

static struct options read_options(int argc, char **argv, const struct option *known, const char *usage)
{
    struct options options = {0};
    for (int option; (option = cli_option(argc, argv, known, usage)) != -1;) {
        if (option == 'r')
            options.ranks = cli_number("--ranks", optarg, 1, MAX_RANKS);
        if (option == 't')
            options.threads = cli_number("--threads", optarg, 1, MAX_THREADS);
        if (option == 'p')
            options.pid = (pid_t)cli_number("--pid", optarg, 1, INT_MAX);
        if (option == 'n')
            options.name = optarg;
        options.unbound |= option == 'u';
        options.elastic |= option == 'e';
        options.report |= option == 'R';
    }
    return options;
}

static void set_number(json_t *request, const char *field, unsigned value)
{
    if (value)
        json_object_set_new(request, field, json_integer(value));
}

static void set_flag(json_t *request, const char *field, bool value)
{
    if (value)
        json_object_set_new(request, field, json_true());
}

static json_t *describe(const struct options *options, struct launch *launch, pid_t pid)
{
    json_t *request = request_complete(request_gather_variables(0), pid);
    if (!request)
        cli_fail(EXIT_ERROR, "out of memory");
    if (options->ranks) {
        /* With one rank, a command that is no launcher is that rank itself. */
        launch->ranks = options->ranks > 1 || launch->known ? options->ranks : 0;
        launch->per_device = launch->script = false;
    }
    json_object_set_new(request, "kind", json_string("run"));
    if (options->name)
        request_set_text(request, "name", options->name);
    if (launch->devices)
        request_set_text(json_object_get(request, "environment"), "CUDA_VISIBLE_DEVICES", launch->devices);
    set_number(request, "ranks", smaller(launch->ranks, MAX_RANKS));
    set_number(request, "threads", options->threads);
    set_flag(request, "rank_per_device", launch->per_device);
    set_flag(request, "script", launch->script);
    set_flag(request, "elastic", options->elastic);
    set_flag(request, "unbound", options->unbound);
    return request;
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
static void obtain_budget(json_t *request, int other_pidfd, struct admission *admission)
{
    struct varlink_client client;
    char path[SOCKET_PATH_SIZE], refusal[REFUSAL_SIZE];
    int error = 0;
    anchor_socket_path();
    /* An idle daemon may leave between the connection and its answer. */
    for (int attempt = 0; attempt == 0 || (attempt == 1 && error == -ECONNRESET); attempt++) {
        *admission = (struct admission){.reports = -1};
        if (!(error = connect_or_start_daemon(&client, path)) &&
            !(error = join_over(&client, request, other_pidfd, admission)))
            return;
    }
    enum exit_status status =
        error == -EREMOTEIO ? cli_describe_refusal(admission->refusal, refusal) : EXIT_NO_DAEMON;
    admission_release(admission);
    if (status == EXIT_DENIED && other_pidfd >= 0)
        cli_fail(status, "%s", refusal);
    cli_warn("going on with a budget worked out locally, since %s: %s", path,
             error == -EREMOTEIO ? refusal : cli_connection_trouble(error));
    join_fallback(request, admission);
}

static void set_variable(const char *name, const char *value)
{
    if (value)
        setenv(name, value, true);
    else
        unsetenv(name);
}

static void set_command(json_t *request, char **command)
{
    char line[256] = "";
    for (size_t used = 0; *command && used < sizeof line - 1; command++)
        used += snprintf(line + used, sizeof line - used, used ? " %s" : "%s", *command);
    request_set_text(request, "command", line);
}

/* Wrappers say in time for the count which devices and CPUs the job will have. */
static void take_from_wrappers(json_t *request, const struct launch *launch, char *const *word,
                               char *const *program)
{
    json_t *variables = json_object();
    for (const char *wrapper = ""; word < program; word++) {
        wrapper = program_is_wrapper(*word) ? basename(*word) : wrapper;
        if (is_assignment(*word) && !launch->devices)
            request_add_variable(variables, *word);
        struct cpuset cpus;
        bool lists_cpus = strcmp(wrapper, "taskset") == 0
                              ? strcmp(*word, "-c") == 0 || strcmp(*word, "--cpu-list") == 0
                              : strcmp(wrapper, "numactl") == 0 && strcmp(*word, "-C") == 0;
        if (lists_cpus && cpuset_parse(&cpus, word[1]) == 0)
            json_object_set_new(request, "affinity", json_string(word[1]));
    }
    visible_adopt(request, variables);
    json_decref(variables);
}

static void prepare(const struct options *options, char **command)
{
    struct launch launch = launch_read(command);
    char *const *program = program_past_wrappers(command);
    launch.script |= !launch.known && !options->ranks && program_is_script(*program);
    int job_pipe = -1;
    if (options->report) {
        struct varlink_client client;
        char path[SOCKET_PATH_SIZE];
        if (connect_or_start_daemon(&client, path) == 0)
            varlink_client_close(&client);
        job_pipe = report_fork();
    }
    struct admission admission;
    json_t *request = describe(options, &launch, 0);
    set_command(request, command);
    take_from_wrappers(request, &launch, command, program);
    obtain_budget(request, -1, &admission);
    if (options->report)
        report_name_job(job_pipe);
    helper_start(getpid(), request, &admission, &launch);
    exports_apply(request, &admission, set_variable);
    /* By default Open MPI squeezes each rank onto one core or socket, whatever its thread count. */
    if ((launch.open_mpi || launch.script) && !options->unbound && admission.threads > 1) {
        setenv("OMPI_MCA_hwloc_base_binding_policy", "none", false);
        setenv("PRTE_MCA_hwloc_default_binding_policy", "none", false);
    }
    if (options->elastic)
        elastic_prepare();
    admission_release(&admission);
    json_decref(request);
}

int command_run(int argc, char **argv)
{
    static const struct option known[] = {
        SHARED_OPTIONS, {"elastic", no_argument, NULL, 'e'}, {"report", no_argument, NULL, 'R'}, {NULL}};
    struct options options = read_options(argc, argv, known, RUN_USAGE);
    char **command = argv + optind;
    if (!*command)
        cli_fail(EXIT_USAGE, "no command given; write allot run -- COMMAND...");
    if (options.elastic && options.threads)
        cli_fail(EXIT_USAGE, "--threads pins the count that --elastic would change; give only one");
    if (!join_disabled())
        prepare(&options, command);
    execvp(command[0], command);
    cli_fail(errno == ENOENT ? EXIT_NO_COMMAND : EXIT_CANNOT_EXECUTE,
             "cannot run %s: %s; check its name, its mode and PATH", command[0], strerror(errno));
}

/* No quotes: values are numbers and plain words, and Slurm reads these lines without a shell. */
static void print_variable(const char *name, const char *value)
{
    if (value)
        printf("export %s=%s\n", name, value);
    else
        printf("unset %s\n", name);
}

int command_env(int argc, char **argv)
{
    static const struct option known[] = {SHARED_OPTIONS, {"pid", required_argument, NULL, 'p'}, {NULL}};
    struct options options = read_options(argc, argv, known, ENV_USAGE);
    if (optind < argc)
        cli_fail(EXIT_USAGE, "allot env takes no command; to run %s, use allot run", argv[optind]);
    if (join_disabled())
        return EXIT_OK;
    pid_t pid = options.pid ? options.pid : find_caller();
    int pidfd = process_open(pid);
    if (pidfd < 0)
        cli_fail(EXIT_NOT_FOUND, "there is no process %d; give --pid one that is running", pid);

    /* In a task prolog the process is still Slurm's own, and may go on to run any command. */
    bool in_prolog = text_number(getenv("SLURM_TASK_PID"), INT_MAX) == pid && options.pid;
    struct launch launch = {.script = in_prolog};
    struct admission admission;
    /* The variables are this process's own: they are the ones that the caller has now. */
    json_t *request = describe(&options, &launch, pid);
    if (in_prolog && !options.name && getenv("SLURM_JOB_NAME"))
        request_set_text(request, "name", getenv("SLURM_JOB_NAME"));
    obtain_budget(request, pidfd, &admission);
    launch.script = true;
    helper_start(pid, request, &admission, &launch);
    if (admission.threads)
        exports_apply(request, &admission, print_variable);
    admission_release(&admission);
    json_decref(request);
    return output_flush();
}

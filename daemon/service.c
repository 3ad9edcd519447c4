#include "daemon/service.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/rules/formula.h"
#include "daemon/log.h"
#include "daemon/loop/publish.h"
#include "proto/address.h"

static const int signal_numbers[] = {SIGTERM, SIGINT, SIGHUP};
enum { SIGNAL_COUNT = sizeof signal_numbers / sizeof *signal_numbers };

struct service {
    struct broker *broker;
    struct sockaddr_un address;
    bool owns_socket;
    struct stat socket_file; /* as this daemon made it */
    uint64_t idle_milliseconds;
    unsigned members_in_status;
    uv_signal_t signals[SIGNAL_COUNT];
    uv_timer_t watchdog, idle, status;
    uv_prepare_t before_sleep;
    uv_fs_event_t socket_watch;
};

static void notify_status(uv_timer_t *timer)
{
    struct service *service = timer->data;
    const struct ledger *ledger = &service->broker->ledger;
    service->members_in_status = ledger->roster.count;
    sd_notifyf(0, "READY=1\nSTATUS=Members: %u, processors: %u, devices: %u", ledger->roster.count,
               ledger->machine.node->processors, ledger->machine.node->device_count);
}

static void on_watchdog(uv_timer_t *)
{
    sd_notify(0, "WATCHDOG=1");
}

static void on_idle(uv_timer_t *timer)
{
    uv_stop(timer->loop);
}

static void reload(struct service *service)
{
    struct broker *broker = service->broker;
    char error[ERROR_SIZE];
    sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%llu", (unsigned long long)(clock_now() / MICROSECOND));
    if (machine_load(&broker->ledger.machine, error)) {
        monitor_node_changed(&broker->monitor);
        publish_all(&broker->monitor.publisher);
        log_line(LOG_INFO, "reloaded the settings");
    } else {
        log_line(LOG_ERR, "keeping the old settings: %s", error);
    }
    notify_status(&service->status);
}

static void on_signal(uv_signal_t *handle, int number)
{
    if (number == SIGHUP)
        reload(handle->data);
    else
        uv_stop(handle->loop);
}

/* Whatever a turn of the loop has changed is published together. */
static void on_before_sleep(uv_prepare_t *handle)
{
    struct service *service = handle->data;
    struct broker *broker = service->broker;
    publish_all(&broker->monitor.publisher);
    store_prepare(&broker->ledger.store);
    if (service->members_in_status != broker->ledger.roster.count &&
        !uv_is_active((uv_handle_t *)&service->status))
        uv_timer_start(&service->status, notify_status, 200, 0);
    if (broker->ledger.process_count || !LIST_EMPTY(&broker->server.subscribers))
        uv_timer_stop(&service->idle);
    else if (service->idle_milliseconds)
        uv_timer_start(&service->idle, on_idle, service->idle_milliseconds, 0);
}

/* No user can take more than about half of the daemon's descriptors. A member needs two. */
static void set_limits(struct broker *broker)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    unsigned available = files.rlim_max < INT_MAX ? files.rlim_max : INT_MAX;
    broker->ledger.members_per_user = smaller(MAX_MEMBERS_PER_USER, available / 4);
    broker->server.connections_per_user = smaller(MAX_CONNECTIONS_PER_USER, available / 8);
}

static int choose_address(struct service *service, const char *path)
{
    char own[SOCKET_PATH_SIZE];
    int error = 0;
    if (!path || !*path)
        path = getenv("ALLOT_SOCKET");
    if ((!path || !*path) && geteuid() == 0) {
        path = SYSTEM_SOCKET;
        mkdir(SYSTEM_DIRECTORY, 0755);
    } else if (!path || !*path) {
        error = address_of_own_daemon(own, true);
        path = own;
    }
    if (error || (error = address_fill(&service->address, path)))
        log_line(LOG_ERR,
                 "cannot listen on %s: %s; give --socket a path of at most %d bytes in a directory of yours",
                 path, strerror(-error), SOCKET_PATH_SIZE - 1);
    return error;
}

/* Called with the store locked, so a socket that is there and does not answer is a dead daemon's. */
static int listen_on(const struct sockaddr_un *address)
{
    const struct sockaddr *generic = (const struct sockaddr *)address;
    struct stat status;
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0)
        return -errno;
    if (lstat(address->sun_path, &status) == 0 && S_ISSOCK(status.st_mode) &&
        connect(listener, generic, sizeof *address) < 0 && errno == ECONNREFUSED)
        unlink(address->sun_path);
    mode_t mask = umask(0111);
    int error = bind(listener, generic, sizeof *address) < 0 || listen(listener, SOMAXCONN) < 0 ? -errno : 0;
    umask(mask);
    if (error)
        close(listener);
    return error ? error : listener;
}

/* Returns the listener, or -1. */
static int open_socket_and_store(struct service *service, const char *path)
{
    service->owns_socket = sd_listen_fds(true) < 1;
    if (service->owns_socket && choose_address(service, path) < 0)
        return -1;
    if (!service->owns_socket && (sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, 1, nullptr, 0) <= 0 ||
                                  getsockname(SD_LISTEN_FDS_START, (struct sockaddr *)&service->address,
                                              &(socklen_t){sizeof service->address - 1}) < 0 ||
                                  !*service->address.sun_path)) {
        log_line(LOG_ERR, "the socket that was passed is not a listening Unix stream socket with a path");
        return -1;
    }
    char state[SOCKET_PATH_SIZE + sizeof ".state"];
    path = service->address.sun_path;
    sprintf(state, "%s.state", path);
    int result = store_open(&service->broker->ledger.store, state);
    if (!result)
        result = service->owns_socket ? listen_on(&service->address) : SD_LISTEN_FDS_START;
    if (result == -EWOULDBLOCK)
        log_line(LOG_ERR, "another allotd serves %s; stop it, or give --socket another path", path);
    else if (result == -EPERM)
        log_line(LOG_ERR, "%s is not this user's alone; remove it, or give --socket another path", state);
    else if (result < 0)
        log_line(LOG_ERR,
                 "cannot listen on %s: %s; give --socket an unused path in a directory that you can write to",
                 path, strerror(-result));
    return result < 0 ? -1 : result;
}

/* The listener keeps the file's inode in use, so no successor's socket can have the same number. */
static bool has_its_socket(const struct service *service)
{
    struct stat status;
    return lstat(service->address.sun_path, &status) == 0 && status.st_ino == service->socket_file.st_ino &&
           status.st_dev == service->socket_file.st_dev;
}

/* Nobody can reach a daemon whose socket is gone. Once it has left, its members find the next one. */
static void on_socket_changed(uv_fs_event_t *handle, const char *name, int events, int status)
{
    (void)name, (void)events, (void)status;
    const struct service *service = handle->data;
    if (has_its_socket(service))
        return;
    log_line(LOG_WARNING, "%s was deleted or replaced; leaving its members to the next daemon",
             service->address.sun_path);
    uv_stop(handle->loop);
}

static void start_handles(struct service *service, uv_loop_t *loop)
{
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        uv_signal_init(loop, &service->signals[i]);
        service->signals[i].data = service;
        uv_signal_start(&service->signals[i], on_signal, signal_numbers[i]);
    }
    uv_timer_init(loop, &service->watchdog);
    uv_timer_init(loop, &service->idle);
    uv_timer_init(loop, &service->status);
    uv_prepare_init(loop, &service->before_sleep);
    service->status.data = service->before_sleep.data = service;
    uv_prepare_start(&service->before_sleep, on_before_sleep);
    uint64_t microseconds;
    if (sd_watchdog_enabled(true, &microseconds) > 0)
        uv_timer_start(&service->watchdog, on_watchdog, 0, at_least_one(microseconds / 2000));
}

static void close_handle(uv_handle_t *handle, void *)
{
    if (!uv_is_closing(handle))
        uv_close(handle, nullptr);
}

int service_run(struct broker *broker, const char *socket_path, unsigned idle_seconds)
{
    struct service service = {broker, .idle_milliseconds = idle_seconds * UINT64_C(1000)};
    struct ledger *ledger = &broker->ledger;
    uv_loop_t *loop = uv_default_loop();
    signal(SIGPIPE, SIG_IGN);
    set_limits(broker);
    start_handles(&service, loop);
    int listener = open_socket_and_store(&service, socket_path);
    if (listener < 0)
        return EXIT_BAD_SETUP;

    broker->socket_path = service.address.sun_path;
    lstat(broker->socket_path, &service.socket_file);
    uv_fs_event_init(loop, &service.socket_watch);
    service.socket_watch.data = &service;
    if (service.owns_socket)
        uv_fs_event_start(&service.socket_watch, on_socket_changed, broker->socket_path, 0);
    monitor_init(&broker->monitor, loop, ledger);
    monitor_restore(&broker->monitor);
    broker->monitor.publisher.on_event = broker_on_event;
    broker->monitor.publisher.context = broker->server.context = broker;
    broker->server.users = &ledger->users;
    broker->server.serve = broker_serve;
    if (server_start(&broker->server, loop, listener) < 0)
        abort();
    log_line(LOG_INFO, "serving %s: %u processors, %u devices", broker->socket_path,
             ledger->machine.node->processors, ledger->machine.node->device_count);
    notify_status(&service.status);
    uv_run(loop, UV_RUN_DEFAULT);

    sd_notify(0, "STOPPING=1");
    if (service.owns_socket && has_its_socket(&service))
        unlink(broker->socket_path);
    broker->socket_path = nullptr;
    server_stop(&broker->server);
    monitor_stop(&broker->monitor);
    uv_walk(loop, close_handle, nullptr);
    uv_run(loop, UV_RUN_DEFAULT);
    uv_loop_close(loop);
    store_close(&ledger->store);
    return EXIT_SUCCESS;
}

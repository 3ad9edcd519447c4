/* Stands in front of libsystemd's header. A function that is not listed here fails to link. */
#pragma once

#include_next <systemd/sd-daemon.h>

#include "optional.h"

#define sd_is_socket_unix(...) SYSTEMD_CALL(sd_is_socket_unix, __VA_ARGS__)
#define sd_listen_fds(...) SYSTEMD_CALL(sd_listen_fds, __VA_ARGS__)
#define sd_notify(...) SYSTEMD_CALL(sd_notify, __VA_ARGS__)
#define sd_notifyf(...) SYSTEMD_CALL(sd_notifyf, __VA_ARGS__)
#define sd_watchdog_enabled(...) SYSTEMD_CALL(sd_watchdog_enabled, __VA_ARGS__)

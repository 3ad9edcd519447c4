"""The RPM's scripts and units, under a real systemd in a container."""

import json
import subprocess

import pytest
from containers.engines import PODMAN, PODMAN_RUN, podman_image
from release.files import output, rpm
from support.harness import wait_until

# Debian's rpm has no record of the system's own packages.
INSTALL = f"rpm --upgrade --replacepkgs --nodeps /dist/{rpm().name}"


@pytest.fixture
def host():
    """Runs shell commands on a booted system that has just installed the RPM."""
    options = ("--detach", "--systemd=always", "--cap-add=SYS_ADMIN,NET_ADMIN,SYS_NICE")
    container = output(
        *PODMAN_RUN, *options, f"--volume={rpm().parent}:/dist:ro", podman_image(), "/lib/systemd/systemd"
    )

    def run(script, *options):
        return output(*PODMAN, "exec", *options, container, "bash", "-ec", script)

    try:
        wait_until(lambda: run("systemctl is-system-running || :") in ("running", "degraded"), timeout=60)
        run(INSTALL)
        yield run
    finally:
        subprocess.run([*PODMAN, "kill", container], capture_output=True)


def members(host, socket="/run/allot/allot.sock"):
    return json.loads(host(f"ALLOT_SOCKET={socket} allot status --json"))["members"]


def start_job(host):
    host("allot run -- sleep infinity", "--detach", "--user=nobody")
    return wait_until(lambda: members(host))[0]["pid"]


def test_the_daemon_runs_as_its_user_and_talks_to_systemd(host):
    assert host("systemctl is-enabled allotd.socket allotd.service").split() == ["enabled"] * 2
    assert host("ps -C allotd -o user=") == "allot"
    pid = start_job(host)
    wait_until(lambda: "Members: 1" in host("systemctl show --property StatusText allotd"))
    wait_until(lambda: str(pid) in host(f"journalctl --quiet --unit allotd ALLOT_PID={pid}"))
    host("systemctl reload allotd; systemctl start allot-metrics")
    assert f'pid="{pid}"' in host("cat /run/allot-metrics/allot.prom")


def test_the_installation_holds_the_socket_for_containers(host):
    pid = start_job(host)
    assert [member["pid"] for member in members(host, "/opt/allot/allot.sock")] == [pid]
    assert "Read-only" in host("touch /opt/allot/run/file 2>&1 || :")


def test_an_upgrade_restarts_the_daemon_and_keeps_the_socket_and_the_jobs(host):
    def invocations():
        return host("systemctl show --value --property InvocationID allotd.socket allotd.service").split()

    pid, before = start_job(host), invocations()
    host(INSTALL)
    assert [now == then for now, then in zip(invocations(), before)] == [True, False]
    assert [member["pid"] for member in members(host, "/opt/allot/allot.sock")] == [pid]


def test_removal_leaves_nothing_and_spares_running_jobs(host):
    host("allot run -- python3 -c 'import numpy'")
    wait_until(lambda: not members(host))
    pid = start_job(host)
    host("rpm --erase allot")
    assert (
        host("pgrep --exact allotd || :; find /etc /opt /usr -xdev -name 'allot*' -o -name '*-allot-*'") == ""
    )
    host(f"kill -0 {pid}")

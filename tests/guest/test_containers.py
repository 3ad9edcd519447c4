"""Clients in their own PID, mount and cgroup namespaces, which see the socket through a bind mount."""

import os
import signal

import pytest
from chaos.worker import IDLE, ask
from guest.system import DEVICES, USER1, WORKER, cpus_of_homes, on_device, sh
from support.waiting import eventually

ENTER = """
mkdir -p /mnt/allot && mount --bind /run/allot /mnt/allot
mount -t tmpfs tmpfs /run && mkdir /run/allot && mount --bind -o ro /mnt/allot /run/allot
umount /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup
"""
SHOW_COUNT = "echo $OMP_NUM_THREADS; exec cat"


def contain(guest, *command, limits=(), setup="", env=None):
    """The command is the container's first process."""
    return guest.start(
        *("systemd-run", "--quiet", "--scope", *(f"--property={limit}" for limit in limits)),
        *("unshare", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc", "--cgroup"),
        *("sh", "-ec", f'{ENTER}{setup}\nexec setpriv --reuid {USER1} "$@"', "sh", *command),
        env=env,
    )


def first_process(container):
    return int(sh(f"pgrep --parent {container.pid}"))


@pytest.mark.parametrize(
    "command",
    [
        ("allot", "run", "sh", "-c", SHOW_COUNT),
        ("sh", "-c", f'eval "$(allot env --pid $$)"; {SHOW_COUNT}'),
    ],
    ids=["run", "env"],
)
def test_a_job_is_known_by_its_host_pid_bound_and_cleaned_up(guest, command):
    guest.configure("lending = no")
    container = contain(guest, *command, env=on_device(2))
    assert container.stdout.readline() == "2\n"
    pid = first_process(container)
    eventually(guest.budgets, {pid: 2})
    assert (guest.member(pid)["uid"], guest.member(pid)["devices"]) == (USER1, [DEVICES[2]])
    neighbour = guest.worker(0)
    eventually(lambda: os.sched_getaffinity(pid), cpus_of_homes(2))
    os.kill(pid, signal.SIGKILL)
    eventually(guest.budgets, {neighbour.pid: 2})


def test_ranks_are_found_across_the_pid_namespace(guest):
    launcher = "for rank in 0 1 2 3; do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=4 sleep infinity & done; wait"
    contain(guest, "allot", "run", "--ranks", 4, "sh", "-c", launcher)
    eventually(
        lambda: sorted(member["devices"] for member in guest.members()), [[device] for device in DEVICES]
    )
    assert set(guest.budgets()) == set(map(int, sh("pgrep --exact sleep").split()))


def test_two_containers_with_the_same_pids_are_two_members(guest):
    containers = [contain(guest, WORKER, IDLE, env=on_device(1)) for _ in range(2)]
    eventually(lambda: [ask(container).budget for container in containers], [1, 1])
    sh("systemctl restart allotd")
    assert guest.budgets() == {first_process(container): 1 for container in containers}
    guest.kill(containers[0])
    eventually(lambda: ask(containers[1]).budget, 2)


def test_a_quota_above_the_cgroup_namespace_counts(guest):
    guest.configure("divisor = 1")
    container = contain(guest, WORKER, IDLE, limits=["CPUQuota=300%"], env=on_device(0))
    eventually(lambda: ask(container).budget, 3)


def test_a_container_with_its_own_cpus_and_device_is_a_node(guest):
    only_device_3 = (
        "mount -t tmpfs tmpfs /dev && mknod -m 666 /dev/null c 1 3 && mknod -m 666 /dev/nvidia3 c 195 3"
    )
    container = contain(
        guest, WORKER, IDLE, limits=["AllowedCPUs=8-15"], setup=only_device_3, env=on_device(0)
    )
    eventually(
        lambda: [(member["devices"], member["budget"]) for member in guest.members()], [([DEVICES[3]], 4)]
    )
    eventually(lambda: ask(container).budget, 4)

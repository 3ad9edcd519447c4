"""Podman, Docker and Apptainer run an image that has nothing of allot's, and an older glibc than the host."""

import os
import platform

import pytest
from containers.node import JOB_USER, PREFIX, RUN, WAYS, WHOLE_NODE, apptainer, docker, podman
from release.files import unpack
from support import topology
from support.harness import wait_until
from support.waiting import eventually

ON_DEVICE_2 = "--env=CUDA_VISIBLE_DEVICES=2"
SHOW_RUNTIME_COUNT = """
import ctypes, numpy, sys
for line in sys.stdin:
    print(ctypes.CDLL("libopenblas.so.0").openblas_get_num_threads(), flush=True)
"""
PRINT_COUNT = ("run", "--", "printenv", "OMP_NUM_THREADS")
each_way = pytest.mark.parametrize("allot", WAYS.values(), ids=WAYS)
each_way_with_cgroups = pytest.mark.parametrize(
    "allot", [WAYS["podman"], WAYS["docker"]], ids=["podman", "docker"]
)


def ask(container):
    print(file=container.stdin, flush=True)
    return int(container.stdout.readline())


@each_way
def test_a_job_joins_the_node_and_leaves_it(node, allot):
    script = "getconf GNU_LIBC_VERSION; echo $OMP_NUM_THREADS; exec cat"
    container = node.contain(*allot(ON_DEVICE_2), "run", "--", "sh", "-c", script)
    assert container.stdout.readline() == "glibc 2.31\n" != f"glibc {platform.libc_ver()[1]}\n"
    assert container.stdout.readline() == "6\n"
    [member] = node.members()
    assert (member["budget"], member["devices"]) == (6, [topology.address(2)])
    assert member["uid"] == os.stat(f"/proc/{member['pid']}").st_uid in (0, JOB_USER.pw_uid)
    assert container.communicate(timeout=60) == ("", "")
    eventually(node.members, [])


@each_way
def test_the_hook_resizes_the_python_of_the_image(node, allot):
    container = node.contain(*allot(ON_DEVICE_2), "run", "--", "python3", "-c", SHOW_RUNTIME_COUNT)
    assert ask(container) > 1
    for threads in (1, 2):
        node.call("SetCap", job=str(node.members()[0]["pid"]), threads=threads)
        eventually(lambda: ask(container), threads, timeout=10)


def test_containers_of_different_engines_share_a_device(node):
    user = f"--user={JOB_USER.pw_uid}"
    ways = (
        WAYS["podman"](ON_DEVICE_2, user),
        WAYS["docker"](ON_DEVICE_2, user),
        WAYS["apptainer"](ON_DEVICE_2),
    )
    first, *_ = [node.contain(*allot, "run", "--", "cat") for allot in ways]
    eventually(node.budgets, [2, 2, 2])
    first.communicate(timeout=60)
    eventually(node.budgets, [3, 3])


@each_way_with_cgroups
@pytest.mark.parametrize("limit", ["--cpus=1", "--cpuset-cpus=1"])
def test_the_count_fits_the_limit_of_the_container(bed, allot, limit):
    bed.start_daemon(config=WHOLE_NODE)
    unlimited, limited = (bed.run(*allot(*options), *PRINT_COUNT, input="") for options in ((), (limit,)))
    assert int(unlimited.stdout) > int(limited.stdout) == 1


def test_a_daemon_in_a_cgroup_namespace_sees_the_limits_of_other_containers(bed):
    """That is where the DaemonSet's is, on a node with cgroup v2."""
    bed.config.write_text(WHOLE_NODE)
    volumes = (
        f"{PREFIX}:{PREFIX}",
        f"{RUN}:{RUN}",
        f"{bed.config}:/allot.conf",
        "/sys/fs/cgroup:/host/cgroup:ro",
    )
    options = ("--cgroupns=private", "--pid=host", *(f"--volume={volume}" for volume in volumes))
    bed.contain(*podman(*options), "sh", "-c", f"{PREFIX}/bin/allotd --config /allot.conf & cat; kill $!")
    wait_until(bed.socket.exists)
    for options in ((), ("--cpus=1",)):
        result = bed.run(*WAYS["podman"](*options), *PRINT_COUNT, input="")
        assert (int(result.stdout) == 1, result.stderr) == (bool(options), "")
        eventually(bed.members, [])


@pytest.mark.parametrize(
    ("engine", "flag"), [(podman, "--volume"), (docker, "--volume"), (apptainer, "--bind")]
)
def test_without_the_socket_the_job_runs_and_hears_the_remedy(node, engine, flag):
    programs_alone = unpack(node.directory)
    result = node.run(*engine(f"{flag}={programs_alone}:/mnt"), "/mnt/bin/allot", *PRINT_COUNT, input="")
    [warning] = result.stderr.splitlines()
    assert "mount the node's /run/allot" in warning
    assert result.returncode == 0 and int(result.stdout) >= 1

"""Real container engines, set up for the machine that tests/containers/isolated makes."""

import functools
import os
import subprocess
from pathlib import Path

from release.files import CACHE, output
from support.harness import wait_until

assert os.environ.get("ALLOT_ISOLATED"), "run this under tests/containers/isolated, as ./dev does"

ENGINES = CACHE / "engines"
os.environ["PATH"] = f"{ENGINES}/usr/bin:{ENGINES}/usr/sbin:{os.environ['PATH']}"

PODMAN = ("podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none")
# The engines' default limits may be above what root is allowed here.
RUN_OPTIONS = ("--rm", "--network=none", "--ulimit=nofile=16384:16384", "--ulimit=nproc=4096:4096")
PODMAN_RUN = (*PODMAN, "run", *RUN_OPTIONS, "--pull=never")


@functools.cache
def podman_image(kind="runtime"):
    """Debian 11, from tests/release/build-tree."""
    name = f"localhost/debian11-{kind}"
    output(*PODMAN, "import", CACHE / f"release/debian11-{kind}.tar", name)
    return name


def start_service(*command):
    """Starts a server that lasts as long as the namespaces. Its output is in /var/log."""
    with Path("/var/log", Path(command[0]).name).open("a") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, start_new_session=True)


def succeeds(*command):
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


@functools.cache
def docker_run():
    """Starts Docker with Debian 11 in it. Returns the words before and after a container's options."""
    socket = "--host=unix:///run/docker.sock"
    no_network = ("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false")
    Path("/run/dockerd.json").write_text('{"deprecated-key-path": "/run/docker-key.json"}')
    start_service("dockerd", socket, "--config-file=/run/dockerd.json", *no_network)
    wait_until(lambda: succeeds("docker", socket, "info"), timeout=60)
    output("docker", socket, "import", CACHE / "release/debian11-runtime.tar", "debian11")
    return ("docker", socket, "run", *RUN_OPTIONS, "--pull=never"), "debian11"

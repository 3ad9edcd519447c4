"""allot on Debian 11, whose glibc, Python and libraries are all older than this machine's."""

import json
import re
import subprocess

import pytest
from containers.engines import PODMAN, PODMAN_RUN, podman_image
from release.files import CACHE, output, wheel
from support import topology
from support.harness import ROOT, wait_until

TORCH = CACHE / "conda"
GCC = CACHE / "release/compiler-x86_64"
# Debian 11's headers and libraries, in place of those that the compiler brings.
CC = (
    "/gcc/bin/x86_64-conda-linux-gnu-gcc --sysroot=/"
    " -B/usr/lib/x86_64-linux-gnu -idirafter /usr/include/x86_64-linux-gnu"
)


@pytest.fixture
def debian(request, tmp_path):
    """Runs shell commands in one container, where /scratch is tmp_path and a daemon can start on node.xml."""
    topology.write(tmp_path / "node.xml")
    volumes = (f"{ROOT}:/source:ro", f"{TORCH}:{TORCH}:ro", f"{GCC}:/gcc:ro", f"{tmp_path}:/scratch")
    image = podman_image(getattr(request, "param", "runtime"))
    options = ("--detach", "--workdir=/scratch", *(f"--volume={volume}" for volume in volumes))
    container = output(*PODMAN_RUN, *options, image, "sleep", "infinity")
    yield lambda script, *options: output(*PODMAN, "exec", *options, container, "bash", "-ec", script)
    subprocess.run([*PODMAN, "kill", container], capture_output=True)


def start_daemon(debian, prefix):
    debian(f"{prefix}/bin/allotd --topology node.xml", "--detach")
    wait_until(lambda: debian(f"{prefix}/bin/allot status || :"))


def test_its_own_pip_and_python_take_the_wheel(debian):
    assert debian("getconf GNU_LIBC_VERSION") == "glibc 2.31"
    debian(f"python3 -m venv env; env/bin/pip install --no-index /source/dist/{wheel().name}")
    start_daemon(debian, "env")
    program = "import allot; print(allot.join().sync())"
    assert debian(f"CUDA_VISIBLE_DEVICES=1 env/bin/allot run -- env/bin/python -c '{program}'") == "6"


def test_the_wheel_runs_two_pytorch_ranks_on_their_budgets(debian, tmp_path):
    debian(f"{TORCH}/bin/python -m venv --system-site-packages env")
    debian(f"env/bin/pip install --no-index /source/dist/{wheel().name}")
    start_daemon(debian, "env")
    torchrun = (
        "env/bin/python -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node 2"
    )
    training = "/source/tests/torch/programs/train.py /scratch --context=fork"
    job = f"GLOO_SOCKET_IFNAME=lo env/bin/allot run -- {torchrun} {training}"
    debian(f"set +e; {job} &>log; echo $? >status", "--detach")

    paths = [tmp_path / f"{rank}.json" for rank in range(2)]
    wait_until(lambda: all(path.exists() for path in paths) or (tmp_path / "status").exists(), timeout=300)
    assert not (tmp_path / "status").exists(), (tmp_path / "log").read_text()
    reports = [json.loads(path.read_text()) for path in paths]
    assert [report["threads"] for report in reports] == [6, 6]
    assert reports[0]["weights"] == reports[1]["weights"]
    assert all(report["losses"][-1] < report["losses"][0] / 4 for report in reports)

    def ledger():
        members = json.loads(debian("env/bin/allot status --json"))["members"]
        return {member["pid"]: (member["budget"], member["devices"]) for member in members}

    expected = {report["pid"]: (6, [topology.address(rank)]) for rank, report in enumerate(reports)}
    wait_until(lambda: ledger() == expected)
    (tmp_path / "finish").touch()
    wait_until(lambda: not ledger())
    assert wait_until(lambda: debian("cat status || :")) == "0"


@pytest.mark.parametrize("debian", ["compiler"], indirect=True)
def test_it_builds_against_the_oldest_versions_that_it_declares(debian):
    meson = "PYTHONPATH=/opt/meson python3 -m mesonbuild.mesonmain"
    log = debian(f"CC='{CC}' {meson} setup build /source --prefix /scratch/stage; {meson} install -C build")
    found = dict(re.findall(r"Run-time dependency (\S+) found: YES (\S+)", log))
    found["meson"] = debian(f"{meson} --version")
    found["gcc"] = re.search(r"C compiler for the host machine: .* \(gcc (\S+)", log)[1]
    builds = output("git", "-C", ROOT, "grep", "-h", "version: '>=", "--", "*meson.build")
    declared = dict(re.findall(r"dependency\('(\S+)', version: '>=(\S+)'", builds))
    declared["meson"] = re.search(r"meson_version: '>=(\S+)'", builds)[1]
    declared["gcc"] = re.search(r"'gcc': .* : '(\d+)'", (ROOT / "meson.build").read_text())[1]
    assert declared.keys() == {"gcc", "hwloc", "jansson", "libsystemd", "libuv", "meson", "ncursesw"}
    for name, minimum in declared.items():
        assert f"{found[name]}.".startswith(f"{minimum}."), name

    start_daemon(debian, "stage")
    assert debian("CUDA_VISIBLE_DEVICES=1 stage/bin/allot run -- printenv OMP_NUM_THREADS") == "6"

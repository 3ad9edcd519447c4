"""The library's tests and the Arm Compute Library adapter, cross-built and run under qemu-user.

`./dev test slow` fetches the compiler and runs it. Debian's arm64 libraries are unpacked into the cache.
"""

import os
import shutil
from pathlib import Path

import pytest
from pool.rig import CACHE, output, run_under_changing_grants
from support.harness import BUILD, ROOT

TRIPLE = "aarch64-linux-gnu"
PACKAGES = [
    "libjansson-dev",
    "libjansson4",
    "libcmocka-dev",
    "libcmocka0",
    "libarm-compute-dev",
    "libarm-compute20",
]
SYSROOT = CACHE / "aarch64"
LIBRARIES = SYSROOT / "usr/lib" / TRIPLE
CROSS_BUILD = BUILD / "aarch64"
# conda-forge's, since Debian 12's cross compiler is too old for C23. It brings glibc and libstdc++.
TOOLS = CACHE / "aarch64-compiler/bin/aarch64-conda-linux-gnu"
GLIBC = output(f"{TOOLS}-gcc", "-print-sysroot").strip()
LIBSTDCXX = Path(output(f"{TOOLS}-g++", "-print-file-name=libstdc++.so.6").strip())
SEARCH_PATH = f"{LIBSTDCXX.parent}:{LIBRARIES}:{CROSS_BUILD}/client/lib"
QEMU = ["qemu-aarch64", "-L", GLIBC, "-E", f"LD_LIBRARY_PATH={SEARCH_PATH}"]

CROSS_FILE = f"""
[binaries]
c = '{TOOLS}-gcc'
ar = '{TOOLS}-ar'
objcopy = '{TOOLS}-objcopy'
strip = '{TOOLS}-strip'
pkgconfig = 'pkg-config'
exe_wrapper = {QEMU}

[properties]
sys_root = '{SYSROOT}'
pkg_config_libdir = '{LIBRARIES}/pkgconfig'

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""


def unpack_libraries(scratch):
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::lists": scratch / "lists",
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    output(*apt, "update")
    output(*apt, "download", *PACKAGES, cwd=scratch)
    SYSROOT.mkdir(parents=True, exist_ok=True)
    for package in scratch.glob("*.deb"):
        output("dpkg", "--extract", package, SYSROOT)
    (SYSROOT / "complete").touch()


@pytest.fixture(scope="module", autouse=True)
def _cross_build(tmp_path_factory):
    if not (SYSROOT / "complete").exists():
        unpack_libraries(tmp_path_factory.mktemp("apt"))
    if not (CROSS_BUILD / "build.ninja").exists() or (CROSS_BUILD / "cross.ini").read_text() != CROSS_FILE:
        shutil.rmtree(CROSS_BUILD, ignore_errors=True)
        CROSS_BUILD.mkdir()
        (CROSS_BUILD / "cross.ini").write_text(CROSS_FILE)
        options = ["-Ddaemon=false", "-Dtests=true", "-Dwerror=true"]
        output("meson", "setup", CROSS_BUILD, ROOT, "--cross-file", CROSS_BUILD / "cross.ini", *options)
    output("meson", "compile", "-C", CROSS_BUILD)


@pytest.mark.parametrize("name", ["loops", "tasks", "workers"])
def test_the_c_tests_pass(name):
    output(
        *QEMU, CROSS_BUILD / f"tests/pool/{name}_test", env={**os.environ, "ALLOT_DISABLE": "1"}, timeout=120
    )


def test_every_item_runs_once_under_random_grants(bed):
    run_under_changing_grants(bed, *QEMU, CROSS_BUILD / "tests/pool/stress")


def test_arm_compute_library_runs_on_the_pool(bed, tmp_path):
    output(
        *(f"{TOOLS}-g++", "-O1", "-Wall", "-Wextra", "-Werror", Path(__file__).with_name("arm_compute.cpp")),
        *(f"-I{ROOT}/include", f"-isystem{SYSROOT}/usr/include/{TRIPLE}", "-o", tmp_path / "arm_compute"),
        *(f"-L{CROSS_BUILD}/client/lib", f"-L{LIBRARIES}", f"-Wl,-rpath-link,{LIBRARIES}"),
        *("-lallot", "-larm_compute", "-larm_compute_core"),
    )
    run_under_changing_grants(bed, *QEMU, tmp_path / "arm_compute")

"""What the release files hold, and that their programs run on glibc 2.28 and on Arm."""

import json
import re
import zipfile

import pytest
from release.files import ARCHITECTURES, VERSION, output, rpm, sysroot, unpack, wheel
from support import topology
from support.harness import ROOT, wait_until

GLIBC_OR_OWN = re.compile(r"(ld-linux-.*|lib(c|m|dl|rt|pthread|allot))\.so\.\d")
BUNDLED = {"hwloc", "jansson", "libinih", "libuv1", "ncurses"}
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def binaries_under(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if path.read_bytes().startswith(b"\x7fELF")]


def on_old_glibc(architecture):
    """The words that run a program with glibc 2.28's loader and libraries, and no others."""
    libraries = sysroot(architecture) / "lib64"
    if architecture == "aarch64":
        return ("qemu-aarch64", "-L", sysroot(architecture), "-E", f"LD_LIBRARY_PATH={libraries}")
    return (libraries / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", libraries)


@each_architecture
def test_the_programs_need_glibc_2_28_and_nothing_else(architecture, tmp_path):
    binaries = binaries_under(unpack(tmp_path, architecture))
    assert {"allot", "allotd", "allot-top", "liballot.so.0"} <= {binary.name for binary in binaries}
    for binary in binaries:
        headers = output("readelf", "--wide", "--file-header", "--dynamic", "--version-info", binary)
        assert {"x86_64": "X86-64", "aarch64": "AArch64"}[architecture] in headers
        assert all(GLIBC_OR_OWN.fullmatch(name) for name in re.findall(r"Shared library: \[(.*)]", headers))
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        assert "RUNPATH" not in headers and "RPATH" not in headers


@each_architecture
def test_the_wheel_has_the_programs_of_the_archive(architecture, tmp_path):
    zipfile.ZipFile(wheel(architecture)).extractall(tmp_path / "wheel")
    in_wheel, in_archive = binaries_under(tmp_path / "wheel"), binaries_under(unpack(tmp_path, architecture))
    assert {path.read_bytes() for path in in_wheel} == {path.read_bytes() for path in in_archive}


@each_architecture
def test_each_file_has_the_licences_of_what_it_bundles(architecture, tmp_path):
    licences = unpack(tmp_path, architecture) / "share/licenses/allot"
    in_rpm = output("rpm", "--query", "--package", "--licensefiles", rpm(architecture)).split()
    assert {path.name for path in (licences / "bundled").iterdir()} == BUNDLED
    for name in ("LICENSE", *(f"bundled/{library}" for library in BUNDLED)):
        text = (licences / name).read_bytes()
        assert b"Copyright" in text
        assert (
            zipfile.ZipFile(wheel(architecture)).read(f"allotd-{VERSION}.dist-info/licenses/{name}") == text
        )
        assert f"/opt/allot/share/licenses/allot/{name}" in in_rpm


def test_the_hook_has_bytecode_for_each_python(tmp_path):
    hook = unpack(tmp_path) / "libexec/allot"
    for source in hook.rglob("*.py"):
        compiled = source.parent.glob(f"__pycache__/{source.stem}.*")
        assert {path.name.split(".")[1] for path in compiled} == {f"cpython-3{n}" for n in range(9, 16)}


def test_the_library_keeps_what_it_bundles_to_itself(tmp_path):
    exported = output("nm", "--dynamic", "--defined-only", "-j", unpack(tmp_path) / "lib/liballot.so").split()
    assert len(exported) > 10 and all(name.lower().startswith("allot_") for name in exported)


def test_the_debian_packages_have_the_same_version():
    assert (
        output("dpkg-parsechangelog", "-l", ROOT / "packaging/debian/changelog", "-S", "Version") == VERSION
    )


@each_architecture
def test_the_programs_and_the_library_work_on_glibc_2_28(architecture, bed, tmp_path):
    prefix, loader = unpack(tmp_path, architecture), on_old_glibc(architecture)
    allot = (*loader, prefix / "bin/allot")
    node = topology.write(bed.directory / "node.xml")
    bed.daemon = bed.start(*loader, prefix / "bin/allotd", "--socket", bed.socket, "--topology", node)
    wait_until(lambda: bed.run(*allot, "status").returncode == 0)
    assert str(sysroot(architecture).resolve()) in output("grep", "/libc[-.]", f"/proc/{bed.daemon.pid}/maps")

    one_device = {"CUDA_VISIBLE_DEVICES": 3}
    # Under an explicit loader, allot takes the loader's directory for its own and would not find the hook.
    job = bed.run(*allot, "run", "--static", "--", "printenv", "OMP_NUM_THREADS", env=one_device)
    assert (job.stdout, job.stderr) == ("6\n", "")
    assert bed.run(*loader, prefix / "libexec/allot/allot-top", "--help").returncode == 0

    compiler = sysroot(architecture).parents[1] / f"bin/{architecture}-conda-linux-gnu-gcc"
    flags = output("pkg-config", "--cflags", "--libs", prefix / "lib/pkgconfig/allot.pc").split()
    program = tmp_path / "member"
    source = ("-D_GNU_SOURCE", ROOT / "tests/system/member.c", "-pthread")
    output(compiler, *source, *flags, f"-Wl,-rpath,{prefix}/lib", "-o", program)
    member = bed.drive(*loader, program, env=one_device)
    assert member.ask("join") == 0
    member.wait_for(6)
    listed = json.loads(bed.run(*allot, "status", "--json").stdout)["members"]
    assert [(entry["pid"], entry["budget"]) for entry in listed] == [(member.pid, 6)]
    bed.kill(member.process)
    wait_until(lambda: not bed.members())

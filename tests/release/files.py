"""Where `./dev` leaves the release files, and the systems that it fetches to try them on."""

import os
import re
import subprocess
from pathlib import Path

from support.harness import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "allot")
VERSION = re.search(r"version: '([^']+)'", (ROOT / "meson.build").read_text())[1]
ARCHITECTURES = ("x86_64", "aarch64")


def wheel(architecture="x86_64"):
    return ROOT / f"dist/allotd-{VERSION}-py3-none-manylinux_2_28_{architecture}.whl"


def archive(architecture="x86_64"):
    return ROOT / f"dist/allot-{VERSION}-linux-{architecture}.tar.gz"


def rpm(architecture="x86_64"):
    return ROOT / f"dist/allot-{VERSION}-1.{architecture}.rpm"


def sysroot(architecture):
    """glibc 2.28, as RHEL 8 has it."""
    return CACHE / f"release/compiler-{architecture}/{architecture}-conda-linux-gnu/sysroot"


def output(*command, **options):
    """What a command prints. It must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def unpack(directory, architecture="x86_64"):
    """Installs the archive, and returns its prefix."""
    output("tar", "-C", directory, "-xf", archive(architecture))
    return Path(directory, "allot")

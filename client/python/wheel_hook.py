"""Puts an installation of allot into the wheel.

The wheel's data is a whole prefix (bin/, libexec/allot/), so `allot` is native and starts no Python.
A release names a prefix that it has built for old systems. Otherwise one is built here, against this
machine's libraries, and the wheel is tagged as fit for this machine alone.
"""

from __future__ import annotations

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # type: ignore[import-not-found]


def install(source: Path, scratch: Path) -> Path:
    build, prefix = scratch / "build", scratch / "prefix"
    options = ["-Dservice=false", "--buildtype=release", "--strip", "--prefix=/", "--libexecdir=libexec"]
    subprocess.run(["meson", "setup", build, source, *options], check=True)
    subprocess.run(["meson", "install", "-C", build, "--quiet", "--destdir", prefix], check=True)
    return prefix


def files_under(directory: Path, destination: str) -> dict[str, str]:
    """Maps each file to its place in the wheel, which stores the contents of a link."""
    found = (path for path in directory.rglob("*") if path.is_file())
    return {str(path): os.path.join(destination, path.relative_to(directory)) for path in found}


class NativeHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if "ALLOT_RELEASE_PREFIX" in os.environ:
            prefix, tag = Path(os.environ["ALLOT_RELEASE_PREFIX"]), os.environ["ALLOT_RELEASE_PLATFORM"]
        else:
            prefix, tag = install(Path(self.root), Path(self._scratch.name)), f"linux_{platform.machine()}"
        licenses = f"{self.metadata.name}-{self.metadata.version}.dist-info/licenses/bundled"
        build_data["tag"] = f"py3-none-{tag}"
        build_data["pure_python"] = False
        # The installer compiles the modules for its own Python. The copy in libexec serves any other.
        modules = files_under(prefix / "libexec/allot/python", "")
        build_data["force_include"] = {
            **{path: place for path, place in modules.items() if "__pycache__" not in place},
            **files_under(prefix / "share/licenses/allot/bundled", licenses),
        }
        build_data["shared_data"] = files_under(prefix / "libexec", "libexec")
        build_data["shared_scripts"] = files_under(prefix / "bin", "")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

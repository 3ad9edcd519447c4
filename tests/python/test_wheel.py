"""The wheel, built by pip from a git URL and installed into an empty environment."""

import subprocess
import sys

import pytest
from support.harness import ROOT, wait_until
from support.python import Python

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wheel")
    pip, environment = (sys.executable, "-m", "pip", "--quiet"), scratch / "an environment"
    subprocess.run([*pip, "wheel", "--no-cache-dir", "-w", scratch, f"git+{ROOT.as_uri()}"], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    install = ("--python", environment / "bin/python", "install", "--no-index", *scratch.glob("allotd-*.whl"))
    subprocess.run([*pip, *install], check=True)
    return environment


def test_its_programs_and_package_work_together(prefix, bed):
    bed.daemon = bed.start(prefix / "bin/allotd", "--socket", bed.socket)
    wait_until(bed.socket.exists)
    program = """
import allot, importlib.resources, subprocess, sys
assert importlib.resources.files(allot).joinpath("py.typed").is_file()
with allot.join() as member:
    assert member.sync() >= 1
    subprocess.run([sys.argv[1], "status"], check=True)
"""
    allot = prefix / "bin/allot"
    result = bed.run(
        allot, "run", "--name", "from-a-wheel", "--", prefix / "bin/python", "-c", program, allot
    )
    assert result.returncode == 0 and "from-a-wheel" in result.stdout, result.stderr


def test_it_resizes_a_python_of_another_environment(prefix, node):
    python = Python(node, prefix / "bin/allot", "run", "--elastic", "--")
    python("import numpy")
    python.entry(mode="elastic")

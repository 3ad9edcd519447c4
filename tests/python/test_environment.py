"""Programs that change os.environ and change it back."""

import pytest
from support.harness import on_device
from support.python import PROBES, RUN, Python, ledger
from support.waiting import eventually

PRELUDE = f"""{PROBES}
import subprocess
from unittest.mock import patch
def inherited():
    return subprocess.getoutput("echo $OMP_NUM_THREADS $RAYON_NUM_THREADS")
def set_default():
    os.environ.setdefault("OMP_NUM_THREADS", "1")
"""


def start(node, source="", env=None):
    python = Python(node, *RUN, env=env)
    python(PRELUDE + source)
    return python


@pytest.mark.parametrize("first", ["", "import numpy"])
def test_the_keys_that_a_default_has_added_can_be_deleted(node, first):
    python = start(node, first, on_device(0))
    python("saved = dict(os.environ); set_default()")
    python("for name in [name for name in os.environ if name not in saved]: del os.environ[name]")
    assert python("os.environ.keys() == saved.keys(), inherited()") == (True, "6 6")


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"])
def test_a_hidden_count_can_be_deleted(node, name):
    python = start(node, f"del os.environ[{name!r}]", on_device(0))
    assert python(f"os.environ[{name!r}], inherited()") == ("6", "6 6")


@pytest.mark.parametrize(("first", "counts"), [("", "6 6"), ("import numpy", "48 48")])
def test_children_get_the_counts_again_after_a_patch(node, first, counts):
    python = start(node, first)
    python("with patch.dict(os.environ, OMP_NUM_THREADS='1', RAYON_NUM_THREADS='2'): inside = inherited()")
    assert python("inside, inherited()") == ("1 2", counts)


@pytest.mark.parametrize("first", ["", "import numpy"])
def test_a_cleared_environment_is_empty_for_children(node, first):
    python = start(node, f"{first}\nos.environ.clear()")
    assert python("subprocess.check_output('/usr/bin/env')") == b""


@pytest.mark.parametrize(
    "statement",
    [
        "os.posix_spawn('/bin/sh', command, os.environ)",
        "os.posix_spawnp('sh', command, dict(os.environ))",
        "os.fork() or os.execve('/bin/sh', command, os.environ)",
        "os.fork() or os.execvpe('sh', command, os.environ.copy())",
    ],
)
def test_a_program_that_os_starts_gets_the_exported_count(node, statement):
    python = start(node, "command = ['sh', '-c', 'exit ${OMP_NUM_THREADS-0}']", on_device(0))
    assert python(f"os.WEXITSTATUS(os.waitpid({statement}, 0)[1]), os.execve in os.supports_fd") == (6, True)


@pytest.mark.parametrize("before", [{}, {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}], ids=["unset", "set"])
@pytest.mark.parametrize(
    "undo",
    ["os.environ.clear(); os.environ.update(saved)", "del os.environ['CUDA_VISIBLE_DEVICES']"],
    ids=["restored", "deleted"],
)
def test_a_device_that_is_set_for_a_while_is_given_back(node, before, undo):
    python = start(node, "import numpy; saved = os.environ.copy()", before)
    python("os.environ['CUDA_VISIBLE_DEVICES'] = '3'")
    assert (python("blas()"), ledger(node)) == (6, {python.process.pid: ([3], 6)})
    python(undo)
    eventually(lambda: (python("blas()"), ledger(node)), (48, {python.process.pid: ([], 48)}))


def test_a_process_keeps_the_device_that_it_was_started_on(node):
    python = start(node, "import numpy; del os.environ['CUDA_VISIBLE_DEVICES']", on_device(2))
    assert (python("blas()"), ledger(node)) == (6, {python.process.pid: ([2], 6)})

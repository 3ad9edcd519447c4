"""What `allot run` does to a Python's start-up: as little as possible."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import PREFIX, on_device
from support.python import ELASTIC, PROBES, RUN, Python

SHOW_PATH = "import sys; print(sys.path)"


def output(bed, *command, **options):
    result = bed.run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("path", [None, "", "/one:/two"])
def test_the_program_sees_its_own_module_path(node, path):
    command, env = (sys.executable, "-c", SHOW_PATH), {"PYTHONPATH": path}
    assert output(node, *RUN, *command, env=env) == output(node, *command, env=env)


def test_a_program_without_a_runtime_loads_nothing_and_starts_no_thread(node):
    show = "import os, sys; print(*sorted(sys.modules), len(os.listdir('/proc/self/task')))"
    plain, hooked = (set(output(node, *run, sys.executable, "-c", show).split()) for run in ((), RUN))
    assert hooked - plain <= {
        "_allot",
        "_allot.imports",
        "_allot.startup",
        "_allot.wrappers",
        "sitecustomize",
    }


def test_the_users_sitecustomize_runs_and_keeps_its_name(node):
    (node.directory / "sitecustomize.py").write_text("import numpy\nOWNER = 'user'\n")
    python = Python(node, *RUN, env={"PYTHONPATH": node.directory})
    assert python("__import__('sitecustomize').OWNER") == "user"
    python.entry(mode="following")


def test_an_error_in_the_users_sitecustomize_is_still_reported(node):
    (node.directory / "sitecustomize.py").write_text("import no_such_module\n")
    result = node.run(*RUN, sys.executable, "-c", "pass", env={"PYTHONPATH": node.directory})
    assert result.returncode == 0 and "no_such_module" in result.stderr


def test_a_virtual_environment_keeps_its_packages(node):
    environment = node.directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (next(environment.glob("lib/*/site-packages")) / "allot.py").write_text("print('not ours')")
    assert output(node, *RUN, environment / "bin/python", "-c", "import allot") == "not ours\n"


def test_preloads_and_the_users_spin_settings_are_kept(node):
    own = {"LD_PRELOAD": "libm.so.6", "OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "7"}
    seen = dict(line.partition("=")[::2] for line in output(node, *ELASTIC, "env", env=own).splitlines())
    assert own.items() <= seen.items()
    assert not {"GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & seen.keys()


@pytest.mark.parametrize(
    ("run", "env", "while_loading"),
    [
        (RUN, {}, 300_000),
        (ELASTIC, {}, 10_000),
        (("allot", "run", "--threads", 2, "--"), {}, 300_000),
        (RUN, {"GOMP_SPINCOUNT": 1000}, 1000),
    ],
)
def test_pytorch_gets_a_longer_spin_than_native_programs_unless_the_user_chose(node, run, env, while_loading):
    (node.directory / "torch.py").write_text(f"{PROBES}\nspin = native('GOMP_SPINCOUNT')")
    program = "import torch; print(torch.spin, torch.native('GOMP_SPINCOUNT'))"
    seen = output(node, *run, sys.executable, "-c", program, cwd=node.directory, env=env)
    assert seen == f"{while_loading} 1000\n"


def test_nested_runs_hook_once(node):
    command = (sys.executable, "-c", f"import numpy; {SHOW_PATH}")
    assert output(node, *RUN, *RUN, *command) == output(node, *command)


@pytest.mark.parametrize("outer", [(), RUN])
def test_static_lets_no_code_in(node, outer):
    assert Python(node, *outer, "allot", "run", "--static", "--")("'_allot' in sys.modules") is False


def test_the_program_runs_under_a_prefix_that_cannot_go_on_the_module_path(node, tmp_path):
    moved = shutil.copytree(PREFIX, tmp_path / "a:b", symlinks=True)
    result = node.run(moved / "bin/allot", *RUN[1:], "true")
    assert result.returncode == 0 and "PYTHONPATH" in result.stderr


@pytest.mark.parametrize("damaged", ["libfollower.so", "startup.py", "process.py", "variables.py"])
def test_a_damaged_hook_goes_unnoticed(node, tmp_path, damaged):
    moved = shutil.copytree(PREFIX, tmp_path / "prefix", symlinks=True)
    (moved / "libexec/allot/python/_allot" / damaged).write_text("not what it should be")
    program = "import numpy, os; os.environ.get('OMP_NUM_THREADS'); os.fork() and print(os.wait()[1])"
    result = node.run(moved / "bin/allot", *RUN[1:], sys.executable, "-Wignore", "-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_it_runs_with_no_daemon(bed):
    result = bed.run(
        *RUN, sys.executable, "-c", "import numpy; print(numpy.eye(3).sum())", env={"ALLOT_DEBUG": 1}
    )
    assert (result.returncode, result.stdout) == (0, "3.0\n") and "Traceback" not in result.stderr


def other_pythons():
    """Every version that pyenv or the system has."""
    found = [*Path.home().glob(".pyenv/versions/*/bin/python"), *Path("/usr/bin").glob("python[23]")]
    return [pytest.param(path, id=path.parts[-3]) for path in sorted(found)]


@pytest.mark.parametrize("python", other_pythons())
def test_any_python_runs_as_it_would_without_allot(node, python):
    (node.directory / "numpy.py").write_text("")
    program = f"""
import multiprocessing, numpy, os, subprocess, sys, time
{SHOW_PATH}
pool = multiprocessing.Pool(2)
print(pool.map(abs, [-1, -2]), subprocess.call("true", env=dict(os.environ)), time.sleep(0.1))
pool.close()
pool.join()
"""
    plain, hooked = (node.run(*run, python, "-Wall", "-c", program, cwd=node.directory) for run in ((), RUN))
    assert (hooked.returncode, hooked.stdout) == (0, plain.stdout)
    assert hooked.stderr.count("Warning") == plain.stderr.count("Warning") and "Error" not in hooked.stderr


@pytest.mark.parametrize(
    "program",
    [
        "import numpy",
        "import torch",
        "import os; os.environ['NO_SUCH_VARIABLE']",
        "import os; os.environ['OMP_NUM_THREADS'] = 1",
        "import subprocess; subprocess.run('/no/such/program', env={}, close_fds=False)",
        "import subprocess; subprocess.run('no-such-program', env={'A': 'b\\0'})",
        "import os; print({'OMP_NUM_THREADS', 'RAYON_NUM_THREADS'} & set(os.environ), type(os.environ))",
    ],
)
def test_tracebacks_and_warnings_are_unchanged(node, program):
    (node.directory / "numpy.py").write_text("raise ValueError('broken')")
    (node.directory / "torch.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    plain, hooked = (node.run(*run, sys.executable, "-c", program, cwd=node.directory) for run in ((), RUN))
    assert (hooked.returncode, hooked.stdout, hooked.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert plain.stdout or plain.stderr


def test_a_runtimes_module_is_what_it_would_be(node):
    program = "import numpy, pickle; print(pickle.dumps([numpy.__spec__, numpy.__loader__, numpy.eye(2)]))"
    assert output(node, *RUN, sys.executable, "-c", program) == output(node, sys.executable, "-c", program)


def test_a_runtimes_spec_can_be_unpickled_without_the_hook(node):
    program = "import importlib.util, pickle, sys; spec = importlib.util.find_spec('numpy')"
    pickled = output(node, *RUN, sys.executable, "-c", f"{program}; print(pickle.dumps(spec))")
    assert (
        output(node, sys.executable, "-c", f"{program}; print(pickle.loads({pickled}) == spec)") == "True\n"
    )


def test_searching_for_a_runtime_does_not_join(node):
    python = Python(node, *RUN)
    python("import importlib.util; importlib.util.find_spec('numpy') and None")
    assert python("'_allot.native' in sys.modules") is False


def test_every_exported_count_is_hidden_from_probes_but_can_be_read(node):
    exported = dict(line.partition("=")[::2] for line in output(node, *RUN, "env", env=on_device(0)).split())
    counts = [name for name, value in exported.items() if value == "6" and not name.startswith("ALLOT_")]
    assert "OMP_NUM_THREADS" in counts
    python = Python(node, *RUN, env=on_device(0))
    python(PROBES)
    for name in counts:
        assert python(f"{name!r} in os.environ, os.environ[{name!r}], native({name!r})") == (False, "6", 6)


@pytest.mark.parametrize("options", ["", "env=dict(os.environ)", "env=os.environ.copy(), close_fds=False"])
def test_a_native_child_gets_the_exported_count(node, options):
    python = Python(node, *RUN, env=on_device(0))
    python("import os, subprocess")
    assert python(f"subprocess.check_output(['/usr/bin/printenv', 'OMP_NUM_THREADS'], {options})") == b"6\n"


@pytest.fixture
def with_package(node):
    """The Python of an environment that has the pip package's files, and a NumPy that is empty."""
    environment = node.directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    packages = next(environment.glob("lib/*/site-packages"))
    shutil.copytree(PREFIX / "libexec/allot/python", packages, dirs_exist_ok=True)
    (packages / "numpy.py").touch()
    return environment / "bin/python"


def test_the_package_keeps_the_hook_when_a_script_replaces_the_module_path(node, with_package):
    program = "import numpy, os; print(os.environ['ALLOT_PYTHON_PID'] == str(os.getpid()))"
    assert output(node, *RUN, "env", "PYTHONPATH=/elsewhere", with_package, "-c", program) == "True\n"


@pytest.mark.parametrize("run", [(), ("allot", "run", "--static", "--"), (*RUN, "env", "ALLOT_DISABLE=1")])
def test_the_package_does_nothing_outside_a_job_or_where_it_is_not_wanted(node, with_package, run):
    program = "import numpy, os, sys; print(type(os.environ._data), len(sys.meta_path))"
    assert output(node, *run, with_package, "-c", program) == "<class 'dict'> 3\n"


def test_the_users_own_code_reads_the_exported_count_and_libraries_and_children_do_not(node):
    library = node.directory / "site-packages/library.py"
    library.parent.mkdir()
    library.write_text("import os; count = os.getenv('OMP_NUM_THREADS')")
    ask = "import os; print(os.getenv('OMP_NUM_THREADS'), flush=True)"
    others = f"import library, subprocess, sys; subprocess.run([sys.executable, '-c', {ask!r}])"
    result = node.run(
        *RUN, sys.executable, "-c", f"{ask}; {others}; print(library.count)", cwd=library.parent
    )
    assert result.stdout.split() == ["6", "None", "None"]

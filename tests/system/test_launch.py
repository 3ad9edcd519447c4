"""`allot run` and `allot env`."""

import contextlib
import os
import signal
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE

import pytest
from support import topology
from support.harness import ALLOT, ALLOTD, PREFIX, is_running, on_device, wait_until


def variables(bed, *flags, env=None):
    result = bed.run(ALLOT, "run", *flags, "--", "env", "-0", env=env, check=True)
    return dict(line.split("=", 1) for line in result.stdout.split("\0") if line)


def helpers_of(pid):
    """Helpers are detached, and known only by the pidfd that they hold."""
    found = set()
    for name in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text() == "allot-helper\n" and any(
                f"\nPid:\t{pid}\n" in info.read_text() for info in (name.parent / "fdinfo").iterdir()
            ):
                found.add(int(name.parent.name))
    return found


@pytest.mark.parametrize(
    ("flags", "env", "count"),
    [
        ([], {}, 6),
        (["--ranks", 16], {}, 3),
        (["--ranks", 2], on_device(3), 3),
        (["--threads", 11], {}, 11),
        ([], {"OMP_NUM_THREADS": 2}, 2),
        ([], {"OMP_NUM_THREADS": 64}, 6),
        ([], {"OMP_NUM_THREADS": "many"}, 6),
    ],
)
def test_run_exports_one_ranks_budget(node, flags, env, count):
    exported = variables(node, *flags, env={**env, "RAYON_NUM_THREADS": 9})
    assert exported["OMP_NUM_THREADS"] == exported["POLARS_MAX_THREADS"] == str(count)
    assert exported["RAYON_NUM_THREADS"] == "9"
    assert not {"NPROC", "NUMBA_NUM_THREADS", "MKL_NUM_THREADS"} & (exported.keys() - node.environment.keys())


def test_a_script_of_unknown_ranks_gets_no_count_without_accelerators(bed):
    bed.start_daemon(config="devices = 0")
    for flags in ([], ["--static"]):
        result = bed.run(ALLOT, "run", *flags, "--", "sh", "-c", "echo ${OMP_NUM_THREADS-none}")
        assert result.stdout == "none\n"
        assert ("--ranks" in result.stderr) == bool(
            flags
        )  # with the hook, Python programs ask for themselves


@pytest.mark.parametrize(
    ("command", "count"),
    [
        (["--", "sh", "-c", "printenv OMP_NUM_THREADS"], 1),
        (["--static", "--", sys.executable, "-c", "import os; print(os.environ['OMP_NUM_THREADS'])"], 1),
        (["--ranks", 1, "--", "sh", "-c", "printenv OMP_NUM_THREADS"], 6),
        (["--", "printenv", "OMP_NUM_THREADS"], 6),
    ],
    ids=["script", "Python", "one declared rank", "native program"],
)
def test_unknown_ranks_are_taken_to_be_one_for_each_device_under_a_limit(node, command, count):
    node.call("SetCap", uid=os.getuid(), threads=8)
    assert node.run(ALLOT, "run", *command).stdout == f"{count}\n"


def test_the_hook_is_on_the_path_once_and_not_at_all_under_static(node):
    def python_path(*flags):
        command = [ALLOT, "run", "--", ALLOT, "run", *flags, "--", "printenv", "PYTHONPATH"]
        return node.run(*command, env={"PYTHONPATH": "mine::it's"}).stdout

    assert python_path() == f"{PREFIX}/libexec/allot/hook:mine::it's\n"
    assert python_path("--static") == "mine::it's\n"
    script = 'eval "$(allot env)"; printenv PYTHONPATH'
    assert node.run("sh", "-c", script, env={"PYTHONPATH": "mine::it's"}).stdout == python_path()


@pytest.mark.parametrize("blocked", [False, True])
def test_a_warning_that_nobody_reads_does_not_end_the_launch(node, blocked):
    reader, writer = os.pipe()
    os.close(reader)
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGPIPE] if blocked else [])
    options = {"capture_output": False, "stdout": PIPE, "stderr": writer, "preexec_fn": block}
    command = ["grep", "-E", "^(Sig[PBI]|ShdPnd)", "/proc/self/status"]
    result = node.run(ALLOT, "run", "--", *command, env={"OMP_NUM_THREADS": "many"}, **options)
    assert (result.returncode, result.stdout) == (0, node.run(*command, **options).stdout)
    os.close(writer)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a PID namespace")
@pytest.mark.parametrize("flags", [[], ["--report"]])
def test_a_command_can_fork_in_a_new_pid_namespace(node, flags):
    result = node.run(
        "unshare", "-p", ALLOT, "run", *flags, "--", "sh", "-c", "/bin/echo $OMP_NUM_THREADS; :"
    )
    assert (result.returncode, result.stdout) == (0, "6\n")


@pytest.mark.parametrize("command", ["nohup ./train", "timeout 20 env A=1 ./train", "make -s", "./nested"])
def test_nor_does_a_script_behind_a_wrapper_or_below_an_earlier_export(bed, tmp_path, command):
    bed.start_daemon(config="devices = 0")
    (tmp_path / "Makefile").write_text("all:\n\t./train\n")
    (tmp_path / "train").write_text("#!/bin/sh\necho ${OMP_NUM_THREADS-none} ${RAYON_NUM_THREADS-none}\n")
    (tmp_path / "nested").write_text('#!/bin/sh\neval "$(allot env)"; allot run -- ./train\n')
    for script in ("train", "nested"):
        (tmp_path / script).chmod(0o755)
    assert bed.run(ALLOT, "run", "--", *command.split(), cwd=tmp_path).stdout == "none none\n"


def test_the_command_takes_the_place_of_allot_run(node):
    job = node.start(ALLOT, "run", "--", "sh", "-c", "echo $$; read line; exit 42", stdin=PIPE, stdout=PIPE)
    assert int(job.stdout.readline()) == job.pid
    assert Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text() == ""
    assert node.member(job.pid)["budget"] == 6
    job.stdin.close()
    assert job.wait() == 42
    wait_until(lambda: not node.members())


def test_the_command_inherits_signals_and_descriptors_unchanged(node):
    def unusual_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR1])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    for command in (["grep", "-E", "^(Sig[PBIC]|ShdPnd)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        plain, under_allot = (
            node.run(*prefix, *command, preexec_fn=unusual_signals, check=True).stdout
            for prefix in ([], [ALLOT, "run", "--"])
        )
        assert plain == under_allot


def test_the_helper_holds_nothing_of_the_job_and_ends_with_it(node):
    reader, writer = os.pipe()
    job = node.start(ALLOT, "run", "--", "sleep", "infinity", stdout=PIPE, stderr=PIPE, pass_fds=[writer])
    os.close(reader), os.close(writer)
    (helper,) = wait_until(lambda: helpers_of(job.pid))
    assert {os.readlink(f"/proc/{helper}/fd/{fd}") for fd in range(3)} == {"/dev/null"}
    assert not os.path.exists(f"/proc/{helper}/fd/{writer}")
    assert os.readlink(f"/proc/{helper}/cwd") == "/"
    job.terminate()
    assert job.wait() == -signal.SIGTERM
    wait_until(lambda: not is_running(helper))


def test_a_job_outlives_its_helper(node):
    job = node.start(ALLOT, "run", "--", "sleep", "infinity")
    (helper,) = wait_until(lambda: helpers_of(job.pid))
    os.kill(helper, signal.SIGKILL)
    wait_until(lambda: not is_running(helper))
    assert node.member(job.pid)["budget"] == 6
    job.kill()
    wait_until(lambda: not node.members())


def test_a_job_starts_with_its_standard_descriptors_closed(node):
    script = f'"{ALLOT}" run -- sh -c "exit \\$OMP_NUM_THREADS" <&- >&- 2>&-'
    assert node.run("sh", "-c", script).returncode == 6


@pytest.mark.parametrize("daemon", ["absent", "stopped"])
def test_a_job_starts_without_an_answer_and_joins_later(bed, daemon):
    if daemon == "stopped":
        bed.start_node().pause_daemon()
    command = ["sh", "-c", "echo $OMP_NUM_THREADS; exec sleep infinity"]
    job = bed.start(ALLOT, "run", "--", *command, env={"OMP_NUM_THREADS": 13}, stdout=PIPE, stderr=PIPE)
    assert job.stdout.readline() == "13\n"
    assert str(bed.socket) in job.stderr.readline()
    bed.resume_daemon() if daemon == "stopped" else bed.start_node()
    member = wait_until(lambda: bed.member(job.pid))
    assert (member["budget"], member["threads"]) == (6, 13)


def test_allot_disable_makes_run_a_plain_exec_and_env_silent(node):
    disabled = {"ALLOT_DISABLE": "1"}
    assert variables(node, "--threads", 3, env=disabled) == {**node.environment, **disabled}
    assert node.run(ALLOT, "env", env=disabled, check=True).stdout == ""
    assert not node.members()


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_env_lasts_as_long_as_the_shell_that_asked(node, shell):
    script = 'eval "$(allot env | cat)"; eval "$(allot env)"; echo $OMP_NUM_THREADS; read line'
    job = node.start(shell, "-c", script, env=on_device(2), stdin=PIPE, stdout=PIPE)
    assert job.stdout.readline() == "6\n"
    assert [member["pid"] for member in node.members()] == [job.pid]
    job.stdin.close()
    wait_until(lambda: not node.members() and not helpers_of(job.pid))


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
@pytest.mark.parametrize("command", ["allot env | grep OMP", "timeout 20 allot env", "allot env; :"])
def test_env_outlasts_the_processes_that_pass_its_output_on(node, shell, command):
    script = f'eval "$({command})"; echo $OMP_NUM_THREADS; read line'
    job = node.start(shell, "-c", script, stdin=PIPE, stdout=PIPE)
    assert job.stdout.readline() == "6\n"
    assert [member["pid"] for member in node.members()] == [job.pid]


def test_env_in_a_subshell_is_that_subshells(node):
    script = '(eval "$(allot env)"; echo $BASHPID; read line) | cat'
    job = node.start("bash", "-c", script, stdin=PIPE, stdout=PIPE)
    subshell = int(job.stdout.readline())
    assert [member["pid"] for member in node.members()] == [subshell]


def test_env_fails_if_its_lines_are_lost(node):
    result = node.run("sh", "-c", "allot env >/dev/full")
    assert result.returncode == 1 and "No space" in result.stderr


def test_unsetting_the_count_after_env_lifts_the_ceiling(node):
    script = 'for i in 1 2; do eval "$(allot env)"; echo $OMP_NUM_THREADS; done; unset OMP_NUM_THREADS; '
    result = node.run("sh", "-c", script * 2, env={"OMP_NUM_THREADS": 2})
    assert result.stdout.split() == ["2", "2", "6", "6"]


@pytest.mark.parametrize(
    ("wrappers", "count"),
    [("env CUDA_VISIBLE_DEVICES=3", 3), ("timeout 20 env CUDA_VISIBLE_DEVICES=3", 3), ("taskset -c 0", 1)],
)
def test_what_a_wrapper_sets_counts_for_the_export(node, wrappers, count):
    node.join(on_device(3))
    result = node.run(ALLOT, "run", "--", *wrappers.split(), "printenv", "OMP_NUM_THREADS")
    assert result.stdout == f"{count}\n"


def test_env_outlasts_a_wrapper_when_it_writes_to_a_file(node):
    script = "timeout 20 allot env >exports; echo; read line"
    job = node.start("sh", "-c", script, cwd=node.directory, stdin=PIPE, stdout=PIPE)
    job.stdout.readline()
    assert [member["pid"] for member in node.members()] == [job.pid]


def test_env_enters_the_process_that_it_is_given(node):
    process = node.start("sleep", "infinity")
    result = node.run(ALLOT, "env", "--pid", process.pid, "--ranks", 2, env=on_device(0), check=True)
    assert "export OMP_NUM_THREADS=3" in result.stdout.splitlines()
    assert [(job["pid"], job["ranks"]) for job in node.call("Status")["jobs"]] == [(process.pid, 2)]


@pytest.mark.parametrize(("tasks", "exports"), [(1, []), (4, ["export OMP_NUM_THREADS=12"])])
def test_a_lone_slurm_task_without_devices_may_be_a_launcher(bed, tasks, exports):
    bed.start_daemon(topology.write(bed.directory / "node.xml", devices=0))
    task = bed.start("sleep", "infinity").pid
    slurm = {"JOB_ID": 5, "TASK_PID": task, "LOCALID": 0, "STEP_TASKS_PER_NODE": tasks, "CPUS_ON_NODE": 32}
    result = bed.run(
        ALLOT, "env", "--pid", task, env={f"SLURM_{name}": slurm[name] for name in slurm}, check=True
    )
    assert [line for line in result.stdout.splitlines() if "OMP_NUM" in line] == exports
    assert bed.member(task)


def test_a_launch_that_reaches_the_daemon_after_its_library_keeps_its_options(live):
    program = live.join()
    late = {"kind": "run", "running": 1, "name": "late", "unbound": True}
    live.call("Join", pid=program.pid, request=late)
    member = live.member(program.pid)
    assert (member["job"], member["bound"], member["mode"]) == ("late", False, "elastic")


def test_the_daemon_exits_once_idle(bed):
    bed.start_daemon()
    job = bed.join()
    bed.stop_daemon()
    daemon = bed.start(ALLOTD, "--socket", bed.socket, "--config", bed.config, "--idle-exit", 1)
    with pytest.raises(TimeoutError):
        wait_until(lambda: daemon.poll() is not None, timeout=1.3)
    job.kill()
    assert daemon.wait(20) == 0
    assert not bed.socket.exists()


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ([ALLOT, "run"], 2, "no command"),
        ([ALLOT, "run", "--rnaks", 2, "--", "true"], 2, "--rnaks"),
        ([ALLOT, "run", "--ranks"], 2, "needs a value"),
        ([ALLOT, "run", "--threads", 0, "--", "true"], 2, "from 1 to 4096"),
        ([ALLOT, "run", "--threads", 2, "--elastic", "--", "true"], 2, "only one"),
        ([ALLOT, "run", "--static", "--elastic", "--", "true"], 2, "only one"),
        ([ALLOT, "run", "--", "./no-such-program"], 127, "no-such-program"),
        ([ALLOT, "run", "--", "./node.xml"], 126, "Permission denied"),
        ([ALLOT, "env", sys.executable], 2, "allot run"),
        ([ALLOT, "env", "--pid", 2**31 - 1], 4, "no process"),
        ([ALLOTD, "--sokcet"], 2, "--sokcet"),
        ([ALLOTD, "--socket", "allot.sock"], 2, "another allotd"),
        ([ALLOTD, "--socket", "x" * 108], 2, "107 bytes"),
        ([ALLOTD, "--socket", "missing/allot.sock"], 2, "No such file"),
        ([ALLOTD, "--socket", "node.xml"], 2, "unused path"),
    ],
)
def test_a_mistake_gets_one_line_naming_the_cause(node, command, status, cause):
    result = node.run(*command, cwd=node.directory)
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert (node.directory / "node.xml").is_file()
    wait_until(lambda: not node.members())

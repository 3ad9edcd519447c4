"""Real Open MPI 4 and 5, whose binding allot replaces only where it looks after the ranks."""

import os
import shlex
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from support.binding import wait_for_masks
from support.python import PACKAGE
from support.waiting import eventually

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "allot")
MPIRUNS = {"4": "mpirun.openmpi", "5": CACHE / "openmpi5/bin/mpirun"}
EVERY_CPU = os.sched_getaffinity(0)

# Each rank says who it is and what count it has, and stays.
NATIVE = ("sh", "-c", "echo $$ ${OMP_NUM_THREADS:-unset}; exec sleep infinity")
JOINS = (
    sys.executable,
    "-c",
    f"import os, signal, sys; sys.path.append('{PACKAGE['PYTHONPATH']}'); import allot\n"
    "member = allot.join()\n"
    "os.write(1, f'{os.getpid()} {len(os.sched_getaffinity(0))}\\n'.encode())\n"
    "signal.pause()",
)
SHOW_MASK = (
    "sh",
    "-c",
    "echo $OMPI_COMM_WORLD_RANK $(grep Cpus_allowed_list /proc/self/status) $OMP_NUM_THREADS",
)
# Like ssh, it runs its command under another host name, with new variables, outside its caller's tree.
AGENT = """#!/bin/sh
host=$1
shift
exec env -i PATH="$PATH" HOME="$HOME" setsid --fork unshare --uts sh -c "hostname $host; $*"
"""


@pytest.fixture(params=MPIRUNS)
def mpirun(request):
    return (MPIRUNS[request.param], "--allow-run-as-root")


@pytest.fixture
def machine(bed):
    """A lone rank gets a thread for each core, and so more than Open MPI's one core holds."""
    node = bed.start_daemon(config="lending = no\ndevices = 0").call("Status")["node"]
    if node["cores"] < 2 or node["processors"] != len(EVERY_CPU):
        pytest.skip("binding needs two cores, and all of the machine")
    bed.cores = node["cores"]
    return bed


def in_script(*command):
    """allot cannot see the command line behind this."""
    return ("sh", "-c", shlex.join(map(str, command)) + "; exit")


def start_ranks(bed, count, *command):
    """Returns each rank's pid, and the word that it has said."""
    job = bed.start(*command, stdout=PIPE)
    lines = [job.stdout.readline().split() for _ in range(count)]
    return {int(pid): word for pid, word in lines}


def masks_of(bed, *command):
    done = bed.run(*command, *SHOW_MASK)
    assert done.returncode == 0, done.stderr
    return sorted(line.split() for line in done.stdout.splitlines())


@pytest.mark.parametrize("hidden", [False, True], ids=["direct", "script"])
@pytest.mark.parametrize("flags", ["--map-by slot:PE=2", "--map-by ppr:1:node:pe=1", "--bind-to core"])
def test_a_command_that_works_without_allot_works_with_it(node, mpirun, flags, hidden):
    command = (*mpirun, "-np", 1, *flags.split(), "echo", "ran")
    assert node.run(*command).stdout == "ran\n"
    done = node.run("allot", "run", "--", *(in_script(*command) if hidden else command))
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr


@pytest.mark.parametrize("hidden", [False, True], ids=["direct", "script"])
def test_a_rank_with_several_threads_is_not_left_on_one_core(machine, mpirun, hidden):
    command = (*mpirun, "-np", 1, *NATIVE)
    command = ("--ranks", 1, "--", *in_script(*command)) if hidden else ("--", *command)
    ((rank, count),) = start_ranks(machine, 1, "allot", "run", *command).items()
    assert int(count) == machine.cores
    wait_for_masks(EVERY_CPU, rank)


def test_a_rank_that_joins_has_its_cpus_as_the_call_returns(machine, mpirun):
    ((rank, cpus),) = start_ranks(machine, 1, "allot", "run", "--", *mpirun, "-np", 1, *JOINS).items()
    assert (int(cpus), machine.member(rank)["budget"]) == (len(EVERY_CPU), machine.cores)


@pytest.mark.parametrize("program", [NATIVE, JOINS], ids=["native", "joins"])
def test_ranks_get_their_devices_shares_whatever_the_default_binding(node, mpirun, program):
    ranks = start_ranks(node, 2, "allot", "run", "--", *mpirun, "-np", 2, *program)
    eventually(
        lambda: {member["pid"]: member["budget"] for member in node.members()}, dict.fromkeys(ranks, 6)
    )


@pytest.mark.parametrize(
    ("options", "flags"), [("", "--bind-to hwthread"), ("", "--map-by slot:PE=1"), ("--no-bind", "")]
)
def test_a_binding_that_stays_limits_the_count_and_the_budget(node, mpirun, options, flags):
    command = (*mpirun, "-np", 2, *flags.split())
    ranks = start_ranks(node, 2, "allot", "run", *options.split(), "--", *command, *NATIVE)
    assert list(ranks.values()) == ["1", "1"]
    eventually(lambda: {member["pid"] for member in node.members()}, set(ranks))
    for rank in ranks:
        assert node.member(rank)["budget"] <= len(os.sched_getaffinity(rank)) < len(EVERY_CPU)


def test_a_python_rank_keeps_the_binding_that_a_script_asks_for(machine, mpirun):
    command = in_script(*mpirun, "-np", 1, "--bind-to", "hwthread", *JOINS)
    ((rank, cpus),) = start_ranks(machine, 1, "allot", "run", "--ranks", 1, "--", *command).items()
    assert (int(cpus), machine.member(rank)["budget"]) == (1, 1)


def test_a_native_rank_leaves_a_binding_that_is_too_small_for_allots_count(machine, mpirun):
    command = in_script(*mpirun, "-np", 1, "--bind-to", "hwthread", *NATIVE)
    ((rank, count),) = start_ranks(machine, 1, "allot", "run", "--ranks", 1, "--", *command).items()
    assert int(count) == machine.cores
    wait_for_masks(EVERY_CPU, rank)


def test_ranks_on_another_host_run_as_they_do_without_allot(node, mpirun):
    agent = node.directory / "agent"
    agent.write_text(AGENT)
    agent.chmod(0o755)
    command = (*mpirun, "--mca", "plm_rsh_agent", agent, "--host", "elsewhere:2", "-np", 2)
    without = masks_of(node, *command)
    assert without[0][2] != without[1][2]
    assert masks_of(node, "allot", "run", "--", *command) == without

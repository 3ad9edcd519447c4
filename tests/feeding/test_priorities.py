"""Side work gives way, and gets everything back. allot leaves a job alone beside other load, so this needs an
idle machine. tests/unit/precedence_test.c has the decisions."""

import os
import signal
import subprocess
import sys
import time

import pytest
from feeding.node import CPUS, start_two_cpu_node
from support.admin import SPIN
from support.binding import helper_of
from support.harness import ALLOT, wait_until

# Each argument is a statement that one busy child runs first. SIGUSR1 makes the main thread wait for them.
JOB = """
import os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: os.wait())
for statement in sys.argv[1:]:
    if not (child := os.fork()):
        exec(statement)
        while True: pass
    print(child, flush=True)
while True: pass
"""
UNPRIVILEGED = ["prlimit", "--nice=0"] + ["setpriv", "--bounding-set=-sys_nice"] * (os.geteuid() == 0)
ways = pytest.mark.parametrize(
    "wrapper",
    [UNPRIVILEGED, pytest.param([], marks=pytest.mark.skipif(os.geteuid() != 0, reason="needs root"))],
    ids=["masks", "priorities"],
)


def start(bed, wrapper, *statements, flags=()):
    start_two_cpu_node(bed)
    command = [*wrapper, ALLOT, "run", *flags, "--", sys.executable, "-c", JOB, *statements]
    job = bed.start(*command, stdout=subprocess.PIPE)
    return job, [int(job.stdout.readline()) for _ in statements]


def standing(pid):
    return (
        len(os.sched_getaffinity(pid) & CPUS),
        os.sched_getscheduler(pid),
        os.getpriority(os.PRIO_PROCESS, pid),
    )


def all_yield(children, wrapper):
    expected = (1, os.SCHED_OTHER, 0) if wrapper else (2, os.SCHED_IDLE, 0)
    return all(standing(child) == expected for child in children)


def none_yields(children):
    return all(standing(child) == (2, os.SCHED_OTHER, 0) for child in children)


@ways
def test_side_work_yields_until_the_job_waits_for_it(bed, wrapper):
    job, children = start(bed, wrapper, "", "", "")
    wait_until(lambda: all_yield(children, wrapper))
    assert none_yields([job.pid])
    job.send_signal(signal.SIGUSR1)
    wait_until(lambda: none_yields(children))


@ways
def test_side_work_that_outlives_its_member_or_its_helper_is_released(bed, wrapper):
    for victim in (lambda pid: pid, helper_of):
        job, children = start(bed, wrapper, "", "", "")
        wait_until(lambda children=children: all_yield(children, wrapper))
        os.kill(victim(job.pid), signal.SIGKILL)
        wait_until(lambda children=children: none_yields(children))
        bed.kill(job)
        bed.stop_daemon()


@ways
def test_a_priority_that_the_program_has_set_stands(bed, wrapper):
    idle = "os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"
    job, (niced, idled, *others) = start(bed, wrapper, "os.nice(3)", idle, "", "", "")
    wait_until(lambda: all_yield(others, wrapper))
    assert (standing(niced), standing(idled)) == ((2, os.SCHED_OTHER, 3), (2, os.SCHED_IDLE, 0))
    job.send_signal(signal.SIGUSR1)
    wait_until(lambda: none_yields(others))
    assert (standing(niced), standing(idled)) == ((2, os.SCHED_OTHER, 3), (2, os.SCHED_IDLE, 0))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_side_work_that_becomes_another_user_gets_its_priority_back(bed):
    changes_user = "while os.sched_getscheduler(0) != os.SCHED_IDLE: pass\nos.setuid(65534)"
    job, children = start(bed, ["setpriv", "--bounding-set=-sys_resource"], changes_user, "", "")
    wait_until(lambda: os.stat(f"/proc/{children[0]}").st_uid == 65534)
    job.send_signal(signal.SIGUSR1)
    wait_until(lambda: none_yields(children))


@pytest.mark.parametrize("reason", ["strangers", "--no-bind"])
def test_side_work_is_left_alone(bed, reason):
    for cpu in CPUS if reason == "strangers" else ():
        for _ in range(2):
            bed.start("taskset", "-c", cpu, *SPIN)
    _, children = start(bed, [], "", "", "", flags=[reason] * (reason == "--no-bind"))
    end = time.monotonic() + 2  # several times what an order takes
    wait_until(lambda: not none_yields(children) or time.monotonic() > end)
    assert none_yields(children)

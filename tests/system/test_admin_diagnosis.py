"""The diagnosis, from a member's processes to each command that shows it. Its verdicts are tested in
tests/unit/diagnosis_test.c, and on PyTorch jobs in tests/feeding."""

import re
import subprocess
import sys

from support.admin import Terminal, allot, allot_json, join_device, refusal
from support.harness import ALLOT, PREFIX, wait_until

# A member whose loop waits for data for a given part of the time, with a child for each further argument.
RANK = """
import ctypes, os, sys, time
library = ctypes.CDLL(sys.argv[1])
member = ctypes.c_void_p()
library.allot_join(None, ctypes.byref(member))
part, seconds, children = float(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]
start = time.monotonic()
for child in children:
    if not os.fork():
        name, _, does = child.partition(":")
        with open("/proc/self/comm", "w") as comm:
            comm.write(name)
        while time.monotonic() - start < seconds:
            time.sleep(0.1) if does == "sleeps" else None
        os._exit(0)
while (elapsed := time.monotonic() - start) < seconds:
    library.allot_loading(member, ctypes.c_double(part * elapsed), len(children), 0)
    time.sleep(0.05)
"""


def rank(part, *children, seconds=1000):
    return [sys.executable, "-c", RANK, PREFIX / "lib/liballot.so.0", part, seconds, *children]


def work_of(bed, pid):
    return (bed.member(pid) or {}).get("work", {})


def test_cpu_time_goes_to_the_role_that_used_it(node):
    loading = node.start(*rank(0, "pt_data_worker:spins", "writer:sleeps"))
    writing = node.start(*rank(0, "pt_data_worker:sleeps", "writer:spins"))
    for process, busy, idle in ((loading, "loaders", "others"), (writing, "others", "loaders")):
        wait_until(lambda pid=process.pid, busy=busy: work_of(node, pid).get(busy, 0) > 0.05)
        wait_until(lambda pid=process.pid, busy=busy: node.member(pid)["work_seconds"][busy] > 0.5)
        totals = node.member(process.pid)["work_seconds"]
        assert max(totals[idle], totals["main"], totals["threads"]) < totals[busy] / 4


def test_every_command_shows_the_wait_for_data(node):
    job = node.start(ALLOT, "run", "--static", "--name", "train", "--", *rank(0.6, "pt_data_worker:sleeps"))
    wait_until(lambda: work_of(node, job.pid).get("seconds", 0) > 2)
    wait_until(lambda: 0.55 < allot_json(node, "status")["members"][0]["work"].get("data_wait", 0) < 0.65)
    assert re.search(r"main 0\.\d, .* loaders 0\.0, .* data [56]\d%\n", allot(node, "status"))
    waited = re.search(r"^allot_member_data_wait_seconds_total{.*} (.*)", allot(node, "metrics"), re.M)
    assert float(waited[1]) > 0.5
    with Terminal(node, [ALLOT, "top"]) as terminal:
        assert re.search(r"DATA-W.*\n.* train .* [56]\d% ", terminal.wait_for("q quit"))

    text = allot(node, "explain", "train")
    assert re.search(r"\nIt waits for data [56]\d% of the time; .*\n.*\nMove the data closer.*\n\Z", text)
    assert max(map(len, text.splitlines())) <= 80
    assert allot_json(node, "explain", job.pid)["diagnosis"]["cause"] == "slow_storage"


def test_explain_and_the_report_name_the_slowest_rank(node):
    script = (
        'for r in 0 1 2; do LOCAL_RANK=$r LOCAL_WORLD_SIZE=3 "$0" "$1" "$2" "$3" 0.$((r % 2 * 8)) 6 & done'
    )
    launcher = ["sh", "-c", f"{script}; wait", *rank(0)[:4]]
    run = [ALLOT, "run", "--static", "--report", "--ranks", 3, "--name", "train", "--"]
    job = node.start(*run, *launcher, stderr=subprocess.PIPE)
    wait_until(lambda: sum("data_wait" in member.get("work", {}) for member in node.members()) == 3)
    pids = {member["rank"]: member["pid"] for member in node.members()}
    wait_until(lambda: allot_json(node, "explain", "train").get("slowest", {}).get("rank") == 1)
    assert allot_json(node, "explain", "train")["member"]["pid"] == pids[1]
    slowest = f"The slowest rank, which the others wait for, is rank 1 (process {pids[1]})."
    assert slowest in allot(node, "explain", pids[0])

    report = job.communicate()[1]
    assert re.search(rf"DATA-WAIT\n.* 0%\n +1 +{pids[1]} .* [6-9]\d%\n", report) and slowest in report
    assert max(map(len, report.splitlines())) <= 80


def test_an_idle_member_is_not_short_of_cpu(node):
    process = join_device(node, 0, name="idle")
    wait_until(lambda: "It is not short of CPU" in allot(node, "explain", "idle"))
    assert "data_wait" not in work_of(node, process.pid)
    assert "allot_member_data_wait_seconds_total{" not in allot(node, "metrics")


def test_a_name_that_several_jobs_have_is_refused_and_an_id_is_not(node):
    _, second = join_device(node, 0, name="train"), join_device(node, 1, name="train")
    status, message = refusal(node, "explain", "train")
    assert status == 2 and "several jobs" in message
    assert allot_json(node, "explain", node.member(second.pid)["job_id"])["member"]["pid"] == second.pid

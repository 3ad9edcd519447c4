"""The ledger across restarts and reloads."""

import contextlib
import os
import shutil
import signal
import struct
from pathlib import Path
from subprocess import PIPE

import pytest
from support.harness import ALLOT, ALLOTD, MEMBER, VarlinkError, on_device, wait_until
from support.waiting import eventually

KEPT = ("pid", "uid", "job", "job_id", "rank", "devices", "mode", "budget", "threads", "home")


def ledger(bed):
    status = bed.call("Status")
    members = sorted(str([member.get(field) for field in KEPT]) for member in status["members"])
    return members, status["caps"], sorted(status["jobs"], key=lambda job: job["id"])


def first_record(bed):
    return bed.directory / "allot.sock.state/1.page"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_restart_keeps_members_budgets_homes_caps_and_reserved_ranks(node, how):
    elastic, fixed = node.library_member(on_device(0)), node.library_member(on_device(0))
    fixed.ask("fix", 5)
    node.run(ALLOT, "env", "--pid", node.start("sleep", "infinity").pid, env=on_device(5), check=True)
    script = "LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 sleep infinity; :"
    node.start(ALLOT, "run", "--ranks", 3, "--name", "train", "--", "sh", "-c", script)
    node.drive(ALLOT, "run", "--name", "inside", "--", MEMBER, env=on_device(6)).ask("join")
    wait_until(lambda: len(node.members()) == 5)
    node.call("SetCap", job="train", threads=6)
    before = ledger(node)
    assert len(before[0]) == 7

    budget = elastic.ask("threads")
    node.daemon.send_signal(how)
    node.daemon.wait()
    assert elastic.ask("threads") == budget == 2
    assert ledger(node.start_node()) == before
    fixed.process.kill()
    assert elastic.ask("wait", 2) == 3


@pytest.mark.parametrize("how", ["exits", "leaves"])
def test_a_member_that_goes_while_the_daemon_is_dead_is_not_taken_back(node, how):
    staying, going = node.library_member(on_device(0)), node.library_member(on_device(0))
    node.kill(node.daemon)
    node.kill(going.process) if how == "exits" else going.ask("leave")
    node.start_node()
    wait_until(lambda: [member["pid"] for member in node.members()] == [staying.pid], timeout=5)
    staying.wait_for(6)


def test_ranks_that_reach_a_late_daemon_before_their_launcher_are_counted_once(node):
    """The job's helper is played by hand, since otherwise the order is a race."""
    job = "00000000000000a1"
    script = f'LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 "{MEMBER}"; :'
    rank = node.drive("sh", "-c", script, env={"ALLOT_JOB": job, **on_device(0)})
    rank.ask("join")
    wait_until(node.members)
    request = {
        "kind": "run",
        "job": job,
        "name": "late",
        "ranks": 2,
        "running": 3,
        "environment": {"CUDA_VISIBLE_DEVICES": "0"},
    }
    node.call("Join", pid=rank.pid, request=request)
    before = ledger(node)
    assert [(job["name"], job["ranks"]) for job in before[2]] == [("late", 2)]
    assert rank.ask("threads") == 3
    node.kill(node.daemon)
    assert ledger(node.start_node()) == before


def test_a_reused_pid_is_not_taken_for_its_predecessor(node):
    process = node.join()
    node.stop_daemon()
    started = int(Path(f"/proc/{process.pid}/stat").read_text().split()[21])
    saved = first_record(node).read_bytes()
    field = saved.rindex(struct.pack("Q", started), 0, 4096)
    first_record(node).write_bytes(saved[:field] + struct.pack("Q", started - 1) + saved[field + 8 :])
    assert not node.start_node().members()
    assert "setting aside" not in node.log.read_text()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda saved: saved[:100], "cut short"),
        (lambda saved: b"\xff" * len(saved), "corrupt"),
        (lambda saved: saved[:4096], "corrupt"),
        (lambda saved: saved[:4] + struct.pack("I", 2) + saved[8:], "another version"),
    ],
    ids=["short", "noise", "no request", "newer"],
)
def test_unusable_state_is_set_aside(node, damage, reason):
    _, intact = node.join(), node.join()
    node.stop_daemon()
    damaged = damage(first_record(node).read_bytes())
    first_record(node).write_bytes(damaged)
    first_record(node).with_name("caps.json").write_text("[{")
    assert [member["pid"] for member in node.start_node().members()] == [intact.pid]
    assert first_record(node).with_suffix(".bad").read_bytes() == damaged
    lines = [line for line in node.log.read_text().splitlines() if "setting aside" in line]
    assert len(lines) == 2 and reason in lines[0] and "caps.json" in lines[1]


def test_a_fifo_that_has_become_a_file_blocks_no_start(node):
    _, intact = node.join(), node.join()
    node.stop_daemon()
    fifo = first_record(node).with_suffix(".fifo")
    fifo.unlink()
    fifo.touch()
    assert [member["pid"] for member in node.start_node().members()] == [intact.pid]


@pytest.mark.parametrize("descriptors", [40, 41])
def test_a_daemon_that_is_short_of_descriptors_loses_no_member(node, descriptors):
    for _ in range(30):
        node.join()
    before = ledger(node)
    node.stop_daemon()
    with contextlib.suppress(VarlinkError):  # it may have none left to answer with
        node.start_node(descriptors=descriptors)
    assert node.stop_daemon() == 0
    assert "too few descriptors" in node.log.read_text()
    assert ledger(node.start_node()) == before


def test_a_job_whose_state_was_lost_joins_again(node):
    job = node.start(ALLOT, "run", "--", "sleep", "infinity")
    wait_until(lambda: Path(f"/proc/{job.pid}/comm").read_text() == "sleep\n" and node.members())
    node.kill(node.daemon)
    for record in first_record(node).parent.iterdir():
        record.unlink()
    node.start_node()
    assert wait_until(lambda: node.member(job.pid))["budget"] == 6


def test_a_library_member_whose_record_was_lost_joins_again(node):
    member, fixed = node.library_member(on_device(0)), node.library_member(on_device(1))
    fixed.ask("fix", 5)
    before = ledger(node)
    node.kill(node.daemon)
    shutil.rmtree(first_record(node).parent)
    node.start_node()
    eventually(lambda: ledger(node), before)
    node.join(on_device(0))
    member.wait_for(3)


def test_a_member_that_was_taken_out_of_the_ledger_stays_out(node):
    removed, lost = node.library_member(on_device(0)), node.library_member(on_device(1))
    node.call("Leave", pid=removed.pid)
    node.kill(node.daemon)
    shutil.rmtree(first_record(node).parent)
    node.start_node()
    wait_until(lambda: node.member(lost.pid))
    assert not node.member(removed.pid)


@pytest.mark.parametrize(
    "damage",
    [
        lambda page: shutil.rmtree(page.parent),
        lambda page: [file.unlink() for file in page.parent.iterdir()],
        lambda page: os.truncate(page, 0),
        lambda page: os.truncate(page, 3300),
    ],
    ids=["folder deleted", "files deleted", "page emptied", "page cut short"],
)
def test_state_that_is_damaged_under_a_running_daemon_is_written_again(node, damage):
    node.join(on_device(1), name="first")
    member = node.library_member(on_device(0))
    node.call("SetCap", uid=12345, threads=3)
    damage(first_record(node))
    node.join(on_device(0))
    member.wait_for(3)
    wait_until(lambda: "writing it again" in node.log.read_text())
    before = ledger(node)
    assert len(before[0]) == 3 and before[1]
    node.kill(node.daemon)
    assert ledger(node.start_node()) == before


@pytest.mark.parametrize("has_member", [False, True])
def test_a_daemon_whose_socket_was_replaced_leaves_its_successor_alone(node, has_member):
    member = node.library_member(on_device(0)) if has_member else None
    node.pause_daemon()
    predecessor = node.daemon
    node.socket.unlink()
    shutil.rmtree(first_record(node).parent)
    node.start_node()
    predecessor.send_signal(signal.SIGCONT)
    if member:
        wait_until(lambda: node.member(member.pid))
    assert predecessor.wait(20) == 0
    assert node.join() and node.run(ALLOTD, "--socket", node.socket).returncode == 2


def test_a_jobs_helper_survives_a_page_that_is_cut_short(node):
    script = "read go; LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 sleep infinity; :"
    job = node.start(ALLOT, "run", "--", "sh", "-c", script, stdin=PIPE)
    wait_until(lambda: Path(f"/proc/{job.pid}/comm").read_text() == "sh\n")
    node.kill(node.daemon)
    os.truncate(first_record(node), 0)
    node.start_node()
    wait_until(lambda: node.member(job.pid))
    job.stdin.close()
    wait_until(lambda: [member.get("rank") for member in node.members()] == [1])


def test_a_reload_applies_a_good_file_and_keeps_the_settings_on_a_bad_one(node):
    member = node.library_member(on_device(0))
    node.config.write_text("divisor = 1\n")
    node.daemon.send_signal(signal.SIGHUP)
    member.wait_for(12)
    node.config.write_text("divisor = 4\nlending = perhaps\n")
    node.daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: f"keeping the old settings: {node.config}:2" in node.log.read_text())
    assert (node.call("Status")["node"]["divisor"], member.ask("threads")) == (1, 12)

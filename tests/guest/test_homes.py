"""Real masks and pages on 32 CPUs, with 8 devices on two NUMA nodes: `tests/guest/run --large`.

Emulated CPUs take turns on one real one, so these keep few of them busy at a time.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from chaos.worker import BUSY
from guest.system import USER2, WORKER, cpus_of_homes, on_device, pool_cpus
from support.binding import threads_of, wait_for_masks
from support.harness import cpu_list, wait_until
from support.waiting import eventually

NODES = [cpu_list("0-15"), cpu_list("16-31")]
RANK = Path(__file__).with_name("rank.py")
INTERLEAVED = (
    "import ctypes, os, sys; assert not ctypes.CDLL(None).syscall(238, 3, b'\\3' + bytes(7), 64);"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


class Job:
    def __init__(self, guest, *launcher, ranks=1, env=None):
        self.directory = guest.directory
        (self.directory / "numpy.py").write_text("import os\nMASK = sorted(os.sched_getaffinity(0))\n")
        env = {"PYTHONPATH": self.directory, "ALLOT_DEBUG": 1, **(env or {})}
        self.process = guest.start(*launcher, sys.executable, RANK, self.directory, env=env)
        self.ranks = []
        for _ in range(ranks):
            self.ranks.append(self.read())
            print(file=self.process.stdin, flush=True)

    def read(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, rank, command):
        (self.directory / str(self.ranks[rank]["pid"])).write_text(f"{command}\n")
        return self.read()["answer"]

    def threads(self, rank):
        return threads_of(self.ranks[rank]["pid"]) + self.ranks[rank]["loaders"]


def eight_ranks(guest):
    """They start in turn. Eight at once would keep the emulated daemon from answering within 100 ms."""
    launcher = 'for rank in $(seq 0 7); do LOCAL_RANK=$rank LOCAL_WORLD_SIZE=8 "$@" & read next; done; wait'
    return Job(guest, "allot", "run", "--ranks", 8, "sh", "-c", launcher, "sh", ranks=8)


def pages_by_node(line):
    return {int(word[1]): int(word[3:]) for word in line.split() if word[:3] in ("N0=", "N1=")}


def test_eight_ranks_keep_their_homes_and_pages_as_neighbours_come_and_go(guest):
    job = eight_ranks(guest)
    assert [member["mode"] for member in guest.members()] == ["following"] * 8
    assert [set(rank["mask"]) for rank in job.ranks] == [cpus_of_homes(rank) for rank in range(8)]
    for rank in range(8):
        near = rank // 4
        line = job.ask(rank, f"touch_memory_from({sorted(NODES[1 - near])})")
        assert " prefer" in line and pages_by_node(line) == {near: 1024}
        wait_for_masks(cpus_of_homes(rank), *job.threads(rank), timeout=60)

    neighbour = guest.start("allot", "run", "cat", env=on_device(5), user=USER2)
    theirs = cpu_list(wait_until(lambda: guest.member(neighbour.pid))["home"])
    assert theirs < cpus_of_homes(5)
    wait_for_masks(theirs, neighbour.pid, timeout=60)
    wait_for_masks(cpus_of_homes(5) - theirs, *job.threads(5), timeout=60)
    guest.kill(neighbour)
    wait_for_masks(cpus_of_homes(5), *job.threads(5), timeout=60)

    loaders = [job.ask(2, "start_loader(True)") for _ in range(2)]
    pinned = guest.start("allot", "run", "--threads", 32, "cat", env=on_device(""), user=USER2)
    wait_until(
        lambda: guest.member(pinned.pid) and not os.sched_getaffinity(pinned.pid) & cpus_of_homes(2), 60
    )
    guest.kill(pinned)
    for loader in loaders:
        os.kill(loader, signal.SIGKILL)
    for rank in range(8):
        wait_for_masks(cpus_of_homes(rank), *job.threads(rank), timeout=60)
    eventually(
        lambda: [cpu_list(member["mask"]) for member in guest.members()],
        [cpu_list(member["home"]) for member in guest.members()],
        60,
    )


def test_a_rank_spreads_near_its_home_while_its_loaders_wait_and_then_draws_back(guest):
    job = Job(guest, "allot", "run", env=on_device(6))
    home = cpus_of_homes(6)
    loaders = [job.ask(0, "start_loader(True)") for _ in range(5)]
    mask = wait_until(lambda: (mask := os.sched_getaffinity(loaders[0])) != home and mask, 60)
    assert home < mask and (mask <= NODES[1] or mask > NODES[1])
    for loader in loaders:
        os.kill(loader, signal.SIGKILL)
    wait_for_masks(home, *job.threads(0), timeout=60)


def test_a_memory_policy_of_the_users_stands(guest):
    job = Job(guest, sys.executable, "-c", INTERLEAVED, "allot", "run", env=on_device(7))
    assert " interleave:0-1 " in job.ask(0, f"touch_memory_from({sorted(NODES[1])})")


@pytest.mark.parametrize(
    ("device", "policy"), [(0, "prefer=static:0"), (7, "prefer=static:1"), ("", "default")]
)
def test_a_native_rank_prefers_the_memory_near_its_device(guest, device, policy):
    maps = guest.run("allot", "run", "cat", "/proc/self/numa_maps", env=on_device(device), check=True).stdout
    assert {line.split()[1] for line in maps.splitlines()} == {policy}


def test_a_proxy_thread_follows_its_member_within_the_node_that_it_was_given(guest):
    job = Job(guest, "allot", "run", env=on_device(""))
    main, everywhere = job.ranks[0]["pid"], NODES[0] | NODES[1]
    wait_for_masks(everywhere, main, timeout=60)
    proxy = job.ask(0, f"start_proxy({sorted(NODES[1])})")
    owner = guest.start("allot", "run", "cat", env=on_device(4), user=USER2)
    wait_for_masks(everywhere - cpus_of_homes(4), main, timeout=60)
    wait_for_masks(NODES[1] - cpus_of_homes(4), proxy, timeout=60)
    guest.kill(owner)
    wait_for_masks(everywhere, main, timeout=60)
    wait_for_masks(NODES[1], proxy, timeout=60)


def test_a_loan_lasts_as_long_as_its_owner_is_idle(guest):
    owner = guest.start(
        "allot", "run", "sh", "-c", "read go; yes >/dev/null & yes >/dev/null", env=on_device(1)
    )
    wait_until(lambda: guest.member(owner.pid))
    borrower = guest.start("taskset", "-c", "0-7", WORKER, BUSY, env=on_device(0), user=USER2)

    def lent():
        member = guest.member(borrower.pid)
        return cpu_list(member["lent"]) if member else None

    eventually(lent, cpus_of_homes(1), 60)
    wait_until(lambda: pool_cpus(borrower.pid) >= cpus_of_homes(1), 60)
    before, until = guest.member(borrower.pid), time.monotonic() + 15
    while time.monotonic() < until:
        assert lent() == cpus_of_homes(1)
        time.sleep(0.25)
    after = guest.member(borrower.pid)
    # The daemon's own total would show a lapse between two looks.
    assert after["loan_seconds"] - before["loan_seconds"] >= 2 * 0.97 * (after["seconds"] - before["seconds"])
    owner.stdin.close()
    eventually(lambda: (lent(), pool_cpus(borrower.pid)), (set(), cpus_of_homes(0)), 60)

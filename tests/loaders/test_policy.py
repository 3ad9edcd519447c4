"""The choice of the number of workers, on a simulated loop, and the room that limits it."""

import os
import random
import sys
from dataclasses import dataclass, field

import pytest
import torch
from _allot.loaders import room
from _allot.loaders.policy import Policy, Times
from loaders.samples import Samples, train, tuned
from support.python import PACKAGE

MB = 1 << 20


@dataclass
class Loop:
    """Seconds for a batch, each of which varies by a tenth."""

    own: int
    computing: float
    sleeping: float = 0
    step: float = 0.05
    handover: float = 0.001
    storage: float = 0  # which serves one batch at a time
    mask: int = 384
    idle_cpus: float = 384  # of those in the mask
    fitting: int = 1000
    ahead: float = 0  # the loading that has been done for later batches
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def __post_init__(self):
        self.policy = Policy(self.own)
        if self.own:
            self.policy.start(self.batch(1), self.mask, self.fitting)

    def batch(self, count):
        working, computing = (mean * self.chance.uniform(0.9, 1.1) for mean in (self.step, self.computing))
        loading = max(computing + self.sleeping, self.storage * count)
        if not count:
            return Times(1, working, loading, 0, loading, loading)
        by_cpus = computing / min(self.mask, self.idle_cpus)
        interval = max(loading / count, by_cpus)  # between two batches that the workers finish
        ahead = min(self.ahead + working + self.handover, 2 * count * interval) - interval
        self.ahead, blocked = max(ahead, 0), max(-ahead, 0)
        queued = interval * count - loading if blocked else 0
        return Times(1, working, blocked, self.handover, loading, computing, queued)

    def run(self, seconds):
        """Returns the number of workers at each batch."""
        counts = []
        while seconds > 0:
            counts.append(self.policy.count)
            seconds -= (batch := self.batch(self.policy.count)).seconds
            if self.policy.observe(batch):
                self.policy.decide(self.mask, self.fitting)
        return counts


def usual(counts):
    """The count at which it spends nine tenths of the time. In the rest it may try another."""
    count = max(set(counts), key=counts.count)
    assert counts.count(count) > 0.9 * len(counts)
    return count


@pytest.mark.parametrize("own", [0, 1, 16])
@pytest.mark.parametrize("needed", [1, 2, 5, 12, 40])
def test_it_finds_the_count_that_keeps_up_and_stays_there(own, needed):
    loop = Loop(own, computing=(needed - 0.3) * (Loop.step + Loop.handover))
    loop.run(10 if needed < 40 else 25)
    assert all(0.97 * needed <= count <= needed + 1 for count in loop.run(120))


def test_it_follows_a_loan_and_its_recall():
    loop = Loop(1, computing=1.5, mask=6)
    loop.run(30)
    assert usual(loop.run(200)) == 6
    loop.mask = 48
    loop.run(25)
    assert set(loop.run(30)) <= {30, 31}
    loop.mask = 6
    assert loop.run(10)[-1] in (6, 7)


def test_it_leaves_cpus_of_the_mask_that_others_use():
    loop = Loop(1, computing=1.5, mask=96, idle_cpus=8)
    loop.run(30)
    assert 8 <= usual(loop.run(200)) <= 10


def test_workers_that_sleep_may_outnumber_the_cpus():
    loop = Loop(1, computing=0.02, sleeping=0.46, mask=2)
    assert loop.run(15)[-1] in (10, 11)


def test_it_does_not_pile_workers_on_slow_storage():
    loop = Loop(1, computing=0.01, storage=0.2)
    assert usual(loop.run(600)) == 1


def test_it_sheds_workers_when_the_loop_slows_down():
    loop = Loop(16, computing=0.6)
    loop.run(10)
    loop.step = 0.5
    assert loop.run(30)[-1] == 2


def test_cheap_batches_stay_in_the_loops_process():
    assert set(Loop(0, computing=0.0003, step=0.001).run(10)) == {0}
    assert usual(Loop(0, computing=0.003, step=0.002, handover=0.02).run(120)) == 0


def test_memory_bounds_the_count_even_while_the_loop_waits():
    loop = Loop(16, computing=1, fitting=5)
    assert max(loop.run(20)) == 5
    loop.fitting = -1
    assert loop.run(5)[-1] == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/cpu.max": "50000 100000",
            "sys/fs/cgroup/job/memory.max": 1000 * MB,
            "sys/fs/cgroup/job/memory.current": 900 * MB,
            "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {100 * MB}\nactive_file {50 * MB}\n",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000 * MB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 900 * MB,
            "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {150 * MB}\n",
        },
    ],
)
def test_room_is_the_tightest_limit_shared_among_the_ranks(tmp_path, files):
    for name, text in {**files, "proc/meminfo": "MemTotal: 8000000 kB\nMemAvailable: 4000000 kB\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert room.measure(2, tmp_path)[:2] == (0.5, 100 * MB)


def test_this_machine_has_room():
    found = room.measure(1)
    assert 0 < found.cpus <= len(os.sched_getaffinity(0)) and found.memory > 0 and found.shared_memory > 0
    assert room.private_bytes() > MB


class Slow(Samples):
    def make(self, index):
        return torch.zeros(MB // 4)


@pytest.mark.parametrize("own", [0, 8])
@pytest.mark.parametrize("free, most", [({"shared_memory": 8 * MB}, 3), ({"memory": -MB}, 1)])
def test_a_waiting_loop_gets_no_workers_that_do_not_fit(monkeypatch, own, free, most):
    monkeypatch.setattr(room, "measure", lambda _: room.Room(64, 1e12, 1e12)._replace(**free))
    _, workers = train(tuned(Slow(60, 0.03), own, 1, collate_fn=lambda s: (s[0][1][:1], s[0][1][:1])), 1)
    assert max(workers) <= most


def test_sixteen_workers_run_in_a_small_dev_shm(bed):
    program = """if True:
        import allot, sys, time, torch
        loader = torch.utils.data.DataLoader([torch.ones(2**18)] * 120, 4, num_workers=16)
        for batch in allot.tune_loader(loader) if sys.argv[1] == "tuned" else loader:
            time.sleep(0.1)"""
    mount = (
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=32m shm /dev/shm && "$@"',
        "-",
    )
    if bed.run(*mount, "true").returncode:
        pytest.skip("this user cannot make a mount namespace")
    result = bed.run(*mount, sys.executable, "-c", program, "tuned", env=PACKAGE, timeout=120)
    assert result.returncode == 0 and "allot:" not in result.stderr, result.stderr
    assert bed.run(*mount, sys.executable, "-c", program, "stock", timeout=120, env=PACKAGE).returncode

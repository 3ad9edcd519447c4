"""Chooses a loader's number of workers. It reads no clock and no file, so a test can simulate it.

A batch takes a worker `loading` seconds and the loop `working` seconds, so their ratio is the number of
workers that keeps up. That estimate sets the size of each move, and the loop's wait decides whether one is
made. A growth that does not make the loop faster is undone, and tried again ever more rarely.
"""

from __future__ import annotations

import dataclasses
import math

_WINDOW_SECONDS = 0.4
_WINDOW_BATCHES = 5
_WAITING = 0.02  # A loop that is blocked for more than this part of its time waits for data.
_LEAST_GAIN = 0.02
_HANDOVER_SECONDS = 0.001  # what taking a batch from a worker costs the loop, until that has been measured
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 120.0
WORKERS_PER_CPU = 8  # at most, however long they sleep on storage


@dataclasses.dataclass
class Times:
    """Seconds, summed over some batches."""

    batches: int = 0
    working: float = 0  # The loop was outside the loader.
    blocked: float = 0  # It waited for a batch to be loaded, or loaded it itself.
    receiving: float = 0  # It did the rest of the loader's work, which more workers would not shorten.
    loading: float = 0  # A worker ran or slept.
    computing: float = 0  # It ran.
    queued: float = 0  # It waited for a CPU.

    def add(self, other: Times) -> None:
        self.batches += other.batches
        self.working += other.working
        self.blocked += other.blocked
        self.receiving += other.receiving
        self.loading += other.loading
        self.computing += other.computing
        self.queued += other.queued

    @property
    def seconds(self) -> float:
        return self.working + self.blocked + self.receiving


@dataclasses.dataclass
class _Pause:
    """A bar on one kind of move, which lasts twice as long each time."""

    until: float = 0
    length: float = _FIRST_PAUSE

    def start(self, now: float) -> None:
        self.until, self.length = now + self.length, min(2 * self.length, _LONGEST_PAUSE)


class Policy:
    def __init__(self, own: int) -> None:
        """`own` is the script's number. Only a loader that has no workers of its own can do without any."""
        self.count = self._least = min(own, 1)
        self._own = own
        self._window = Times()
        self._now = 0.0  # the sum of all windows
        self._handover = _HANDOVER_SECONDS
        self._before_growth: tuple[int, float] | None = None  # the count, and the seconds for a batch
        self._enough = math.inf  # for the last window, if the loop did not wait in it
        self._cpus = 0.0
        self._shed_at = -math.inf
        self._growing, self._shedding = _Pause(), _Pause(length=8 * _FIRST_PAUSE)

    def start(self, first: Times, cpus: float, fitting: int) -> None:
        """Goes to the script's own number, as far as there is room for it."""
        self.count = max(self._least, min(self._own, self._by_cpus(first, cpus), fitting))

    def observe(self, batch: Times) -> bool:
        """Takes note of a batch that was loaded with `count` workers. Returns whether decide() is due."""
        self._window.add(batch)
        return self._window.seconds >= _WINDOW_SECONDS and self._window.batches >= max(
            _WINDOW_BATCHES, self.count
        )

    def decide(self, cpus: float, fitting: int) -> None:
        """`fitting` is the number of workers for which there is memory."""
        window, self._window = self._window, Times()
        self._now += window.seconds
        if cpus > self._cpus:
            self._growing = _Pause()
        self._cpus = cpus
        wanted = max(self._least, min(self._choose(window, cpus), fitting))
        self._before_growth = (self.count, window.seconds / window.batches) if wanted > self.count else None
        self.count = wanted

    def _choose(self, window: Times, cpus: float) -> int:
        # The mask widens and narrows with demand, so the workers may have had more CPUs than it has just now.
        count, by_cpus = self.count, self._by_cpus(window, max(cpus, window.computing / window.seconds))
        waits = window.blocked > _WAITING * window.seconds
        needed = window.loading / max(window.seconds - window.blocked, 1e-9)
        queued = window.queued / window.seconds  # the number of workers that wait for a CPU, on average
        enough_before, self._enough = self._enough, math.inf
        # Without workers it cannot be measured, so a high figure fades until they are tried again.
        self._handover = (
            window.receiving / window.batches if count else max(0.99 * self._handover, _HANDOVER_SECONDS)
        )
        if not self._least and window.loading / window.batches < self._handover * (1 if count else 1.5):
            return 0

        if self._before_growth:
            count_before, period_before = self._before_growth
            # Without a wait the loop may be slower all the same, if workers take its CPUs.
            if window.seconds / window.batches > period_before * (1 - _LEAST_GAIN if waits else 1.1):
                self._growing.start(self._now)
                return count_before

        if count > by_cpus and queued > 0.75:
            self._growing.start(self._now)
            return by_cpus
        # Others use the mask's CPUs too. Below the script's own number, yielding would only slow the job.
        if (surplus := math.ceil(queued - 1 - 0.15 * count)) > 0 and count > max(self._own, 1):
            return max(count - surplus, self._own, 1)

        if not waits:
            self._enough = math.ceil(needed + min(0.1 * needed, 0.5))
            # It takes two windows, since a pause of the loop's, for a checkpoint say, makes one look idle.
            enough = max(self._enough, enough_before, 1)
            if enough < count and self._now >= self._shedding.until:
                self._shed_at = self._now
                return int(enough)
            return count

        if self._now < self._growing.until or queued > 0.5 + 0.1 * count or count >= needed + 1:
            return count
        if self._now - self._shed_at < 10 * _WINDOW_SECONDS:
            self._shed_at = -math.inf
            self._shedding.start(self._now)
        if count >= by_cpus:
            # Idle cores are lent to a member whose threads queue. If none does, one more worker sees to that.
            return count + 1 if queued < 0.15 else count
        return min(max(count + 1, math.ceil(needed)), max(4, 2 * count), by_cpus)

    def _by_cpus(self, times: Times, cpus: float) -> int:
        """The workers that would fill the CPUs. One that sleeps on storage takes only a part of one."""
        per_cpu = max(1.0, times.loading / max(times.computing, 1e-9))
        return max(1, int(min(cpus * per_cpu + 0.25, max(self._own, cpus * WORKERS_PER_CPU))))

"""The daemon with 1,000 members on 384 CPUs: joins, memory, a flood, and a restart."""

import re
import resource
import time
from pathlib import Path
from statistics import median
from subprocess import DEVNULL

from support import topology
from support.harness import ALLOTD, Bed, wait_until

from common import column, cpu_seconds, latencies, paired, percentile, show

# As fast as the daemon will take them, reconnecting whenever it refuses.
FLOOD = """
import json, socket, sys
calls = (json.dumps({"method": sys.argv[2]}).encode() + b"\\0") * 16
while True:
    with socket.socket(socket.AF_UNIX) as flood:
        try:
            flood.connect(sys.argv[1])
            while flood.send(calls):
                replies = 0
                while replies < 16 and (data := flood.recv(1 << 20)):
                    replies += data.count(0)
        except OSError:
            pass
"""
OTHER_USER = 65534


def joins(bed):
    return column(latencies(bed, "joins", 400), 0)


def flooded(bed, method):
    flood = bed.start("/usr/bin/python3", "-c", FLOOD, bed.socket, method, user=OTHER_USER)
    time.sleep(0.3)
    times = joins(bed)
    bed.kill(flood)
    return times


def compare_floods(bed, members, quiet):
    for method in ("org.varlink.service.GetInfo", "io.allot.Broker.Status"):
        began, before = time.perf_counter(), cpu_seconds(bed.daemon.pid)
        slowest = percentile(flooded(bed, method), 99)
        busy = (cpu_seconds(bed.daemon.pid) - before) / (time.perf_counter() - began)
        ratio = slowest / percentile(quiet, 99)
        name = f"99th-percentile join, {members}, flood of {method.rpartition('.')[2]}"
        show(
            name,
            f"{slowest:.0f} us, {ratio:.1f} times the quiet one; daemon {busy:.0%} busy",
            "10 times",
            ratio <= 10,
        )


def answers_with(bed, count):
    try:
        return len(bed.call("Status")["members"]) == count
    except (OSError, EOFError):
        return False


def alone(bed):
    """The median of a few joins. Between turns a daemon is stopped, so that it costs the other nothing."""
    bed.resume_daemon()
    time.sleep(0.1)
    took = median(column(latencies(bed, "joins", 30), 0))
    bed.pause_daemon()
    return took


def compare_joins(crowded, quiet):
    crowded.pause_daemon()
    rows = [(alone(crowded), alone(quiet), alone(quiet)) for _ in range(15)]
    crowded.resume_daemon()
    among, single = (median(column(rows, index)) for index in range(2))
    figure = f"{among:.0f} us, against {single:.0f} us on an empty ledger (control {paired(rows, 2, 1):.2f})"
    show("join, 1,000 members", figure, "1 ms", among <= 1000)


def start(bed):
    bed.environment["CUDA_VISIBLE_DEVICES"] = "3"
    node = topology.write(bed.directory / "node.xml", cores=96)
    bed.start_daemon(node)
    return node


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
with Bed() as bed, Bed() as empty:
    node = start(bed)
    compare_floods(bed, "no members", joins(bed))
    launchers = [bed.join(user=OTHER_USER, kind="run", ranks=1000) for _ in range(4)]
    compare_floods(bed, "4,000 reserved ranks", joins(bed))
    for launcher in launchers:
        bed.kill(launcher)
    bed.stop_daemon()
    start(bed)

    for index in range(1000):
        bed.join({"CUDA_VISIBLE_DEVICES": index % 8})
    time.sleep(1.5)
    compare_floods(bed, "1,000 members", joins(bed))
    start(empty)
    compare_joins(bed, empty)
    resident = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{bed.daemon.pid}/status").read_text())[1]) / 1024
    show("resident", f"{resident:.1f} MiB", "32 MiB", resident <= 32)

    restarts = []
    for _ in range(5):
        bed.kill(bed.daemon)
        began = time.perf_counter()
        bed.daemon = bed.start(
            ALLOTD, "--socket", bed.socket, "--config", bed.config, "--topology", node, stderr=DEVNULL
        )
        wait_until(lambda: answers_with(bed, 1000))
        restarts.append((time.perf_counter() - began) * 1000)
    show("ledger whole after SIGKILL", f"{max(restarts):.0f} ms at worst", "250 ms", max(restarts) <= 250)

"""Taking over from the daemon of each released format of the state folder, with its clients still running."""

import os
import subprocess
from pathlib import Path

import pytest
from support import harness
from support.harness import ROOT, on_device, wait_until

RELEASES = {"state version 1": "ed7277b"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "allot"
KEPT = (
    "pid",
    "uid",
    "job",
    "job_id",
    "command",
    "rank",
    "devices",
    "mode",
    "note",
    "budget",
    "threads",
    "home",
)


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES.keys())
def release(request):
    """The build folder of that commit, which is made once and kept."""
    source = CACHE / f"release-{request.param}"
    build = source / "build"
    if not (build / "stage/bin/allotd").exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", request.param], capture_output=True)
        if archive.returncode:
            pytest.skip("needs the project's git history")
        source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
        options = [f"--prefix={build}/stage", "--libdir=lib", "-Dtests=true", "-Doptimization=0"]
        subprocess.run(["meson", "setup", build, source, *options], check=True, capture_output=True)
        subprocess.run(["meson", "install", "-C", build], check=True, capture_output=True)
    return build


def ledger(bed):
    status = bed.call("Status")
    members = sorted(str([member.get(field) for field in KEPT]) for member in status["members"])
    return members, status["caps"], sorted(status["jobs"], key=lambda job: job["id"])


def test_a_new_daemon_takes_over_everything_and_old_clients_go_on_working(bed, release, monkeypatch):
    monkeypatch.setattr(harness, "ALLOTD", release / "stage/bin/allotd")
    bed.start_node()
    allot, program = release / "stage/bin/allot", release / "tests/system/member"
    following, fixed = (bed.drive(program, env=on_device(7)) for _ in range(2))
    inside = bed.drive(allot, "run", "--name", "inside", "--no-bind", "--", program, env=on_device(6))
    for member in (following, fixed, inside):
        member.ask("join")
    fixed.ask("fix", 5)
    bed.start("taskset", "-c", 0, allot, "run", "--", "sleep", "infinity", env=on_device(5))
    bed.start(allot, "run", "--threads", 9, "--", "sleep", "infinity", env=on_device(4))
    rank = "LOCAL_RANK={} LOCAL_WORLD_SIZE=3 sleep infinity"
    script = f"{rank.format(1)} & read go; {rank.format(2)}; :"
    job = bed.start(
        allot,
        "run",
        "--ranks",
        3,
        "--name",
        "train",
        "--",
        "sh",
        "-c",
        script,
        stdin=subprocess.PIPE,
        env=on_device("1,2,3"),
    )
    wait_until(lambda: len(bed.members()) == 6 and bed.member(fixed.pid)["mode"] == "fixed")
    bed.call("SetCap", job="train", threads=9)
    bed.call("SetCap", uid=12345, threads=2)
    # What the old daemon itself reads back is what it has stored. It forgets the name of the job "inside".
    bed.stop_daemon()
    before = ledger(bed.start_node())
    bed.stop_daemon()
    monkeypatch.undo()

    assert ledger(bed.start_node()) == before
    assert "setting aside" not in bed.log.read_text()
    bed.kill(bed.daemon)
    assert ledger(bed.start_node()) == before

    job.stdin.close()
    wait_until(lambda: [entry["rank"] for entry in bed.members() if entry["job"] == "train"] == [1, 2])
    fixed.ask("leave")
    following.wait_for(6)
    inside.ask("leave")
    wait_until(lambda: bed.member(inside.pid)["mode"] == "fixed")

"""The diagnosis of real PyTorch jobs with one known cause each. Other load would be a second cause."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from feeding.node import CPUS, start_two_cpu_node
from support.admin import SPIN, allot_json
from support.harness import ALLOT, wait_until

JOB = [sys.executable, Path(__file__).with_name("job.py")]


def explain(bed, flags, command, ranks=1, env=None):
    """Explains the job once its figures are all from after its start-up."""
    job = bed.start(ALLOT, "run", "--name", "train", *flags, "--", *command, stdout=subprocess.PIPE, env=env)
    for _ in range(ranks):
        job.stdout.readline()
    started = {member["pid"]: member.get("work_seconds", {}).get("seconds", 0) for member in bed.members()}

    def is_fresh(member):
        return "work" in member and (
            member["work_seconds"]["seconds"] - member["work"]["seconds"] > started[member["pid"]] + 0.1
        )

    wait_until(lambda: all(map(is_fresh, bed.members())))
    return allot_json(bed, "explain", "train")


@pytest.mark.parametrize(
    ("cause", "flags", "job"),
    [
        ("none", "", "--issuing 40 --decoding 20 --workers 2"),
        ("none", "", "--issuing 5 --sleeping 40 --decoding 1"),
        ("no_workers", "", "--issuing 20 --decoding 40"),
        ("few_workers", "", "--issuing 20 --decoding 50 --workers 1"),
        ("few_workers", "--static", "--issuing 20 --decoding 50 --workers 1"),
        ("slow_storage", "", "--issuing 20 --decoding 5 --reading 100 --workers 2"),
        ("slow_storage", "", "--issuing 20 --reading 60"),
        ("short_epochs", "", "--issuing 20 --decoding 5 --workers 2 --opening 200 --batches 20"),
        ("heavy_loading", "", "--issuing 10 --decoding 100 --workers 4"),
        ("own_threads", "", "--issuing 40 --threads 5"),
        ("side_work", "--no-bind", "--issuing 40 --decoding 10 --workers 2 --children 4"),
        ("awaited_children", "", "--issuing 20 --decoding 5 --workers 2 --awaited 1"),
    ],
)
def test_a_job_on_a_device(bed, cause, flags, job):
    start_two_cpu_node(bed)
    answer = explain(bed, flags.split(), [*JOB, *job.split()])
    assert answer["diagnosis"]["cause"] == cause, (answer["diagnosis"], answer["member"]["work"])


def test_a_job_that_computes_on_the_cpu(bed):
    start_two_cpu_node(bed, devices=0)
    answer = explain(bed, ["--threads", 2], [*JOB, "--matrix", 1200])
    assert answer["diagnosis"]["cause"] == "computing", answer["member"]["work"]


def test_a_job_beside_strangers(bed):
    start_two_cpu_node(bed)
    for cpu in [*CPUS, *CPUS]:
        bed.start("taskset", "-c", cpu, *SPIN)
    answer = explain(bed, [], [*JOB, "--issuing", 40])
    assert answer["diagnosis"]["cause"] == "neighbours", answer["member"]["work"]


def test_a_job_with_one_starved_rank(bed):
    start_two_cpu_node(bed, devices=2)
    rank = shlex.join(map(str, [*JOB, "--issuing", 10, "--workers", 1, "--reading"]))
    script = f"export LOCAL_WORLD_SIZE=2; LOCAL_RANK=0 {rank} 5 & LOCAL_RANK=1 {rank} 60 & wait"
    env = {"RENDEZVOUS": f"file://{bed.directory}/rendezvous", "GLOO_SOCKET_IFNAME": "lo"}
    answer = explain(bed, ["--ranks", 2], ["sh", "-c", script], ranks=2, env=env)
    assert (answer["slowest"]["rank"], answer["diagnosis"]["cause"]) == (1, "slow_storage")

"""allot status and allot plan."""

import os
import re
import subprocess
import unicodedata

import pytest
from support import topology
from support.admin import NOBODY, SHOW_STATUS, Terminal, allot, allot_json, join_device, start_spinners
from support.harness import ALLOT, cpu_list, wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")


def widest(text):
    return max(sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in text.splitlines())


def pids(status):
    return {member["pid"] for member in status["members"]}


def test_json_has_the_public_shape(node):
    process = join_device(node, 3, name="train")
    status = allot_json(node, "status")
    assert status["ledger"] == str(node.socket)
    assert status["node"].items() >= {"processors": 96, "cores": 48, "devices": 8}.items()
    (member,) = status["members"]
    expected = {"pid": process.pid, "uid": os.geteuid(), "job": "train", "devices": [topology.address(3)]}
    assert member.items() >= {**expected, "budget": 6, "threads": 6, "flags": []}.items()
    assert cpu_list(member["cpus"]) >= cpu_list("18-23,66-71")


def test_table_shows_the_ledger_and_each_member(node):
    first = join_device(node, 0, name="train", command="python train.py")
    join_device(node, 0, name="eval")
    table = allot(node, "status")
    assert str(node.socket) in table and "96 CPUs, 48 cores, 8 devices" in table
    assert re.search(rf"^  0 {topology.address(0)} nvidia +0 +6 +2 +6 +0.0 0-5,48-53$", table, re.M | re.I)
    assert re.search(rf"^train: job .*\n  \$ python train.py\n +{first.pid} +- +0 \w+ +3 +0 +3 ", table, re.M)


def test_table_fits_80_columns_and_keeps_whole_cpu_sets(node):
    texts, members = {"name": "訓練" * 30, "command": "日本語 " * 25}, []
    for device in (0, 2, 4, 6):
        scattered = ",".join(str(6 * device + cpu) for cpu in (0, 3, 6, 9, 11, 48, 51, 54, 57, 59))
        members.append(join_device(node, device, affinity=scattered, **texts))
    table = allot(node, "status")
    assert widest(table) <= 80
    unwrapped = re.sub(r",\n +", ",", table)
    for process in members:
        cpus = node.member(process.pid)["cpus"]
        assert len(cpus) > 22 and re.search(rf"^ *{process.pid} .* {cpus}$", unwrapped, re.M)


def test_users_text_stays_text(node):
    join_device(node, 0, name="a\x1b[2J\n%s%n", command="b\x1b]0;title\x07\u202e")
    table = allot(node, "status")
    assert "a?[2J?%s%n" in table and all(c == "\n" or c.isprintable() for c in table)


def test_filters(node):
    a, b, c = (join_device(node, device, name=name).pid for device, name in ((0, "x"), (0, "y"), (5, "y")))
    job_id = node.member(c)["job_id"]
    for arguments, expected in (
        (["--job", "y"], {b, c}),
        (["--job", job_id], {c}),
        (["--job", a], {a}),
        (["--device", 0], {a, b}),
        (["--device", topology.address(5)], {c}),
        (["--device", topology.address(5)[5:]], {c}),
        (["--device", f"0000{topology.address(5)}"], {c}),
        (["--device", 0, "--job", "y"], {b}),
        (["--device", 1], set()),
        (["--user", os.geteuid()], {a, b, c}),
        (["--user", "nobody"], set()),
    ):
        status = allot_json(node, "status", *arguments)
        assert pids(status) == expected, arguments
        assert {job["id"] for job in status["jobs"]} == {member["job_id"] for member in status["members"]}
    assert "No member matches." in allot(node, "status", "--device", 1)


@as_root
def test_each_member_has_its_users_name(node):
    join_device(node, 0)
    theirs = join_device(node, 1, user=NOBODY)
    (member,) = allot_json(node, "status", "--user", "nobody")["members"]
    assert (member["pid"], member["user"]) == (theirs.pid, "nobody")


def flags_of(bed, pid):
    return allot_json(bed, "status", "--job", pid)["members"][0]["flags"]


def test_flags_overuse_and_starvation(live):
    """The greedy job and its unbound victim share one CPU."""
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(everywhere)})
    try:
        greedy = start_spinners(live, 5, "--no-bind")
        victim = start_spinners(live, 1, "--no-bind")
    finally:
        os.sched_setaffinity(0, everywhere)
    wait_until(lambda: "overuse" in flags_of(live, greedy.pid) and flags_of(live, victim.pid) == ["starved"])
    wait_until(lambda: re.search(r"(?s)(?=.*! overuse: )(?=.*! starved: )", allot(live, "status")))


def test_flags_a_count_above_the_budget(node):
    process = join_device(node, 0, threads=20)
    assert flags_of(node, process.pid) == ["above_budget"]
    assert "it keeps 20 threads on a budget of 6" in allot(node, "status")


@pytest.mark.parametrize(("no_color", "coloured"), [(None, True), ("", True), ("1", False)])
def test_colour_needs_a_terminal_and_no_no_color(node, no_color, coloured):
    assert "\x1b" not in allot(node, "status", env={"TERM": "xterm"})
    with Terminal(node, [*SHOW_STATUS, ALLOT, "status"], height=40, env={"NO_COLOR": no_color}) as terminal:
        terminal.wait_for("No members")
        assert ("\x1b[1m" in terminal.screen(colour=True)) == coloured


def test_a_full_disk_is_an_error(node):
    with open("/dev/full", "w") as full:
        result = node.run(ALLOT, "status", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_plan_shows_the_pools_queues_on_request(bed):
    plain, with_queues = (bed.run("allot", "plan", *flags, check=True).stdout for flags in ([], ["--queues"]))
    assert "PREPARE" not in plain and with_queues.startswith(plain) and "PREPARE" in with_queues


def test_plan_json_has_the_public_shape(bed):
    plan = allot_json(bed, "plan", "--topology", topology.write(bed.directory / "node.xml"))
    assert (plan["processors"], plan["cores"], len(plan["devices"])) == (96, 48, 8)
    assert (
        plan["devices"][0].items()
        >= {"address": topology.address(0), "share": 6, "home": "0-5,48-53"}.items()
    )
    assert [rank["budget"] for rank in plan["ranks"]] == [6] * 8
    assert plan["queues"][0] == {
        "budget": 6,
        "place": "accelerator",
        "host": 4,
        "device": 1,
        "gc": 1,
        "prepare": 1,
    }


def test_plan_follows_ranks_and_config(bed):
    bed.config.write_text("divisor = 1\n")
    xml = topology.write(bed.directory / "node.xml")
    plan = allot_json(bed, "plan", "--topology", xml, "--config", bed.config, "--ranks", 24)
    assert plan["devices"][0]["share"] == 12 and [rank["budget"] for rank in plan["ranks"]] == [4] * 24
    assert [(queue["place"], queue["host"]) for queue in plan["queues"]] == [
        ("accelerator", 2),
        ("cpu", 4),
        ("serial", 0),
    ]


def test_plan_draws_each_devices_cores(bed):
    table = allot(bed, "plan", "--topology", topology.write(bed.directory / "node.xml"))
    assert "NUMA 0    000000 111111 222222 333333\nNUMA 1    444444 555555 666666 777777\n" in table


@pytest.mark.parametrize("devices", [1, 16])
def test_plan_fits_80_columns_at_384_cpus(bed, devices):
    table = allot(
        bed, "plan", "--topology", topology.write(bed.directory / "node.xml", cores=96, devices=devices)
    )
    drawing = table.split("mark\n")[1].split("\n\n")[0]
    marks = "".join(line[10:] for line in drawing.splitlines()).replace(" ", "")
    assert widest(table) <= 80
    assert marks == "".join(f"{device:x}" * (192 // devices) for device in range(devices))

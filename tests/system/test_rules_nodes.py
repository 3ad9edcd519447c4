"""Shares and homes on nodes of every shape, and the config file that adjusts them."""

import json
import os
from pathlib import Path

import pytest
from support import topology
from support.harness import ALLOTD, cpu_list

# File name: processors, cores, devices, share.
REAL_MACHINES = {
    "g4dn-8xT4": (96, 48, 8, 6),
    "tioga-8xMI250X": (128, 64, 8, 8),
    "dgx2-16xV100": (4, 4, 16, 1),
    "slurm-4xH200-no-local-cpus": (16, 16, 4, 2),
    "aurora-4xPVC-flat": (8, 8, 4, 1),
    "gh200-cpu-side": (72, 72, 0, None),
    "raptorlake-hybrid-laptop": (20, 14, 0, None),
    "epyc9654-384cpu": (384, 192, 0, None),
}


@pytest.fixture
def real():
    """The path of a real machine's topology."""
    if not (folder := os.environ.get("ALLOT_TOPOLOGIES")):
        pytest.skip("ALLOT_TOPOLOGIES names no folder of real machines' topologies")
    return lambda name: Path(folder).resolve() / f"{name}.xml"


def homes(bed):
    return [device["home"] for device in bed.call("Status")["devices"]]


def totals(status):
    shares = {device["share"] for device in status["devices"]} or {None}
    return (*(status["node"][name] for name in ("processors", "cores", "devices")), *shares)


def job_homes(bed, ranks):
    bed.join(kind="run", ranks=ranks)
    return [cpu_list(member["home"]) for member in bed.call("Status")["members"]]


@pytest.mark.parametrize(
    ("shape", "expected", "first_and_last_homes"),
    [
        ({}, (96, 48, 8, 6), ["0-5,48-53", "42-47,90-95"]),
        ({"threads": 1}, (48, 48, 8, 3), ["0-5", "42-47"]),
        (
            {"cores": 4, "threads": 4, "devices": 4},
            (32, 8, 4, 4),
            ["0-1,8-9,16-17,24-25", "6-7,14-15,22-23,30-31"],
        ),
        ({"packages": 8, "cores": 128}, (2048, 1024, 8, 128), ["0-127,1024-1151", "896-1023,1920-2047"]),
        ({"cores": 6, "threads": 1, "devices": 2, "offline": range(4, 8)}, (8, 8, 2, 2), ["0-3", "8-11"]),
        ({"cores": 2, "devices": 2, "offline": [0]}, (7, 4, 2, 1), ["1,4-5", "2-3,6-7"]),
        ({"device_packages": [1, 0]}, (96, 48, 2, 24), ["24-47,72-95", "0-23,48-71"]),
        ({"device_packages": [None, 0]}, (96, 48, 2, 24), ["24-47,72-95", "0-23,48-71"]),
        ({"device_packages": [0, 0]}, (96, 48, 2, 24), ["0-11,24-35,48-59,72-83", "12-23,36-47,60-71,84-95"]),
        (
            {"packages": 3, "cores": 4, "threads": 1, "device_packages": [2, 0], "offline": range(8, 12)},
            (8, 8, 2, 2),
            ["4-7", "0-3"],
        ),
    ],
    ids=[
        *("plain", "no SMT", "SMT4", "2048 CPUs", "offline cores", "offline sibling", "crossed"),
        *("NUMA -1", "all on one socket", "NUMA node without CPUs"),
    ],
)
def test_homes_partition_the_cores_nearest_first(bed, shape, expected, first_and_last_homes):
    topology.serve(bed, **shape)
    assert totals(bed.call("Status")) == expected
    found = homes(bed)
    assert [found[0], found[-1]] == first_and_last_homes
    cpus = [cpu for home in found for cpu in cpu_list(home)]
    assert len(cpus) == len(set(cpus)) == expected[0]
    member = bed.member(bed.join({"CUDA_VISIBLE_DEVICES": 0}, threads=64).pid)
    assert cpu_list(member["cpus"]) <= set(cpus)


def test_every_device_gets_the_same_mix_of_hybrid_cores(bed):
    efficient = set(range(4, 12))
    topology.serve(bed, packages=1, cores=12, devices=4, offline=range(16, 24), efficient=efficient)
    assert [(len(cpu_list(home)), len(cpu_list(home) & efficient)) for home in homes(bed)] == [(4, 2)] * 4


@pytest.mark.parametrize("name", REAL_MACHINES)
def test_real_machines(bed, real, name):
    plan = json.loads(bed.run("allot", "plan", "--json", "--topology", real(name), check=True).stdout)
    node = {"processors": plan["processors"], "cores": plan["cores"], "devices": len(plan["devices"])}
    assert totals({"node": node, "devices": plan["devices"]}) == REAL_MACHINES[name]
    if 0 < node["devices"] <= node["cores"]:
        cpus = [cpu for device in plan["devices"] for cpu in cpu_list(device["home"])]
        assert len(cpus) == len(set(cpus)) == node["processors"]


def test_a_file_without_cpus_is_refused(bed, real):
    result = bed.run("allot", "plan", "--topology", real("p5-8xH100"))
    assert result.returncode != 0
    assert "p5-8xH100.xml" in result.stderr
    assert "lstopo" in result.stderr


@pytest.mark.parametrize(
    ("name", "variables", "device", "near"),
    [
        ("g4dn-8xT4", {"CUDA_VISIBLE_DEVICES": "3,6,5,4,0,7,1,2", "LOCAL_RANK": 1}, "f4", "24-47,72-95"),
        ("g4dn-8xT4", {"CUDA_VISIBLE_DEVICES": 5, "LOCAL_RANK": 5}, "e8", "24-47,72-95"),
        ("g4dn-8xT4", {"LOCAL_RANK": 0}, "18", "0-23,48-71"),
        ("tioga-8xMI250X", {"ROCR_VISIBLE_DEVICES": 0}, "c1", "48-55,112-119"),
        (
            "tioga-8xMI250X",
            {"ROCR_VISIBLE_DEVICES": "0,3,4,7", "HIP_VISIBLE_DEVICES": 1},
            "ce",
            "24-31,88-95",
        ),
    ],
)
def test_devices_of_real_machines(bed, real, name, variables, device, near):
    member = bed.start_daemon(real(name)).member(bed.join(variables).pid)
    assert member["devices"] == [f"0000:{device}:00.0"]
    assert set() < cpu_list(member["home"]) <= cpu_list(near)


def test_each_real_max_card_is_two_ordinals(bed, real):
    devices = bed.start_daemon(real("aurora-4xPVC-flat")).call("Status")["devices"]
    held = [bed.member(bed.join({"ZE_AFFINITY_MASK": tile}).pid)["devices"] for tile in range(8)]
    assert held == [[devices[tile // 2]["address"]] for tile in range(8)]


def test_small_differences_in_frequency_do_not_scatter_homes(bed, real):
    assert job_homes(bed.start_daemon(real("gh200-cpu-side")), 2) == [set(range(36)), set(range(36, 72))]


def test_ranks_on_a_real_hybrid_get_the_same_mix(bed, real):
    found = job_homes(bed.start_daemon(real("raptorlake-hybrid-laptop")), 2)
    assert [(len(home), len(home & set(range(12)))) for home in found] == [(10, 6)] * 2


CLEAN = "[node]\ndivisor = 1\nreserved = 0-7,48-55\ndevices = 4\nlending = no\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.rstrip(),
        f"\ufeff{CLEAN}",
        f"\ufeff{CLEAN.partition(']')[2].lstrip()}",
        f"\ufeff  # {'long ' * 100}\n{CLEAN}",
        CLEAN.replace("\n", " # why\n\t"),
        CLEAN.replace("0-7,48-55", '"0-7, 48-55"'),
        "\ufeff; one; two\n" + CLEAN.replace("]", "] ; three"),
    ],
    ids=[
        "clean",
        "CRLF",
        "CR",
        "case",
        "no end",
        "BOM",
        "BOM and key",
        "BOM and comment",
        "indent",
        "quotes",
        "semicolon comments",
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(bed, text):
    status = topology.serve(bed, text).call("Status")
    assert totals(status) == (80, 40, 4, 20)
    assert not status["node"]["lending"]
    assert set().union(*map(cpu_list, homes(bed))) == cpu_list("8-47,56-95")


def test_reserved_cpus_that_the_node_lacks_are_named(bed):
    bed.config.write_text("reserved = 0-3,94-99\n")
    node = topology.write(bed.directory / "node.xml")
    result = bed.run("allot", "plan", "--json", "--config", bed.config, "--topology", node, check=True)
    assert json.loads(result.stdout)["processors"] == 90
    assert result.stderr.endswith("lacks or has offline: 96-99\n")


def test_a_config_from_a_pipe_is_read_to_its_end(bed):
    node = topology.write(bed.directory / "node.xml")
    slowly = "printf 'reserved = 0-3'; sleep 0.2; echo ,48-51"
    result = bed.run("sh", "-c", f"({slowly}) | allot plan --json --config /dev/stdin --topology {node}")
    assert json.loads(result.stdout)["reserved"] == "0-3,48-51"


def test_a_file_from_a_newer_hwloc_is_refused_by_its_version(bed):
    node = topology.write(bed.directory / "node.xml")
    node.write_text(node.read_text().replace('<topology version="2.0"', '<topology version="9.0"'))
    result = bed.run("allot", "plan", "--topology", node)
    assert result.returncode == 2
    assert "format of hwloc 9.0" in result.stderr


def test_a_card_near_no_cpu_is_shown_on_its_own_numa_node(bed):
    shape = {"packages": 2, "cores": 4, "threads": 1, "device_packages": [1, 0], "offline": range(4, 8)}
    assert [device["numa"] for device in topology.serve(bed, **shape).call("Status")["devices"]] == [1, 0]


@pytest.mark.parametrize("reserved", ["none", "0-23,48-71"])
def test_reserving_cpus_moves_no_device(bed, reserved):
    devices = topology.serve(bed, f"reserved = {reserved}").call("Status")["devices"]
    assert [device["numa"] for device in devices] == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("text", "devices"),
    [("", 0), ("device_ids = 1E36:C033", 4), ("device_ids = 1111:2222, 1e36:*", 8), ("devices = 2", 2)],
)
def test_a_config_names_devices_that_allot_does_not_know(bed, text, devices):
    topology.serve(bed, text, pci_type=["1200 [1e36:c033]", "1200 [1e36:c035]"] * 4)
    assert bed.call("Status")["node"]["devices"] == devices


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *[(f"divisor = {value}", "whole number from 1") for value in ("0", "-2", "1.5", "two", "", "9" * 30)],
        *[(f"reserved = {value}", "list of CPUs") for value in ("3-1", "0-", "a", "0 1", "4096")],
        *[(f"devices = {value}", "whole number from 0") for value in ("-1", "129")],
        *[(f"device_ids = {value}", "PCI ids") for value in ("10de", "10de:20b", "10de:20b00", "*:*")],
        *[(f"reserved = 0-3{gap}48-51", "with commas") for gap in (";", " ; ", "; ")],
        ("device_ids = 1e36:c033 ;1e3e:*", "with commas"),
        ("reserved = 0-3#48-51", "space before a comment"),
        ("[node] divisor = 1", "line of its own"),
        ("divisor =\u00a01", "no-break space"),
        ("reserved = 0\u20133", "long dash"),
        ("lending = maybe", "yes or no"),
        ("divsor = 2", 'unknown setting "divsor"'),
        ("divisor", "name = value"),
        ("[node", "name = value"),
        (f"reserved = {'1,' * 5000}1", "longer than"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_setting_is_refused_with_file_line_and_cause(bed, line, cause):
    bed.config.write_text(f"# settings\r\n\r\n{line}\r\n")
    result = bed.run(ALLOTD, "--check", "--config", bed.config)
    assert result.returncode == 2
    assert f"{bed.config}:3: " in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"divisor = 1\nDivisor = 2\n", ":2: divisor is already set on line 1"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"reserved = 0-4095", "leaves no CPU"),
        (None, "No such file"),
    ],
    ids=["twice", "UTF-16", "everything reserved", "missing"],
)
def test_a_bad_file_is_refused(bed, content, cause):
    if content:
        bed.config.write_bytes(content)
    result = bed.run(ALLOTD, "--check", "--config", bed.config)
    assert result.returncode == 2
    assert cause in result.stderr

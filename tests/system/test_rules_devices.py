"""Which functions are devices, and which of them a process holds."""

import pytest
from support import topology
from support.topology import address, uuid

AMD = "0380 [1002:740c]"
INTEL_ONE_TILE = "0380 [8086:0bda]"
INTEL_TWO_TILES = "0380 [8086:0bd6]"
HABANA = "1200 [1da3:1020]"
ASCEND = "1200 [19e5:d802]"
KUNLUN = "0780 [1d22:3684]"
GRAPHCORE = "1200 [1d95:0002]"
NONE, UNKNOWN = "none", "unknown"


def device_of(bed, variables, **request):
    """The index of the device that a process with these facts holds, NONE or UNKNOWN."""
    process = bed.join(variables, **request)
    member = bed.member(process.pid)
    bed.call("Leave", pid=process.pid)
    if member["devices"]:
        return [address(device) for device in range(8)].index(*member["devices"])
    # Alone on the node, a process that sees no device is given every core.
    assert member["budget"] == (48 if member["home"] else 6)
    assert member["home"] or member["note"]
    return NONE if member["home"] else UNKNOWN


def check(bed, cases):
    """Each case is variables as a shell would set them, then the device."""
    found = {line: device_of(bed, dict(word.split("=") for word in line.split(";"))) for line in cases}
    assert found == cases


def test_cuda_lists(node):
    lists = {
        "3,6,5,4,0,7,1,2;LOCAL_RANK=1": 6,
        "5;LOCAL_RANK=5": 5,
        "0,2,-1,1;LOCAL_RANK=1": 2,
        "0,2,-1,1;LOCAL_RANK=2": 0,
        "3,99,1;LOCAL_RANK=1": 3,
        "2, 4;LOCAL_RANK=1": 4,
        "3,": 3,
        "1gpu": 1,
        "2,3": UNKNOWN,
        "": NONE,
        "-1": NONE,
        "8": NONE,
        "NoDevFiles": NONE,
        "1,1": NONE,
        uuid(3): 3,
        uuid(4)[:12]: 4,
        f"{uuid(6)},{uuid(2)};LOCAL_RANK=1": 2,
        "GPU-5eed": NONE,
        "GPU-ffffffff": NONE,
        f"MIG-{uuid(5)}/1/0": 5,
        "MIG-0b5e7a11-1111-2222-3333-444455556666": UNKNOWN,
        "MIG-0b5e7a11-1111-2222-3333-444455556666;LOCAL_RANK=0": UNKNOWN,
    }
    check(node, {f"CUDA_VISIBLE_DEVICES={text}": device for text, device in lists.items()})


@pytest.mark.parametrize(
    ("pci_type", "vendor", "cases"),
    [
        (
            AMD,
            "AMD",
            {
                "ROCR_VISIBLE_DEVICES=0,3,4,7;HIP_VISIBLE_DEVICES=1": 3,
                "ROCR_VISIBLE_DEVICES=0,3,4,7;CUDA_VISIBLE_DEVICES=2": 4,
                "ROCR_VISIBLE_DEVICES=7,2;LOCAL_RANK=1": 2,
                "HIP_VISIBLE_DEVICES=5;CUDA_VISIBLE_DEVICES=2": 5,
                "ROCR_VISIBLE_DEVICES=3;HIP_VISIBLE_DEVICES=3": NONE,
                "ROCR_VISIBLE_DEVICES=GPU-0123456789abcdef": UNKNOWN,
            },
        ),
        (
            INTEL_ONE_TILE,
            "Intel",
            {
                "ZE_AFFINITY_MASK=3": 3,
                "ZE_AFFINITY_MASK=5,2;LOCAL_RANK=0": 2,
                "CUDA_VISIBLE_DEVICES=1": UNKNOWN,
            },
        ),
        ("0380 [8086:0bd9]", "Intel", {"ZE_AFFINITY_MASK=3": 3}),
        (
            INTEL_TWO_TILES,
            "Intel",
            {
                "ZE_AFFINITY_MASK=3": 1,
                "ZE_AFFINITY_MASK=4,5": 2,
                "LOCAL_RANK=15": 7,
                "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE;ZE_AFFINITY_MASK=3.1": 3,
            },
        ),
        (
            HABANA,
            "Habana",
            {
                "HABANA_VISIBLE_MODULES=4,5;LOCAL_RANK=1": 5,
                "HABANA_VISIBLE_DEVICES=6": 6,
                "HABANA_VISIBLE_DEVICES=all;LOCAL_RANK=2": 2,
            },
        ),
        (
            ASCEND,
            "Ascend",
            {
                "ASCEND_RT_VISIBLE_DEVICES=2,5;LOCAL_RANK=1": 5,
                "ASCEND_RT_VISIBLE_DEVICES=5,2": 5,
                "ASCEND_RT_VISIBLE_DEVICES=2, 5": 2,
                "ASCEND_RT_VISIBLE_DEVICES=4,5;FLAGS_selected_npus=1": 5,
            },
        ),
        (
            KUNLUN,
            "Kunlun",
            {"XPU_VISIBLE_DEVICES=6,1;FLAGS_selected_xpus=1": 1, "XPU_VISIBLE_DEVICES=all;LOCAL_RANK=3": 3},
        ),
        (GRAPHCORE, "Graphcore", {"LOCAL_RANK=3": 3, "FLAGS_selected_ipus=6": 6}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_vendors_cards_and_variables(bed, pci_type, vendor, cases):
    topology.serve(bed, pci_type=pci_type)
    assert [(device["vendor"], device["share"]) for device in bed.call("Status")["devices"]] == [
        (vendor, 6)
    ] * 8
    check(bed, cases)


def test_switches_and_management_graphics_are_not_devices(bed):
    others = [
        "0680 [10de:1af1]",
        "0403 [10de:10f8]",
        "0300 [1a03:2000]",
        "0300 [19e5:1711]",
        "0300 [102b:0536]",
    ]
    topology.serve(bed, devices=7, pci_type=[*others, topology.NVIDIA, topology.NVIDIA])
    assert [device["address"] for device in bed.call("Status")["devices"]] == [address(5), address(6)]


def test_each_launchers_rank_picks_the_device(node):
    slurm = "SLURM_JOB_ID=9;SLURM_STEP_TASKS_PER_NODE=8;SLURM_LOCALID"
    check(
        node,
        {
            "LOCAL_RANK=3;LOCAL_WORLD_SIZE=8": 3,
            "LOCAL_RANK=1;LOCAL_SIZE=2;CUDA_VISIBLE_DEVICES=4,6": 6,
            "PADDLE_LOCAL_RANK=1;PADDLE_LOCAL_SIZE=2": 1,
            "PADDLE_LOCAL_RANK=0;PADDLE_LOCAL_SIZE=2;FLAGS_selected_gpus=2;CUDA_VISIBLE_DEVICES=7,6,5": 5,
            "OMPI_COMM_WORLD_LOCAL_RANK=4;OMPI_COMM_WORLD_LOCAL_SIZE=8": 4,
            "MPI_LOCALRANKID=5;MPI_LOCALNRANKS=8": 5,
            f"{slurm}=6": 6,
            # The innermost launcher wins.
            f"{slurm}=6;LOCAL_RANK=2": 2,
            f"{slurm}=0;OMPI_COMM_WORLD_LOCAL_RANK=4;OMPI_COMM_WORLD_LOCAL_SIZE=8": 4,
            "OMPI_COMM_WORLD_LOCAL_RANK=1;OMPI_COMM_WORLD_LOCAL_SIZE=2;LOCAL_RANK=7": 7,
            # A lone task may be a shell, and -1 is how scripts say that they are no rank.
            "SLURM_JOB_ID=9;SLURM_LOCALID=0": UNKNOWN,
            "OMPI_COMM_WORLD_LOCAL_RANK=0;OMPI_COMM_WORLD_LOCAL_SIZE=1": UNKNOWN,
            "LOCAL_RANK=-1": UNKNOWN,
            "LOCAL_RANK=first": UNKNOWN,
        },
    )


@pytest.mark.parametrize(("node_id", "ranks"), [(0, 4), (1, 4), (2, 3)])
def test_slurms_list_gives_this_nodes_ranks(node, node_id, ranks):
    task = {"SLURM_JOB_ID": 9, "SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
    node.join({**task, "SLURM_NODEID": node_id})
    assert [job["ranks"] for job in node.call("Status")["jobs"]] == [ranks]


@pytest.mark.parametrize(
    ("variables", "nodes", "device"),
    [
        ({"CUDA_VISIBLE_DEVICES": 0}, [7], 7),
        ({}, [7], 7),
        ({"LOCAL_RANK": 1}, [6, 2], 6),
        ({"CUDA_VISIBLE_DEVICES": "1,0", "LOCAL_RANK": 1}, [2, 6], 2),
        ({"CUDA_VISIBLE_DEVICES": "MIG-0b5e7a11"}, [4], 4),
        ({"CUDA_VISIBLE_DEVICES": 7}, [7], NONE),
        ({}, [], NONE),
    ],
    ids=str,
)
def test_numbers_count_among_the_devices_that_a_process_may_open(node, variables, nodes, device):
    assert device_of(node, variables, device_nodes=[f"nvidia{minor}" for minor in nodes]) == device


def test_slurms_numbers_are_the_nodes_own(node):
    check(
        node,
        {
            "SLURM_STEP_GPUS=7;CUDA_VISIBLE_DEVICES=0": 7,
            "SLURM_STEP_GPUS=7;CUDA_VISIBLE_DEVICES=7": 7,
            "SLURM_JOB_GPUS=4,5;CUDA_VISIBLE_DEVICES=0,1;LOCAL_RANK=1": 5,
            "SLURM_JOB_GPUS=4,5;SLURM_STEP_GPUS=5;CUDA_VISIBLE_DEVICES=0": 5,
        },
    )


def test_mixed_models_have_no_known_order_and_allot_imposes_none(bed):
    topology.serve(bed, pci_type=[topology.NVIDIA, "0302 [10de:1eb8]"] * 4)
    check(
        bed,
        {
            "CUDA_VISIBLE_DEVICES=0": UNKNOWN,
            "CUDA_VISIBLE_DEVICES=1;CUDA_DEVICE_ORDER=PCI_BUS_ID": 1,
            f"CUDA_VISIBLE_DEVICES={uuid(2)}": 2,
        },
    )
    result = bed.run("allot", "run", "--", "env", env={"CUDA_DEVICE_ORDER": None}, check=True)
    assert "OMP_NUM_THREADS=6" in result.stdout
    assert "CUDA_DEVICE_ORDER" not in result.stdout


def test_a_variable_picks_its_own_make_on_a_node_with_two(bed):
    topology.serve(bed, pci_type=[topology.NVIDIA] * 4 + [ASCEND] * 4)
    check(bed, {"ASCEND_RT_VISIBLE_DEVICES=1": 5, "CUDA_VISIBLE_DEVICES=1": 1})


@pytest.mark.parametrize(
    ("variables", "device"),
    [
        ({"CUDA_VISIBLE_DEVICES": 1}, 3),
        ({"CUDA_VISIBLE_DEVICES": 2}, 4),
        ({"ROCR_VISIBLE_DEVICES": 1}, 2),
        ({"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": 0}, 0),
        ({"LOCAL_RANK": 1}, 2),
    ],
    ids=str,
)
def test_a_node_with_two_makers_cards_has_homes(bed, variables, device):
    amd = "1200 [1002:74a1]"
    topology.serve(bed, devices=5, pci_type=[amd, topology.NVIDIA, amd, topology.NVIDIA, amd])
    member = bed.member(bed.join(variables).pid)
    assert (member["devices"], member["home"]) == (
        [topology.address(device)],
        bed.call("Status")["devices"][device]["home"],
    )

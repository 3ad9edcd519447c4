"""A process's device, from its variables and then from the driver's own answer. The driver is a double."""

import subprocess
from pathlib import Path

import pytest
from support.harness import on_device, wait_until
from support.python import PROBES, RUN, Program, Python, ledger
from support.waiting import eventually

NAMES = {"cuda": ["libcuda.so.1"], "hip": ["libhsa-runtime64.so.1", "libamdhip64.so.7"]}
USE = {
    "cuda": """
def use(device):
    context = ctypes.c_long()
    assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    assert not driver.cuCtxSetCurrent(context)
""",
    "hip": """
def use(device):
    assert not (driver.hipSetDevice(device) or driver.hipStreamCreate(ctypes.byref(ctypes.c_long())))
""",
}


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """For each driver, source that loads it as `driver` and defines use(device)."""
    directory = tmp_path_factory.mktemp("drivers")
    source = Path(__file__).with_name("driver_double.c")
    for name in (*NAMES["cuda"], *NAMES["hip"]):
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", directory / name], check=True)
    # The first of HIP's libraries is loaded globally, so that both run on its state.
    load = "driver = [ctypes.CDLL(f'{}/{{name}}', os.RTLD_GLOBAL) for name in {}][0]\n"
    return {kind: load.format(directory, names) + USE[kind] for kind, names in NAMES.items()}


def start(node, driver, env=None):
    python = Python(node, *RUN, env=env)
    python(f"{PROBES}\nimport numpy\n{driver}")
    return python


def place(node, python):
    """Asks the Python something first, since its main thread has a say."""
    return python("blas()"), ledger(node).get(python.process.pid)


@pytest.mark.parametrize("kind", NAMES)
def test_a_script_that_only_uses_one_device_gets_its_home(node, drivers, kind):
    python = start(node, drivers[kind])
    assert place(node, python) == (48, ([], 48))
    python("use(3)")
    eventually(lambda: place(node, python), (6, ([3], 6)))
    assert python.entry()["home"]


@pytest.mark.parametrize("kind", NAMES)
def test_asking_never_initialises_the_driver(node, drivers, kind):
    python = start(node, drivers[kind])
    wait_until(lambda: python("ctypes.c_int.in_dll(driver, 'double_questions').value") >= 4)
    assert python("driver.double_is_initialised()") == 0


@pytest.mark.parametrize("kind", NAMES)
def test_counting_the_devices_picks_none(node, drivers, kind):
    python = start(node, drivers[kind])
    asked = python("driver.cuInit(0) or ctypes.c_int.in_dll(driver, 'double_questions').value")
    wait_until(lambda: python("ctypes.c_int.in_dll(driver, 'double_questions').value") >= asked + 40)
    assert place(node, python) == (48, ([], 48))


def test_the_drivers_answer_replaces_the_guess(node, drivers):
    python = start(node, drivers["cuda"], {"LOCAL_RANK": 1, "CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert place(node, python) == (6, ([5], 6))
    python("use(2)")
    eventually(lambda: place(node, python), (6, ([6], 6)))


@pytest.mark.parametrize("kind", NAMES)
def test_a_stray_context_does_not_decide(node, drivers, kind):
    python = start(node, drivers[kind])
    python("use(0)")
    eventually(lambda: place(node, python), (6, ([0], 6)))
    python("use(5)")
    eventually(lambda: place(node, python), (6, ([5], 6)))


def test_a_context_that_is_no_primary_one_counts(node, drivers):
    python = start(node, drivers["cuda"])
    python("driver.cuInit(0) or driver.cuCtxCreate_v2(ctypes.byref(ctypes.c_long()), 0, 7)")
    eventually(lambda: place(node, python), (6, ([7], 6)))


@pytest.mark.parametrize("order", ["{}; import numpy", "import numpy; {}"], ids=["before", "after"])
def test_a_script_that_sets_its_visible_device_gets_that_home(node, order):
    python = Python(node, *RUN)
    python(PROBES + order.format("os.environ['CUDA_VISIBLE_DEVICES'] = '2'"))
    assert place(node, python) == (6, ([2], 6))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_servers_engine_starts_a_member_for_each_device(node, drivers, method):
    """As vLLM does, with its default of one thread and a title that overwrites the environment in /proc."""
    program = Program(
        node,
        f"""
import multiprocessing, numpy
def work(device):
    with open("/proc/self/stat") as stat:
        first, end = map(int, stat.read().rpartition(")")[2].split()[47:49])
    for name, value in list(os.environ.items()):
        os.putenv(name, value)
    ctypes.memset(first, 0, end - first)
    exec({drivers["cuda"]!r}, globals())
    use(device)
    import colorsys
    until(lambda: blas() == 6)
    say(os.getpid(), device, blas())
    stay()
def engine():
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
    for device in range(8):
        multiprocessing.get_context("{method}").Process(target=work, args=[device]).start()
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=engine).start()
""",
    )
    workers = program.said(8)
    assert [threads for _, _, threads in workers] == [6] * 8
    eventually(lambda: ledger(node), {pid: ([device], 6) for pid, device, _ in workers})


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_pool_worker_that_is_handed_a_device_becomes_a_member(node, method):
    program = Program(
        node,
        f"""
import multiprocessing, numpy
def work(device):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(device)
    say(os.getpid(), device, blas())
    stay()
if __name__ == "__main__":
    multiprocessing.get_context("{method}").Pool(2).map(work, [3, 4], 1)
""",
    )
    workers = program.said(2)
    assert [threads for _, _, threads in workers] == [6, 6]
    eventually(lambda: ledger(node), {pid: ([device], 6) for pid, device, _ in workers})


@pytest.mark.parametrize("kind", NAMES)
def test_a_child_that_is_forked_after_the_driver_is_in_use_is_no_member(node, drivers, kind):
    python = start(node, drivers[kind], on_device(1))
    python("use(0)")
    python("if not (child := os.fork()): time.sleep(0.3); os._exit(blas())")
    assert python("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 6
    assert ledger(node) == {python.process.pid: ([1], 6)}

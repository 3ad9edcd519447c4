"""The guest as its admin and its two users see it."""

import os
import subprocess
from pathlib import Path

from chaos.worker import IDLE
from support.harness import Bed, cpu_list, wait_until
from support.waiting import eventually

USER1, USER2 = 1001, 1002
WORKER = "/opt/worker"
CONFIG = Path("/etc/allot/allot.conf")
SOCKET = Path("/run/allot/allot.sock")

# Four CPUs for each device make a share of 2 and a home of two cores. Each NUMA node has half of the devices.
IS_LARGE = os.cpu_count() == 32
DEVICES = [f"0000:{bus + port:x}:00.0" for bus in (0x41, 0x81) for port in range(4 if IS_LARGE else 2)]
HOMES = [f"{4 * device}-{4 * device + 3}" for device in range(len(DEVICES))]


def sh(command):
    """The output of a shell command that must succeed."""
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def unit_property(name, unit="allotd.service"):
    return sh(f"systemctl show --value --property {name} {unit}")


def daemon_pid():
    return int(unit_property("MainPID"))


def brand_accelerators():
    """Gives the 3D controllers NVIDIA's vendor id, and the files that its driver would make."""
    Path("/run/vendor").write_text("0x10de\n")
    sh("mount -t tmpfs -o mode=755 tmpfs /proc/driver")
    for number, address in enumerate(DEVICES):
        sh(f"mount --bind /run/vendor /sys/bus/pci/devices/{address}/vendor")
        sh(f"mknod --mode 666 /dev/nvidia{number} c 195 {number}")
        information = Path("/proc/driver/nvidia/gpus", address, "information")
        information.parent.mkdir(parents=True)
        information.write_text(f"GPU UUID: \t GPU-{number}bcdef01\nDevice Minor: \t {number}\n")


def install_packages():
    sh("dpkg --install /opt/debs/*allot_*.deb /opt/debs/liballot0_*.deb")


def on_device(device):
    return {"CUDA_VISIBLE_DEVICES": device}


def pool_cpus(pid):
    """Where its running workers may be. A pool binds neither its caller nor a worker that is asleep."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    running = {int(thread.name) for thread in threads if ") R " in (thread / "stat").read_text()}
    return set().union(*map(os.sched_getaffinity, running - {pid}))


def cpus_of_homes(*devices):
    return cpu_list(",".join(HOMES[device] for device in devices))


class Guest(Bed):
    """Clients find the installed daemon by themselves."""

    def __init__(self):
        super().__init__()
        self.socket = SOCKET
        self.default_config = CONFIG.read_text()
        del self.environment["ALLOT_SOCKET"]

    def reset(self):
        if CONFIG.read_text() != self.default_config:
            self.configure(self.default_config)
        eventually(lambda: self.call("Status")["members"], [])

    def configure(self, text):
        CONFIG.write_text(text)
        sh("systemctl reload allotd")

    def start(self, *command, **options):
        return super().start(*command, **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options})

    def worker(self, device, *launcher, pause=IDLE, user=USER1):
        """A library member on that device, once it is in the ledger. `launcher` must exec it in place."""
        process = self.start(*launcher, WORKER, pause, env=on_device(device), user=user)
        wait_until(lambda: self.member(process.pid))
        return process

    def one_of_each(self, pause=IDLE):
        """A library member and a job that share a device, and a shell with a budget from `allot env`."""
        worker = self.worker(0, pause=pause)
        job = self.start("allot", "run", "--", "cat", env=on_device(0), user=USER2)
        shell = self.start("sh", "-c", 'eval "$(allot env --pid $$)"; exec cat', env=on_device(3), user=USER1)
        eventually(self.budgets, {worker.pid: 1, job.pid: 1, shell.pid: 2})
        return worker

    def budgets(self):
        return {member["pid"]: member["budget"] for member in self.members()}

    def ledger(self):
        """What a restart must preserve."""
        fields = ("uid", "job", "job_id", "devices", "mode", "budget", "home")
        return {member["pid"]: [member[field] for field in fields] for member in self.members()}

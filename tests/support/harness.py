"""Starts the installed daemon and programs for tests and benchmarks, and cleans up after them."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support import topology

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("ALLOT_BUILD", ROOT / "build")).resolve()
PREFIX = BUILD / "stage"
ALLOT = str(PREFIX / "bin/allot")
ALLOTD = str(PREFIX / "bin/allotd")
MEMBER = str(BUILD / "tests/system/member")

STEERING_PREFIXES = ("ALLOT_", "SLURM_", "OMP_", "OMPI_", "LOCAL_", "GOMP_", "KMP_")
STEERING_SUFFIXES = ("_NUM_THREADS", "_VISIBLE_DEVICES")


def wait_until(condition, timeout=20):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(0.005)
    return result


def cpu_list(text):
    """The CPUs in "0-2,8", as a set."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}


def on_device(device):
    """The variables of a process that was handed one device."""
    return {"CUDA_VISIBLE_DEVICES": device}


def is_running(pid):
    """False for a zombie too: an orphan may never be reaped."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Driven:
    """A program that answers each line with a number, such as tests/system/member.c."""

    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def wait_for(self, threads):
        wait_until(lambda: self.ask("threads") == threads)


class VarlinkError(Exception):
    def __init__(self, reply):
        super().__init__(reply)
        self.name = reply["error"].rpartition(".")[2]
        self.parameters = reply.get("parameters", {})


class Connection(contextlib.AbstractContextManager):
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(20)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.pending = b""

    def __exit__(self, *_):
        self.socket.close()

    def send(self, method, more=False, **parameters):
        name = method if "." in method else f"io.allot.Broker.{method}"
        self.socket.sendall(
            json.dumps({"method": name, "parameters": parameters, "more": more}).encode() + b"\0"
        )

    def reply(self):
        while b"\0" not in self.pending:
            if not (data := self.socket.recv(1 << 20)):
                raise EOFError
            self.pending += data
        message, _, self.pending = self.pending.partition(b"\0")
        reply = json.loads(message)
        if "error" in reply:
            raise VarlinkError(reply)
        return reply["parameters"]

    def call(self, method, **parameters):
        self.send(method, **parameters)
        return self.reply()


class Bed(contextlib.AbstractContextManager):
    """A scratch directory with its own daemon socket. Whatever it starts is killed on exit."""

    def __init__(self):
        # On tmpfs, as runtime directories are, and short enough for a socket path.
        self.directory = Path(tempfile.mkdtemp(prefix="allot-test-", dir="/dev/shm"))
        self.directory.chmod(0o755)
        self.socket = self.directory / "allot.sock"
        self.log = self.directory / "allotd.log"
        self.config = self.directory / "allot.conf"
        self.daemon = None
        self.processes = []
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(STEERING_PREFIXES) and not name.endswith(STEERING_SUFFIXES)
        }
        self.environment["ALLOT_SOCKET"] = str(self.socket)
        self.environment["PATH"] = f"{PREFIX}/bin:{os.environ['PATH']}"

    def __exit__(self, *_):
        daemon_status = self.stop_daemon() if self.daemon and self.daemon.poll() is None else 0
        for process in self.processes:
            self.kill(process)
        log = self.log.read_text() if self.log.exists() else ""
        shutil.rmtree(self.directory)
        assert daemon_status == 0 and "Sanitizer" not in log and "runtime error" not in log, log

    def start_daemon(self, topology=None, config="", descriptors=None, wrapper=()):
        """Starts allotd on this machine, or on a topology file, and waits until it answers."""
        self.config.write_text(config)
        command = ["prlimit", f"--nofile={descriptors}"] if descriptors else list(wrapper)
        command += [ALLOTD, "--socket", self.socket, "--config", self.config]
        with self.log.open("a") as log:
            self.daemon = self.start(*command, *(["--topology", topology] if topology else []), stderr=log)
        wait_until(self._answers)
        return self

    def start_node(self, **options):
        """A daemon on a generated node of 96 CPUs, 48 cores and 8 devices: a share of 6."""
        return self.start_daemon(topology.write(self.directory / "node.xml"), **options)

    def _answers(self):
        assert self.daemon.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError, EOFError):
            return self.call("org.varlink.service.GetInfo")

    def stop_daemon(self):
        self.daemon.send_signal(signal.SIGCONT)
        self.daemon.terminate()
        return self.daemon.wait(20)

    def pause_daemon(self):
        self.daemon.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.daemon.pid, os.WSTOPPED)

    def resume_daemon(self):
        self.daemon.send_signal(signal.SIGCONT)

    def _options(self, env, options):
        merged = {**self.environment, **(env or {})}
        return {"text": True, **options, "env": {k: str(v) for k, v in merged.items() if v is not None}}

    def start(self, *command, env=None, **options):
        """Popen in a process group of its own. `env` adds variables, and removes those set to None."""
        process = subprocess.Popen(
            list(map(str, command)), start_new_session=True, **self._options(env, options)
        )
        self.processes.append(process)
        return process

    def run(self, *command, env=None, timeout=60, **options):
        """Runs a command to its end and captures its output."""
        options = self._options(env, {"capture_output": True, "timeout": timeout, **options})
        return subprocess.run(list(map(str, command)), **options)

    @staticmethod
    def kill(process):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
            with contextlib.suppress(BrokenPipeError):
                stream.close()
        process.wait()

    def connect(self):
        return Connection(self.socket)

    def call(self, method, **parameters):
        with self.connect() as connection:
            return connection.call(method, **parameters)

    def members(self):
        """The members that have a process: reserved ranks are left out."""
        return [member for member in self.call("Status")["members"] if member["mode"] != "reserved"]

    def member(self, pid):
        return next((member for member in self.members() if member["pid"] == pid), None)

    def drive(self, *command, **options):
        return Driven(self.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options))

    def library_member(self, env=None, admitted=True):
        """Starts tests/system/member.c and has it join. On a busy machine that may take a second attempt."""
        member = self.drive(MEMBER, env=env)
        assert member.ask("join") == 0
        wait_until(lambda: not admitted or ".page" in Path(f"/proc/{member.pid}/maps").read_text())
        return member

    def join(self, environment=None, user=None, **request):
        """Enters an idle process with the given facts, and returns it."""
        process = self.start("sleep", "infinity", user=user)
        variables = {name: str(value) for name, value in (environment or {}).items()}
        self.call("Join", pid=process.pid, request={"environment": variables, **request})
        return process

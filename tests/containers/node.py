"""A node set up as docs/containers.md says, and containers on it."""

import contextlib
import pwd
import shutil
import subprocess
from pathlib import Path

from containers.engines import PODMAN_RUN, docker_run, podman_image
from release.files import CACHE, output, unpack
from support.harness import Bed, wait_until

PREFIX, RUN = Path("/opt/allot"), Path("/run/allot")
# Accounts that every Debian has stand in for the daemon's and a user's.
DAEMON_USER, JOB_USER = pwd.getpwnam("daemon"), pwd.getpwnam("games")
MOUNT = f"{PREFIX}:/run/allot:ro"
MOUNTED_ALLOT = "/run/allot/bin/allot"
# A share is then the whole of this machine, whatever devices it has.
WHOLE_NODE = "divisor = 1\ndevices = 1\nlending = no\n"


def as_user(user):
    return ("setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups")


def bind(source, target):
    Path(target).mkdir(exist_ok=True)
    output("mount", "--bind", "--read-only", source, target)


def install():
    """What the RPM does, less systemd, and then what an ordinary user needs from root's home."""
    if PREFIX.exists():
        return
    unpack("/opt")
    RUN.mkdir()
    shutil.chown(RUN, DAEMON_USER.pw_uid)
    bind(RUN, PREFIX / "run")
    Path("/run/cdi").mkdir()
    shutil.copy(PREFIX / "share/allot/cdi.yaml", "/run/cdi/allot.yaml")
    bind(CACHE / "apptainer", "/opt/apptainer")
    bind(CACHE / "release/debian11-runtime", "/opt/debian11")


class Node(Bed):
    """The daemon is the archive's, on the system socket. Containers get no variable that points to it."""

    def __init__(self):
        super().__init__()
        install()
        self.socket = RUN / "allot.sock"
        del self.environment["ALLOT_SOCKET"]

    def __exit__(self, *exception):
        for process in self.processes:
            # A container outlives a killed client, so its program ends when its input does.
            if process.stdin:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.close()
                process.wait(60)
        super().__exit__(*exception)
        shutil.rmtree(RUN / "allot.sock.state", ignore_errors=True)
        self.socket.unlink(missing_ok=True)

    def start_daemon(self, topology=None, config=""):
        """As under systemd, root listens and hands the socket to an unprivileged daemon."""
        self.config.write_text(config)
        daemon = (
            PREFIX / "bin/allotd",
            "--config",
            self.config,
            *(["--topology", topology] if topology else []),
        )
        with self.log.open("a") as log:
            activate = ("systemd-socket-activate", "--listen", self.socket)
            self.daemon = self.start(*activate, *as_user(DAEMON_USER), *daemon, stderr=log)
        wait_until(self._answers)
        self.socket.chmod(0o666)
        return self

    def contain(self, *command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return self.start(*command, **pipes)

    def budgets(self):
        return sorted(member["budget"] for member in self.members())


def podman(*options):
    return (*PODMAN_RUN, "--interactive", *options, podman_image())


def docker(*options):
    run, image = docker_run()
    return (*run, "--interactive", *options, image)


def apptainer(*options):
    program = ("env", "--chdir=/", "HOME=/tmp", "PATH=/opt/apptainer/bin:/usr/bin", "apptainer", "--silent")
    return (*as_user(JOB_USER), *program, "exec", "--no-home", *options, "/opt/debian11")


# Each takes the engine's further options, and gives the words up to and including `allot`.
WAYS = {
    "podman": lambda *options: (*podman(f"--volume={MOUNT}", *options), MOUNTED_ALLOT),
    "podman-cdi": lambda *options: (*podman("--device=allot.local/cpu=all", *options), "allot"),
    "docker": lambda *options: (*docker(f"--volume={MOUNT}", *options), MOUNTED_ALLOT),
    "apptainer": lambda *options: (*apptainer(f"--bind={MOUNT}", *options), MOUNTED_ALLOT),
    "apptainer-cleanenv": lambda *options: WAYS["apptainer"]("--cleanenv", *options),
    "apptainer-containall": lambda *options: WAYS["apptainer"]("--containall", *options),
}

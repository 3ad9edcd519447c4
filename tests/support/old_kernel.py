"""Programs that find no pidfd_open, under a real seccomp filter."""

import errno

from support import topology
from support.harness import ALLOTD, BUILD, wait_until

# Makes a command the first process of a container that shares this machine's files.
OWN_PIDS = ("unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc")


def without_pidfd(error=errno.ENOSYS):
    return (str(BUILD / "tests/system/without-pidfd"), str(error))


def start_node(bed, *wrapper):
    """The usual generated node, whose daemon runs under `wrapper`."""
    node = topology.write(bed.directory / "node.xml")
    with bed.log.open("a") as log:
        bed.daemon = bed.start(*wrapper, ALLOTD, "--socket", bed.socket, "--topology", node, stderr=log)
    wait_until(lambda: bed.run("allot", "status").returncode == 0)
    return bed

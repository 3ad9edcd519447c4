"""What `allot run` adds to the start of a container. Run it with tests/containers/python."""

import json
import subprocess
from statistics import median

from bench.broker.common import show
from containers.node import MOUNT, MOUNTED_ALLOT, Node, podman

ROUNDS = 40
# An engine's own start varies by far more than allot adds, so the clock runs inside a new container's first
# process.
TIMER = f"""
import json, os, time

def milliseconds(*command):
    time.sleep(0.003)
    start = time.perf_counter()
    assert os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)[1] == 0
    return (time.perf_counter() - start) * 1000

milliseconds("/bin/true")
prefixes = (["{MOUNTED_ALLOT}", "run", "--"], [], [])
print(json.dumps([milliseconds(*prefix, "/bin/true") for prefix in prefixes]))
"""

with Node() as node:
    node.start_daemon()
    command = (*podman(f"--volume={MOUNT}"), "python3", "-c", TIMER)
    rows = [
        json.loads(node.run(*command, stdin=subprocess.DEVNULL, check=True).stdout) for _ in range(ROUNDS)
    ]

added = median(run - bare for run, bare, _ in rows)
control = median(again - bare for _, bare, again in rows)
show("allot run in a new container", f"adds {added:.2f} ms (control {control:+.2f} ms)", "5 ms", added <= 5)

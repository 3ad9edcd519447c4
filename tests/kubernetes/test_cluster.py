"""The shipped DaemonSet and pod on a real cluster. The node is this machine, which needs two CPUs."""

import json
import os
import urllib.request
from pathlib import Path

import pytest
from containers.engines import succeeds
from containers.node import WHOLE_NODE
from kubernetes import cluster
from kubernetes.cluster import ALLOT_IMAGE, JOB_IMAGE, kubectl
from release.files import CACHE, VERSION, output
from support.harness import ROOT, Connection, cpu_list, wait_until
from support.waiting import eventually

CPUS = os.sched_getaffinity(0)
DAEMONS = ("--namespace=kube-system", "daemonset/allotd")
JOB = """
import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print("threads", os.environ["OMP_NUM_THREADS"], flush=True)
signal.pause()
"""


def shipped(name):
    """A manifest, and the pod in it. Pods share the node's network here, since that has only loopback."""
    text = (ROOT / "packaging/kubernetes" / name).read_text()
    text = text.replace(f"allotd:{VERSION}", ALLOT_IMAGE).replace("your-training-image", JOB_IMAGE)
    manifest = json.loads(kubectl("create", "--dry-run=client", "--output=json", "--filename=-", input=text))
    pod = manifest["spec"].get("template", manifest)["spec"]
    pod["hostNetwork"] = True
    return manifest, pod


def apply(manifest):
    kubectl("apply", "--filename=-", input=json.dumps(manifest))


def start_daemons():
    manifest, pod = shipped("daemonset.yaml")
    # A node of two CPUs keeps one for the system, and an exclusive pod needs all of the other.
    for container in pod["containers"]:
        del container["resources"]["requests"]["cpu"]
    apply(manifest)
    kubectl("rollout", "status", *DAEMONS, "--timeout=45s")


def start_pod(name, **resources):
    """Runs the example with another program and other resources. Returns what it printed."""
    manifest, pod = shipped("pod.yaml")
    manifest["metadata"]["name"] = name
    command = ["--name", name, "--", "python3", "-c", JOB]
    container = pod["containers"][0]
    container.update(command=container["command"][:-1], args=command, resources=resources)
    pod["initContainers"][0]["resources"] = resources
    apply(manifest)
    ready = succeeds("kubectl", "wait", "--for=condition=Ready", f"pod/{name}", "--timeout=45s")
    assert ready, kubectl("describe", "pod", name)
    wait_until(lambda: "threads" in kubectl("logs", name, "--container=training"))
    return kubectl("logs", name, "--container=training").splitlines()


def members():
    with Connection("/run/allot/allot.sock") as connection:
        return {member["job"]: member for member in connection.call("Status")["members"]}


def budgets():
    return {name: member["budget"] for name, member in members().items()}


def daemon_pid():
    return int(output("pgrep", "--exact", "allotd"))


@pytest.fixture(scope="module", autouse=True)
def started():
    cluster.start()
    kubectl(
        "create", "configmap", "--namespace=kube-system", "allot", f"--from-literal=allot.conf={WHOLE_NODE}"
    )


@pytest.fixture(autouse=True)
def daemons(started):
    start_daemons()
    yield
    kubectl("delete", "pods", "--all")


def test_the_daemon_has_no_privilege_and_no_port():
    pid = daemon_pid()
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert status["Uid"].split() == ["64770"] * 4
    assert [int(status[name], 16) for name in ("CapEff", "CapBnd", "NoNewPrivs", "Seccomp")] == [0, 0, 1, 2]
    listeners = output("ss", "--listening", "--tcp", "--udp", "--processes")
    assert '"httpd"' in listeners and f"pid={pid}," not in listeners


def test_two_pods_share_the_node_until_one_is_deleted():
    assert start_pod("first") == [f"threads {len(CPUS)}"]
    assert start_pod("second") == [f"threads {len(CPUS) // 2}"]
    first, second = (members()[name] for name in ("first", "second"))
    assert first["budget"] + second["budget"] == len(CPUS)
    assert cpu_list(first["home"]).isdisjoint(cpu_list(second["home"]))
    kubectl("delete", "pod", "first", "--grace-period=0", "--force")
    eventually(budgets, {"second": len(CPUS)})


def test_the_budget_fits_a_cpu_limit():
    assert start_pod("limited", limits={"cpu": "1500m"}, requests={"cpu": "100m"}) == ["threads 1"]
    assert budgets() == {"limited": 1}


def test_exclusive_cpus_are_the_home_of_their_pod_alone():
    start_pod("neighbour")
    assert start_pod("exclusive", limits={"cpu": 1, "memory": "256Mi"}) == ["threads 1"]
    [given] = json.loads(Path("/var/lib/kubelet/cpu_manager_state").read_text())["entries"].values()
    own = cpu_list(given["training"])
    assert len(own) == 1

    def homes():
        return {name: cpu_list(member["home"]) for name, member in members().items()}

    eventually(homes, {"exclusive": own, "neighbour": CPUS - own})
    assert os.sched_getaffinity(members()["exclusive"]["pid"]) == own


def test_prometheus_can_read_the_metrics():
    start_pod("measured")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        "http://127.0.0.1:9770/cgi-bin/metrics"
    ) as reply:
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        metrics = reply.read().decode()
    assert "allot_up 1" in metrics and '"measured"' in metrics
    output(CACHE / "tools/bin/promtool", "check", "metrics", input=metrics)


def test_a_rolling_update_keeps_every_job_and_budget():
    def ledger():
        return {name: (member["pid"], member["budget"], member["home"]) for name, member in members().items()}

    start_pod("first")
    start_pod("second")
    before, old_daemon = ledger(), daemon_pid()
    kubectl("rollout", "restart", *DAEMONS)
    kubectl("rollout", "status", *DAEMONS, "--timeout=45s")
    assert daemon_pid() != old_daemon
    assert ledger() == before
    kubectl("delete", "pod", "second")
    eventually(budgets, {"first": len(CPUS)})


def test_without_the_daemon_a_pod_fits_its_limit_and_joins_later():
    kubectl("delete", *DAEMONS, "--cascade=foreground")
    output("rm", "-r", "/run/allot")
    printed = start_pod("early", limits={"cpu": "1500m"}, requests={"cpu": "100m"})
    [warning] = set(printed) - {"threads 1"}
    assert len(printed) == 2 and "no daemon listens" in warning
    start_daemons()
    eventually(budgets, {"early": 1})

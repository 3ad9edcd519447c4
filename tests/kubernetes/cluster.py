"""A real Kubernetes cluster of one node, on the machine that tests/containers/isolated makes."""

import json
import os
import secrets
from pathlib import Path

from containers.engines import ENGINES, PODMAN, podman_image, start_service, succeeds
from release.files import CACHE, VERSION, output
from support.harness import ROOT, wait_until

STATE = Path("/run/cluster")
KUBECONFIG = STATE / "kubeconfig"
CONTAINERD = "/run/containerd/containerd.sock"
# Kubernetes refuses a node at 127.0.0.1, so loopback gets a second address, from the range kept for examples.
NODE_ADDRESS = "192.0.2.1"
ALLOT_IMAGE, JOB_IMAGE, PAUSE_IMAGE = f"localhost/allotd:{VERSION}", "localhost/job:1", "localhost/pause:1"

KUBELET_SETTINGS = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "1s",
    "reservedSystemCPUs": "0",
    # The rest keeps the kubelet from changing, or minding, the real machine.
    "evictionHard": {"memory.available": "1Mi"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "maxOpenFiles": 16384,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": str(STATE / "plugins"),
}
KERNEL_SETTINGS = {
    "kernel/keys/root_maxbytes": 25000000,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def kubectl(*words, **options):
    return output("kubectl", *words, **options)


def write(name, text):
    path = STATE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def build_images():
    """Builds the shipped Containerfile. Local images stand in for its two bases."""
    busybox = write("Containerfile", 'FROM scratch\nCOPY busybox /bin/\nCMD ["busybox", "sleep", "inf"]\n')
    build = (*PODMAN, "build", "--pull=never", "--network=none")
    output(*build, "--file", busybox, "--tag", PAUSE_IMAGE, ENGINES / "bin")
    output(*PODMAN, "tag", podman_image(), JOB_IMAGE)
    bases = (f"--build-arg=BASE={JOB_IMAGE}", f"--build-arg=BUSYBOX={PAUSE_IMAGE}")
    output(*build, *bases, "--file", ROOT / "packaging/kubernetes/Containerfile", "--tag", ALLOT_IMAGE, ROOT)
    images = (ALLOT_IMAGE, JOB_IMAGE, PAUSE_IMAGE)
    output(*PODMAN, "save", "--multi-image-archive", "--output", STATE / "images.tar", *images)


def start_containerd():
    write("networks/loopback.conf", json.dumps({"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}))
    settings = f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        cni.conf_dir = "{STATE}/networks"
    """
    start_service("containerd", "--config", write("containerd.toml", settings))
    wait_until(lambda: succeeds("ctr", "version"))
    output("ctr", "--namespace=k8s.io", "images", "import", STATE / "images.tar")


def start_control_plane():
    token, key, certificate = secrets.token_hex(), STATE / "accounts.key", STATE / "keys/apiserver.crt"
    output("openssl", "genrsa", "-out", key)
    start_service("etcd", "--unsafe-no-fsync", *flags(data_dir=STATE / "etcd"))
    server = flags(
        advertise_address=NODE_ADDRESS,
        bind_address="127.0.0.1",
        cert_dir=certificate.parent,
        etcd_servers="http://localhost:2379",
        kubelet_preferred_address_types="Hostname",
        service_account_issuer="https://localhost",
        service_account_key_file=key,
        service_account_signing_key_file=key,
        service_cluster_ip_range="198.51.100.0/24",
        token_auth_file=write("tokens", f"{token},tests,tests,system:masters\n"),
    )
    start_service("kube-apiserver", *server)
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(certificate)}
    access = {
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    write(KUBECONFIG.name, json.dumps(access))
    wait_until(lambda: succeeds("kubectl", "get", "--raw=/readyz"), timeout=120)
    shared = flags(kubeconfig=KUBECONFIG, leader_elect="false", secure_port=0)
    start_service("kube-scheduler", *shared)
    own = flags(service_account_private_key_file=key, flex_volume_plugin_dir=STATE / "plugins")
    start_service("kube-controller-manager", *shared, *own)


def start_kubelet():
    # The kubelet insists on these values, which are the whole machine's. It is shown files of ours instead.
    output("mount", "--bind", "--read-only", "/proc/sys", "/proc/sys")
    for name, value in KERNEL_SETTINGS.items():
        output("mount", "--bind", write(name, f"{value}\n"), f"/proc/sys/{name}")
    settings = write("kubelet.json", json.dumps(KUBELET_SETTINGS))
    start_service("kubelet", *flags(config=settings, kubeconfig=KUBECONFIG, node_ip=NODE_ADDRESS))
    wait_until(lambda: succeeds("kubectl", "wait", "--for=condition=Ready", "node/localhost"), timeout=120)
    wait_until(lambda: succeeds("kubectl", "get", "serviceaccount/default"), timeout=120)


def start():
    """The cluster lasts as long as the namespaces."""
    os.environ["PATH"] += f":{CACHE}/kubernetes/bin"
    os.environ.update(KUBECONFIG=str(KUBECONFIG), KUBECACHEDIR=str(STATE / "cache"))
    output("ip", "address", "add", f"{NODE_ADDRESS}/32", "dev", "lo")
    build_images()
    start_containerd()
    start_control_plane()
    start_kubelet()

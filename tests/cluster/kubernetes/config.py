"""The configuration of Kubernetes, and the scripts that start it. The pods of node N are in 10.92.N.0/24."""

import json
import os
import subprocess
from pathlib import Path

from cluster.config import HOME, STATE, address
from cluster.kubernetes import image, programs

FOLDER = f"{STATE}/kubernetes"
KUBECONFIG = f"{HOME}/.kube/config"

# kubelet insists on these values of the kernel's. It reads private copies.
_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTROLLERS = "job,ttl-after-finished,garbagecollector,serviceaccount,root-ca-cert-publisher,resourcequota"

API_SERVER = f"""cd {FOLDER}
etcd --data-dir /run/etcd --unsafe-no-fsync >/run/etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {address(0)} \\
    --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv \\
    --authorization-mode RBAC --service-account-issuer lab --service-account-key-file key.pem \\
    --service-account-signing-key-file key.pem --service-cluster-ip-range 10.93.0.0/24 \\
    --disable-admission-plugins TaintNodesByCondition --kubelet-preferred-address-types InternalIP \\
    >/run/apiserver.log 2>&1 &
"""
CONTROLLERS = f"""cd {FOLDER}
set -- --kubeconfig {KUBECONFIG} --leader-elect=false --secure-port=0
kube-controller-manager "$@" --controllers {_CONTROLLERS} --root-ca-file cert.pem \\
    --flex-volume-plugin-dir /run/volumes >/run/controllers.log 2>&1 &
kube-scheduler "$@" >/run/scheduler.log 2>&1 &
"""


def node_script(index: int, nodes: int) -> str:
    others = [other for other in range(1, nodes + 1) if other != index]
    routes = "\n".join(f"ip route add 10.92.{other}.0/24 via {address(other)}" for other in others)
    settings = "\n".join(
        f"echo {value} >/run/setting{number}; mount --bind /run/setting{number} /proc/sys/{name}"
        for number, (name, value) in enumerate(_SETTINGS.items())
    )
    return f"""set -e
{routes}
# kubelet must see the machine's cgroups, which lie under this host's /sys, and must not change them.
umount /sys
for point in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $point; done
for point in /var/log /var/lib; do mount -t tmpfs tmpfs $point; done
{settings}
mount --make-rshared /
cd {FOLDER}/node{index}
containerd --config containerd.toml >/run/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
ctr -n k8s.io images import ../image.tar
kubelet --config kubelet.json --kubeconfig {KUBECONFIG} --node-ip {address(index)} >/run/kubelet.log 2>&1 &
"""


def write(state: Path, nodes: int) -> None:
    """Adds to the folder that the hosts see as STATE."""
    folder, token = state / "kubernetes", os.urandom(16).hex()
    image.write(folder)
    words = "openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lab -keyout key.pem -out cert.pem"
    names = f"subjectAltName=IP:{address(0)}"
    subprocess.run([*words.split(), "-addext", names], cwd=folder, capture_output=True, check=True)
    server = {"server": f"https://{address(0)}:6443", "certificate-authority": f"{FOLDER}/cert.pem"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
    }
    files = {
        "kubernetes/tokens.csv": f"{token},admin,admin,system:masters\n",
        "home/.kube/config": json.dumps(kubeconfig),
    }
    for index in range(1, nodes + 1):
        files[f"kubernetes/node{index}/cni/10-lab.conflist"] = json.dumps(_network(index))
        files[f"kubernetes/node{index}/containerd.toml"] = _containerd(index)
        files[f"kubernetes/node{index}/kubelet.json"] = json.dumps(_KUBELET)
    for name, text in files.items():
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).write_text(text)


def _network(index: int) -> dict[str, object]:
    addresses = {"subnet": f"10.92.{index}.0/24", "dataDir": "/run/ipam", "routes": [{"dst": "10.92.0.0/16"}]}
    plugin = {"type": "ptp", "ipam": {"type": "host-local", **addresses}}
    return {"cniVersion": "0.4.0", "name": "lab", "plugins": [plugin]}


def _containerd(index: int) -> str:
    return f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image.IMAGE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{programs.DEBIAN}/usr/lib/cni", conf_dir = "{FOLDER}/node{index}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{FOLDER}/runc"}}
"""


_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/run/volumes",
}

"""Starting Kubernetes on the cluster's hosts, and asking it."""

import json
import os
from collections.abc import Mapping
from typing import Any

from cluster.config import STATE, SYSTEM_PATH
from cluster.control import Argv, Cluster, _await
from cluster.kubernetes import config, programs


class Kubernetes(Cluster):
    """On `login`, plain `kubectl` is the administrator's. Each node offers `gpus` make-believe GPUs."""

    def up(self) -> None:
        programs.install()
        super().up()

    def command(self, host: str, argv: Argv, env: Mapping[str, str] | None = None) -> list[str]:
        path = (env or {}).get("PATH") or os.environ.get("PATH", SYSTEM_PATH)
        return super().command(host, argv, {**(env or {}), "PATH": f"{programs.PATH}:{path}"})

    def kubectl(self, *words: str, **options: Any) -> str:
        return self._check("login", ["kubectl", *words], **options)

    def pods(self) -> list[dict[str, Any]]:
        return json.loads(self.kubectl("get", "pods", "--all-namespaces", "--output=json"))["items"]

    def _start_daemons(self, host: str) -> None:
        if host in self.nodes:
            self._check(host, ["sh"], input=config.node_script(self.hosts.index(host), len(self.nodes)))
            return
        config.write(self.path("switch", STATE), len(self.nodes))
        self._check(host, ["sh"], input=config.API_SERVER)
        _await(lambda: 6443 in self._listening(host), lambda: self._logs(host)[-3000:])
        self._until("get", "--raw=/readyz")
        self._check(host, ["sh"], input=config.CONTROLLERS)

    def _await_nodes(self) -> None:
        self._until("wait", "--for=condition=Ready", "--timeout=20s", *(f"node/{one}" for one in self.nodes))
        self._until("get", "serviceaccount/default", "configmap/kube-root-ca.crt")
        gpus = {"nvidia.com/gpu": str(self._gpus)}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.kubectl("patch", "node", *self.nodes, "--subresource=status", "--type=merge", "--patch", patch)

    def _until(self, *words: str) -> None:
        _await(
            lambda: self.run("login", ["kubectl", *words], cwd="/").returncode == 0,
            lambda: f"kubectl {words}:\n" + "".join(self._logs(host)[-2000:] for host in self.hosts),
            pause=0.5,
        )

"""Remembers the pods that --keep-warm holds, so that the next command asks the cluster nothing to find them.

A record may be out of date. Whoever takes it finds that out from the pods, and makes new ones.
"""

import contextlib
import hashlib
import json
import os
import time
from typing import NamedTuple

from rankrun._model.options import Options
from rankrun._records import registry
from rankrun._records.state import state_folder
from rankrun._transport.kubernetes import entry, template
from rankrun._transport.kubernetes.manifest import job_of


class HeldPods(NamedTuple):
    namespace: str
    names: list[str]
    until: float
    unfetched: bool


def kind_of(kubectl: list[str], hosts: list[str], options: Options) -> str:
    """Digests all that the pods were made from. Raises UsageError."""
    given = options.pod_template and template.read_bytes(options.pod_template)
    facts: list[object] = [kubectl, _configuration(), hosts, given, entry.sources()]
    facts += [options.image, options.python, options.nproc_per_node, options.grace_after_signal]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _configuration() -> list[str]:
    """Gives the lines of kubectl's own files that choose a cluster and a namespace."""
    lines = []
    for path in (os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")).split(os.pathsep):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            lines += [path, *(line for line in file if "current-context" in line or "namespace" in line)]
    return lines


def hint() -> str:
    """Says so if pods that this machine holds may be what fills the cluster."""
    jobs = [entry.id for entry in registry.entries() if entry.kind == "pods"]
    return f"\n--keep-warm holds other pods. `rankrun stop {jobs[-1]}` lets them go." if jobs else ""


def take(kind: str) -> HeldPods | None:
    """Removes the record that it returns, so that no other command takes the same pods."""
    with contextlib.suppress(OSError):
        for found in list(os.scandir(state_folder("pods"))):
            with contextlib.suppress(OSError, ValueError, TypeError), open(found.path, "rb") as file:
                pods = HeldPods(*json.load(file))
                is_over = pods.until < time.time()
                if is_over or found.name.startswith(kind):
                    os.unlink(found.path)
                    registry.remove(job_of(pods.names[0]))
                    if not is_over:
                        return pods
    return None


def give_back(kind: str, pods: HeldPods, kubectl: list[str]) -> None:
    job = job_of(pods.names[0])
    with contextlib.suppress(OSError):
        with open(os.path.join(state_folder("pods"), f"{kind}-{job}.json"), "w", encoding="ascii") as file:
            json.dump(pods, file)
        if not pods.unfetched:  # which `rankrun stop` must not lose
            kubectl = [*kubectl, f"--namespace={pods.namespace}"]
            running = [f"--selector=job-name={job}", "--field-selector=status.phase=Running"]
            registry.register(
                job,
                "pods",
                f"keeps {len(pods.names)} warm in the namespace {pods.namespace}",
                check=[*kubectl, "get", "pods", *running, "--output=go-template={{if .items}}idle{{end}}"],
                cancel=[*kubectl, "delete", "job", job, "--ignore-not-found", "--cascade=foreground"],
            )

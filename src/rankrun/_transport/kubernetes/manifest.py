"""Writes the Indexed Job. Anyone who may list pods can read it, so it holds nothing of the program's."""

import math
import os
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.kubernetes import entry
from rankrun._transport.kubernetes.template import Manifest, PodTemplate

GPU = "nvidia.com/gpu"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
OWN_LABELS = {"app.kubernetes.io/managed-by": "rankrun"}

MAIN_CONTAINER = "kubectl.kubernetes.io/default-container"  # which `kubectl exec` enters
_FINISHED_TIME = 10  # seconds for which a finished Job stays, so that its pods' causes can be read
_SWEEP_TIME = 10  # after the ranks' grace
_REPLACED = ("command", "args", "livenessProbe", "readinessProbe", "startupProbe")


def new_name() -> str:
    return f"rankrun-{os.urandom(4).hex()}"


def job_of(pod: str) -> str:
    """Gives the Job's name from a pod's, which ends in an index and a random word."""
    return pod.rsplit("-", 2)[0]


def job_manifest(name: str, pods: int, options: Options, template: PodTemplate) -> Manifest:
    """Raises UsageError."""
    labels = template.metadata.get("labels", {})
    for_kueue = {key: value for key, value in labels.items() if key.startswith("kueue.x-k8s.io/")}
    job_labels = for_kueue | template.job_metadata.get("labels", {}) | OWN_LABELS
    metadata = {"name": name, "labels": job_labels} | _picked(template.metadata, "namespace")
    metadata |= _picked(template.job_metadata, "namespace", "annotations")
    spec = _pod_spec(options, template)
    pod_metadata = {
        "labels": {key: value for key, value in labels.items() if key not in for_kueue} | OWN_LABELS,
        "annotations": template.metadata.get("annotations", {})
        | {MAIN_CONTAINER: spec["containers"][0]["name"]},
    }
    job_spec = {"ttlSecondsAfterFinished": _FINISHED_TIME} | template.job_spec
    job_spec.pop("backoffLimit", None)
    job_spec |= {"suspend": True} if QUEUE_LABEL in job_labels else {}
    job_spec |= {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # A limit on the whole Job would delete the other pods, with the files that they have not given back.
        "backoffLimitPerIndex": 0,
        "template": {"metadata": pod_metadata, "spec": spec},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job_spec}


def _picked(item: Manifest, *keys: str) -> Manifest:
    return {key: item[key] for key in keys if key in item}


def _pod_spec(options: Options, template: PodTemplate) -> Manifest:
    given, *others = template.spec.get("containers") or [{}]
    container: Manifest = {"name": "rankrun"} | {key: given[key] for key in given if key not in _REPLACED}
    if not (image := options.image or given.get("image")):
        raise UsageError(f"--via {options.via} needs an image with Python and your libraries. Give --image.")
    container |= {
        "image": image,
        # Kubernetes expands $(NAME) in these words.
        "command": [word.replace("$", "$$") for word in entry.first_command(options.python)],
        "resources": _with_gpus(given.get("resources", {}), options),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    mounts, volumes = [*given.get("volumeMounts", ())], [*template.spec.get("volumes", ())]
    # The usual 64 MB of /dev/shm are too little for a DataLoader's workers.
    for name, path, medium in (("state", entry.FOLDER, {}), ("shm", "/dev/shm", {"medium": "Memory"})):
        if not any(str(mount.get("mountPath")).rstrip("/") == path for mount in mounts):
            mounts.append({"name": f"rankrun-{name}", "mountPath": path})
            volumes.append({"name": f"rankrun-{name}", "emptyDir": medium})
    return (
        {"terminationGracePeriodSeconds": math.ceil(options.grace_after_signal) + _SWEEP_TIME}
        | template.spec
        | {"restartPolicy": "Never", "containers": [container | {"volumeMounts": mounts}, *others]}
        | {"volumes": volumes}
    )


def _with_gpus(resources: dict[str, Any], options: Options) -> dict[str, Any]:
    """Asks for a GPU for each rank of --nproc-per-node, unless the template has asked for some kind."""
    named = [*resources.get("limits", ()), *resources.get("requests", ())]
    if "claims" in resources or any("gpu" in name or name.startswith("nvidia.com/") for name in named):
        return resources
    if isinstance(options.nproc_per_node, int):
        return resources | {"limits": resources.get("limits", {}) | {GPU: options.nproc_per_node}}
    if options.nproc_per_node == "gpu":
        raise UsageError(
            "--nproc-per-node gpu cannot count before a pod has asked for GPUs. "
            "Give their number, or put it among the limits in --pod-template."
        )
    return resources

"""Reads from a pod's state, an event or kubectl's words what has gone wrong, and adds the cure. No I/O.

Each text is a clause that follows a node's name.
"""

import re

from rankrun._transport.kubernetes.manifest import GPU, MAIN_CONTAINER
from rankrun._transport.kubernetes.template import Manifest
from rankrun._transport.launcher_process import last_lines

_RESTART = "With --max-restarts a new pod takes its place."
DELETED = f"its pod was deleted. {_RESTART}"

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_FORBIDDEN = re.compile(r'User "(.*?)" cannot (\w+) resource "(.*?)".*?in the namespace "(.*?)"')
_NO_PROGRAM = re.compile(r"not found|no such file|rankrun needs Python", re.IGNORECASE)
_PERMISSIONS = "create and delete jobs, to get, list and watch pods, to get and create pods/exec"


def is_running(pod: Manifest) -> bool:
    return "running" in _main_status(pod).get("state", {}) and "podIP" in pod["status"]


def failure(pod: Manifest) -> str | None:
    """Says why the pod has ended, is ending or can never start."""
    status = pod.get("status", {})
    main = _main_status(pod)
    end = main.get("state", {}).get("terminated", {})
    if end.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory")
        return (
            f"its pod ran out of memory{f' at its limit of {limit}' if limit else ''}, and was killed "
            "(OOMKilled). Use less, or raise the memory in --pod-template; /dev/shm counts too."
        )
    disruption = _condition(pod, "DisruptionTarget", "True") or (status.get("reason") == "Evicted" and status)
    if disruption:
        node = pod["spec"].get("nodeName")
        return (
            f"its pod was evicted from {node} ({disruption.get('reason')}). {_RESTART}{_quoted(disruption)}"
        )
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"Kubernetes ended its pod ({status['reason']}).{_quoted(status)}"
    if pod["metadata"].get("deletionTimestamp"):
        return DELETED
    if end:
        return _container_end(end)
    for container in [*status.get("initContainerStatuses", ()), main]:
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _NO_IMAGE:
            return (
                f"the image {container['image']} cannot be pulled ({waiting['reason']}). Check its name and "
                f"tag; a private one needs imagePullSecrets in --pod-template.{_quoted(waiting)}"
            )
        if waiting.get("reason") in _NO_CONTAINER:
            return f"its container cannot be made. Check --pod-template.{_quoted(waiting)}"
    if status.get("phase") == "Failed":
        return "an init container of its pod failed. Check --pod-template."
    return None


def no_place(pod: Manifest) -> str | None:
    """Says why no node takes the pod, unless the scheduler is making room for it."""
    unscheduled = _condition(pod, "PodScheduled", "False")
    if unscheduled.get("reason") != "Unschedulable" or pod["status"].get("nominatedNodeName"):
        return None
    said = unscheduled.get("message", "").partition(". ")[0].rstrip(".")  # the rest is about preemption
    cure = "Ask for less, or add tolerations in --pod-template."
    if f"Insufficient {GPU}" in said:
        cure = "--nproc-per-node asks for that many GPUs in each pod: lower it, or give -n for ranks on CPUs."
    return f"its pod cannot be scheduled: {said}. {cure}"


def hindrance(event: Manifest) -> str | None:
    """Words an event that tells of what no pod's state shows."""
    if event.get("reason") == "FailedCreate":
        return f"Kubernetes refuses to make its pod: {event.get('message')}\nChange --pod-template to fit."
    if event.get("reason") == "FailedMount" and "not found" in event.get("message", ""):
        return f"a volume cannot be mounted: {event['message']}\nCreate what it names, or drop the volume."
    return None


def progress(pod: Manifest) -> str:
    name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
    if is_running(pod):
        return f"pod {name} runs, and its agent is starting"
    if node:
        return f"pod {name} is starting on {node}, which may have to pull the image"
    return no_place(pod) or f"pod {name} waits for a node"


def forbidden(said: str) -> str | None:
    if not (match := _FORBIDDEN.search(said)):
        return None
    user, verb, resource, namespace = match.groups()
    return lacks(f"{user} may not {verb} {resource} in the namespace {namespace}")


def lacks(what: str) -> str:
    return (
        f"a permission is missing: {what}. Ask for a role to {_PERMISSIONS} and to list events, "
        'or name another namespace with --cmd "kubectl --namespace NAME".'
    )


def refusal(said: str) -> str:
    """Says why kubectl did not create the Job."""
    if "did not start on this machine" in said:
        return said
    if re.search("is invalid|BadRequest|strict decoding", said):
        return f"Kubernetes refuses the Job. Correct --pod-template; --dry-run shows the whole.\n{said}"
    return forbidden(said) or (
        "kubectl could not create the Job. Check that `kubectl get pods` works, "
        f'or choose a cluster with --cmd "kubectl --context NAME".\n{last_lines(said, 1)}'
    )


def _container_end(end: Manifest) -> str:
    said = last_lines(end.get("message", ""), 4)
    if end.get("exitCode") == 0:
        return "its pod has ended, since no rankrun came to it in time."
    if _NO_PROGRAM.search(said):
        return f"its image needs sh and Python 3.10 or later. If that is off its PATH, give --python.\n{said}"
    return f"its pod's container ended with status {end.get('exitCode')}.\n{said}"


def _main_status(pod: Manifest) -> Manifest:
    name = pod["metadata"].get("annotations", {}).get(MAIN_CONTAINER)
    return next(
        (one for one in pod.get("status", {}).get("containerStatuses", ()) if one["name"] == name), {}
    )


def _condition(pod: Manifest, kind: str, value: str) -> Manifest:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), {})


def _quoted(item: Manifest) -> str:
    return f"\n{item['message']}" if item.get("message") else ""

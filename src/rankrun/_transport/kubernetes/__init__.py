"""Runs each agent in a pod of an Indexed Job, and needs nothing in the cluster but that Job.

    connector.py   the transport, on the driver's loop
    pods.py        gets the pods, and says why one is lost, on a thread of its own
    cluster_job.py creates, watches and deletes their Job
    template.py    reads --pod-template, which manifest.py makes into the Job
    causes.py      says why a pod does not start or has ended, and the cure
    held.py        remembers the pods of --keep-warm
    kubectl.py     runs one command of kubectl
    detached.py    makes pods for --detach, whose driver is in pod 0 and reaches the others through gate.py

A stream of `kubectl exec` may break at any moment, so the agent is not its child, and it carries a line
that can go on over the next stream:

    driver ── pod_line.py ── kubectl exec ── entry.py's door ── keeper.py, process 1 ── agent
              └──────────────────────── line.py ───────────────────────┘
"""

from typing import Any

from rankrun._model.options import Options
from rankrun._transport.base import AgentRequest, Transport


def transport(request: AgentRequest) -> Transport:
    from rankrun._transport.kubernetes import entry

    if request.launcher == [entry.PROGRAM]:
        from rankrun._transport.kubernetes.detached import from_first_pod

        return from_first_pod(request)
    from rankrun._transport.kubernetes.connector import PodConnector

    return PodConnector(request)


def preview(kubectl: list[str], nodes: int, options: Options) -> dict[str, Any]:
    """Returns the Job for --dry-run, and contacts no cluster. Raises UsageError."""
    from rankrun._transport.kubernetes import manifest, template

    given = template.read_template(options.pod_template, kubectl)
    return manifest.job_manifest(manifest.new_name(), nodes, options, given)

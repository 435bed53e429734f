"""The states that the test cluster cannot bring about, written as Kubernetes' API reference has them."""

import pytest

from rankrun._transport.kubernetes import causes
from rankrun._transport.kubernetes.manifest import MAIN_CONTAINER

KILLED = {"name": "main", "state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}
PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
UNPLACED = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/2 nodes"}
UNPULLED = {"name": "first", "image": "i:1", "state": {"waiting": {"reason": "ImagePullBackOff"}}}


def pod(**status):
    spec = {"nodeName": "n7", "containers": [{"resources": {"limits": {"memory": "2Gi"}}}]}
    return {"metadata": {"annotations": {MAIN_CONTAINER: "main"}}, "spec": spec, "status": status}


@pytest.mark.parametrize(
    ("status", "said"),
    [
        ({"containerStatuses": [KILLED]}, "out of memory at its limit of 2Gi"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "evicted from n7"),
        ({"conditions": [PREEMPTED]}, "evicted from n7 (PreemptionByScheduler)"),
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError"},
            "ended its pod (UnexpectedAdmissionError)",
        ),
        ({"initContainerStatuses": [UNPULLED]}, "i:1 cannot be pulled"),
    ],
)
def test_an_end_is_named(status, said):
    assert said in causes.failure(pod(**status))


def test_a_sidecar_is_not_the_job_and_a_pod_that_preempts_has_a_place():
    assert causes.failure(pod(containerStatuses=[KILLED | {"name": "sidecar"}])) is None
    assert "0/2 nodes" in causes.no_place(pod(conditions=[UNPLACED]))
    assert causes.no_place(pod(conditions=[UNPLACED], nominatedNodeName="n7")) is None

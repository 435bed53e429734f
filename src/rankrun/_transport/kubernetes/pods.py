"""Gets a pod for each node and a line to a script in it, says why one is lost, and lets them go at the end.

The pods are new, or held since the last command, or those that `way_back` named. For each:

    state      begins when                      is lost by
    awaited    the start                        an image, a place or a permission that it cannot have
    entered    its container runs               kubectl's refusal, or no answer
    reached    its keeper answers               its state, its keeper's last word, or a silence of two leases
"""

import socket
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.base import NODE_GONE
from rankrun._transport.kubernetes import causes, held, manifest
from rankrun._transport.kubernetes.cluster_job import ClusterJob, JobEvents
from rankrun._transport.kubernetes.kubectl import Kubectl
from rankrun._transport.kubernetes.line import Word
from rankrun._transport.kubernetes.pod_line import LineEvents, PodLine
from rankrun._transport.kubernetes.template import Manifest, read_template
from rankrun._transport.launcher_process import last_lines
from rankrun._wire.loop import Loop

PLACE_TIME = 15.0  # for a pod that no node takes: an autoscaler looks every 10 s
_NEWS_TIME = 2.0  # for the watch to bring a better cause than kubectl's own
_WATCH_DELAY = 1.0  # for held pods, since a short job is over before
_LEAST_PATIENCE = 30.0
_PARTING_TIME, _DELETING_TIME = 5.0, 10.0
_WAY_BACK = "pod/"
_AT_THE_START = (
    "starting Job {}. Files that ranks write outside a volume are lost if their pod is evicted. "
    "If they have not come back at the end, it waits {:g} h for `rankrun fetch`."
)


class PodListener(Protocol):
    def ready(self, node: int, sock: socket.socket) -> None:
        """Takes the other end of the script's input and output."""

    def ended(self, node: int, words: str) -> None:
        """Hears what the script has written to its standard error."""

    def lost(self, node: int, why: str) -> None: ...

    def warn(self, text: str) -> None: ...


class PodRequest(NamedTuple):
    hosts: list[str]
    options: Options
    kubectl: list[str]
    script: str
    fetch_wait: float
    detached: bool = False


class _Pod:
    def __init__(self, node: int, name: str = "") -> None:
        self.node, self.name = node, name
        self.state: Manifest | None = None
        self.line: PodLine | None = None
        self.is_lost = self.is_dead = self.is_given = self.was_unplaced = self.was_cut = False

    @property
    def may_have_files(self) -> bool:
        if self.is_dead or not self.line:
            return False
        word = self.line.last_word
        return word.get("unfetched", False) if word is not None else self.is_given or self.line.reached


class PodGroup:
    def __init__(self, loop: Loop, request: PodRequest, listener: PodListener) -> None:
        self._loop, self._request, self._listener, self._options = loop, request, listener, request.options
        self._kubectl = Kubectl(loop, request.kubectl)
        self._pods = [_Pod(node) for node in range(len(request.hosts))]
        self._job: ClusterJob | None = None
        self._trying: held.HeldPods | None = None  # until all of them have answered
        self._is_guest = request.hosts[0].startswith(_WAY_BACK)
        self._kind = self._queue = ""
        self._parted = self._stays = self._has_left = False

    def start(self) -> None:
        try:
            if self._is_guest:
                places = [host.split("/") for host in self._request.hosts]
                return self._take_up(places[0][1], [place[-1] for place in places])
            if self._options.keep_warm:
                self._kind = held.kind_of(self._request.kubectl, self._request.hosts, self._options)
                self._trying = held.take(self._kind)
        except UsageError as error:
            return self._lose_awaited(str(error))
        if self._trying:
            self._take_up(self._trying.namespace, self._trying.names)
        else:
            self._create()

    def serve(self, crashed: Callable[[BaseException], object]) -> None:
        """Runs the loop until `part` is done, and closes it."""
        try:
            self._loop.run()
        except BaseException as error:
            crashed(error)
        finally:
            self._close()
            self._loop.close()

    def address(self, node: int) -> str:
        return str((self._pods[node].state or {})["status"]["podIP"])

    def words_for(self, node: int) -> list[str]:
        assert self._job
        return self._job.within(f"pod/{self._pods[node].name}")

    def way_back(self, node: int) -> str:
        return f"{_WAY_BACK}{self._job and self._job.namespace}/{self._pods[node].name}"

    def awaiting(self, node: int) -> str:
        pod = self._pods[node]
        if pod.state:
            return causes.progress(pod.state)
        if pod.name:
            return f"kubectl is entering pod {pod.name}"
        return f"its Job waits in Kueue's queue {self._queue}" if self._queue else "its Job has no pod yet"

    def part(self, *, stay: bool = False) -> None:
        """Ends the scripts, and deletes the Job unless its pods have a reason to stay."""
        self._parted, self._stays = True, stay
        for pod in self._pods:
            if pod.line:
                pod.line.finish()
        self._loop.later(_PARTING_TIME, self._leave)
        self._leave_if_all_answered()

    def _close(self) -> None:
        for pod in self._pods:
            if pod.line:
                pod.line.close()
        self._kubectl.close()
        if self._job:
            self._job.abandon()

    def _new_job(self, names: list[str], namespace: str) -> ClusterJob:
        self._job = ClusterJob(
            self._loop, self._kubectl, names, namespace, JobEvents(self._changed, self._lose_awaited)
        )
        return self._job

    def _create(self) -> None:
        options, name = self._options, manifest.new_name()
        try:
            template = read_template(options.pod_template, self._request.kubectl)
            job = manifest.job_manifest(name, len(self._pods), options, template)
        except UsageError as error:
            return self._lose_awaited(str(error))
        self._queue = job["metadata"]["labels"].get(manifest.QUEUE_LABEL, "")
        self._new_job([name], job["metadata"].get("namespace", "")).create(job)

    def _take_up(self, namespace: str, names: list[str]) -> None:
        job = self._new_job(sorted(set(map(manifest.job_of, names))), namespace)
        self._pods = [_Pod(node, name) for node, name in enumerate(names)]
        for pod in self._pods:
            self._enter(pod, has_keeper=True)
        self._loop.later(_WATCH_DELAY, job.watch)

    def _give_up_held(self) -> None:
        assert self._job and self._trying
        old, self._pods = self._pods, [_Pod(pod.node) for pod in self._pods]
        self._job.leave(lambda: None, delete=not self._trying.unfetched)
        self._trying = None
        for pod in old:
            pod.is_lost = True
            if pod.line:
                pod.line.close()
        self._create()

    def _changed(self, state: Manifest, is_gone: bool) -> None:
        assert self._job
        metadata = state["metadata"]
        name, self._job.namespace = metadata["name"], metadata["namespace"]
        pod = next((one for one in self._pods if one.name == name), None)
        if not pod:
            index = int(metadata["annotations"]["batch.kubernetes.io/job-completion-index"])
            if index >= len(self._pods) or self._pods[index].name:
                return  # rarely an index starts twice, and the pod that nobody enters ends by itself
            if not any(one.name for one in self._pods) and self._options.ship != "never":
                self._listener.warn(
                    _AT_THE_START.format(manifest.job_of(name), self._request.fetch_wait / 3600)
                )
            pod = self._pods[index]
        pod.name, pod.state = name, state
        if why := causes.failure(state) or (causes.DELETED if is_gone else None):
            self._bury(pod, why)
        elif causes.is_running(state) and not (pod.line or pod.is_lost or self._parted):
            self._enter(pod, has_keeper=False)
        elif (why := causes.no_place(state)) and not any(one.was_unplaced for one in self._pods):
            self._listener.warn(f"{self._request.hosts[pod.node]} waits, since {why}")
        if causes.no_place(state) and not pod.was_unplaced:
            pod.was_unplaced = True
            self._loop.later(PLACE_TIME, partial(self._give_up_unplaced, pod))

    def _give_up_unplaced(self, pod: _Pod) -> None:
        assert self._job and pod.state
        is_patient = self._options.start_timeout or self._queue or self._job.is_making_room
        if not is_patient and (why := causes.no_place(pod.state)):
            self._lose(pod, f"{why} To wait for room, give --start-timeout.{held.hint()}")

    def _enter(self, pod: _Pod, *, has_keeper: bool) -> None:
        options, request = self._options, self._request
        # The other pods of a detached job are fetched from through their gates, which do the waiting.
        wait = 0 if request.detached and pod.node else request.fetch_wait
        terms = {"keep": options.keep_warm or 0, "fetch_wait": wait, "detached": request.detached}
        greeting = {"script": request.script, "lease": options.node_timeout, "terms": terms}
        events = LineEvents(self._reached, partial(self._broke, pod), partial(self._ended, pod))
        words = self.words_for(pod.node)
        pod.line = PodLine(
            self._loop, self._kubectl, words, options.python, greeting, events, has_keeper=has_keeper
        )

    def _reached(self) -> None:
        assert self._job
        reached = [pod for pod in self._pods if pod.line and pod.line.reached]
        if len(reached) == len(self._pods) or ":" in str(self._options.nnodes):
            self._job.started()
        if len(reached) == len(self._pods):
            self._trying = None
        for pod in reached:
            if pod.line and not (self._trying or pod.is_given or pod.is_lost or self._parted):
                pod.is_given = True
                self._listener.ready(pod.node, socket.socket(fileno=pod.line.socket.detach()))

    def _broke(self, pod: _Pod, said: str) -> None:
        assert self._job and pod.line
        if self._trying and not self._parted:
            return self._give_up_held()
        self._job.watch()
        silence, said = self._loop.now() - pod.line.heard, last_lines(said, 1)
        if why := causes.forbidden(said):
            self._lose(pod, why)
            pod.line.close()
        elif f'"{pod.name}" not found' in said:
            self._loop.later(0 if self._is_guest else _NEWS_TIME, partial(self._bury, pod, causes.DELETED))
        elif silence > max(_LEAST_PATIENCE, 2 * self._options.node_timeout):
            self._lose(pod, f"`kubectl exec` cannot reach its pod {pod.name}.\n{said}")
            pod.line.close()
        elif said and silence > 2 * _NEWS_TIME and not (pod.was_cut or pod.is_lost):
            pod.was_cut = True
            self._listener.warn(f"trying again to reach pod {pod.name}, as kubectl said: {said}")

    def _ended(self, pod: _Pod, word: Word) -> None:
        assert self._job
        if self._parted:
            self._leave_if_all_answered()
        elif word.get("terminated"):
            self._job.watch()
            self._loop.later(2 * _NEWS_TIME, partial(self._bury, pod, causes.DELETED))
        elif self._trying:
            self._give_up_held()
        elif not pod.is_lost:
            self._listener.ended(pod.node, word["words"])

    def _bury(self, pod: _Pod, why: str) -> None:
        pod.is_dead = True
        self._lose(pod, NODE_GONE if self._is_guest and not pod.is_given else why)
        if pod.line:
            pod.line.close()
        self._leave_if_all_answered()

    def _lose(self, pod: _Pod, why: str) -> None:
        if self._trying and not (pod.is_lost or self._parted):
            self._give_up_held()
        elif not pod.is_lost:
            pod.is_lost = True
            self._listener.lost(pod.node, why)

    def _lose_awaited(self, why: str) -> None:
        for pod in self._pods:
            if not pod.line:
                self._lose(pod, why)

    def _leave_if_all_answered(self) -> None:
        lines = [pod.line for pod in self._pods if pod.line and not pod.is_dead]
        if not any(line.reached and line.last_word is None for line in lines):
            self._leave()

    def _leave(self) -> None:
        if not self._parted or self._has_left:
            return
        self._has_left = True
        if not self._job:
            return self._loop.stop()
        if self._trying:
            unfetched = self._trying.unfetched
        else:
            unfetched = not self._job.is_starting and any(pod.may_have_files for pod in self._pods)
        words = [None if pod.is_lost or not pod.line else pod.line.last_word for pod in self._pods]
        is_held = bool(self._options.keep_warm) and all(word and "unfetched" in word for word in words)
        if is_held and self._kind:
            until = time.time() + (self._options.keep_warm or 0)
            pods = held.HeldPods(self._job.namespace, [pod.name for pod in self._pods], until, unfetched)
            held.give_back(self._kind, pods, self._request.kubectl)
        stays = self._stays if self._request.detached else unfetched or is_held or self._is_guest
        self._loop.later(_DELETING_TIME, self._loop.stop)
        self._job.leave(self._loop.stop, delete=not stays)

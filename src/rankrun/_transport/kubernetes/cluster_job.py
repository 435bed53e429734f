"""Creates one Job, follows its pods and whatever hinders them, and deletes it."""

import contextlib
import json
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from rankrun._transport.kubernetes import causes
from rankrun._transport.kubernetes.kubectl import Kubectl
from rankrun._transport.kubernetes.template import Manifest
from rankrun._wire.loop import Callback, Loop

_FIRST_LOOK, _LONGEST_PAUSE = 2.0, 30.0
_EVENTS_OF_ROOM = ("TriggeredScaleUp", "Nominated")  # the cluster autoscaler's, and Karpenter's


class JobEvents(NamedTuple):
    changed: Callable[[Manifest, bool], object]  # a pod, and whether it is gone
    failed: Callable[[str], object]  # no pod that is still awaited will come


class ClusterJob:
    def __init__(
        self, loop: Loop, kubectl: Kubectl, names: list[str], namespace: str, events: JobEvents
    ) -> None:
        """Pods that are taken up again may be of several Jobs, which are then watched as one."""
        self.is_making_room = False
        self.namespace = namespace
        self._loop, self._kubectl, self._names, self._events = loop, kubectl, names, events
        self._watching = self._creating = self._is_over = self._refused = False
        self.is_starting = True
        self._janitor: subprocess.Popen[bytes] | None = None
        self._after_creating: Callback = lambda: None

    def create(self, manifest: Manifest) -> None:
        def created(status: int | None, output: bytes, said: str) -> None:
            self._creating, self._refused = False, status != 0
            if self._refused:
                self._events.failed(causes.refusal(said))
            else:
                self._loop.later(_FIRST_LOOK, self._check_permission)
                self._look_later(_FIRST_LOOK)
            self._after_creating()

        # A pod that never starts cannot end by itself, so this deletes the Job if this process is killed.
        script = 'read dismissal || exec "$@"'
        with contextlib.suppress(OSError):
            self._janitor = subprocess.Popen(
                ["/bin/sh", "-c", script, "sh", *self._kubectl.words, *self._deletion()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._creating = True
        held_open = [self._janitor.stdin.fileno()] if self._janitor and self._janitor.stdin else []
        words = ["create", "--filename=-", "--output=name"]
        self._kubectl.call(words, created, text=json.dumps(manifest).encode(), pass_fds=held_open)
        self.watch()

    def watch(self, pause: float = 1.0) -> None:
        def heard(line: bytes) -> None:
            with contextlib.suppress(ValueError):
                event = json.loads(line)
                if event["object"].get("kind") == "Pod" and not self._is_over:
                    self._events.changed(event["object"], event["type"] == "DELETED")

        def ended(status: int | None, output: bytes, said: str) -> None:
            if (why := causes.forbidden(said)) and not self._creating:
                return self._fail(why)
            self._loop.later(pause, again)

        def again() -> None:
            self._watching = False
            self.watch(min(2 * pause, 5.0))

        if not (self._watching or self._is_over):
            self._watching = True
            words = ["get", "pods", f"--selector=job-name in ({','.join(self._names)})", "--output=json"]
            self._kubectl.call(self.within(*words, "--watch", "--output-watch-events"), ended, on_line=heard)

    def started(self) -> None:
        """Hears that ranks may run from now on, and so the pods must decide for themselves when to end."""
        self.is_starting = False
        if janitor := self._janitor:
            self._janitor = None
            janitor.communicate(b"\n")

    def leave(self, done: Callback, *, delete: bool) -> None:
        def deleted(status: int | None, output: bytes, said: str) -> None:
            self.started()
            done()

        self._is_over = True
        if self._creating:
            self._after_creating = lambda: self.leave(done, delete=delete)
        elif delete and not self._refused:
            self._kubectl.call(self._deletion(), deleted)
        else:
            deleted(0, b"", "")

    def abandon(self) -> None:
        """Leaves the deleting to the janitor, if that is still there."""
        if self._janitor and self._janitor.stdin:
            self._janitor.stdin.close()

    def within(self, *words: str) -> list[str]:
        return [*words, f"--namespace={self.namespace}"] if self.namespace else [*words]

    def _deletion(self) -> list[str]:
        return self.within("delete", "job", *self._names, "--ignore-not-found", "--wait=false")

    def _fail(self, why: str) -> None:
        if not self._is_over:
            self._events.failed(why)

    def _check_permission(self) -> None:
        """Spares the user the wait for a pod that could not be entered."""

        def answered(status: int | None, output: bytes, said: str) -> None:
            if output.startswith(b"no"):
                self._fail(causes.lacks("you may not create pods/exec"))

        if self.is_starting and not self._is_over:
            self._kubectl.call(self.within("auth", "can-i", "create", "pods", "--subresource=exec"), answered)

    def _look_later(self, pause: float) -> None:
        def look() -> None:
            if self.is_starting and not self._is_over:
                self._kubectl.call(self.within("get", "events", "--output=json"), listed)

        def listed(status: int | None, output: bytes, said: str) -> None:
            with contextlib.suppress(ValueError):
                for event in json.loads(output)["items"]:
                    if event["involvedObject"].get("name", "").startswith(self._names[0]):
                        self.is_making_room |= event.get("reason") in _EVENTS_OF_ROOM
                        if why := causes.hindrance(event):
                            self._fail(why)
            self._look_later(min(1.5 * pause, _LONGEST_PAUSE))

        self._loop.later(pause, look)

"""A real Chromium, driven over its debugging pipe."""

import json
import os
import select
import shutil
import subprocess

import psutil
import pytest

from support.running import DEADLINE
from support.waiting import alive, until

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (os.geteuid() == 0),  # it will not start as root otherwise
]


class Browser:
    def __init__(self, folder):
        if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
            (pytest.fail if os.environ.get("NEEDS_BROWSER") else pytest.skip)("there is no chromium")
        # It reads at descriptor 3, and writes at 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*shell, program, *_FLAGS, f"--user-data-dir={folder}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "XDG_CONFIG_HOME": str(folder), "XDG_CACHE_HOME": str(folder)},
        )
        self._count, self._data, self._session, self.events = 0, b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = psutil.Process(self._process.pid).children(recursive=True)
        with self._process:  # it ends when its pipe closes
            pass
        until(lambda: not any(map(alive, family)), "the browser to end")

    def open(self, path, width=1100, scheme="light"):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.events.append(self._next())

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, code):
        answer = self.call("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, code="one.innerText"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(one => {code})")

    def call(self, method, **params):
        self._count += 1
        request = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._next()).get("id") != self._count:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _next(self):
        while b"\0" not in self._data:
            assert select.select([self._process.stdout], [], [], DEADLINE)[0], "the browser is silent"
            more = self._process.stdout.read(1 << 20)
            assert more, "the browser has ended"
            self._data += more
        message, _, self._data = self._data.partition(b"\0")
        return json.loads(message)

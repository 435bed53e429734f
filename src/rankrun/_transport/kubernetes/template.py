"""Reads --pod-template: a Job, a Pod, a pod template or a pod's spec, whole or in part, in YAML or JSON."""

import json
import re
import subprocess
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._transport.launcher_process import did_not_start

Manifest = dict[str, Any]

_KINDS = ("Job", "Pod", "PodTemplate")
_CONVERT_TIME = 60.0
# What rankrun itself reads or adds to. The API server judges the rest.
_MAPS = ("metadata", "spec", "template", "labels", "annotations", "resources", "limits", "requests")
_LISTS = ("containers", "volumes", "volumeMounts")


class PodTemplate(NamedTuple):
    job_metadata: Manifest
    job_spec: Manifest  # without the pod
    metadata: Manifest
    spec: Manifest


def read_bytes(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise UsageError(f"cannot read --pod-template {file}: {error.strerror}. Check the path.") from None


def read_template(file: str | None, kubectl: list[str]) -> PodTemplate:
    """Raises UsageError."""
    if file is None:
        return PodTemplate({}, {}, {}, {})
    try:
        return _split(_parse(read_bytes(file), kubectl))
    except _BadTemplate as error:
        raise UsageError(f"--pod-template {file} {error}") from None


class _BadTemplate(Exception):
    """Its text follows the file's name."""


def _parse(data: bytes, kubectl: list[str]) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        pass
    try:
        text = data.decode(json.detect_encoding(data))
    except ValueError:
        raise _BadTemplate("is not text. Save it as UTF-8.") from None
    documents = [part for part in re.split(r"(?m)^---(?=\s)", text) if re.search(r"(?m)^\s*[^#\s%]", part)]
    if len(documents) > 1:  # kubectl would read the first alone
        raise _BadTemplate("has several documents. Keep the pod's, and create the others with kubectl.")
    return _from_yaml(text, kubectl) if documents else {}


def _from_yaml(text: str, kubectl: list[str]) -> Any:
    import tempfile

    # A patch may be any YAML, and applying one to a local object contacts no cluster.
    words = ["patch", "--local", "--type=merge", "--output=json", "--filename=-"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as patch:
        patch.write(text)
        patch.flush()
        try:
            done = subprocess.run(
                [*kubectl, *words, f"--patch-file={patch.name}"],
                input=b'{"apiVersion": "v1", "kind": "Pod"}',
                capture_output=True,
                timeout=_CONVERT_TIME,
            )
            return json.loads(done.stdout)
        except OSError as error:
            raise _BadTemplate(f"is read by kubectl, but {did_not_start(kubectl[0], error)}") from None
        except subprocess.TimeoutExpired:
            raise _BadTemplate("is read by kubectl, which did not answer. Check --cmd.") from None
        except ValueError:
            said = done.stderr.decode(errors="replace").strip().replace('unable to parse "": ', "")
            raise _BadTemplate(f"is not a mapping in YAML or JSON. Correct it:\n{said}") from None


def _split(whole: Any) -> PodTemplate:
    if not isinstance(whole, dict):
        raise _BadTemplate("is not a mapping. Give a Pod, a Job or a part of one.")
    if (kind := whole.get("kind", "Pod")) not in _KINDS:
        raise _BadTemplate(f"is a {kind}. Give a Pod, a Job or a part of one.")
    top = _checked(
        {key: value for key, value in whole.items() if key not in ("apiVersion", "kind", "status")}
    )
    metadata, spec = _parts(top)
    if kind != "Job" and "template" not in spec:
        return PodTemplate({}, {}, metadata, spec)
    pod = _checked(spec.pop("template", {}))
    return PodTemplate(metadata, spec, *_parts(pod))


def _parts(item: Manifest) -> tuple[Manifest, Manifest]:
    """Gives the metadata and the spec, whose fields may stand beside `metadata` if nothing encloses them."""
    metadata = _checked(item.pop("metadata", {}))
    if "spec" in item and (strays := sorted(item.keys() - {"spec"})):
        raise _BadTemplate(f"has `{strays[0]}` beside `spec`. Indent it, or check its spelling.")
    spec = _checked(item.get("spec", item))
    spec |= {"containers": [*map(_checked, spec["containers"])]} if "containers" in spec else {}
    for container in spec.get("containers", ()):
        container["resources"] = _checked(container.get("resources", {}))
    return metadata, spec


def _checked(item: Manifest) -> Manifest:
    """Leaves out the empty fields, and refuses one of the wrong shape."""
    item = {key: value for key, value in item.items() if value is not None}
    for key, value in item.items():
        if key in _MAPS and not isinstance(value, dict):
            raise _BadTemplate(f"has a `{key}` that is not a mapping. Write it as lines of `name: value`.")
        if key in _LISTS and not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
            raise _BadTemplate(f"has `{key}` that are not a list of mappings. Begin each with `- name:`.")
    return item

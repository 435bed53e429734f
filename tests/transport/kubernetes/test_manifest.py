"""The Job that options and a template come to. None of this needs kubectl."""

import json

import pytest

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.kubernetes import preview

VOLUME, MOUNT = {"name": "data", "emptyDir": {}}, {"name": "data", "mountPath": "/data"}
SPEC = {"volumes": [VOLUME], "containers": [{"name": "main", "volumeMounts": [MOUNT], "args": ["x"]}]}
POD = {"metadata": {"labels": {"team": "a"}}, "spec": SPEC}


@pytest.fixture
def job_for(tmp_path):
    def make(template=None, encoding="utf-8", **options):
        if template is not None:
            text = template if isinstance(template, str) else json.dumps(template)
            (tmp_path / "pod.json").write_text(text, encoding=encoding)
            options["pod_template"] = str(tmp_path / "pod.json")
        return preview(["no-kubectl"], 2, Options(**{"via": "kubernetes", "image": "i"} | options))

    return make


def container_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def test_a_dry_run_prints_the_manifest_alone_and_with_nothing_of_the_program(cli):
    words = ["--via=kubernetes", "--image=i:1", "--nnodes=3", "--nproc-per-node=8", "--cmd=no-kubectl"]
    words += ["--env=TOKEN=hush-hush", "--dry-run"]
    result = cli.run(*words, cli.write(""), "hush-hush").ok()
    job = json.loads(result.stdout)
    assert [job["spec"][key] for key in ("completionMode", "completions", "parallelism")] == ["Indexed", 3, 3]
    assert container_of(job)["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert {"name": "rankrun-shm", "emptyDir": {"medium": "Memory"}} in job["spec"]["template"]["spec"][
        "volumes"
    ]
    assert "hush" not in result.stdout and "env" not in container_of(job) and "ranks 16-23" in result.stderr
    assert json.loads(cli.run(*words, "--json", "script.py").ok().stdout)["manifest"]["spec"] == job["spec"]
    assert "Give --image" in cli.run("--via=kubernetes", "script.py").stderr
    assert "--via kubernetes" in cli.run("--pod-template=pod.yaml", "script.py").stderr


@pytest.mark.parametrize(
    "template",
    [
        {"apiVersion": "v1", "kind": "Pod", "status": {}, **POD},
        POD,
        {"metadata": POD["metadata"], **SPEC},
        {"kind": "PodTemplate", "template": POD},
        {"spec": {"template": POD}},
        {"kind": "Job", "metadata": {"name": "mine"}, "spec": {"backoffLimit": 6, "template": POD}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_form_of_a_template_gives_the_same_job(job_for, template, encoding):
    job = job_for(template, encoding)
    assert job["spec"] == job_for(POD)["spec"] and job["metadata"]["name"].startswith("rankrun-")
    pod, container = job["spec"]["template"], container_of(job)
    assert pod["metadata"]["labels"]["team"] == "a" and VOLUME in pod["spec"]["volumes"]
    assert MOUNT in container["volumeMounts"] and "args" not in container


def test_the_template_wins_on_gpus_and_shared_memory_and_names_the_queue(job_for):
    shm = {"name": "mine", "mountPath": "/dev/shm/"}
    given = {"image": "theirs", "resources": {"limits": {"amd.com/gpu": 1}}, "volumeMounts": [shm]}
    metadata = {"namespace": "team", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    job = job_for(
        {"metadata": metadata, "containers": [given]}, image=None, nproc_per_node="gpu", python="$(p)"
    )
    container = container_of(job)
    assert (container["image"], container["resources"]) == ("theirs", given["resources"])
    assert [one for one in container["volumeMounts"] if "shm" in one["mountPath"]] == [shm]
    assert container["command"][0] == "$$(p)"
    assert job["spec"]["suspend"] and job["metadata"]["namespace"] == "team"
    assert metadata["labels"].items() <= job["metadata"]["labels"].items()
    assert container_of(job_for(n=4))["resources"] == {}


@pytest.mark.parametrize(
    ("template", "options", "said"),
    [
        ([], {}, "pod.json is not a mapping"),
        ({"kind": "Deployment"}, {}, "is a Deployment"),
        ({"spec": {}, "volumes": []}, {}, "`volumes` beside `spec`"),
        ({"containers": {"name": "a"}}, {}, "`containers` that are not a list"),
        ({"containers": [{"resources": {"limits": 3}}]}, {}, "`limits` that is not a mapping"),
        ("---\na: 1\n---\nb: 2\n", {}, "several documents"),
        ("volumes: []", {}, "no-kubectl did not start"),
        ({}, {"image": None}, "Give --image"),
        (None, {"pod_template": "none.yaml"}, "cannot read --pod-template none.yaml"),
        (None, {"nproc_per_node": "gpu"}, "Give their number"),
    ],
)
def test_a_mistake_is_named(job_for, template, options, said):
    with pytest.raises(UsageError, match=said):
        job_for(template, **options)

"""Jobs on a real Kubernetes. They share one file, so that a run of the tests starts one cluster."""

import contextlib
import json
import re
import shutil
import signal
import sys

import psutil
import pytest
from cluster.fixtures import require_cluster
from cluster.kubernetes import IMAGE, Kubernetes, missing
from cluster.ways import POD_WAYS, Way
from observers import test_controls as controls
from support import faults
from support.running import Runner
from support.waiting import alive, until

from rankrun._transport.kubernetes.entry import PROGRAM

# Pods outlast their command by a moment. The fixtures below check that they end.
pytestmark = [pytest.mark.root, pytest.mark.keeps_processes]

WAY = POD_WAYS["kubernetes"]
ONE_POD = Way(("--via=kubernetes", f"--image={IMAGE}"))
NOTHING = ("--no-python", "true")
SHARED = """\
# as a volume of the cluster's would be
volumes:
  - {{name: shared, hostPath: {{path: "{0}"}}}}
containers:
  - volumeMounts:
      - name: shared
        mountPath: {0}
"""
# Each rank says where it is, and writes a file at SIGTERM.
WAITER = """
import os, signal, socket, sys, time
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(open(f"saved.{rank}", "w").write("state") and 0))
print(f"rank {rank} is on {socket.gethostname()}.")
time.sleep(600 * (attempt == "0"))
"""


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster(missing)
    with Kubernetes(2) as running:
        yield running
        await_no_pods(running)


@pytest.fixture
def kube(kubernetes):
    """The cluster, on which the test must leave no Job and no kubectl."""
    before = kubernetes.kubectl("get", "jobs", "--all-namespaces", "--output=name")
    yield kubernetes
    left = set(kubernetes.kubectl("get", "jobs", "--all-namespaces", "--output=name").split())
    if left := left - set(before.split()):
        kubernetes.kubectl("delete", "jobs", "--all", "--all-namespaces")
    assert not left
    until(lambda: not kubernetes.processes("login"), "kubectl to end")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The option that gives pods the tests' folders."""
    file = tmp_path_factory.mktemp("template") / "pod.yaml"
    file.write_text(SHARED.format(tmp_path_factory.getbasetemp()))
    return f"--pod-template={file}"


def await_no_pods(kube):
    def none():
        return not kube.kubectl("get", "jobs,pods", "--all-namespaces", "--output=name")

    until(none, "every Job and pod to be gone", 90, pause=1)


def ask(cli, kube, *words):
    return Way(()).run(cli, kube, *words)


def template(cli, content, name="pod.json"):
    return f"--pod-template={cli.write(json.dumps(content), name)}"


def pod_of(kube, job, rank):
    job.wait_for(" is on ", 3)
    host = re.search(rf"rank {rank} is on (\S+)\.", job.stdout)[1]
    return next(pod for pod in kube.pods() if pod["spec"].get("hostname") == host)["metadata"]["name"]


def streams(kube):
    found = map(psutil.Process, kube.processes("login"))
    return [one for one in found if alive(one) and one.cmdline()[:2] == ["kubectl", "exec"]]


@pytest.mark.torch
def test_a_project_trains_in_bare_pods_and_its_checkpoint_comes_back(cli, kube):
    cli.write("import torch\ndef make(): return torch.nn.Linear(2, 1)", "models/linear.py")
    train = """
        import os, shutil, torch, torch.distributed as dist
        from models import linear
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(linear.make())
        model(torch.ones(2)).backward()
        if dist.get_rank() == 0:
            torch.save(model.module.weight.grad, "checkpoint.pt")
        print(os.environ.get("GIVEN"), os.environ.get("HF_TOKEN"), shutil.disk_usage("/dev/shm").total > 1e8)
    """
    way = Way((*ONE_POD.words, "--nnodes=2", "--env=GIVEN=yes"))
    result = way.run(cli, kube, cli.write(train, "train.py"), env={"HF_TOKEN": "hush"}).ok()
    assert result.lines == ["yes None True"] * 2 and (cli.folder / "checkpoint.pt").stat().st_size
    assert "are lost if their pod is evicted" in result.stderr and "waits 1 h" in result.stderr


def test_broken_and_stuck_streams_lose_and_repeat_nothing(cli, kube):
    code = "import sys\nfor line in sys.stdin: print(line * 500, end='')"
    job = ONE_POD.start(cli, kube, "--nproc-per-node=1", "--env=A=hush", "-c", code, stdin=-1)
    for number, harm in enumerate([None, signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]):
        job.popen.stdin.write("".join(f"{number} {index:0100}\n" for index in range(40)).encode())
        job.popen.stdin.flush()
        job.wait_for(f"{number} {0:0100}\n")
        for stream in until(lambda: streams(kube), "a stream") if harm else ():
            assert "hush" not in str(stream.cmdline())
            stream.send_signal(harm)
    [pod] = [pod for pod in kube.pods() if not pod["metadata"].get("deletionTimestamp")]
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    job.popen.stdin.close()
    whole = "".join(f"{number} {index:0100}\n" * 500 for number in range(4) for index in range(40))
    assert hash(job.wait().ok().stdout) == hash(whole)


def test_what_keeps_a_pod_from_starting_is_named(cli, kube):
    kube.kubectl("create", "role", "most", "--verb=create,delete,get,list,watch", "--resource=jobs,pods")
    kube.kubectl("create", "rolebinding", "most", "--role=most", "--user=most")
    unknown_class = template(cli, {"priorityClassName": "none"}, "class.json")
    cases = {
        "localhost:1/none cannot be pulled": ["--image=localhost:1/none"],
        "Insufficient nvidia.com/gpu.*lower it.*--start-timeout": ["--nproc-per-node=3"],
        "permission is missing: nobody may not create jobs": ["--cmd=kubectl --as=nobody"],
        "permission is missing: .* pods/exec": ["--cmd=kubectl --as=most"],
        "refuses to make its pod: .*PriorityClass": [unknown_class],
        "unknown field .*toleration": [f"--pod-template={cli.write('toleration: []', 'typo.yaml')}"],
        "bad.yaml is not a mapping.*\n+.*line 2": ["--pod-template", cli.write("a: 1\nb: : :", "bad.yaml")],
        "needs sh and Python": ["--python=/no/python"],
        "could not create the Job.*\n+.*nowhere": ["--cmd=kubectl --context=nowhere"],
    }
    jobs = {said: ONE_POD.start(cli, kube, *words, *NOTHING) for said, words in cases.items()}
    for said, job in jobs.items():
        result = job.wait()
        assert result.returncode == 125 and re.search(said, result.stderr), result


def test_an_evicted_pod_is_named_and_replaced_and_its_ranks_may_save(cli, kube, shared):
    job = WAY.start(cli, kube, shared, "--max-restarts=1", "--log-dir=logs", cli.write(WAITER))
    pod = pod_of(kube, job, 2)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
    kube.kubectl("create", f"--raw={path}", "--filename=-", input=eviction)
    assert job.wait().ok().stdout.count(" is on ") == 6
    [cause] = cli.report()["attempts"][0]["causes"]
    assert cause["ranks"] == [2] and re.search("evicted from node. .EvictionByEvictionAPI", cause["message"])
    until(lambda: len(list(cli.folder.glob("saved.*"))) == 3, "every rank to have saved")


def test_an_out_of_memory_kill_is_named(cli, kube):
    """Limits are not enforced here, so a stand-in writes the status that kubelet would."""
    job = WAY.start(cli, kube, cli.write(WAITER))
    state = {"running": None, "terminated": {"reason": "OOMKilled", "exitCode": 137}}
    patch = [{"op": "replace", "path": "/status/containerStatuses/0/state", "value": state}]
    kube.kubectl(
        "patch", "pod", pod_of(kube, job, 2), "--subresource=status", "--type=json", "-p", json.dumps(patch)
    )
    result = job.wait()
    assert result.returncode == 125 and "ran out of memory" in result.stderr, result
    assert sorted(file.name for file in cli.folder.glob("saved.*")) == ["saved.0", "saved.1"]


def test_a_killed_client_leaves_only_files_to_fetch(cli, kube):
    """Only the second pod's rank writes anything."""
    script = cli.write(WAITER.replace("signal.signal(", 'rank == "2" and signal.signal('))
    job = WAY.start(cli, kube, "--node-timeout=8", script)
    pending = ONE_POD.start(cli, kube, "--nproc-per-node=3", "--start-timeout=600", *NOTHING)
    pending.wait_for("cannot be scheduled").popen.kill()
    job.wait_for(" is on ", 3).popen.kill()

    def only_one_keeper():
        everything = (one for node in kube.nodes for one in psutil.Process(kube.holders[node]).children(True))
        with contextlib.suppress(psutil.NoSuchProcess):
            pythons = [one.cmdline() for one in everything if one.name().startswith("python")]
            return len(pythons) == 1 and pythons[0][-1:] == [PROGRAM]

    until(only_one_keeper, "the ranks to stop at their lease, and the first pod to end", pause=0.5)
    ask(cli, kube, "fetch").ok()
    assert (cli.folder / "saved.2").read_text() == "state"
    await_no_pods(kube)


def test_a_detached_job_needs_no_client_and_is_reached_by_its_id(cli, kube):
    job_id = WAY.run(cli, kube, "--detach", "--grace=5", "--no-fetch", cli.write(WAITER)).ok().stdout.strip()
    assert not kube.processes("login")
    follower = Way(()).start(cli, kube, "logs", "-f", job_id).wait_for(" is on rankrun-", 3)
    assert job_id in ask(cli, kube, "ps").ok().stdout
    assert "Ranks 0-2 are at" in ask(cli, kube, "stacks", job_id).ok().stdout
    ask(cli, kube, "stop", job_id).ok()
    follower.wait()
    assert json.loads(ask(cli, kube, "report", "--json", job_id).stdout)["status"] == "interrupted"
    ask(cli, kube, "fetch", job_id).ok()
    assert [(cli.folder / f"saved.{rank}").read_text() for rank in range(3)] == ["state"] * 3
    await_no_pods(kube)


def test_a_job_for_kueue_waits_until_it_is_admitted(cli, kube):
    """There is no Kueue here, so the test does its part."""
    labels = template(cli, {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "team"}}})
    job = ONE_POD.start(cli, kube, labels, *NOTHING).wait_for("waits in Kueue's queue team")
    name = kube.kubectl("get", "jobs", "--selector=kueue.x-k8s.io/queue-name=team", "--output=name").strip()
    kube.kubectl("patch", name, '--patch={"spec": {"suspend": false}}')
    job.wait().ok()


def test_functions_and_tests_run_in_pods(cli, kube):
    caller = f"""
        import socket, rankrun
        with rankrun.Launcher(via="kubernetes", image="{IMAGE}", nnodes=2, backend=None) as launcher:
            first, second = (launcher.run(socket.gethostname) for _ in range(2))
        assert first == second and len(set(first)) == 2, first
    """
    test = """
        import pytest, socket
        @pytest.mark.ranks(2, backend=None)
        def test_it(): assert socket.gethostname().startswith("rankrun-")
    """
    cli.write(test, "test_it.py")
    pytest_words = ["-m", "pytest", "--ranks-via=kubernetes", f"--ranks-image={IMAGE}"]
    login = {"prefix": kube.command("login", []), "command": [sys.executable]}
    for job in [cli.start(cli.write(caller), **login), cli.start(*pytest_words, **login)]:
        job.wait().ok()


@pytest.fixture
def job(cli, kube, shared):
    made = controls.Job(cli, kube, controls.Start([controls.Command("login", (*WAY.words, shared))]))
    yield made
    made.close()


def test_every_ctrl_z_reaches_the_pods_before_rankrun_stops(job):
    job.begin()
    for _ in range(20):
        controls.ctrl_z(job)
    job.signal(signal.SIGTERM)
    job.end(128 + signal.SIGTERM)


test_the_harmless_controls_and_then_stop = controls.test_the_harmless_controls_and_then_stop
test_a_stopping_signal_reaches_each_rank_once = (
    controls.test_a_signal_that_stops_the_job_reaches_each_rank_once
)
test_a_warning_makes_preempted_true_at_one_call = controls.test_a_warning_makes_preempted_true_at_one_call
test_a_forced_stop_gives_no_grace = controls.test_a_forced_stop_gives_no_grace


@pytest.fixture(scope="class")
def held(kubernetes, tmp_path_factory):
    """One folder, so that the pods keep torch imported, and the hosts that have been seen."""
    with Runner(tmp_path_factory.mktemp("held")) as runner:
        yield runner, set()
    kubernetes.kubectl("delete", "jobs", "--all")


class TestFaults:
    """The table runs on one pair of pods, which each command leaves to the next."""

    @pytest.mark.parametrize("fault", faults.params())
    def test_fault(self, kubernetes, shared, held, fault):
        cli, hosts = held
        shutil.rmtree(cli.folder / "arrived", ignore_errors=True)
        if fault.status == "timeout":  # which counts the time that kubectl takes
            fault = fault._replace(words=("--timeout=15",))
        words = (*WAY.words, shared, "--keep-warm=600")
        report = faults.check(cli, fault, *words, culprit=2, prefix=kubernetes.command("login", []))
        hosts |= {rank["host"] for rank in report["ranks"]}
        assert len(hosts) == 2


def test_held_pods_are_listed_stopped_replaced_and_end_in_time(cli, kube):
    def run(seconds):
        return ONE_POD.run(cli, kube, f"--keep-warm={seconds}", "--no-python", "hostname").ok().stdout.strip()

    first = run(600)
    assert first[:-2] in ask(cli, kube, "ps").ok().stdout
    ask(cli, kube, "stop", first[:-2]).ok()
    assert run(1) != first
    await_no_pods(kube)

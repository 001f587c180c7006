"""Real pods and the installed operator, while a node, a pod, the leader or the webhooks are taken away."""

import contextlib
import fcntl
import json
import os

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import KubeError, condition, name_of, wait_until
from tests.cluster.nodes.images import PYTHON
from tests.cluster.nodes.people import Person, make_claim
from tests.cluster.nodes.rig import Rig
from tests.cluster.plane.training import QUEUE, pods_of, pytorch_job, refusal_of, status_when, try_a_pod, uids_of
from tests.cluster.queueing import kueue, make_queue
from tests.manifests import queued_samples

HOSTNAME, SPARE = "kubernetes.io/hostname", "tests/spare"
IMPATIENT = [
    {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
]
REPLICA = """
import fcntl, os, signal, sys, time, uuid
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
me = f"/scene/{os.environ['HOSTNAME']}.{os.environ['SHUNTER_ATTEMPT']}"
mark = open(f"{me}.{uuid.uuid4()}", "w")
fcntl.flock(mark, fcntl.LOCK_EX)
os.rename(mark.name, f"{mark.name}.ran")
while not os.path.islink(me):
    time.sleep(0.2)
sys.exit(int(os.readlink(me)))
"""
WRITER = """
import os, time
folder, me = os.environ["SHUNTER_CHECKPOINT_DIR"], os.environ["SHUNTER_ATTEMPT"]
print("attempt", me, "found", sorted(os.listdir(folder)), f"loss={1 / int(me)}", flush=True)
held = open(folder + "/held", "w", buffering=1)
open(f"{folder}/of-{me}", "w").close()
while True:
    with open(f"/beats/{me}", "a") as beats:
        beats.write(".")
    try:
        held.seek(0)
        held.write(me + "\\n")
        with open(f"{folder}/named", "w") as named:
            named.write(me)
    except OSError:
        pass
    if me != "1":
        break
    time.sleep(0.05)
"""


class Scene:
    """Gangs whose processes are seen through a folder, whatever Kubernetes says. Each is known as `POD.ATTEMPT`."""

    def __init__(self, kube, folder):
        self._kube, self._folder = kube, folder

    def start(self, name, master=None, worker=None):
        """With no retry, so that one that is wrongly spent fails the job."""
        job = pytorch_job(name, restart="Never", labels={QUEUE: "main"})
        for role, settings in (("Master", master), ("Worker", worker)):
            job["spec"]["pytorchReplicaSpecs"][role]["template"] = {"spec": self._pod() | (settings or {})}
        self._kube.create(job)

    def end(self, *processes, code=0):
        for process in processes:
            (self._folder / process).symlink_to(str(code))

    def wait_for(self, alive):
        wait_until(lambda: self.alive() == sorted(alive), lambda: f"{alive} to run, and not {self.alive()}", 180)

    def ever_started(self):
        return sorted(mark.name.rsplit(".", 2)[0] for mark in self._folder.glob("*.ran"))

    def alive(self):
        return sorted(mark.name.rsplit(".", 2)[0] for mark in self._folder.glob("*.ran") if _is_locked(mark))

    def _pod(self):
        container = {
            "name": "pytorch",
            "image": PYTHON,
            "command": ["python", "-c", REPLICA],
            "resources": {"requests": {"cpu": "10m"}},
            "volumeMounts": [{"name": "scene", "mountPath": "/scene"}],
        }
        volume = {"name": "scene", "hostPath": {"path": str(self._folder)}}
        return {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 2}


def _is_locked(path):
    with path.open() as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True


def gang(name, attempt=1):
    return [f"{name}-master-0.{attempt}", f"{name}-worker-0.{attempt}"]


def give_quota(kube, gangs):
    kube.create(kueue("ResourceFlavor", "any"))
    make_queue(kube, {"any": f"{20 * gangs}m"})


def wait_for_books(kube, running, waiting):
    def books(queue):
        status = queue.get("status", {})
        used = [each["total"] for flavor in status.get("flavorsUsage", ()) for each in flavor["resources"][:1]]
        return used, status.get("admittedWorkloads"), status.get("pendingWorkloads")

    wanted = [f"{20 * running}m" if running else "0"], running, waiting
    kube.wait("ClusterQueue", kube.namespace, lambda queue: books(queue) == wanted)


def wait_for_why(kube, name, code):
    """The message of that reason, as the command gives it."""

    def has_it(job):
        why = read_record(job).why
        return why and code in [each.code for each in why.reasons]

    kube.wait("PyTorchJob", name, has_it, seconds=150)
    reasons = json.loads(kube.shunter("why", name, "--backend=kubernetes", "-ojson").stdout)["reasons"]
    return next(each["message"] for each in reasons if each["code"] == code)


def finish(kube, scene, **attempts):
    for name, attempt in attempts.items():
        scene.end(*gang(name, attempt))
    for name, attempt in attempts.items():
        assert status_when(kube, name, "Complete", attempt).failures == 0
    wait_for_books(kube, running=0, waiting=0)


@pytest.fixture
def rig():
    if "TEST_RIG" not in os.environ:
        pytest.skip("it reaches into the nodes of rig/cluster.sh, and this is another cluster")
    return Rig(os.environ["TEST_RIG"])


@pytest.fixture
def scene(kube, tmp_path, rig):
    return Scene(kube, tmp_path)


@pytest.fixture(scope="module", autouse=True)
def leaders_may_exit(installed):
    """Elsewhere that would be a crash."""
    installed.assert_untroubled()
    yield
    installed.expected_restarts = installed.restarts()


def test_a_gang_that_loses_a_pod_restarts_whole_and_keeps_its_turn(kube, scene):
    give_quota(kube, gangs=1)
    scene.start("first")
    scene.wait_for(gang("first"))
    scene.start("second")
    for attempt, grace in ((1, None), (2, 0)):
        status_when(kube, "first", "Running", attempt)
        kube.delete("Pod", "first-worker-0", grace=grace)
        scene.wait_for(gang("first", attempt + 1))
        wait_for_books(kube, running=1, waiting=1)
    scene.end(*gang("first", 3))
    finish(kube, scene, second=1)
    assert status_when(kube, "first", "Complete").failures == 0
    assert scene.ever_started() == sorted([*gang("first"), *gang("first", 2), *gang("first", 3), *gang("second")])


def test_a_lost_node_costs_no_retry_and_leaves_nothing_running_twice(kube, scene, rig):
    """`moves` is evicted at once. The master of `waits` fails for want of its peer before the loss is known."""
    give_quota(kube, gangs=3)
    here, there = ({"nodeSelector": {HOSTNAME: node}} for node in ("node-1", "node-2"))
    with contextlib.ExitStack() as labels:

        def make_spare(node):
            kube.patch("Node", node, {"metadata": {"labels": {SPARE: "yes"}}})
            labels.callback(kube.patch, "Node", node, {"metadata": {"labels": {SPARE: None}}})

        make_spare("node-2")
        scene.start("moves", here, {"nodeSelector": {SPARE: "yes"}, "tolerations": IMPATIENT})
        scene.start("waits", here, there)
        scene.start("stays", here, there)
        for name in ("moves", "waits", "stays"):
            status_when(kube, name, "Running")
        make_spare("node-1")
        with rig.unplugged("node-2"):
            scene.end("waits-master-0.1", code=1)
            assert "worker-0 is on node-2" in wait_for_why(kube, "stays", "NodeLost")
            assert "worker-0 is on node-2" in wait_for_why(kube, "waits", "NodeLost")
            wait_for_books(kube, running=3, waiting=0)
            wait_until(lambda: set(gang("moves", 2)) <= set(scene.alive()), "it to start again", seconds=180)
            assert {pod["spec"]["nodeName"] for pod in pods_of(kube, "moves").values()} == {"node-1"}
            assert "node-2" in wait_for_why(kube, "waits", "Displaced")
            wait_for_books(kube, running=2, waiting=1)
            # Nobody can stop these until their node is heard from.
            scene.wait_for([*gang("moves", 2), *gang("stays"), "moves-worker-0.1", "waits-worker-0.1"])
        scene.wait_for([*gang("moves", 2), *gang("stays"), *gang("waits", 2)])
        wait_for_books(kube, running=3, waiting=0)
        kube.wait("PyTorchJob", "stays", lambda job: not read_record(job).why)
        finish(kube, scene, moves=2, waits=2, stays=1)
    everyone = [*gang("moves"), *gang("moves", 2), *gang("waits"), *gang("waits", 2), *gang("stays")]
    assert scene.ever_started() == sorted(everyone)


@pytest.mark.parametrize("program", ["python3", "sh"])
def test_an_attempt_that_is_cut_off_cannot_write_over_the_next_and_its_log_is_kept(
    kube, rig, installed, tmp_path, program
):
    installed.wait_until_ready()
    person = Person(kube, tmp_path / "project")
    claim, beats = make_claim(kube, tmp_path / "claim"), make_claim(kube, tmp_path / "beats", "beats", default=False)
    (beats / "writer").write_text("#!/usr/bin/python3\n" + WRITER)
    (beats / "writer").chmod(0o755)
    command = ["python3", "/beats/writer"] if program == "python3" else ["/beats/writer"]
    kube.kubectl("cordon", "node-1")
    try:
        person.start("--name", "j", "--volume", "claim:beats:/beats", "--", *command)
        wait_until(lambda: kube.list("Secret"), "the operator to store what it has read of the log", seconds=60)
    finally:
        kube.kubectl("uncordon", "node-1")
    with rig.unplugged("node-2"):
        kube.kubectl("cordon", "node-2")
        try:
            kube.delete("Pod", kube.pods(1)[0], grace=0)  # As Kubernetes does for a node that stays away.
            assert person.finish("j")["attempts"] == 2
        finally:
            kube.kubectl("uncordon", "node-2")
        count = (beats / "1").stat().st_size
        wait_until(lambda: (beats / "1").stat().st_size > count + 2, "the first attempt to write again")
        (folder,) = (each for each in (claim / "checkpoints").iterdir() if each.name.count(".") == 0)
        assert [(folder / name).read_text().strip() for name in ("held", "named")] == ["2", "2"]
    kube.wait("Node", "node-2", "Ready")
    installed.wait_until_ready()
    assert person.logs("j", "--attempt", "1") == "attempt 1 found [] loss=1.0\n"
    assert "'of-1'" in person.logs("j", "--attempt", "2")
    assert [(each["attempt"], each["value"]) for each in person.json("metrics", "j")] == [(1, 1.0), (2, 0.5)]
    person("delete", "j", "--checkpoints")
    assert list((claim / "checkpoints").iterdir()) == []


@pytest.mark.parametrize("fault", ["cut off", "frozen"])
def test_a_leader_that_is_replaced_writes_nothing_more(kube, scene, rig, installed, fault):
    """It hears of a deleted pod, and would act on that: when cut off at once, and when frozen as it thaws."""
    installed.wait_until_ready()
    give_quota(kube, gangs=2)
    for name in ("steady", "ends", "next"):
        scene.start(name)
        status_when(kube, name, "Queued" if name == "next" else "Running")
    steady, old = uids_of(kube, "steady"), installed.leader()

    def restarts(pod):
        return next(each["restartCount"] for each in pod["status"]["containerStatuses"] if each["name"] == "operator")

    with rig.unheard(old) if fault == "cut off" else rig.frozen(old, "operator"):
        kube.delete("Pod", "ends-worker-0")
        scene.wait_for([*gang("steady"), *gang("ends", 2)])
        assert name_of(installed.leader()) != name_of(old)
        replaced_at = installed.kube.get("Lease", "shunter")["spec"]["acquireTime"]
    installed.kube.wait("Pod", old, lambda pod: restarts(pod) > restarts(old) and condition(pod, "Ready"))
    assert "lost the lease" in installed.kube.kubectl("logs", "--previous", name_of(old)).stdout

    def has_nothing_left_to_send():
        """The kernel goes on sending what a dead process wrote, in the state FIN_WAIT1."""
        table = installed.kube.kubectl("exec", name_of(old), "--", "cat", "/proc/net/tcp").stdout
        return "04" not in [line.split()[3] for line in table.splitlines()]

    wait_until(has_nothing_left_to_send, "its old connections to end", seconds=150)
    assert uids_of(kube, "steady") == steady
    wait_for_books(kube, running=2, waiting=1)
    finish(kube, scene, steady=1, ends=2, next=1)
    assert scene.ever_started() == sorted([*gang("steady"), *gang("ends"), *gang("ends", 2), *gang("next")])
    # As a standby it holds back its kube-scheduler by a Lease, and a late renewal names a version that is gone.
    assert [each for each in rig.writes_of(old, replaced_at) if "/leases/" not in each] == []
    assert any("/pytorchjobs/next" in each for each in rig.writes_of(installed.leader(), replaced_at))


def test_with_the_webhooks_down_only_what_is_ours_is_refused_and_jobs_run_to_their_end(kube, scene, installed):
    give_quota(kube, gangs=1)
    for name, state in (("runs", "Running"), ("next", "Queued")):
        scene.start(name)
        status_when(kube, name, state)
    labelled = [queued_samples.job("j", "10m"), queued_samples.pod("p", "10m", gates=())]
    ours = [pytorch_job("j", gpus=0), kueue("LocalQueue", "q", spec={"clusterQueue": "q"}), *labelled]
    with installed.stopped():
        for manifest in ours:
            with pytest.raises(KubeError, match=r'failed calling webhook "\w+\.shunter\.shunter-system\.svc"'):
                kube.create(manifest)
        said = kube.shunter("run", "--backend=kubernetes", "--", "true", code=None)
        assert said.returncode and "shunter doctor" in said.stderr
        assert "broken" in kube.shunter("doctor", "--backend=kubernetes", code=1).stdout

        try_a_pod(kube)
        kube.within("kube-system").create(labelled, dry_run=True)
        unqueued = queued_samples.job("unqueued", "10m", queue=None, suspend=False)
        unqueued["spec"]["template"]["spec"]["containers"][0]["command"] = ["true"]
        kube.wait("Job", kube.create(unqueued), "Complete")

        assert scene.alive() == gang("runs")
        scene.end(*gang("runs"))
        for pod in pods_of(kube, "runs").values():
            kube.wait("Pod", pod, lambda pod: pod["status"]["phase"] == "Succeeded")
    wait_until(lambda: not refusal_of(lambda: kube.create(ours, dry_run=True)), "ours to be taken again")
    status_when(kube, "runs", "Complete", attempt=1)
    finish(kube, scene, next=1)
    assert scene.ever_started() == sorted([*gang("runs"), *gang("next")])

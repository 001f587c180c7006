"""Prerequisites, hooks, kept logs, stall limits and snapshots, across restarts and refusals. No pod really runs."""

import json
import os

import pytest

from shunter.injob.marks import MARK
from shunter.kube.record import read_record
from tests.cluster.harness import name_of, stays, wait_until
from tests.cluster.nodes.people import Person, with_role
from tests.cluster.plane.installing import Installed, complaints, refused
from tests.cluster.queueing import kueue, make_queue, told
from tests.conformance.options import python, write

RUN = python("pass")


@pytest.fixture(scope="module", autouse=True)
def installed(plane, crds, cluster, module_kubelet, module_operator):
    module_kubelet.serve_logs()
    module_kubelet.add_node("node", cpu=64, gpus=4)
    module_kubelet.automate()
    cluster.create(kueue("ResourceFlavor", "any"))
    installed = Installed(plane, module_operator, "--snapshot-cap=3Mi")
    installed.operator = installed.start()
    installed.wait_until_called()
    cluster.wait("ClusterTrainingRuntime", "python")
    yield installed
    assert not complaints(installed.operator)


@pytest.fixture
def kubelet(module_kubelet):
    return module_kubelet


@pytest.fixture
def person(kube, tmp_path):
    return Person(kube, tmp_path / "project")


def running_pod(kube, job, attempt=1, number=0):
    def is_it(pod):
        return pod["status"]["phase"] == "Running" and pod["metadata"]["annotations"]["shunter/attempt"] == str(attempt)

    return kube.wait("Pod", f"{job}-node-0-{number}", is_it, seconds=45)


def restart(installed):
    installed.operator.start()
    installed.wait_until_called()


def test_what_became_of_prerequisites_while_no_operator_ran_is_found_out(kube, kubelet, person, installed):
    for name in ("ends", "goes"):
        person.start("--name", name, *RUN)
        person.start("--name", f"after-{name}", "--after", name, *RUN)
    tune = "tune", "--detach", "--param=x=choice(1)", "--minimize=loss", "--trials=1"
    person(*tune, "--name", "study", "--after", "ends", *python("{x}"))
    person.start("--name", "after-study", "--after", "study", *RUN)
    pod = running_pod(kube, "ends")
    kube.wait("TrainJob", "after-study", read_record)
    assert "once ends is Complete" in person("why", "study").stdout and not kube.list("Trial")
    installed.operator.stop()
    kubelet.exit(pod)
    kube.delete("TrainJob", "goes")
    restart(installed)
    running_pod(kube, "after-ends")
    assert person.finish("after-goes")["message"] == "it was to run after goes, which was deleted"
    assert person.status("after-study")["state"] == "Queued"
    kubelet.write(trial := running_pod(kube, "study-0"), "loss=1\n")
    kubelet.exit(trial)
    running_pod(kube, "after-study")


def test_a_job_cannot_wait_for_one_of_another_namespace(kube, tmp_path):
    other = Person(kube.new_namespace(), tmp_path)
    uid = other.reach(other.start("--name", "theirs", *RUN), "Running")["uid"]
    after = json.dumps([{"framework": "trainer.kubeflow.org/TrainJob", "name": "theirs", "uid": uid}])
    metadata, spec = {"name": "j", "annotations": {"shunter/after": after}}, {"runtimeRef": {"name": "python"}}
    kube.create({"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": metadata, "spec": spec})
    wait_until(lambda: told(kube, "j", "must name jobs of its own namespace"))
    with refused("metadata.annotations[shunter/after]: is not as `shunter run` writes it"):
        kube.patch("TrainJob", "j", {"metadata": {"annotations": {"shunter/after": "theirs"}}})


def test_a_hook_has_the_jobs_account_waits_for_a_quota_and_is_called_once(kube, kubelet, person, installed):
    person.start("--name", "j", "--gpus", "1", "--webhook", "http://127.0.0.1:1/s3cret", "--on-end", "echo hush", *RUN)
    pod = running_pod(kube, "j")
    assert not {"s3cret", "hush"} & set(json.dumps(kube.get("TrainJob", "j")).replace("/", " ").split())
    kube.kubectl("create", "quota", "none", "--hard=count/pods=1")
    kube.wait("ResourceQuota", "none", lambda now: now.get("status", {}).get("used"))
    kubelet.exit(pod)
    wait_until(lambda: told(kube, "j", "cannot make the pod of its command"))
    assert [each["state"] for each in person.json("hooks", "j")] == ["Waiting"] * 2
    kube.delete("ResourceQuota", "none")
    kube.wait("TrainJob", "j", lambda now: read_record(now).memo.get("hooksCalled"), seconds=45)
    hooks = kube.list("Pod", "shunter/side-pod")
    assert {each["spec"]["serviceAccountName"] for each in hooks} == {pod["spec"]["serviceAccountName"]}
    assert ["nvidia.com/gpu" in each["spec"]["containers"][0]["resources"]["limits"] for each in hooks] == [False] * 2
    installed.operator.stop()
    for each in hooks:
        kube.delete("Pod", each, grace=0)
    restart(installed)
    stays(lambda: not kube.list("Pod", "shunter/side-pod"), "no hook called again")
    assert "outcome is not known" in person.json("hooks", "j")[0]["message"]


def test_of_a_long_log_the_end_and_every_metric_are_kept_for_those_who_may_read_secrets(kube, kubelet, person):
    person.start("--name", "j", "--retries", "1", *RUN)
    lines = [f"step {step} loss={abs(step - 1234)} {'.' * 60}\n" for step in range(4000)]
    kubelet.write(pod := running_pod(kube, "j"), "".join(lines))
    kubelet.exit(pod, 1)
    running_pod(kube, "j", attempt=2)
    said = person("logs", "j", "--attempt", "1")
    assert "".join(lines).endswith(said.stdout) and len(said.stdout) > 40_000 and "only the end" in said.stderr
    assert person.logs("j", "--attempt", "1", "--tail", "2") == "".join(lines[-2:])
    values = {each["step"]: each["value"] for each in person.json("metrics", "j") if each["name"] == "loss"}
    assert {0: 1234, 1234: 0, 3999: 2765}.items() <= values.items() and 500 < len(values) <= 2010
    kubelet.write(pod := running_pod(kube, "j", attempt=2), "loss=1\n" * 25_000)
    kubelet.exit(pod, 1)
    wait_until(lambda: len(kube.list("Secret")) == 2, "the second log to be kept")
    kube.delete("Pod", pod)
    assert "attempt 2 came too fast" in person("metrics", "j").stderr
    viewer = Person(with_role(kube, "view"), person.folder)
    said = viewer("logs", "j", "--attempt", "1")
    assert said.stdout == "" and "right to list Secrets" in said.stderr
    person("delete", "j")
    wait_until(lambda: not kube.list("Secret"), "the kept logs to go")


def test_a_job_is_stopped_only_once_the_cards_of_all_its_pods_are_idle(kube, kubelet, person):
    def cards_are_idle(pod, seconds):
        kubelet.write(pod, MARK.decode() + f'{{"idle_cards":[{seconds}]}}\n')

    person.start("--name", "j", "--nodes", "2", "--gpus", "1", "--warn-idle", "1s", "--stop-idle", "1s", *RUN)
    first, second = (running_pod(kube, "j", number=number) for number in (0, 1))
    cards_are_idle(first, 1)
    (warning,) = wait_until(lambda: person.status("j")["warnings"], "a warning")
    assert warning["message"] == "it has left GPU 0 of node-0 idle for over 1s"
    cards_are_idle(first, 0)
    wait_until(lambda: not person.status("j")["warnings"], "the warning to be lifted")
    for pod in (first, second):
        cards_are_idle(pod, 1)
    failure = kube.wait("TrainJob", "j", lambda now: read_record(now).status().failure, seconds=45)
    assert read_record(failure).status().failure.message == "it was stopped after 1s with its GPUs idle"


def test_snapshots_in_secrets_are_held_to_the_clusters_cap_and_a_refusal_leaves_nothing(kube, person):
    other = Person(kube.new_namespace(), person.folder)
    (person.folder / "weights").write_bytes(os.urandom(2 << 20))
    for name in "ab":
        person.start("--name", name, "--snapshot", *RUN)
    (line,) = other("run", "--snapshot", *RUN, code=2).stderr.splitlines()
    assert "of the 3Mi allowed for snapshots; delete finished jobs, or add --checkpoint-claim" in line
    (person.folder / "weights").write_bytes(os.urandom(33 << 20))
    (line,) = other("run", "--snapshot", *RUN, code=2).stderr.splitlines()
    assert "Secrets may hold 32Mi of it; list data in .gitignore" in line
    (line,) = other("run", "--checkpoint-claim", "absent", *RUN, code=2).stderr.splitlines()
    assert "there is no PersistentVolumeClaim 'absent'" in line
    assert other.kube.list("TrainJob") == other.kube.list("Secret") == []

    write(person.folder, {"weights": ""})
    rule = {"apiGroups": ["trainer.kubeflow.org"], "resources": ["trainjobs"], "verbs": ["create", "delete"]}
    limited = Person(other.kube.as_account("limited", [rule]), person.folder)
    assert "cannot keep the snapshot in Secrets" in limited("run", "--snapshot", *RUN, code=None).stderr
    assert other.kube.list("TrainJob") == []


def test_a_job_is_not_queued_until_its_snapshot_has_been_sent(kube, person):
    person.start("--name", "j", "--annotation", "shunter/sending=true", *RUN)
    person.reach(person.start(*RUN), "Running")
    assert "snapshot is still being sent" in person("why", "j").stdout
    kube.patch("TrainJob", "j", {"metadata": {"annotations": {"shunter/sending": None}}})
    running_pod(kube, "j")


def test_the_default_queue_lets_past_only_a_file_moving_pod_that_asks_for_nothing(kube):
    def is_gated(cpu):
        container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}}
        metadata = {"generateName": "p-", "labels": {"shunter/side-pod": "files"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
        return bool(kube.create(pod, dry_run=True)["spec"].get("schedulingGates"))

    make_queue(kube, {"any": 0})
    kube.create(kueue("LocalQueue", "default", spec={"clusterQueue": kube.namespace}))
    wait_until(lambda: is_gated("1"), "the default queue to take pods")
    assert not is_gated("0")


def test_a_claim_that_every_node_can_mount_leaves_the_pods_pinned(kube, person):
    for name, mode in (("shared", "ReadWriteMany"), ("single", "ReadWriteOnce")):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        metadata = {"name": name, "labels": {"shunter/checkpoints": "true"}}
        kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
        person.start("--name", name, "--checkpoint-claim", name, "--volume", f"claim:{name}:/all", *RUN)
        pod = kube.wait("Pod", f"{name}-node-0-0")
        assert ("affinity" in pod["spec"]) == (name == "shared")
        assert sum("persistentVolumeClaim" in each for each in pod["spec"]["volumes"]) == 1
    assert "all have the label shunter/checkpoints" in person("run", *RUN, code=2).stderr
    assert sorted(map(name_of, kube.list("TrainJob"))) == ["shared", "single"]

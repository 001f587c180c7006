"""The command line and the Python client against an API server and an operator, with no pod that really runs."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.client.backend import open_jobs
from shunter.client.kubernetes.apply import Applier
from shunter.client.kubernetes.session import Session
from shunter.kube.api.client import BlockingApi
from shunter.manifests.kubeflow.trainjob import built_in_runtimes
from shunter.model.errors import NotFoundError
from shunter.trainer import CustomTrainer, CustomTrainerContainer, KubernetesBackendConfig, TrainerClient, options
from tests.cluster.harness import name_of, wait_until
from tests.cluster.plane.training import QUEUE, gpu_queue, pytorch_job, status_when
from tests.harness import SHUNTER

TRAINER = "trainer.kubeflow.org"
READ = ["get", "list", "watch"]
CONTAINER = {"name": "main", "image": "none"}


@pytest.fixture(scope="module", autouse=True)
def running(crds, cluster, module_kubelet, module_operator):
    module_kubelet.add_node("a", gpus=2)
    module_kubelet.automate()
    cluster.apply(built_in_runtimes())
    return module_operator()


@pytest.fixture(autouse=True)
def on_kubernetes(kube, monkeypatch, tmp_path):
    monkeypatch.setenv("SHUNTER_HOME", str(tmp_path))
    monkeypatch.setenv("SHUNTER_BACKEND", "kubernetes")
    yield
    empty(kube)


@pytest.fixture
def requests(monkeypatch):
    """Every request that this process's clients make."""
    made, send = [], BlockingApi._open
    monkeypatch.setattr(BlockingApi, "_open", lambda api, call, *rest: (made.append(call), send(api, call, *rest))[1])
    return made


def empty(kube):
    for kind in ("TrainJob", "PyTorchJob", "Job", "Pod"):
        for each in kube.list(kind):
            kube.delete(kind, each)
    wait_until(lambda: not kube.list("Pod"), "the pods to go")


def client_of(user):
    return TrainerClient(KubernetesBackendConfig(config_file=str(user.kubeconfig)))


def jobs_of(user):
    return open_jobs("kubernetes", None, print, kubeconfig=str(user.kubeconfig))


def submit(client, name, *chosen, gpus=0, runtime="python"):
    trainer = CustomTrainerContainer("none", resources_per_node={"gpu": gpus})
    return client.train(runtime, trainer=trainer, options=[options.Name(name), *chosen])


def ask(user, *arguments):
    return json.loads(user.shunter(*arguments, "-o", "json").stdout)


def rule(group, resource, *verbs):
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}


def test_a_whole_life_from_python(kube):
    client = client_of(kube)
    name = submit(client, "j", options.Suspend(), options.Priority(7))
    job = client.wait_for_job_status(name, {"Suspended"})
    assert (job.status, job.priority, job.runtime.trainer.framework) == ("Created", 7, "python")
    with pytest.raises(ValueError, match="a job named 'j' already exists") as raised:
        submit(client, "j")
    assert isinstance(raised.value, RuntimeError)
    with pytest.raises(TimeoutError, match="still Suspended"):
        client.wait_for_job_status(name, timeout=0.1)
    assert client.resume_job(name).state != "Suspended"
    (step,) = client.wait_for_job_status(name, {"Running"}).steps
    assert (step.name, step.status, step.pod_name) == ("node-0", "Running", name_of(kube.pods(1)[0]))
    assert client.suspend_job(name).state == "Suspended"
    job = client.cancel_job(name)
    assert (job.status, job.state, job.exit_code) == ("Failed", "Cancelled", 130)
    with pytest.raises(RuntimeError, match="is Cancelled, so it cannot be resumed"):
        client.resume_job(name)
    reasons = [event.reason for event in client.get_job_events(name) if event.involved_object_kind == "TrainJob"]
    assert reasons[:3] == ["Submitted", "Suspended", "Resumed"] and reasons[-1] == "Cancelled"
    client.delete_job(name)
    for call in (client.get_job, client.get_job_logs, client.get_job_events, client.delete_job):
        with pytest.raises(RuntimeError, match="there is no job 'j' in namespace"):
            call(name)


def test_a_verb_with_a_uid_spares_a_job_that_has_taken_the_name(kube):
    client, jobs = client_of(kube), jobs_of(kube)
    old = jobs.get(submit(client, "j", options.Suspend())).uid
    client.delete_job("j")
    client.wait_for_job_status(submit(client, "j"), {"Running"})
    for verb in (
        jobs.cancel,
        jobs.suspend,
        jobs.resume,
        lambda name, uid: list(jobs.delete([name], True, uids={name: uid})),
    ):
        with pytest.raises(NotFoundError, match="another has taken its name"):
            verb("j", uid=old)
    job = jobs.get("j")
    assert job.state == "Running"
    assert jobs.wait_until_settled(jobs.suspend("j", uid=job.uid)).state == "Suspended"
    assert [each.uid for each in jobs.delete(["j"], True, uids={"j": job.uid})] == [job.uid]


def test_runtimes_come_from_the_cluster_and_a_namespaces_own_goes_first(kube):
    own = next(each for each in built_in_runtimes() if name_of(each) == "python") | {"kind": "TrainingRuntime"}
    own["spec"]["mlPolicy"]["numNodes"] = 2
    kube.create(own)
    client = client_of(kube)
    listed = {runtime.name: runtime.kind.value for runtime in client.list_runtimes()}
    assert (listed["python"], listed["torch-distributed"]) == ("TrainingRuntime", "ClusterTrainingRuntime")
    assert client.wait_for_job_status(submit(client, "j"), {"Running"}).num_nodes == 2
    with pytest.raises(ValueError, match=r"unknown runtime 'pyton' \(did you mean 'python'\?\)"):
        client.get_runtime("pyton")
    with pytest.raises(ValueError, match=r"metadata\.labels.*a b"):
        submit(client, "k", options.Queue("a b"))


def test_listing_costs_the_same_for_any_number_of_jobs(kube, requests):
    client, jobs, costs = client_of(kube), jobs_of(kube), []
    for count in (1, 20):
        for index in range(len(kube.list("TrainJob")), count):
            submit(client, f"j{index}", options.Suspend(), runtime="jax-distributed" if index % 2 else "python")
        for list_them in (client.list_jobs, lambda: jobs.search().jobs):
            requests.clear()
            assert len(list_them()) == count
            costs.append(len(requests))
    assert costs == [3, 15, 3, 15]
    assert {job.runtime.name for job in client.list_jobs("jax-distributed")} == {"jax-distributed"}


def test_a_wait_is_a_watch_and_outlasts_a_restart_and_a_410(plane, kube, kubelet, requests):
    client = client_of(kube)
    client.wait_for_job_status(submit(client, "j"), {"Running"})
    requests.clear()
    with pytest.raises(TimeoutError):
        client.wait_for_job_status("j", timeout=3)
    assert len(requests) <= 6 and sum("watch=true" in call.target for call in requests) == 1

    requests.clear()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.wait_for_job_status, "j", timeout=120)
        wait_until(lambda: any("watch=true" in call.target for call in requests), "the watch")
        plane.force_410()
        kubelet.exit(kube.pods(1)[0])
        assert waiting.result().state == "Complete"


def test_a_log_that_is_no_longer_followed_leaves_no_thread(kube):
    submit(client_of(kube), "j", options.Suspend())
    pages = jobs_of(kube).logs("j", None, follow=True)
    next(pages), next(pages)
    assert [thread for thread in threading.enumerate() if thread.name == "shunter logs"]
    pages.close()
    wait_until(lambda: all(thread.name != "shunter logs" for thread in threading.enumerate()), "the threads to end")


def test_every_kind_is_listed_and_a_shared_name_needs_its_kind(kube):
    gated = {"schedulingGates": [{"name": "shunter/admission"}], "containers": [CONTAINER], "restartPolicy": "Never"}
    group = {
        "labels": {QUEUE: "default", "kueue.x-k8s.io/pod-group-name": "pair"},
        "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
    }
    batch = {"suspend": True, "template": {"spec": {"containers": [CONTAINER], "restartPolicy": "Never"}}}
    for name, labels in (("j", {QUEUE: "default"}), ("not-ours", {})):
        kube.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels}, "spec": batch}
        )
    kube.create(
        [{"apiVersion": "v1", "kind": "Pod", "metadata": group | {"name": name}, "spec": gated} for name in "xy"]
    )
    kube.create(pytorch_job("j", 1, suspend=True))
    jobs = jobs_of(kube)
    states = {
        ("batch/Job", "j", "Running"),
        ("core/Pod", "pair", "Running"),
        ("kubeflow.org/PyTorchJob", "j", "Suspended"),
    }
    wait_until(lambda: {(job.framework, job.name, job.state) for job in jobs.search().jobs} == states, "all three")

    assert "write pytorchjob/j or job/j" in kube.shunter("cancel", "j", code=2).stderr
    kube.shunter("resume", "PyTorchJob/j")
    status_when(kube, "j", "Running")
    assert [each.pod for each in jobs.get("pytorchjob/j").replicas] == ["j-master-0", "j-worker-0"]
    assert jobs.get("job/j").replicas[0].pod.startswith("j-")
    assert "replica main-0" in [span.name for span in jobs.trace("jobs.batch/j").spans]
    assert kube.shunter("suspend", "job/j").stdout == "j is Suspended\n"
    assert kube.shunter("delete", "pair", "job/j").stdout.count("deleted") == 2
    wait_until(lambda: [job.framework for job in jobs.search().jobs] == ["kubeflow.org/PyTorchJob"], "the rest to go")


def test_a_job_with_no_record_is_queued_and_why_says_what_became_of_it(kube, running):
    broken = pytorch_job("broken")
    broken["spec"]["pytorchReplicaSpecs"]["Master"]["replicas"] = 2
    kube.create(broken)
    wait_until(lambda: "Master.replicas" in str(jobs_of(kube).explain("broken")), "the operator's warning")
    with running.paused():
        submit(client_of(kube), "unseen")
        why = ask(kube, "why", "unseen")
        assert "it has no spans: no operator has seen it" in kube.shunter("trace", "unseen").stderr
    assert (why["state"], why["reasons"][0]["code"]) == ("Queued", "Unseen")
    assert "shunter doctor" in why["reasons"][0]["message"]
    jobs_of(kube).cancel("broken")
    assert kube.shunter("logs", "broken", "--follow").stdout == ""


def test_one_who_may_only_create_train_jobs_can_ship_a_function(kube):
    user = kube.as_account("creator", [rule(TRAINER, "trainjobs", "create")])
    name = client_of(user).train(trainer=CustomTrainer(func=lambda: print("hello"), num_nodes=2))
    client_of(kube).wait_for_job_status(name, {"Running"})
    with pytest.raises(RuntimeError, match=r'forbidden to get trainjobs .*verbs: \["get"\]'):
        client_of(user).get_job(name)


def test_a_user_of_one_namespace_learns_nothing_of_anothers_jobs(kube):
    other = kube.new_namespace()
    flavor, queue, entrance = gpu_queue("cards", 2)
    kube.create([flavor, queue, entrance])
    other.create(entrance)
    rules = [rule(TRAINER, "trainjobs", "create", *READ), rule("kueue.x-k8s.io", "localqueues", *READ)]
    rules += [rule("", "pods", *READ), rule("", "pods/log", "get")]
    reader, asker = (
        kube.as_account("reader", rules),
        kube.as_account("asker", [*rules, rule(TRAINER, "trainjobs", "patch")]),
    )
    try:
        owner = client_of(other)
        owner.wait_for_job_status(submit(owner, "secret-project", options.Queue("cards"), gpus=2), {"Running"})
        reader.shunter("run", "--detach", "--name", "mine", "--queue", "cards", "--gpus", "1", "--", "true")
        fresh, stored = ask(asker, "why", "mine"), ask(reader, "why", "mine")
        assert "quota" in fresh["summary"] and stored["reasons"][:-1] == fresh["reasons"]
        assert "ago; a fresh answer takes the rights to patch" in stored["reasons"][-1]["message"]

        wait_until(lambda: [(each.waiting, each.running) for each in jobs_of(kube).queues()] == [(1, 1)], "the status")
        queues = reader.shunter("queues")
        assert "you may not list ClusterQueues" in queues.stderr and other.namespace not in queues.stdout
        seen = [fresh, queues.stdout, *(reader.shunter(*words).stdout for words in (["jobs"], ["trace", "mine"]))]
        assert "secret-project" not in str([*seen, ask(reader, "status", "mine", "--events")])
        for words in (["why", "secret-project"], ["logs", "secret-project"], ["jobs"]):
            refused = reader.shunter("-n", other.namespace, *words, code=1)
            assert "is forbidden to" in refused.stderr and not refused.stdout
        assert "across the cluster" in reader.shunter("jobs", "-A", code=1).stderr

        ((quota,),) = (each["quotas"] for each in ask(kube, "queues"))
        assert (quota["nominal"], quota["used"], quota["available"]) == (2, 2, 0)
        (node,) = ask(kube, "nodes")
        assert (node["allocated"]["gpus"], node["jobs"]) == (2, [f"{other.namespace}/secret-project"])
    finally:
        empty(other)


def test_a_node_that_is_not_ready_is_not_called_cordoned(kube, module_kubelet):
    def state_of_node():
        return next(line.split()[1] for line in kube.shunter("nodes").stdout.splitlines() if line.startswith("b "))

    module_kubelet.add_node("b")
    try:
        module_kubelet.cordon("b")
        assert state_of_node() == "Cordoned"
        module_kubelet.cordon("b", False)
        kube.patch(
            "Node", "b", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, subresource="status"
        )
        assert state_of_node() == "NotReady"
    finally:
        kube.delete("Node", "b")


def test_one_who_may_see_no_queue_gets_an_empty_table(kube):
    user = kube.as_account("newcomer", [rule("kueue.x-k8s.io", "localqueues", *READ)])
    shown = user.shunter("queues")
    assert shown.stdout.split()[0] == "QUEUE" and "you may not list ClusterQueues" in shown.stderr


def test_objects_are_applied_all_or_none(kube):
    applier, place = Applier(Session(None, str(kube.kubeconfig), None, print)), f"{kube.namespace}-new"
    flavor, queue, entrance = gpu_queue("applied", 1)
    entrance["metadata"] = {"name": "in", "namespace": place}
    objects = [entrance, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": place}}, flavor, queue]
    unknown = flavor | {"metadata": {"name": "bad", "labels": {"a": "b c"}}}
    with pytest.raises(ValueError, match=r"resourceflavor/bad: .*metadata\.labels"):
        applier.apply([*objects, unknown])
    assert not kube.get("ResourceFlavor", "applied") and not kube.get("Namespace", place)
    runtime = built_in_runtimes()[0] | {"metadata": {"name": "applied"}}
    job = {"apiVersion": runtime["apiVersion"], "kind": "TrainJob", "spec": {"runtimeRef": {"name": "applied"}}}
    with pytest.raises(ValueError, match="/bad: "):
        applier.apply([job | {"metadata": unknown["metadata"]}, runtime])
    assert not kube.get("ClusterTrainingRuntime", "applied")

    def outcomes(report):
        return [change.outcome for change in report.changes]

    assert outcomes(applier.apply(objects)) == ["created"] * 4
    queue["spec"]["queueingStrategy"] = "StrictFIFO"
    report = applier.apply(objects)
    assert (report.changes[0].key, outcomes(report)) == (f"localqueue/{place}/in", ["unchanged"] * 3 + ["configured"])
    with pytest.raises(ValueError, match="there is no resourceflavor/bad"):
        applier.delete([unknown], checkpoints=False)
    assert kube.shunter("apply", "-f", "-", input=json.dumps(flavor)).stdout == "resourceflavor/applied unchanged\n"
    report = applier.delete([unknown, *objects], checkpoints=False)
    assert (outcomes(report), report.warnings) == (["deleted"] * 4, ("there is no resourceflavor/bad",))
    assert not kube.get("ClusterQueue", "applied")


def test_a_queue_that_was_written_as_v1beta1_shows_its_cohort_and_quota(kube):
    kube.create([each | {"apiVersion": "kueue.x-k8s.io/v1beta1"} for each in gpu_queue("old", 3, cohort="lab")])
    (queue,) = (each for each in jobs_of(kube).queues() if each.name == "old")
    assert (queue.cohort, [quota.nominal for quota in queue.quotas]) == ("lab", [3])


def test_an_empty_log_says_what_the_job_waits_for(kube):
    submit(client_of(kube), "lost", options.Queue("absent"))
    wait_until(lambda: "there is no LocalQueue absent" in kube.shunter("logs", "lost").stderr, "the reason")


def test_run_tells_why_it_waits_and_ctrl_c_cancels(kube):
    command = [SHUNTER, "run", "--name", "big", "--nodes", "2", "--gpus", "8", "--", "true"]
    with subprocess.Popen(command, env=kube.env, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        first = run.stderr.readline()
        run.send_signal(2)
        assert (run.wait(), run.stderr.readlines()[-1]) == (130, "shunter: job big is Cancelled\n")
    assert first.startswith("shunter: job big is queued:") and "would not fit" in first


def test_volumes_secrets_and_nodes_are_chosen_without_a_manifest(kube, kubelet):
    kubelet.add_node("spot", labels={"pool": "spot"}, taints=[{"key": "spot", "effect": "NoSchedule"}])
    kube.kubectl("create", "secret", "generic", "hub", "--from-literal=token=t")
    flags = "--volume /mnt/a:/data:ro --node-selector pool=spot --toleration spot --env-secret HF_TOKEN=hub:token"
    kube.shunter("run", "--detach", "--name", "typed", *flags.split(), "--", "true")
    chosen = options.Volumes(["/mnt/a:/data:ro"]), options.NodeSelector({"pool": "spot"}), options.Tolerations(["spot"])
    submit(client_of(kube), "called", *chosen, options.SecretEnv({"HF_TOKEN": "hub:token"}))
    for each in kube.pods(2):
        spec = kube.wait("Pod", each, lambda now: now["spec"].get("nodeName") == "spot")["spec"]
        volumes, (main,) = {volume["name"]: volume for volume in spec["volumes"]}, spec["containers"]
        mounts = {mount["mountPath"]: mount | volumes[mount["name"]] for mount in main["volumeMounts"]}
        assert (mounts["/data"]["hostPath"]["path"], mounts["/data"]["readOnly"]) == ("/mnt/a", True)
        assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
        assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in main["env"]


@pytest.mark.parametrize("command", ["run", "tune --param a=choice(1,2) --minimize loss --trials 1"])
def test_what_would_keep_the_pods_from_starting_is_refused_in_one_line(kube, command):
    kube.kubectl("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=baseline")
    kube.kubectl("create", "secret", "generic", "hub", "--from-literal=token=t")
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim})
    for flags, words in {
        "--volume claim:dta:/data": "did you mean 'data'",
        "--volume claim:../a:/data": "--volume: '../a' is not a valid name",
        "--volume ./data:/data": "write claim:NAME:/data",
        "--volume /mnt:/data": "forbids the host path /mnt",
        "--volume claim:data:/a --volume claim:data:/a/": "two volumes",
        "--env-secret A=absent": "there is no Secret 'absent'",
        "--env-secret A=hub": "has no key 'A'; write hub:KEY, with one of token",
        "--env-secret A=hub:token --env A=1": "both a value and a Secret",
        "--toleration =a": "is not KEY[=VALUE][:EFFECT]",
        "--node-selector a!=b": "--node-selector",
    }.items():
        said = kube.shunter(*command.split(), "--detach", *flags.split(), "--", "echo", "{a}", code=2).stderr
        assert words in said and len(said.splitlines()) == 1, said
    assert kube.list("TrainJob") == kube.list("Experiment") == []

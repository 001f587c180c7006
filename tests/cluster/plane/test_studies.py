"""Experiments, with the real Job controller, garbage collector and kube-scheduler. Logs come through the API server."""

import json

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import condition, name_of, stays, wait_until
from tests.cluster.plane.studies import (
    MAIN,
    batch_job,
    experiment,
    marked,
    order,
    pod_of,
    pytorch_job,
    train,
    trial_when,
    values_of,
    when,
)
from tests.cluster.plane.training import shut_down
from tests.cluster.queueing import kueue, make_queue, reaches, told

QUEUED = {"kueue.x-k8s.io/queue-name": "main"}
PROXY = {"name": "proxy", "image": "none"}


@pytest.fixture(scope="module")
def kubelet(module_kubelet):
    return module_kubelet


@pytest.fixture(scope="module", autouse=True)
def running(crds, cluster, module_kubelet, module_operator):
    module_kubelet.serve_logs()
    module_kubelet.add_node("node", cpu=64)
    module_kubelet.automate()
    cluster.create(kueue("ResourceFlavor", "any"))
    return module_operator("--trial-resources=Pod.v1", env={"OTEL_TRACES_EXPORTER": "console"})


def test_a_study_that_is_deleted_while_it_runs_ends_its_trace(kube, running):
    kube.create(experiment(trials=4, parallel=1) | {"metadata": {"name": "cut-short"}})
    pod_of(kube, "cut-short-0")
    kube.delete("Experiment", "cut-short")
    running.see('"shunter.study.name": "cut-short"')


def test_a_study_runs_to_its_best_trial_and_can_be_extended(kube, kubelet, running):
    ended = running.metric("shunter_trials_ended_total", result="Complete")
    made = kube.create(experiment(trials=4, parallel=2))
    pod_of(kube, "s-1")
    job, trial = kube.get("Job", "s-0"), kube.get("Trial", "s-0")
    assert job["metadata"]["ownerReferences"][0]["uid"] == trial["metadata"]["uid"]
    assert trial["metadata"]["ownerReferences"][0]["uid"] == made["metadata"]["uid"]
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == [
        trial["spec"]["parameterAssignments"][0]["value"]
    ]
    assert not kube.get("Trial", "s-2")

    train(kube, kubelet, "s-0", "val/loss=0.01 loss=0.9\nloss: 0.5")
    train(kube, kubelet, "s-1", f"loss=7\n{marked(loss=0.4)}{marked(rank=1, loss=0.1)}{marked(loss=0.3)}")
    train(kube, kubelet, "s-2", "loss=0.2\n", code=3)
    train(kube, kubelet, "s-3", "lass=0.1\n")
    when(kube, "Succeeded", "ExperimentMaxTrialsReached")
    status = kube.get("Experiment", "s")["status"]
    assert status["currentOptimalTrial"]["bestTrialName"] == "s-1"
    assert [status[key] for key in ("trialsSucceeded", "trialsFailed", "trialMetricsUnavailable")] == [2, 1, 1]
    assert values_of(trial_when(kube, "s-0", "Complete")) == [0.9, 0.5]
    assert values_of(trial_when(kube, "s-1", "Complete")) == [0.4, 0.3]
    failed = trial_when(kube, "s-2", "Failed")
    assert values_of(failed) == [0.2]
    assert "exited with code 3" in failed.message
    assert "did you mean 'lass'" in trial_when(kube, "s-3", "MetricsUnavailable").message
    wait_until(lambda: not kube.list("Job") and told(kube, "s", "it has run its 4 trials"))
    assert running.metric("shunter_trials_ended_total", result="Complete") == ended + 2
    assert running.metric("shunter_studies", state="Complete") == 1
    assert running.metric("shunter_trials", state="Failed") == 1

    kube.patch("Experiment", "s", {"spec": {"maxTrialCount": 5}})
    when(kube, "Running")
    train(kube, kubelet, "s-4", "loss=0.05\n")
    when(kube, "Succeeded")
    assert kube.get("Experiment", "s")["status"]["currentOptimalTrial"]["bestTrialName"] == "s-4"


def test_a_goal_ends_a_study_whose_running_trial_finishes_and_whose_queued_one_does_not_start(kube, kubelet, running):
    make_queue(kube, {"any": 2})
    goal = {"type": "minimize", "objectiveMetricName": "loss", "goal": 0.1}
    made = kube.create(experiment(job=pytorch_job(), trials=9, parallel=2, labels=QUEUED, objective=goal))
    for name in ("s-0", "s-1"):
        trial_when(kube, name, "Running")
    # With less quota, the third trial cannot take the room of the first before the study has read its result.
    make_queue(kube, {"any": 1})
    kube.patch("Experiment", "s", {"spec": {"parallelTrialCount": 3}})
    assert "quota" in trial_when(kube, "s-2", lambda trial: trial.message).message
    trace = read_record(kube.get("PyTorchJob", "s-0")).job.trace
    assert trace.trace_id == made["metadata"]["uid"].replace("-", "")
    train(kube, kubelet, "s-0", "loss=0.1\n")
    when(kube, "Succeeded", "ExperimentGoalReached")
    assert trial_when(kube, "s-2", "Cancelled").message == "its study had ended"
    train(kube, kubelet, "s-1", "loss=0.05\n")
    kube.wait("Experiment", "s", lambda each: each["status"]["currentOptimalTrial"]["bestTrialName"] == "s-1")
    assert len(kube.list("Trial")) == 3
    running.see(f'"span_id": "0x{trace.parent_id}"')
    running.see(f'"parent_id": "0x{trace.parent_id}"')


@pytest.mark.parametrize(
    ("job", "labels"), [(pytorch_job(), {}), (batch_job(), QUEUED), (batch_job(), {})], ids=["ours", "queued", "plain"]
)
def test_a_study_is_suspended_resumed_and_cancelled_with_its_jobs(kube, kubelet, job, labels):
    make_queue(kube, {"any": 1})
    kube.create(experiment(job=job, trials=3, labels=labels, template={"retain": True}))
    kubelet.write(pod_of(kube, "s-0"), "loss=0.9\n")
    order(kube, suspend="true")
    when(kube, "Suspended")
    trial_when(kube, "s-0", "Suspended")
    wait_until(lambda: not kube.list("Pod"), "its pods to go")
    order(kube, suspend=None)
    kubelet.write(pod_of(kube, "s-0"), "loss=1.5\n")
    order(kube, cancel="true")
    when(kube, "Failed", "ExperimentCancelled")
    loss = trial_when(kube, "s-0", "Cancelled").metrics["loss"]
    assert (loss.min, loss.max) == (0.9, 1.5)
    wait_until(lambda: not kube.list("Pod", fields="status.phase=Running"), "its pods to stop")
    assert kube.get(job["kind"], "s-0")
    assert len(kube.list("Trial")) == 1

    order(kube, cancel=None)
    pod_of(kube, "s-1")


@pytest.mark.parametrize(
    ("job", "labels", "retain"),
    [(pytorch_job(), {}, True), (batch_job(), QUEUED, False), (batch_job(), {}, False)],
    ids=["ours", "queued", "plain"],
)
def test_a_forced_cancel_cuts_short_the_grace_period_of_a_plain_one(kube, kubelet, job, labels, retain):
    make_queue(kube, {"any": 1})
    kube.create(experiment(job=job, labels=labels, template={"retain": retain}))
    pod = pod_of(kube, "s-0")
    with kubelet.silent_on(pod):
        order(kube, cancel="true")
        kube.wait("Pod", pod, lambda it: "activeDeadlineSeconds" in it["spec"] or "deletionTimestamp" in it["metadata"])
        kube.shunter("cancel", "--backend=kubernetes", "--force", "--no-wait", "s")
        kube.wait("Pod", pod, lambda it: it["metadata"].get("deletionGracePeriodSeconds") == 1, seconds=25)


def test_a_trial_that_is_an_mpi_job_over_ssh_is_judged_by_its_launcher(kube, kubelet):
    replicas = {"replicas": 1, "template": {"spec": {"containers": [MAIN]}}}
    spec = {"mpiReplicaSpecs": {"Launcher": replicas, "Worker": replicas}}
    kube.create(experiment(job={"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "spec": spec}))
    kubelet.write(pod_of(kube, "s-0-worker"), "loss=9\n")
    assert kube.get("Secret", "s-0-ssh")
    train(kube, kubelet, "s-0-launcher", "loss=0.5\n")
    assert values_of(trial_when(kube, "s-0", "Complete")) == [0.5]
    when(kube, "Succeeded")


def test_early_stopping_frees_the_room_of_a_trial_while_it_runs(kube, kubelet):
    make_queue(kube, {"any": 1})
    settings = [{"name": "min_trials_required", "value": "1"}, {"name": "start_step", "value": "2"}]
    stopping = {"algorithmName": "medianstop", "algorithmSettings": settings}
    kube.create(experiment(trials=3, parallel=2, labels=QUEUED, earlyStopping=stopping))
    pod_of(kube, "s-0")
    assert reaches(kube, "Job", "s-1", "Queued")["spec"]["suspend"]
    train(kube, kubelet, "s-0", "loss=0.3\nloss=0.1\n")
    trial_when(kube, "s-0", "Complete")
    kubelet.write(pod_of(kube, "s-1"), "loss=0.9\nloss=0.8\n")
    assert "at step 2" in trial_when(kube, "s-1", "EarlyStopped").message
    pod_of(kube, "s-2")
    kube.wait_gone("Job", "s-1")


def test_a_proxy_that_never_exits_holds_neither_the_trial_nor_its_quota(kube, kubelet):
    make_queue(kube, {"any": 1})
    kube.create(experiment(job=batch_job(PROXY), trials=2, labels=QUEUED, template={"retain": True}))
    kubelet.write(pod := pod_of(kube, "s-0"), "loss=0.1\n")
    kubelet.exit(pod, container="main")
    assert values_of(trial_when(kube, "s-0", "Complete")) == [0.1]
    kubelet.exit(pod_of(kube, "s-1"), 2, container="main")
    assert "exited with code 2" in trial_when(kube, "s-1", "Failed").message
    wait_until(lambda: not kube.list("Pod"), "its pods to go")


@pytest.mark.parametrize("own_gate", [{}, {"schedulingGates": [{"name": "shunter/admission"}]}])
def test_a_bare_pod_is_a_trial_that_waits_for_its_queue(kube, kubelet, own_gate):
    make_queue(kube, {"any": 1})
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": batch_job()["spec"]["template"]["spec"] | own_gate}
    phases = {"successCondition": "Succeeded", "failureCondition": "Failed"}
    conditions = {key: f'status.[@this].#(phase=="{phase}")#' for key, phase in phases.items()}
    kube.create(experiment(job=pod, trials=2, parallel=2, labels=QUEUED, template=conditions))
    # The two pods are made at the same time, so either may come first.
    first = name_of(wait_until(lambda: kube.list("Pod", fields="status.phase=Running"), "a running pod")[0])
    (second,) = {"s-0", "s-1"} - {first}
    assert reaches(kube, "Pod", second, "Queued")["spec"]["schedulingGates"]
    for name in (first, second):
        train(kube, kubelet, name, "loss=1\n")
        trial_when(kube, name, "Complete")
    wait_until(lambda: not kube.list("Pod"), "its pods to go")


def test_a_deleted_job_ends_its_trial_and_a_deleted_trial_is_replaced(kube, kubelet):
    kube.create(experiment(trials=2))
    trial_when(kube, "s-0", "Running")
    kube.delete("Job", "s-0")
    assert trial_when(kube, "s-0", "Cancelled").message == "its Job was deleted"
    pod_of(kube, "s-1")
    kube.delete("Trial", "s-1")
    kube.wait_gone("Job", "s-1")
    train(kube, kubelet, "s-2", "loss=1\n")
    when(kube, "Succeeded")
    assert [name_of(each) for each in kube.list("Trial")] == ["s-0", "s-2"]
    assert told(kube, "s", "s-1 was deleted")


def test_what_has_a_trials_name_is_never_touched(kube, kubelet):
    theirs = kube.create(batch_job() | {"metadata": {"name": "s-0"}})
    kube.create({"apiVersion": "kubeflow.org/v1beta1", "kind": "Trial", "metadata": {"name": "s-1"}, "spec": {}})
    kube.create(experiment(trials=2))
    assert "its name is taken" in trial_when(kube, "s-0", "Failed").message
    assert "the Trial s-1 exists" in when(kube, "Stalled", "NameTaken")["message"]
    kube.delete("Trial", "s-1")
    train(kube, kubelet, "s-1", "loss=1\n")
    when(kube, "Succeeded")
    assert not condition(kube.get("Experiment", "s"), "Stalled")
    assert kube.get("Job", "s-0")["metadata"]["uid"] == theirs["metadata"]["uid"]


def test_an_experiment_that_is_made_again_starts_afresh(kube, kubelet, running):
    kube.create(experiment(trials=2))
    train(kube, kubelet, "s-0", "loss=0.1\n")
    old = pod_of(kube, "s-1")
    with running.paused():
        kube.delete("Experiment", "s")
        kube.create(experiment())
    kube.wait_gone("Pod", old)
    train(kube, kubelet, "s-0", "loss=0.7\n")
    when(kube, "Succeeded")
    assert kube.get("Experiment", "s")["status"]["currentOptimalTrial"]["observation"]["metrics"][0]["min"] == "0.7"


def test_a_template_that_the_server_refuses_ends_a_study_with_no_limits(kube):
    kube.create(experiment(job=batch_job(dnsPolicy="Guess"), trials=None))
    assert "dnsPolicy" in when(kube, "Failed", "ExperimentBroken")["message"]
    assert len(kube.list("Trial")) == 3


def test_failures_end_a_study_at_their_limit_and_never_resumes_nothing(kube, kubelet):
    kube.create(experiment(trials=5, maxFailedTrialCount=1, resumePolicy="Never"))
    train(kube, kubelet, "s-0", "", code=1)
    assert "exited with code 1" in when(kube, "Failed", "ExperimentFailed")["message"]
    kube.patch("Experiment", "s", {"spec": {"maxFailedTrialCount": 3}})
    kube.wait("Experiment", "s", lambda each: '"limits":[1,5,3]' in each["status"]["shunter"]["state"])
    assert len(kube.list("Trial")) == 1


def test_a_pod_that_its_job_tries_again_goes_on_with_its_curve(kube, kubelet):
    kube.create(experiment(job=batch_job(retries=1)))
    train(kube, kubelet, "s-0", "epoch 1 loss=0.9\nepoch 2 loss=0.8\n", code=1)
    kubelet.write(pod := pod_of(kube, "s-0"), "epoch 2 loss=0.8\nepoch 3 loss=0.7\n")
    trial_when(kube, "s-0", lambda trial: trial.attempt == 2)
    kubelet.exit(pod)
    trial = trial_when(kube, "s-0", "Complete")
    assert (values_of(trial), trial.metrics["loss"].max) == ([0.9, 0.8, 0.7], 0.9)


@pytest.mark.parametrize(("code", "labels"), [(0, None), (143, None), (0, QUEUED)])
def test_a_trial_whose_node_shuts_down_runs_again_and_does_not_count(plane, kube, kubelet, code, labels):
    make_queue(kube, {"any": 1})
    kube.create(experiment(labels=labels, maxFailedTrialCount=0))
    kubelet.write(first := pod_of(kube, "s-0"), "loss=9\n")
    with plane.without("controller-manager"):
        shut_down(kubelet, first, code)
        if labels:  # A queued Job runs again by itself, unless its controller is first to the pod.
            kube.wait("Job", "s-0", lambda now: now["spec"]["suspend"])
    second = pod_of(kube, "s-0")
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    (preference,) = second["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert preference["preference"]["matchFields"][0]["values"] == ["node"]
    train(kube, kubelet, "s-0", "loss=1\n")
    trial = trial_when(kube, "s-0", "Complete")
    assert (trial.attempt, trial.metrics["loss"].latest) == (2, 1)


def test_a_bare_pod_that_is_drained_runs_again_and_one_that_fills_its_disk_has_failed(kube, kubelet):
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": batch_job()["spec"]["template"]["spec"]}
    phases = {"successCondition": "Succeeded", "failureCondition": "Failed"}
    conditions = {key: f'status.[@this].#(phase=="{phase}")#' for key, phase in phases.items()}
    kube.create(experiment(job=pod, template=conditions))
    first = pod_of(kube, "s-0")
    trial_when(kube, "s-0", "Running")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "s-0"}}
    with kubelet.silent_on(first):
        kube.request("POST", kube.path("Pod", "s-0") + "/eviction", eviction)
        trial_when(kube, "s-0", lambda trial: "was evicted" in trial.message)
        kubelet.finish_deletion(first)
    kubelet.write(second := pod_of(kube, "s-0"), "loss=1\n")
    kubelet.exit(second, 0, marks={"reason": "Evicted", "message": "Usage of EmptyDir volume exceeds the limit"})
    assert "exceeds the limit" in trial_when(kube, "s-0", "Failed").message


def test_an_unreadable_experiment_says_why_and_runs_once_it_is_mended(kube, kubelet):
    kube.create(experiment(trials=2, algorithm={"algorithmName": "rnadom"}))
    assert "rnadom" in when(kube, "Stalled", "InvalidExperiment")["message"]
    kube.patch("Experiment", "s", {"spec": {"algorithm": {"algorithmName": "random"}}})
    pod_of(kube, "s-0")
    kube.patch("Experiment", "s", {"spec": {"objective": {"type": "maximize"}}})
    when(kube, "Stalled", "SpecChanged")
    train(kube, kubelet, "s-0", "loss=1\n")
    trial_when(kube, "s-0", "Complete")
    stays(lambda: not kube.get("Trial", "s-1"), "no new trial", 0.5)
    kube.patch("Experiment", "s", {"spec": {"objective": {"type": "minimize"}}})
    pod_of(kube, "s-1")


def test_only_enabled_kinds_and_shared_templates_are_within_reach(kube):
    conditions = {"successCondition": "data", "failureCondition": "status"}
    config = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"x": "${trialParameters.x}"}}
    kube.create(experiment("kind", config, template=conditions))
    assert "--trial-resources ConfigMap.v1" in when(kube, "Stalled", "KindNotEnabled", "kind")["message"]
    order(kube, "kind", cancel="true")
    when(kube, "Failed", "ExperimentCancelled", "kind")
    jobs = {"replicatedJobs": [{"name": "a", "template": {"spec": batch_job()["spec"]}}]}
    jobset = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": jobs}
    kube.create(experiment("absent", jobset, template=conditions))
    when(kube, "Stalled", "KindNotInstalled", "absent")
    kube.create(experiment("file", collector="File"))
    assert "--db-manager-bind" in when(kube, "Stalled", "NoDBManager", "file")["message"]

    other = kube.new_namespace()
    other.create(config | {"metadata": {"name": "t"}, "data": {"job": json.dumps(batch_job())}})
    source = {"configMapNamespace": other.namespace, "configMapName": "t", "templatePath": "job"}
    kube.create(experiment(trials=2, template={"trialSpec": None, "configMap": source}))
    when(kube, "Stalled", "TemplateNotShared")
    assert not kube.list("Trial")
    other.patch("ConfigMap", "t", {"metadata": {"labels": {"katib.kubeflow.org/component": "trial-templates"}}})
    pod_of(kube, "s-0")


def test_pbt_is_given_a_claim_unless_there_is_one(kube):
    settings = {"suggestion_trial_dir": "/state", "n_population": "5", "truncation_threshold": "0.2"}
    pbt = {"algorithmName": "pbt", "algorithmSettings": [{"name": k, "value": v} for k, v in settings.items()]}
    own = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "own-pbt"}, "spec": own})
    kube.create([experiment(name, trials=5, algorithm=pbt) for name in ("s", "own")])
    kube.wait("Trial", "s-0")
    kube.wait("Trial", "own-0")
    claims = {name_of(each): each["spec"]["accessModes"] for each in kube.list("PersistentVolumeClaim")}
    assert claims == {"own-pbt": ["ReadWriteOnce"], "s-pbt": ["ReadWriteMany"]}

"""Workload objects and admission checks, under an operator that has only the rights of its installation."""

import json

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import KubeError, condition, name_of, stays, wait_until
from tests.cluster.plane.installing import Installed, complaints, refused
from tests.cluster.plane.training import QUEUE, pytorch_job
from tests.cluster.queueing import HIGH, furnish, kueue, make_queue, reaches, workload_of
from tests.manifests.queued_samples import KUEUE, job, template
from tests.manual.blocks import block

ACTIVE = {
    "type": "Active",
    "status": "True",
    "reason": "Up",
    "message": "",
    "lastTransitionTime": "2027-01-01T00:00:00Z",
}


@pytest.fixture(scope="module", autouse=True)
def running(plane, crds, cluster, module_kubelet, module_operator):
    installed = Installed(plane, module_operator)
    operator = installed.start()
    installed.wait_until_called()
    furnish(cluster, module_kubelet)
    module_kubelet.automate()
    for name in ("budget", "licence"):
        cluster.create(kueue("AdmissionCheck", name, spec={"controllerName": f"example.com/{name}"}))
        cluster.patch("AdmissionCheck", name, {"status": {"conditions": [ACTIVE]}}, subresource="status")
    yield operator
    assert not complaints(operator)


@pytest.fixture
def controller(kube):
    """An account with the role that the installation has for check controllers."""
    role = kube.get("ClusterRole", "shunter-check-controller")
    return kube.as_account("checker", cluster_rules=role["rules"])


def checked_queue(kube, *checks, cpus=2):
    make_queue(kube, {"steady": cpus}, admissionChecksStrategy={"admissionChecks": [{"name": each} for each in checks]})


def answer(controller, workload, check, state, **fields):
    """By server-side apply of the one entry, as controllers that are built on Kueue's library do."""
    entry = {"name": check, "state": state, "message": "", "lastTransitionTime": "2027-01-01T00:00:00Z"} | fields
    body = {key: workload[key] for key in ("apiVersion", "kind")} | {"status": {"admissionChecks": [entry]}}
    query, headers = {"fieldManager": check, "force": "true"}, {"Content-Type": "application/apply-patch+yaml"}
    controller.request(
        "PATCH", controller.path("Workload", name_of(workload), "status"), body, query=query, headers=headers
    )


def states(workload):
    return {each["name"]: each["state"] for each in workload.get("status", {}).get("admissionChecks", ())}


def reserved(kube, name, number=1):
    """The job's Workload, once it has its quota for the so-manyth time."""
    ending = f"(reservation {number})"
    return workload_of(
        kube, name, lambda now: (condition(now, "QuotaReserved") or {}).get("message", "").endswith(ending)
    )


def why(kube, name):
    return kube.shunter("why", "--backend=kubernetes", name).stdout


def test_a_workload_follows_its_job_from_the_queue_to_its_end(kube, module_kubelet):
    make_queue(kube, {"steady": 2})
    kube.create(job("first", parallelism=2, completions=2))
    first = workload_of(kube, "first", "Admitted")
    assert first["status"]["admission"] == {
        "clusterQueue": kube.namespace,
        "podSetAssignments": [
            {"name": "main", "count": 2, "flavors": {"cpu": "steady"}, "resourceUsage": {"cpu": "2"}}
        ],
    }
    assert first["spec"]["podSets"][0]["template"]["spec"].get("nodeSelector") is None, "it is as the user wrote it"

    kube.create(job("second"))
    workload_of(kube, "second", lambda now: condition(now, "Admitted", "False"))
    table = kube.kubectl("get", "workloads", "-o", "wide").stdout.splitlines()
    assert table[1].split()[1:4] == ["main", kube.namespace, "True"]
    assert "WaitingForQuota" in table[2] and "held by first" in table[2]
    selected = kube.list("Workload", fields=f"status.admission.clusterQueue={kube.namespace}")
    assert list(map(name_of, selected)) == [name_of(first)]

    for pod in kube.pods(2):
        assert pod["metadata"]["labels"][f"{KUEUE}cluster-queue-name"] == kube.namespace
        module_kubelet.exit(kube.wait("Pod", pod, lambda now: now["status"]["phase"] == "Running"))
    assert condition(workload_of(kube, "first", "Finished"), "Finished")["reason"] == "Succeeded"
    workload_of(kube, "second", "Admitted")
    kube.delete("Job", "first")
    kube.wait_gone("Workload", first)


def test_a_preempted_workload_says_by_whom(kube):
    make_queue(kube, {"steady": 1})
    kube.create(job("low"))
    reaches(kube, "Job", "low", "Running")
    kube.create(job("high", labels=HIGH))
    low = workload_of(kube, "low", lambda now: condition(now, "QuotaReserved", "False"))
    assert (condition(low, "Evicted")["reason"], condition(low, "Preempted")["reason"]) == (
        "Preempted",
        "InClusterQueue",
    )
    assert "preempted by high" in condition(low, "Evicted")["message"]
    assert "admission" not in low["status"]
    high = workload_of(kube, "high", "Admitted")["spec"]
    assert (high["priority"], high["priorityClassRef"]["name"]) == (100, "queued-high")


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob"])
def test_spec_active_and_the_commands_suspend_and_resume_the_same_job(kube, kind):
    make_queue(kube, {"steady": 1})
    kube.create(job() if kind == "Job" else pytorch_job("job", 0, gpus=0, labels={QUEUE: "main"}))
    workload = workload_of(kube, "job", "Admitted")
    kube.patch("Workload", workload, {"spec": {"active": False}})
    reaches(kube, kind, "job", "Suspended")
    assert condition(workload_of(kube, "job", "Evicted"), "Evicted")["reason"] == "Deactivated"
    kube.shunter("resume", "--backend=kubernetes", "job")
    workload_of(kube, "job", lambda now: now["spec"]["active"] and condition(now, "Admitted"))

    if kind == "Job":
        kube.shunter("suspend", "--backend=kubernetes", "job")
    else:
        kube.patch(kind, "job", {"spec": {"runPolicy": {"suspend": True}}})
    workload_of(kube, "job", lambda now: not now["spec"]["active"])
    kube.patch("Workload", workload, {"spec": {"active": True}})
    reaches(kube, kind, "job", "Running", attempt=3)


def test_edits_made_while_no_operator_runs_are_taken_and_a_restart_writes_nothing_else(kube, running):
    make_queue(kube, {"steady": 1})
    kube.create([job("runs"), job("waits"), job("raised")])
    before = [workload_of(kube, name, lambda now: now.get("status")) for name in ("runs", "waits", "raised")]
    running.restart()
    stays(lambda: all(kube.get("Workload", each) == each for each in before), "the Workloads as they were")
    running.kill()
    kube.patch("Workload", before[2], {"spec": {"priority": 7}})
    running.start()
    assert read_record(reaches(kube, "Job", "raised", "Running")).job.priority == 7
    running.restart()
    kube.patch("Job", "raised", {"metadata": {"labels": HIGH}})
    workload_of(kube, "raised", lambda now: now["spec"]["priority"] == 100)


def test_the_record_stays_the_truth(kube):
    make_queue(kube, {"steady": 1})
    kube.create([job("runs"), job("waits")])
    runs, waits = workload_of(kube, "runs", "Admitted"), workload_of(kube, "waits", lambda now: now.get("status"))
    kube.patch("Workload", waits, {"status": runs["status"]}, subresource="status")
    workload_of(kube, "waits", lambda now: now["status"] == waits["status"])
    kube.delete("Workload", runs)
    workload_of(
        kube, "runs", lambda now: now["metadata"]["uid"] != runs["metadata"]["uid"] and condition(now, "Admitted")
    )
    reaches(kube, "Job", "runs", "Running", attempt=1)
    assert kube.get("Job", "waits")["spec"]["suspend"]
    with refused("spec.queueName: follows the job"):
        kube.patch("Workload", waits, {"spec": {"queueName": "other"}})
    with refused("apply the job"):
        kube.create(kueue("Workload", "by-hand", spec=waits["spec"]))


def test_a_pod_group_has_one_workload_and_an_orphaned_workload_is_finished(kube):
    make_queue(kube, {"steady": 3})
    group = {
        "labels": {QUEUE: "main", f"{KUEUE}pod-group-name": "pair"},
        "annotations": {f"{KUEUE}pod-group-total-count": "2"},
    }
    kube.create(
        [{"apiVersion": "v1", "kind": "Pod", "metadata": group | {"name": name}, **template()} for name in "ab"]
    )
    pair = kube.wait("Workload", "pair", "Admitted")
    assert ([each["count"] for each in pair["spec"]["podSets"]], len(pair["metadata"]["ownerReferences"])) == ([2], 2)
    kube.create(job())
    workload = workload_of(kube, "job", "Admitted")
    kube.delete("Job", "job", propagation="Orphan")
    assert condition(kube.wait("Workload", workload, "Finished"), "Finished")["reason"] == "OwnerNotFound"


def test_those_who_may_edit_jobs_may_only_read_workloads(kube):
    editor = kube.as_account("editor", kube.get("ClusterRole", "shunter-edit")["rules"])
    make_queue(kube, {"steady": 1})
    kube.create(job())
    workload = workload_of(editor, "job", "Admitted")
    for subresource in ("", "status"):
        with pytest.raises(KubeError, match="forbidden"):
            editor.patch("Workload", workload, {"spec": {"priority": 9}}, subresource=subresource)


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob"])
def test_a_job_starts_once_all_its_checks_are_ready_with_what_they_add(kube, controller, kind):
    checked_queue(kube, "budget", "licence")
    training = pytorch_job("job", 0, labels={QUEUE: "main"})
    training["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["containers"][0]["resources"] = {
        "limits": {"cpu": 1}
    }
    kube.create(job() if kind == "Job" else training)
    workload = reserved(kube, "job")
    assert states(workload) == {"budget": "Pending", "licence": "Pending"}
    counted = kube.wait("ClusterQueue", kube.namespace, lambda now: now.get("status", {}).get("reservingWorkloads"))[
        "status"
    ]
    assert (counted["pendingWorkloads"], counted["admittedWorkloads"]) == (0, 0)
    assert [counted[key][0]["resources"][0]["total"] for key in ("flavorsReservation", "flavorsUsage")] == ["1", "0"]

    update = {
        "name": workload["spec"]["podSets"][0]["name"],
        "labels": {"paid": "yes"},
        "nodeSelector": {"kubernetes.io/os": "linux"},
    }
    answer(controller, workload, "budget", "Ready", podSetUpdates=[update])
    answer(controller, workload, "licence", "Pending", message="two seats are taken")
    wait_until(lambda: "admission check licence is Pending: two seats are taken" in why(kube, "job"))
    assert not kube.list("Pod")
    answer(controller, workload, "licence", "Ready")
    (pod,) = kube.pods(1)
    assert (pod["metadata"]["labels"]["paid"], pod["spec"]["nodeSelector"]["kubernetes.io/os"]) == ("yes", "linux")
    assert states(workload_of(kube, "job", "Admitted")) == {"budget": "Ready", "licence": "Ready"}
    trace = json.dumps(json.loads(kube.shunter("trace", "--backend=kubernetes", "-o", "json", "job").stdout))
    assert "admission checks" in trace


def test_retry_stops_a_running_job_and_rejected_suspends_it(kube, controller, running):
    checked_queue(kube, "budget", "licence")
    written = kube.create(job())
    workload = reserved(kube, "job")
    answer(controller, workload, "budget", "Ready", podSetUpdates=[{"name": "main", "annotations": {"paid": "yes"}}])
    answer(controller, workload, "licence", "Ready")
    reaches(kube, "Job", "job", "Running")
    running.kill()
    answer(controller, workload, "licence", "Retry", requeueAfterSeconds=2)
    running.start()
    again = reserved(kube, "job", 2)
    assert [(each["state"], each.get("retryCount")) for each in again["status"]["admissionChecks"]] == [
        ("Pending", None),
        ("Pending", 1),
    ]
    assert kube.get("Job", "job")["spec"]["template"] == written["spec"]["template"]

    answer(controller, workload, "budget", "Rejected", message="the month's budget is spent")
    workload_of(kube, "job", lambda now: not now["spec"]["active"])
    assert "admission check budget answered Rejected: the month's budget is spent" in why(kube, "job")
    kube.patch("Workload", workload, {"spec": {"active": True}})
    assert set(states(reserved(kube, "job", 3)).values()) == {"Pending"}


@pytest.mark.parametrize(
    ("update", "words"),
    [
        ({"name": "other"}, "podSetUpdates[0].name"),
        ({"name": "main", "labels": {"a b": "c"}}, "not a valid label key"),
        ({"name": "main", "nodeSelector": {"zone": "b"}}, "the pods have 'a' already"),
    ],
)
def test_a_wrong_answer_suspends_its_own_job_and_names_the_field(kube, controller, update, words):
    checked_queue(kube, "budget")
    kube.create(job(template=template(nodeSelector={"zone": "a"})))
    workload = reserved(kube, "job")
    with pytest.raises(KubeError, match=r"admissionChecks\[0\].state"):
        answer(controller, workload, "budget", "Yes")
    answer(controller, workload, "budget", "Ready", podSetUpdates=[update])
    assert words in read_record(reaches(kube, "Job", "job", "Suspended")).status().last_eviction.message


def test_a_queue_whose_check_has_no_controller_says_so_and_holds_up_no_other(kube):
    checked_queue(kube, kube.namespace)

    def inactive(reason):
        return kube.wait(
            "ClusterQueue",
            kube.namespace,
            lambda now: (condition(now, "Active", "False") or {}).get("reason") == reason,
        )

    inactive("AdmissionCheckNotFound")
    kube.create([kueue("AdmissionCheck", kube.namespace, spec={"controllerName": "example.com/absent"}), job()])
    inactive("AdmissionCheckInactive")
    assert "example.com/absent has not marked" in why(kube, "job")
    other = kube.new_namespace()
    make_queue(other, {"steady": 1})
    other.create(job())
    reaches(other, "Job", "job", "Running")


def test_bad_checks_are_refused_by_field(kube):
    with refused("spec.controllerName: MultiKueue is not supported"):
        kube.create(kueue("AdmissionCheck", "x", spec={"controllerName": f"{KUEUE}multikueue"}))
    with refused("spec.parameters"):
        kube.create(kueue("AdmissionCheck", "x", spec={"controllerName": f"{KUEUE}provisioning-request"}))
    with refused("spec.retryStrategy.backoffLimitCount"):
        spec = {"provisioningClassName": "a", "retryStrategy": {"backoffLimitCount": -1}}
        kube.create(kueue("ProvisioningRequestConfig", "x", spec=spec))


def test_the_guide(kube):
    kube.kubectl("apply", "--filename=-", input=block("docs/guides/workloads.md", "kind: AdmissionCheck").text)
    kube.create([kueue("LocalQueue", "main", spec={"clusterQueue": "approved"}), job()])
    activate, approve = block("docs/guides/workloads.md", "kubectl patch").commands
    kube.typed(activate)
    name = name_of(reserved(kube, "job"))
    wait_until(lambda: "approval" in why(kube, "job"), "the check to be named")
    listed, described = (kube.typed(each).stdout for each in block("docs/guides/workloads.md", "kubectl get").commands)
    assert name in listed and "standard" in described
    kube.typed(approve.replace("WORKLOAD", name))
    reaches(kube, "Job", "job", "Running")

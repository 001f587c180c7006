"""A cluster that has Kueue's CRDs, which call its conversion webhook. The tests run in this order.

With `--corpus` they are Kueue's own. Without, they are ours, unmarked.
"""

import itertools

import pytest

from shunter.install.crds import DEFINITIONS, crd
from shunter.install.uninstall import Uninstaller
from shunter.kube.api.client import BlockingApi
from tests.cluster.harness import name_of, wait_until
from tests.cluster.kube import manifests_in
from tests.cluster.plane.installing import RECORD, SYSTEM, Installed, complaints, findings, refusal, refused
from tests.cluster.plane.training import gpu_queue
from tests.cluster.queueing import kueue
from tests.manifests.kueue_versions import OLD, OLD_WORKLOAD
from tests.manifests.queued_samples import job, pod, template

CRD, QUEUES = "CustomResourceDefinition", "clusterqueues.kueue.x-k8s.io"
SERVICE = {"namespace": "kueue-system", "name": "kueue-webhook-service", "port": 443}
KUEUES = {"service": SERVICE | {"path": "/convert"}}
TOPOLOGIES, KEPT = "topologies.kueue.x-k8s.io", {"service": KUEUES["service"] | {"name": "kept"}}
"""One kind calls a Service that outlasts Kueue."""
INJECTOR = {"cert-manager.io/inject-ca-from": "kueue-system/serving-cert"}
IN_USE = "kueue.x-k8s.io/resource-in-use"


def stand_ins():
    return [crd(each) for each in DEFINITIONS if each.api.group == "kueue.x-k8s.io"]


@pytest.fixture(scope="module")
def plane(plane, request):
    corpus = request.config.getoption("--corpus")
    crds = manifests_in(sorted(corpus.glob("kueue/crds/*.yaml"))) if corpus else stand_ins()
    for each in crds:
        each["metadata"] = {"name": name_of(each), "annotations": INJECTOR}
    plane.install_crds(*crds, *(sorted(corpus.glob("kubeflow/crds/*train*.yaml")) if corpus else ()))
    # As an older Kueue stored it.
    stored = [
        {"op": "add", "path": f"/spec/versions/{at}/storage", "value": name == "v1beta1"}
        for at, name in _versions(crds)
    ]
    plane.admin.patch(CRD, QUEUES, stored, style="json")
    flavor, queue, _ = gpu_queue("old", 1, cohort="lab")
    wait_until(lambda: _stores_as_old(plane.admin), "the change of storage")
    plane.admin.create([flavor, queue | {"apiVersion": OLD}])
    plane.admin.patch(CRD, QUEUES, [each | {"value": not each["value"]} for each in stored], style="json")
    stanza = {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": KUEUES}}
    for each in crds:
        plane.admin.patch(CRD, each, {"spec": {"conversion": stanza}})
    plane.admin.patch(CRD, TOPOLOGIES, {"spec": {"conversion": {"webhook": {"clientConfig": KEPT}}}})
    return plane


def _versions(crds):
    (queues,) = (each for each in crds if name_of(each) == QUEUES)
    return enumerate(version["name"] for version in queues["spec"]["versions"])


def _stores_as_old(kube):
    """The hash is that of the group, v1beta1 and the kind."""
    resources = kube.request("GET", f"/apis/{OLD}")["resources"]
    return next(each for each in resources if each["name"] == "clusterqueues")["storageVersionHash"] == _OLD_HASH


_OLD_HASH = "iGds19+cj/o="


@pytest.fixture(scope="module")
def controller(cluster):
    pods = template(restartPolicy="Always") | {"metadata": {"labels": {"app": "kueue"}}}
    spec = {"selector": {"matchLabels": {"app": "kueue"}}, "template": pods}
    system = cluster.new_namespace("kueue-system")
    made = system.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "kueue-controller-manager"}, "spec": spec}
    )
    return lambda replicas: system.patch("Deployment", made, {"spec": {"replicas": replicas}})


@pytest.fixture(scope="module")
def installed(plane, module_operator, controller):
    return Installed(plane, module_operator)


@pytest.fixture(scope="module")
def running(installed):
    operator = installed.start()
    installed.wait_until_called()
    return operator


def caller(definition):
    return definition["spec"]["conversion"].get("webhook", {}).get("clientConfig")


def wait_for_takeover(kube):
    wait_until(lambda: all("url" in (caller(each) or {"url": ""}) for each in kube.list(CRD)), "the takeover")
    wait_until(lambda: not refusal(lambda: kube.get("ClusterQueue.v1beta2.kueue.x-k8s.io", "old")), "a conversion")


def test_install_leaves_their_crds_alone(cluster, installed):
    assert QUEUES in installed.printed.stderr
    assert QUEUES not in [name_of(each) for each in manifests_in(installed.printed.stdout)]
    assert "labels" not in cluster.get(CRD, QUEUES)["metadata"]


def test_while_kueue_runs_its_kinds_pass_untouched(kube, running):
    assert kube.create(job(suspend=False), dry_run=True)["spec"]["suspend"] is False
    with refused(RECORD):
        kube.create(job(annotations={RECORD: "{}"}))
    assert caller(kube.get(CRD, QUEUES)) == KUEUES
    assert findings(kube)["rivals"].startswith("warning: Kueue is still running, so Shunter leaves queued jobs alone")


def test_once_it_stops_both_versions_work_and_its_workloads_can_go(kube, running, controller):
    leftover = kueue("Workload", "left", spec={"podSets": OLD_WORKLOAD["spec"]["podSets"]})
    leftover["metadata"]["finalizers"] = [IN_USE]
    kube.create(leftover)
    controller(0)
    wait_for_takeover(kube)
    assert INJECTOR.keys().isdisjoint(kube.get(CRD, QUEUES)["metadata"]["annotations"])
    assert kube.wait("ClusterQueue", "old", "Active")["spec"]["cohortName"] == "lab"
    kube.wait("Workload", "left", lambda it: "finalizers" not in it["metadata"])

    _, queue, _ = gpu_queue("written", 1, cohort="lab", flavorFungibility={"whenCanBorrow": "Borrow"})
    written = kube.create(queue | {"apiVersion": OLD})
    assert (written["spec"]["cohort"], written["spec"]["flavorFungibility"]["whenCanBorrow"]) == ("lab", "Borrow")
    new = kube.get("ClusterQueue", "written")["spec"]
    assert (new["cohortName"], new["flavorFungibility"]["whenCanBorrow"]) == ("lab", "MayStopSearch")

    workload = kube.replace(
        kube.get("Workload.v1beta1.kueue.x-k8s.io", "left") | {"status": OLD_WORKLOAD["status"]}, subresource="status"
    )
    assert workload["status"] == OLD_WORKLOAD["status"]
    assert len(kube.list("Workload.v1beta1.kueue.x-k8s.io")) == 1
    assert kube.wait("ClusterTrainingRuntime", "torch-distributed")
    assert complaints(running) == []


def test_doctor_names_a_leftover_webhook_with_the_command_that_removes_it(kube, running):
    rule = {"apiGroups": ["kueue.x-k8s.io"], "apiVersions": ["*"], "resources": ["*"], "operations": ["CREATE"]}
    webhook = {"name": "mclusterqueue.kb.io", "clientConfig": {"service": SERVICE}, "rules": [rule]}
    webhook |= {"sideEffects": "None", "admissionReviewVersions": ["v1"]}
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    kube.create(header | {"metadata": {"name": "kueue-mutating"}, "webhooks": [webhook]})
    seen = findings(kube, code=1)
    assert seen["conversion"].startswith("ok: Shunter converts")
    kube.kubectl(*seen["leftovers"].split("`")[1].split()[1:])
    assert findings(kube, code=0)["leftovers"].startswith("ok")


def test_if_kueue_comes_back_it_gets_its_stanza_back(cluster, running, controller):
    controller(1)
    restored = cluster.wait(CRD, QUEUES, lambda it: caller(it) == KUEUES)
    assert restored["metadata"]["annotations"] == INJECTOR
    running.stop()
    controller(0)
    assert "would be converted by Kueue, which has stopped" in findings(cluster, code=1)["conversion"]
    running.start()
    wait_for_takeover(cluster)


def test_after_an_uninstall_nothing_calls_us_and_no_field_is_lost(cluster, running):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "kept"}, "spec": {"ports": [{"port": 443}]}}
    cluster.within("kueue-system").create(service)
    assert "still running" in cluster.shunter("uninstall", "--yes", code=1).stderr
    running.stop()
    assert f"nothing converts {QUEUES} now, so use only v1beta2" in cluster.shunter("uninstall", "--yes").stdout
    assert {name_of(each): caller(each) for each in cluster.list(CRD) if caller(each)} == {TOPOLOGIES: KEPT}
    assert cluster.get(CRD, QUEUES)["status"]["storedVersions"] == ["v1beta2"]
    assert cluster.get("ClusterQueue", "old")["spec"]["cohortName"] == "lab"


def test_uninstall_takes_kueues_finalizer_off_a_pod_that_changes_meanwhile(kube):
    class Overtaken(BlockingApi):
        def patch(self, *arguments, **named):
            kube.patch("Pod", "pod", {"metadata": {"annotations": {"touched": str(next(touches))}}})
            return super().patch(*arguments, **named)

    touches, manifest = itertools.count(), pod()
    manifest["metadata"]["finalizers"] = ["kueue.x-k8s.io/managed", "example.com/other"]
    kube.create(manifest)
    with Overtaken.connect(str(kube.kubeconfig)) as api:
        Uninstaller(api, SYSTEM, print).run()
    freed = kube.get("Pod", "pod")
    kube.patch("Pod", "pod", {"metadata": {"finalizers": None}})
    assert (freed["metadata"]["finalizers"], freed["spec"].get("schedulingGates")) == (["example.com/other"], None)

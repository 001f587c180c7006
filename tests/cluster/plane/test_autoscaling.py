"""Gangs on nodes that are added while they wait. The tests play the autoscaler, and kube-scheduler is real."""

import pytest
import yaml

from shunter.kube.record import read_record
from tests.cluster.harness import condition, name_of, stays, wait_until
from tests.cluster.plane.installing import findings, installed_operator
from tests.cluster.plane.training import QUEUE, pytorch_job
from tests.cluster.queueing import kueue, open_crd, reaches, workload_of
from tests.manifests.queued_samples import KUEUE, job
from tests.manual.blocks import block

CLASS = "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
PLACEHOLDER = "shunter/placeholder"


@pytest.fixture(scope="module", autouse=True)
def running(plane, crds, module_kubelet, module_operator):
    requests = open_crd("ProvisioningRequest", "provisioningrequests", "autoscaling.x-k8s.io/v1")
    plane.install_crds(requests, open_crd("NodePool", "nodepools", "karpenter.sh/v1", "Cluster"))
    module_kubelet.automate()
    yield from installed_operator(plane, module_operator)


@pytest.fixture(params=["the Cluster Autoscaler", "Karpenter"])
def autoscaler(request, kube):
    if request.param == "Karpenter":
        kube.create({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "gpus"}})
    else:
        metadata = {"name": "cluster-autoscaler-status", "namespace": "kube-system"}
        kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    yield request.param
    kube.delete("ConfigMap", "cluster-autoscaler-status", namespace="kube-system")


def pool_queue(kube, **spec):
    """The LocalQueue `main`, with quota on the nodes whose label `pool` is the namespace's name."""
    name = kube.namespace
    resources = [{"name": "nvidia.com/gpu", "nominalQuota": 12}, {"name": "cpu", "nominalQuota": 12}]
    groups = [{"coveredResources": ["nvidia.com/gpu", "cpu"], "flavors": [{"name": name, "resources": resources}]}]
    flavor = {"nodeLabels": {"pool": name}, "tolerations": [{"key": "gpu", "operator": "Exists"}]}
    kube.create(kueue("ResourceFlavor", name, spec=flavor))
    kube.create(kueue("ClusterQueue", name, spec={"namespaceSelector": {}, "resourceGroups": groups, **spec}))
    kube.create(kueue("LocalQueue", "main", spec={"clusterQueue": name}))
    kube.wait("LocalQueue", "main", "Active")


def provisioned_queue(kube, **config):
    name = kube.namespace
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": name}
    kube.create(
        kueue("AdmissionCheck", name, spec={"controllerName": f"{KUEUE}provisioning-request", "parameters": parameters})
    )
    kube.wait("AdmissionCheck", name, lambda now: condition(now, "Active", "False"))
    config = {"provisioningClassName": CLASS, "managedResources": ["nvidia.com/gpu"], **config}
    kube.create(kueue("ProvisioningRequestConfig", name, spec=config))
    kube.wait("AdmissionCheck", name, "Active")
    pool_queue(kube, admissionChecksStrategy={"admissionChecks": [{"name": name}]})


def add_node(kube, kubelet, letter, **labels):
    taints = [{"key": "gpu", "effect": "NoSchedule"}]
    kubelet.add_node(
        name := f"{kube.namespace}-{letter}", gpus=4, labels={"pool": kube.namespace} | labels, taints=taints
    )
    return name


def gang(name="gang", workers=2):
    return pytorch_job(name, workers, gpus=4, labels={QUEUE: "main"})


def request_number(kube, number):
    def only():
        found = kube.list("ProvisioningRequest")
        return len(found) == 1 and name_of(found[0]).endswith(f"-{number}") and found[0]

    return wait_until(only, f"request {number}", 45)


def say(kube, request, kind, message="", **status):
    said = {"type": kind, "status": "True", "message": message}
    kube.patch("ProvisioningRequest", request, {"status": {"conditions": [said], **status}}, subresource="status")


def unschedulable(kube, count):
    def found():
        return sum(bool(condition(pod, "PodScheduled", "False")) for pod in kube.list("Pod", PLACEHOLDER)) == count

    wait_until(found, f"{count} pods that cannot be scheduled", 45)


def why(kube, name):
    return kube.shunter("why", "--backend=kubernetes", name).stdout


def test_a_gang_waits_for_its_provisioning_request_and_then_starts_whole_on_the_new_nodes(kube, kubelet, running):
    selected = {"nodeSelector": [{"key": "batch", "valueFromProvisioningClassDetail": "Batch"}]}
    provisioned_queue(
        kube,
        parameters={"ValidUntilSeconds": "0"},
        podSetUpdates=selected,
        podSetMergePolicy="IdenticalWorkloadSchedulingRequirements",
    )
    add_node(kube, kubelet, "old")
    asked = gang(workers=1)
    asked["metadata"]["annotations"] = {f"provreq.{KUEUE}maxRunDurationSeconds": "600"}
    kube.create(asked)
    request = request_number(kube, 1)
    (pod_set,) = request["spec"]["podSets"]
    assert (pod_set["count"], request["spec"]["parameters"]) == (
        2,
        {"ValidUntilSeconds": "0", "maxRunDurationSeconds": "600"},
    )
    spec = kube.get("PodTemplate", pod_set["podTemplateRef"]["name"])["template"]["spec"]
    assert (spec["nodeSelector"], spec["containers"][0]["resources"]["requests"]) == (
        {"pool": kube.namespace},
        {"nvidia.com/gpu": "4"},
    )
    wait_until(lambda: f"has yet to answer ProvisioningRequest {name_of(request)}" in why(kube, "gang"))

    running.restart()
    new = [add_node(kube, kubelet, "a", batch="7")]
    say(kube, request, "Provisioned", provisioningClassDetails={"Batch": "7"})
    wait_until(lambda: "is waiting for nodes" in why(kube, "gang"))
    assert not kube.list("Pod")
    new.append(add_node(kube, kubelet, "b", batch="7"))
    reaches(kube, "PyTorchJob", "gang", "Running", attempt=1)
    pods = kube.pods(2)
    assert sorted(pod["spec"]["nodeName"] for pod in pods) == new
    assert {pod["metadata"]["annotations"]["autoscaling.x-k8s.io/consume-provisioning-request"] for pod in pods} == {
        name_of(request)
    }

    say(kube, request, "BookingExpired")
    stays(lambda: not read_record(kube.get("PyTorchJob", "gang")).status().stopping, "that it runs on")
    for pod in pods:
        kubelet.exit(pod)
    wait_until(lambda: not (kube.list("ProvisioningRequest") or kube.list("PodTemplate")), "the request to be deleted")


def test_a_failed_request_is_made_again_up_to_the_limit(kube):
    provisioned_queue(kube, retryStrategy={"backoffLimitCount": 1, "backoffBaseSeconds": 1})
    kube.create(gang())
    say(kube, request_number(kube, 1), "Failed", "out of stock")
    say(kube, request_number(kube, 2), "Failed", "still out of stock")
    workload_of(kube, "gang", lambda now: not now["spec"]["active"])
    assert "still out of stock" in why(kube, "gang")
    wait_until(lambda: not kube.list("ProvisioningRequest"))


def test_a_job_that_uses_no_managed_resource_needs_no_request(kube, kubelet):
    provisioned_queue(kube)
    add_node(kube, kubelet, "a")
    kube.create(job())
    reaches(kube, "Job", "job", "Running")
    assert not kube.list("ProvisioningRequest")


def test_by_default_a_cluster_grows_from_no_node_and_from_one_and_the_gang_starts_whole(kube, kubelet, autoscaler):
    pool_queue(kube)
    kube.create([gang(), gang("no-quota")])
    for letter, lacking in zip("abc", (3, 2, 1), strict=True):
        unschedulable(kube, lacking)
        assert len(kube.list("Pod")) == len(kube.list("Pod", PLACEHOLDER)) == 3
        assert f"starts when {autoscaler} has added nodes" in why(kube, "gang")
        add_node(kube, kubelet, letter)
    reaches(kube, "PyTorchJob", "gang", "Running", attempt=1)
    assert (len(kube.pods(3)), kube.list("Pod", PLACEHOLDER)) == (3, [])
    assert f"asks {autoscaler} for nodes with placeholder pods" in findings(kube)["autoscaler"]


@pytest.mark.parametrize("autoscaler", ["Karpenter"], indirect=True)
def test_placeholders_keep_no_job_from_a_node_and_go_with_their_job(kube, kubelet, autoscaler):
    pool_queue(kube)
    add_node(kube, kubelet, "a")
    kube.create(gang(workers=1))
    unschedulable(kube, 1)
    kube.create(gang("small", workers=0))
    reaches(kube, "PyTorchJob", "small", "Running", attempt=1)
    unschedulable(kube, 2)
    kube.shunter("suspend", "--backend=kubernetes", "gang")
    wait_until(lambda: not kube.list("Pod", PLACEHOLDER), "the placeholders to go")


@pytest.mark.parametrize("autoscaler", ["Karpenter"], indirect=True)
def test_why_tells_of_placeholders_that_are_refused(kube, autoscaler):
    pool_queue(kube)
    kube.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": {"hard": {"pods": 0}}}
    )
    kube.create(gang())
    wait_until(lambda: "cannot make the pods that ask for its nodes" in why(kube, "gang"))


def test_the_guide(kube):
    kube.create(list(yaml.safe_load_all(block("docs/guides/autoscaling.md", "ProvisioningRequestConfig").text)))
    pool_queue(kube, admissionChecksStrategy={"admissionChecks": [{"name": "gpu-nodes"}]})
    kube.create(gang())
    assert request_number(kube, 1)["spec"]["provisioningClassName"] == CLASS

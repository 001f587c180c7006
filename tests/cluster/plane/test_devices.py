"""DRA claims and MIG profiles. kube-scheduler allocates the devices, which the tests publish as a driver would."""

import pytest

from tests.cluster.harness import stays
from tests.cluster.plane.installing import installed_operator
from tests.cluster.plane.training import QUEUE, pytorch_job, told
from tests.cluster.queueing import kueue, reaches, workload_of
from tests.manifests.queued_samples import job, pod, template
from tests.manual.blocks import block

DRA = "resource.k8s.io/v1"
GPU, MIG = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb"
GPUS, LINKS = "gpu.nvidia.com", "link.example.com"


@pytest.fixture(scope="module", autouse=True)
def running(plane, crds, cluster, module_kubelet, module_operator):
    # The empty node is the one that Shunter would choose, if it chose by CPU alone.
    module_kubelet.add_node("empty", cpu=4)
    module_kubelet.add_node("cards", cpu=64)
    module_kubelet.add_node("sliced", resources={MIG: 7})
    for driver in (GPUS, LINKS):
        pool = {"name": "cards", "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": f"device-{number}"} for number in range(16)]
        selectors = [{"cel": {"expression": f"device.driver == '{driver}'"}}]
        cluster.create(dra("ResourceSlice", driver, driver=driver, nodeName="cards", pool=pool, devices=devices))
        cluster.create(dra("DeviceClass", driver, selectors=selectors))
    cluster.create(kueue("ResourceFlavor", "any"))
    module_kubelet.automate()
    yield from installed_operator(plane, module_operator)


def dra(kind, name, /, **spec):
    return {"apiVersion": DRA, "kind": kind, "metadata": {"name": name}, "spec": spec}


def claim_template(device_class=GPUS, **request):
    requests = [{"name": "cards", "exactly": {"deviceClassName": device_class, **request}}]
    return dra("ResourceClaimTemplate", "cards", spec={"devices": {"requests": requests}})


def claiming():
    made = template(resourceClaims=[{"name": "cards", "resourceClaimTemplateName": "cards"}])
    made["spec"]["containers"][0] |= {
        "name": "pytorch",
        "resources": {"requests": {"cpu": 1}, "claims": [{"name": "cards"}]},
    }
    return made


def quota(kube, amounts):
    amounts = {"cpu": 64} | amounts
    flavor = {"name": "any", "resources": [{"name": name, "nominalQuota": each} for name, each in amounts.items()]}
    groups = [{"coveredResources": list(amounts), "flavors": [flavor]}]
    kube.apply(kueue("ClusterQueue", kube.namespace, spec={"namespaceSelector": {}, "resourceGroups": groups}))
    kube.apply(kueue("LocalQueue", "main", spec={"clusterQueue": kube.namespace}))


def wait_until_charged(kube, resource, amount):
    def is_charged(queue):
        used = [each for flavor in queue.get("status", {}).get("flavorsUsage", ()) for each in flavor["resources"]]
        return {each["name"]: each["total"] for each in used}.get(resource) == str(amount)

    kube.wait("ClusterQueue", kube.namespace, is_charged)


def why(kube, name):
    return kube.shunter("why", "--backend=kubernetes", name).stdout


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob", "Pod"])
def test_a_job_is_charged_for_its_claims_and_kube_scheduler_binds_it_beside_the_devices(kube, kind):
    quota(kube, {GPU: 5})
    kube.create(claim_template(count=2))
    first = pod("first", gates=()) | {"spec": claiming()["spec"]}
    if kind == "Job":
        first = job("first", parallelism=2, template=claiming())
    elif kind == "PyTorchJob":
        first = pytorch_job("first", labels={QUEUE: "main"})
        for role in first["spec"]["pytorchReplicaSpecs"].values():
            role["template"] = claiming()
    pods = 1 if kind == "Pod" else 2
    kube.create(first)
    reaches(kube, kind, "first", "Running")
    assert [each["spec"]["nodeName"] for each in kube.pods(pods)] == ["cards"] * pods
    assert [len(each["status"]["allocation"]["devices"]["results"]) for each in kube.list("ResourceClaim")] == [
        2
    ] * pods
    wait_until_charged(kube, GPU, 2 * pods)
    shares = workload_of(kube, "first", "Admitted")["status"]["admission"]["podSetAssignments"]
    assert sum(int(each["resourceUsage"][GPU]) for each in shares) == 2 * pods

    kube.create(job("second", parallelism=2, template=claiming()))
    reaches(kube, "Job", "second", "Queued")
    assert "needs 4 GPUs" in why(kube, "second")
    kube.delete(kind, "first")
    reaches(kube, "Job", "second", "Running")


def test_a_class_that_no_quota_covers_waits_until_one_does(kube):
    quota(kube, {GPU: 5})
    kube.create([claim_template(LINKS, count=3), job(template=claiming())])
    reaches(kube, "Job", "job", "Queued")
    resource = f"deviceclass.resource.kubernetes.io/{LINKS}"
    assert resource in why(kube, "job")
    quota(kube, {resource: 3})
    reaches(kube, "Job", "job", "Running")
    wait_until_charged(kube, resource, 3)


def test_a_claim_that_is_missing_or_has_no_count_holds_the_job_until_it_is_mended(kube):
    quota(kube, {GPU: 5})
    kube.create(job(template=claiming()))
    assert "ResourceClaimTemplate 'cards', which does not exist" in told(kube, "job", "NoSuchClaim")
    kube.create(claim_template(allocationMode="All"))
    assert "allocationMode All; give a count" in told(kube, "job", "UncountedClaim")
    assert kube.get("Job", "job")["spec"]["suspend"]
    kube.delete("ResourceClaimTemplate", "cards")
    kube.create(claim_template())
    reaches(kube, "Job", "job", "Running")
    wait_until_charged(kube, GPU, 1)


def test_swapping_a_template_for_a_larger_one_is_no_way_round_the_quota(kube):
    quota(kube, {GPU: 2})
    kube.create([claim_template(), job(template=claiming(), completions=5)])
    reaches(kube, "Job", "job", "Running")
    kube.delete("ResourceClaimTemplate", "cards")
    kube.create(claim_template(count=8))
    reaches(kube, "Job", "job", "Queued")
    kube.pods(0)
    stays(lambda: kube.get("Job", "job")["spec"]["suspend"], "the Job suspended")


def test_a_mig_profile_is_charged_and_placed_like_any_resource(kube):
    quota(kube, {MIG: 10})
    for name in ("first", "second"):
        sliced = template()
        sliced["spec"]["containers"][0]["resources"]["limits"] = {MIG: 4}
        kube.create(job(name, template=sliced))
    reaches(kube, "Job", "first", "Running")
    assert kube.pods(1)[0]["spec"]["nodeName"] == "sliced"
    wait_until_charged(kube, MIG, 4)
    reaches(kube, "Job", "second", "Queued")
    assert MIG in why(kube, "second")


def test_the_guide(kube):
    quota(kube, {GPU: 2})
    written = block("docs/guides/devices.md", "ResourceClaimTemplate").text.replace("research", "main")
    kube.shunter("apply", "--backend=kubernetes", "-f", "-", input=written)
    reaches(kube, "Job", "train", "Running")
    wait_until_charged(kube, GPU, 2)

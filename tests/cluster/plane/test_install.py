"""Installing on an empty cluster, upgrading, keeping the certificate, and uninstalling. The tests run in this order."""

import base64
import os
import socket
import ssl

import pytest

from tests.cluster.harness import KubeError, name_of, wait_until
from tests.cluster.plane.installing import CONFIGURATIONS, SYSTEM, Installed, complaints, findings, refusal, refused
from tests.cluster.plane.training import pytorch_job
from tests.cluster.queueing import kueue, make_queue, reaches
from tests.manifests.queued_samples import GATE, QUEUE, job, pod, template
from tests.manual.blocks import block, filled

SECRET = "shunter-webhook-certificate"
# The first line is not run, since it needs registries to pull from and push to. test-nodes builds that Dockerfile.
_, INSTALL, ROLLOUT, DOCTOR = block("docs/guides/install.md", "docker build").commands


@pytest.fixture(scope="module")
def system(cluster):
    return cluster.within(SYSTEM)


@pytest.fixture(scope="module")
def node(module_kubelet):
    module_kubelet.add_node("node", cpu=8, gpus=8)
    module_kubelet.automate()


def install(kube, *flags):
    return kube.kubectl("apply", "--filename=-", input=kube.shunter("install", "--image=none:1", *flags).stdout)


def test_doctor_tells_that_nothing_is_installed(cluster):
    seen = findings(cluster, code=1)
    assert seen["crds"].startswith("broken: the cluster does not serve PyTorchJob")
    assert "shunter install --image" in seen["operator"]
    assert "no runtimes; `shunter doctor" in cluster.shunter("run", "--backend=kubernetes", "--", "true", code=2).stderr


def test_it_applies_to_an_empty_cluster_and_again_as_an_upgrade(cluster, system):
    first = cluster.typed(INSTALL)
    assert (first.stderr, {line.split()[-1] for line in first.stdout.splitlines()}) == ("", {"created"})
    system.patch("Namespace", SYSTEM, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    assert install(cluster, "--image=none:2", "--policy=binpack").stderr == ""
    container, _ = wait_until(
        lambda: next((c for each in system.pods() if (c := each["spec"]["containers"])[0]["image"] == "none:2"), None),
        "a pod that meets the restricted standard",
    )
    assert {"--leader-elect", "--policy=binpack", "--webhook-bind=:9443"} <= set(container["args"])


def test_a_crd_that_upstreams_has_been_applied_over_is_left_out(cluster):
    path = "/spec/versions/0/schema/openAPIV3Schema/x-kubernetes-preserve-unknown-fields"
    cluster.patch("CustomResourceDefinition", "mxjobs.kubeflow.org", [{"op": "remove", "path": path}], style="json")
    printed = cluster.shunter("install", "--crds-only")
    assert ("mxjobs" in printed.stdout, "tfjobs" in printed.stdout) == (False, True)
    assert printed.stderr.endswith("from someone else: mxjobs.kubeflow.org\n")


def test_with_no_replica_up_only_our_kinds_and_queued_objects_are_refused(kube, system):
    for manifest in (pytorch_job("j"), job(), pod(), kueue("LocalQueue", "q", spec={"clusterQueue": "q"})):
        with pytest.raises(KubeError, match="failed calling webhook"):
            kube.create(manifest)
    kube.create([job(queue=None), pod(queue=None, gates=())])
    for exempt in (system, kube.within("kube-system")):
        exempt.create([job(), pytorch_job("j")], dry_run=True)


def test_doctor_names_what_an_edited_deployment_lacks(cluster, system):
    flag = {"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--gang-scheduler-name=volcano"}
    system.patch("Deployment", "shunter", [flag], style="json")
    seen = findings(cluster, code=1)
    assert seen["operator"].startswith("broken: 0 of 2 replicas ready")
    assert seen["webhooks"].startswith("broken: their certificate is missing")
    assert seen["rbac"].startswith("broken: the operator may not list podgroups.scheduling.volcano.sh")
    assert seen["gangs"].startswith("broken: gangs go to volcano, but")
    install(cluster, "--gang-scheduler-name=volcano")
    wait_until(lambda: findings(cluster)["rbac"].startswith("ok"), "the new rules")


def test_katibs_address_leads_to_our_service_unless_katibs_own_is_there(cluster, system):
    kubeflow, name = cluster.within("kubeflow"), "katib-db-manager"
    alias = kubeflow.get("Service", name)
    assert alias["spec"]["externalName"] == f"{name}.{SYSTEM}.svc.cluster.local"
    assert findings(cluster)["tuning"].startswith("broken: no replica of the operator serves")

    kubeflow.delete("Service", name)
    kubeflow.create(alias | {"metadata": {"name": name}, "spec": {"ports": [{"port": 6789}]}, "status": {}})
    printed = cluster.shunter("install")
    assert ("ExternalName" in printed.stdout, f"kubeflow/{name}, which is Katib's" in printed.stderr) == (False, True)
    assert f"run `kubectl -n kubeflow delete service {name}`, then" in findings(cluster)["tuning"]
    kubeflow.delete("Service", name)
    install(cluster)
    assert kubeflow.get("Service", name)["spec"] == alias["spec"]


def test_the_rollout_ends_and_doctor_is_not_taken_in_by_pods_that_only_seem_ready(cluster, system, node):
    readmes, _ = block("README.md", "shunter install").commands
    cluster.typed(filled(readmes, {"YOUR_REGISTRY": "example.com"}))
    assert 'deployment "shunter" successfully rolled out' in cluster.typed(ROLLOUT).stdout
    assert system.get("Deployment", "shunter")["status"]["readyReplicas"] == 2
    assert "their certificate is missing" in cluster.typed(DOCTOR, code=1).stdout


def test_uninstall_removes_the_operator_and_keeps_the_crds(cluster, system):
    assert "pass --yes" in cluster.shunter("uninstall", code=2, input="").stderr
    assert f"--system-namespace {SYSTEM}" in cluster.shunter("uninstall", "-y", "--system-namespace=x", code=1).stderr
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"y\n")
        said = cluster.typed(*block("docs/guides/install.md", "shunter uninstall").commands, stdin=stdin)
    assert ("[y/N]" in said.stderr, "deleted Deployment" in said.stdout) == (True, True)
    kinds = "deploy,pods,svc,pdb,sa,cm,secrets,roles,rolebindings,clusterroles,clusterrolebindings"
    left = cluster.kubectl("get", ",".join([kinds, *CONFIGURATIONS]), "-A", "-oname", "-l", "app.kubernetes.io/part-of")
    assert (left.stdout, len(cluster.list("CustomResourceDefinition"))) == ("", 21)
    assert "deletionTimestamp" not in cluster.get("Namespace", "kubeflow")["metadata"]
    assert list(map(name_of, cluster.list("Namespace", "app.kubernetes.io/part-of"))) == [SYSTEM]


@pytest.fixture(scope="module")
def installed(plane, module_operator):
    return Installed(plane, module_operator)


def certificate_at(port, kube):
    """As a client that trusts only the registered bundle sees it."""
    bundle = kube.get(CONFIGURATIONS[1], "shunter")["webhooks"][0]["clientConfig"]["caBundle"]
    context = ssl.create_default_context(cadata=base64.b64decode(bundle).decode())
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1") as connection:
        return connection.getpeercert()["serialNumber"]


def test_racing_replicas_renew_the_certificate_and_no_call_fails(kube, installed):
    replicas = [installed.start("--certificate-lifetime=9s", spare=spare, wait=False) for spare in (False, True)]
    for each in replicas:
        each.see("registered the webhooks")
    installed.wait_until_called()
    seen = {installed.port: set(), installed.port + 1: set()}

    def outlived_the_first():
        kube.create(pytorch_job("j"), dry_run=True)
        for port, serials in seen.items():
            serials.add(certificate_at(port, kube))
        return min(map(len, seen.values())) >= 4

    wait_until(outlived_the_first, "three renewals")
    assert len(set.intersection(*seen.values())) >= 3
    assert [(each.stop(), complaints(each)) for each in replicas] == [(0, [])] * 2


@pytest.fixture(scope="module")
def running(installed, node):
    operator = installed.start()
    installed.wait_until_called()
    return operator


def test_a_wiped_bundle_and_a_damaged_secret_are_mended(cluster, system, installed, running):
    for kind in CONFIGURATIONS:
        cluster.patch(kind, "shunter", [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}], style="json")
        cluster.wait(kind, "shunter", lambda it: all("caBundle" in each["clientConfig"] for each in it["webhooks"]))
    before = certificate_at(installed.port, cluster)
    system.patch("Secret", SECRET, {"data": {"tls.key": "AAAA"}})
    bundle = system.wait("Secret", SECRET, lambda it: it["data"]["tls.key"] != "AAAA")["data"]["ca.crt"]
    cluster.wait(CONFIGURATIONS[1], "shunter", lambda it: it["webhooks"][0]["clientConfig"]["caBundle"] == bundle)
    assert certificate_at(installed.port, cluster) != before
    installed.wait_until_called()


def test_an_edited_runtime_is_kept_and_an_outdated_or_missing_one_is_put_right(cluster, installed, running):
    kind, mark = "ClusterTrainingRuntime", "runtimes.shunter/built-from"
    two_nodes = {"spec": {"mlPolicy": {"numNodes": 2}}}
    edited, outdated, missing = map(name_of, cluster.list(kind)[:3])
    cluster.patch(kind, edited, two_nodes | {"metadata": {"annotations": {mark: "1:older"}}})
    cluster.patch(kind, outdated, two_nodes | {"metadata": {"annotations": {mark: "2:older"}}})
    cluster.delete(kind, missing)
    running.stop()
    running.start()
    cluster.wait(kind, missing)
    assert [cluster.get(kind, name)["spec"]["mlPolicy"]["numNodes"] for name in (edited, outdated)] == [2, 1]


def test_uninstall_lifts_every_gate_and_says_what_it_leaves(kube, running):
    kube.create(kueue("ResourceFlavor", "any"))
    make_queue(kube, {"any": 1})
    theirs = {"name": "example.com/theirs"}
    training = pytorch_job("training", labels={QUEUE: "main"})
    made = kube.create([pod(cpu=2), pod("shared", cpu=2, gates=(theirs, GATE)), job(cpu=2), training])
    for each in made:
        reaches(kube, each["kind"], each, "Queued")
    with refused("spec.suspend"):
        kube.patch("Job", "job", {"spec": {"suspend": False}})

    assert "an operator is still running" in kube.shunter("uninstall", "--yes", code=1).stderr
    running.stop()
    gated = template(schedulingGates=[GATE])
    kube.create([job("stopped", template=gated), job("started", template=gated, suspend=False)])
    kube.wait("Job", "started", lambda it: it["status"].get("active"))
    said = kube.shunter("uninstall", "--yes").stdout
    assert f"left 2 Jobs suspended: {kube.namespace}/job" in said
    assert "left 1 unfinished PyTorchJob" in said
    assert "removed the scheduling gate of 3 pods" in said
    assert f"the pod template of Job {kube.namespace}/started cannot change while it runs" in said
    assert "schedulingGates" not in kube.get("Job", "stopped")["spec"]["template"]["spec"]
    assert kube.wait("Pod", "pod", lambda it: it["spec"].get("nodeName"))
    assert kube.get("Pod", "shared")["spec"]["schedulingGates"] == [theirs]
    assert not any(kube.get(each["kind"], each)["metadata"].get("finalizers") for each in made)
    assert refusal(lambda: kube.patch("Job", "job", {"spec": {"suspend": False}})) == ""

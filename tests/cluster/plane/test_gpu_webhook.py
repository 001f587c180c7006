"""The webhook that sends pods with cards to the scheduler that shares them, called by a real API server."""

import base64
import json
import ssl
import urllib.request

import pytest

from tests.cluster import hami
from tests.cluster.extender import Extender
from tests.cluster.hami import container, gpu_pod
from tests.cluster.harness import wait_until
from tests.cluster.plane.installing import Installed, complaints, findings, refusal, refused
from tests.cluster.plane.studies import experiment, trial_when
from tests.manual.blocks import block


@pytest.fixture(scope="module")
def installed(plane, module_operator, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "device-config.yaml"
    config.write_text("nvidia:\n  runtimeClassName: nvidia\n")
    plane.admin.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "a"}
    )
    flags = "--scheduler-name=sharer", f"--device-config-file={config}", "--trial-resources=Pod.v1"
    installed = Installed(plane, module_operator, *flags)
    installed.operator = installed.start()
    installed.wait_until_called()
    wait_until(lambda: scheduler_of(plane.admin, gpu_pod("p", gpumem=1)) == "sharer", "the webhook")
    yield installed
    assert complaints(installed.operator) == []


@pytest.fixture
def with_plugin(installed, kube, kubelet):
    hami.add_gpu_node(kubelet, "shared", hami.cards_of("shared", memory=40960))
    wait_until(lambda: scheduler_of(kube, gpu_pod("p")) == "sharer", "the webhook to see the node")


def scheduler_of(kube, pod):
    return kube.create(pod, dry_run=True)["spec"]["schedulerName"]


def test_a_share_gets_a_count_the_scheduler_and_its_priority(installed, kube):
    spec = kube.create(gpu_pod("p", container(gpumem="16Gi", priority=0), container("plain")), dry_run=True)["spec"]
    main, plain = spec["containers"]
    asked = {"nvidia.com/gpumem": "16Gi", "nvidia.com/priority": "0", hami.GPU: "1"}
    assert main["resources"] == {"limits": asked, "requests": asked}
    assert main["env"] == [{"name": "CUDA_TASK_PRIORITY", "value": "0"}]
    assert (spec["schedulerName"], spec["runtimeClassName"], plain["resources"]) == ("sharer", "nvidia", {})


def test_whole_cards_are_left_alone_where_no_node_has_hamis_plugin(installed, kube):
    privileged = container(gpu=1) | {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}
    pod = gpu_pod("p", privileged, spec={"nodeName": "plain"})
    assert scheduler_of(kube, pod) == "default-scheduler"


def test_a_bare_count_is_a_whole_card(with_plugin, kube):
    (main,) = kube.create(gpu_pod("p", gpu=2), dry_run=True)["spec"]["containers"]
    assert main["resources"]["limits"] == {hami.GPU: "2", "nvidia.com/gpucores": "100"}


def test_other_pods_pass_unchanged(with_plugin, kube):
    ignored = gpu_pod("p")
    ignored["metadata"]["labels"] = {"hami.io/webhook": "ignore"}
    of_amd = gpu_pod("p", {"name": "main", "image": "none", "resources": {"limits": {"amd.com/gpu": "1"}}})
    pods = ignored, of_amd, gpu_pod("p", gpu=0), gpu_pod("p", spec={"schedulerName": "volcano"})
    assert [scheduler_of(kube, each) for each in pods] == ["default-scheduler"] * 3 + ["volcano"]


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (gpu_pod("p", gpumem_percentage=101), "container main: nvidia.com/gpumem-percentage"),
        (gpu_pod("p", gpumem="4Pi"), "container main: nvidia.com/gpumem: '4Pi'"),
        (gpu_pod("p", spec={"nodeName": "shared"}), "spec.nodeName"),
        (gpu_pod("p", container(gpu=1) | {"securityContext": {"privileged": True}}), "container main is privileged"),
        (gpu_pod("p", annotations={"nvidia.com/vgpu-mode": "mig"}), "dynamic MIG is not supported"),
    ],
)
def test_a_pod_that_could_not_get_its_share_is_refused(with_plugin, kube, pod, words):
    with refused(words):
        kube.create(pod)


def test_a_pod_that_is_over_the_quota_by_itself_is_refused(installed, kube):
    hard = {"limits.nvidia.com/gpumem": "4000"}
    kube.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}})
    over = gpu_pod("p", gpu=2, gpumem=2001)
    wait_until(lambda: "exceeding resource quota" in refusal(lambda: kube.create(over, dry_run=True)), "the quota")
    assert scheduler_of(kube, gpu_pod("p", gpu=2, gpumem=2000)) == "sharer"


def test_a_review_is_answered_in_its_own_version(installed):
    webhook = installed.kube.get("MutatingWebhookConfiguration", "shunter")["webhooks"][-1]
    tls = ssl.create_default_context(cadata=base64.b64decode(webhook["clientConfig"]["caBundle"]).decode())
    request = {"uid": "u", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "object": gpu_pod("p", gpumem=1)}
    for version in ("admission.k8s.io/v1beta1", "admission.k8s.io/v1"):
        body = json.dumps({"apiVersion": version, "kind": "AdmissionReview", "request": request}).encode()
        with urllib.request.urlopen(webhook["clientConfig"]["url"], body, context=tls) as response:
            answer = json.load(response)
        assert (answer["apiVersion"], answer["response"]["uid"]) == (version, "u")
        assert {"op": "add", "path": "/spec/schedulerName", "value": "sharer"} in json.loads(
            base64.b64decode(answer["response"]["patch"])
        )


def test_it_has_the_rights_to_bind_the_manuals_pod(with_plugin, installed, kube):
    kube.kubectl("apply", "--filename=-", input=block("docs/guides/gpu-sharing.md", "kind: Pod").text)
    pod = kube.get("Pod", "notebook")
    assert (pod["spec"]["schedulerName"], Extender(installed.operator.http_port).bind(pod, "shared")) == ("sharer", "")
    assert hami.rows_of(kube.get("Pod", pod)) == [[("GPU-shared-0", 16384, 30)]]


def test_pods_are_left_to_hami_while_its_scheduler_runs(installed, kube):
    labels, system = {"app": "hami"}, kube.within("kube-system")
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "projecthami/hami:v2"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    system.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "my-hami"}, "spec": spec})
    wait_until(lambda: scheduler_of(kube, gpu_pod("p", gpumem=1)) == "default-scheduler", "it to stand back")
    assert "HAMi's scheduler is still running, so Shunter leaves shared cards alone" in findings(kube)["rivals"]
    system.delete("Deployment", "my-hami")
    wait_until(lambda: scheduler_of(kube, gpu_pod("p", gpumem=1)) == "sharer", "it to take over")


def test_a_trial_that_is_a_bare_pod_is_judged_like_any_other(installed, kube):
    phases = {"successCondition": "Succeeded", "failureCondition": "Failed"}
    conditions = {key: f'status.[@this].#(phase=="{phase}")#' for key, phase in phases.items()}
    for name, security in (("s", {}), ("root", {"privileged": True})):
        main = container(gpumem=1000) | {"args": ["${trialParameters.x}"], "securityContext": security}
        pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"restartPolicy": "Never", "containers": [main]}}
        kube.create(experiment(name, pod, template=conditions))
    spec = kube.wait("Pod", "s-0")["spec"]
    assert (spec["schedulerName"], spec["containers"][0]["resources"]["limits"][hami.GPU]) == ("sharer", "1")
    assert "container main is privileged" in trial_when(kube, "root-0", "Failed").message


def test_while_no_replica_is_up_only_the_pods_that_ask_us_for_a_share_are_refused(installed, kube):
    installed.operator.kill()
    try:
        for share in ({"gpumem": 1}, {"gpu": 1, "gpumem_percentage": 5}, {"gpu": 1, "gpucores": 5}):
            assert 'failed calling webhook "gpu-shares' in refusal(lambda: kube.create(gpu_pod("p", **share)))  # noqa: B023
        others = gpu_pod("p", gpu=1), gpu_pod("p", container()), gpu_pod("p", gpumem=1, spec={"schedulerName": "other"})
        assert [scheduler_of(kube, each) for each in others] == ["default-scheduler", "default-scheduler", "other"]
    finally:
        installed.operator.start()

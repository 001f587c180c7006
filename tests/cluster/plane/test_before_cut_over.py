"""What `shunter doctor` says while upstream's controllers run, and no operator of ours does."""

import pytest
import yaml

from tests.cluster.kube import manifests_in
from tests.cluster.plane.installing import SYSTEM, findings
from tests.cluster.plane.studies import batch_job, experiment
from tests.cluster.plane.training import pytorch_job
from tests.cluster.queueing import kueue
from tests.manifests.queued_samples import job, pod
from tests.operator.test_upstream_controllers import deployment

KEY = "controller_manager_config.yaml"
AS_SHIPPED = {"health": {"healthProbeBindAddress": ":8081"}, "webhook": {"port": 9443}}


@pytest.fixture(scope="module", autouse=True)
def upstream(crds, cluster):
    """Kueue is where a Helm release in the namespace `kubeflow` puts it."""
    for name in ("kubeflow", "kueue-system", SYSTEM):
        cluster.new_namespace(name)
    manager = deployment("release-controller-manager", "kueue", namespace="kubeflow")
    manager["spec"]["template"]["spec"]["volumes"] = [{"name": "config", "configMap": {"name": "release-config"}}]
    cluster.create([manager, *(deployment(name, "none") for name in ("katib-controller", "training-operator"))])


@pytest.fixture
def configure(cluster):
    def create(namespace="kubeflow", name="release-config", **settings):
        head = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration"}
        made.append(cluster.create(config_map(name, {KEY: yaml.dump(head | AS_SHIPPED | settings)}, namespace)))

    made = []
    yield create
    for each in made:
        cluster.delete("ConfigMap", each)
    cluster.delete("ConfigMap", "shunter-config", namespace=SYSTEM)


def config_map(name, data, namespace):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}, "data": data}


def assert_listed(kube, *expected):
    """Each is the start of a warning, and a part of its cause."""
    lines = findings(kube)["cut-over"].splitlines()
    assert len(lines) == len(expected), lines
    for line, (start, cause) in zip(lines, expected, strict=True):
        assert line.startswith(f"warning: {start}: ") and cause in line


def test_an_ordinary_cluster_gets_no_warning_and_kueue_is_to_stop_last(kube, configure):
    configure()
    kube.create([experiment(), job(), pod(gates=(), nodeName="bound"), pytorch_job("j")])
    found = findings(kube)
    assert found["cut-over"].startswith("ok") and found.keys().isdisjoint({"settings", "autoscaler"})
    assert "queued jobs alone; once Kubeflow's controllers have stopped, stop it" in found["rivals"].splitlines()[-1]


def test_unfinished_experiments_that_would_stall_are_listed(kube):
    def from_config_map(name, namespace):
        source = {"configMapName": "templates", "configMapNamespace": namespace, "templatePath": name}
        return experiment(name, template={"trialSpec": None, "configMap": source})

    here, text = kube.namespace, yaml.dump(batch_job())
    kube.create(config_map("templates", {"fine": text, "misspelt": text.replace(".x}", ".y}")}, here))
    kube.create(config_map("templates", {"private": text}, "kubeflow"))
    kube.create([experiment(name, algorithm={"algorithmName": "enas"}) for name in ("enas", "ended")])
    kube.patch("Experiment", "ended", {"status": {"completionTime": "2026-01-01T00:00:00Z"}}, subresource="status")
    kube.create([from_config_map("fine", here), from_config_map("misspelt", here)])
    kube.create(from_config_map("private", "kubeflow"))
    assert_listed(
        kube,
        (f"Experiment {here}/enas would start no more trials", "enas is not supported"),
        (f"Experiment {here}/misspelt would start no more trials", "${trialParameters.y} is not among"),
        (f"Experiment {here}/private would start no more trials", "kubeflow/templates needs `katib.kubeflow.org/"),
    )


def test_a_configuration_that_would_be_refused_is_listed(kube, configure):
    configure(multiKueue={"origin": "here"})
    assert_listed(
        kube, ("ConfigMap kubeflow/release-config would be ignored in favour of the default settings", "multiKueue")
    )


def test_fields_that_would_be_ignored_are_listed(kube, configure):
    configure(waitForPodsReady={"timeout": "5m", "recoveryTimeout": "1m"})
    toleration = {"key": "spot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}
    kube.create(kueue("ResourceFlavor", "spot", spec={"tolerations": [toleration]}))
    kube.create(job(annotations={"kueue.x-k8s.io/elastic-job": "true"}))
    study = experiment()
    study["metadata"]["annotations"] = {"shunter/collector-arguments": "katib"}
    kube.create(study)
    assert_listed(
        kube,
        ("ConfigMap kubeflow/release-config would be read in part", "recoveryTimeout: ignored"),
        ("ResourceFlavor spot would be read in part", "tolerationSeconds"),
        (f"Job {kube.namespace}/job would be read in part", "elastic-job"),
        (f"Experiment {kube.namespace}/s would be read in part", "collector-arguments"),
    )


@pytest.mark.parametrize(
    ("namespace", "name", "fate"),
    [("kubeflow", "release-config", "does not read"), ("kueue-system", "kueue-manager-config", "are lost if")],
)
def test_settings_that_only_kueue_has_are_copied_by_doctors_command(kube, configure, namespace, name, fate):
    configure(namespace, name, manageJobsWithoutQueueName=True)
    said = findings(kube)["settings"]
    assert said.startswith("warning") and fate in said
    kube.typed(said.split("`")[1])
    copy = kube.get("ConfigMap", "shunter-config", namespace=SYSTEM)
    assert copy["data"] == kube.get("ConfigMap", name, namespace=namespace)["data"]
    assert findings(kube)["settings"].startswith("ok")


def test_the_autoscaler_is_named_with_how_it_is_asked(kube, kubelet):
    kubelet.add_node("made-on-demand", labels={"karpenter.sh/nodepool": "gpus"})
    assert "asks Karpenter for nodes with placeholder pods" in findings(kube)["autoscaler"]
    kube.create(config_map("cluster-autoscaler-status", {}, "kube-system"))
    printed = manifests_in(kube.shunter("install", "--autoscaled").stdout)
    operator = kube.create([each for each in printed if each["kind"] == "Deployment"])
    assert "asks the Cluster Autoscaler for nodes with its own pods" in findings(kube)["autoscaler"]
    kube.delete("Deployment", operator)
    kube.delete("ConfigMap", "cluster-autoscaler-status", namespace="kube-system")


def test_uninstall_does_not_say_that_upstreams_jobs_are_abandoned(kube):
    kube.create([experiment(), job(), pytorch_job("j")])
    assert [line for line in kube.shunter("uninstall", "--yes").stdout.splitlines() if line.startswith("left")] == []

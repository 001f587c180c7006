"""What `shunter install` prints with no cluster to ask."""

import os

import pytest
import yaml

from shunter.install.crds import DEFINITIONS
from shunter.install.deployment import options_of
from shunter.kube.operator_options import KindName
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from tests.cluster.programs import free_port
from tests.manifests.queued_samples import RENDER_SETTING


@pytest.fixture
def install(alone):
    return lambda *flags, **options: alone("install", *flags, env={"KUBECONFIG": os.devnull}, **options)


def objects(printed):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(printed.stdout)}


def granted(printed):
    verbs = {}
    for rule in objects(printed)["ClusterRole", "shunter"]["rules"]:
        for resource in rule["resources"]:
            verbs.setdefault(f"{resource}.{rule['apiGroups'][0]}".rstrip("."), set()).update(rule["verbs"])
    return verbs


def test_each_training_kind_has_a_crd():
    assert {each.api for each in DEFINITIONS if each.is_job} == {kind.api for kind in TRAINING_KINDS.values()}


def test_with_no_cluster_it_says_that_none_was_asked(install):
    printed = install("--crds-only", "--without-crds=kubeflow.org", "--without-crds=trainer.kubeflow.org")
    assert "none was asked" in printed.stderr
    assert {name.partition(".")[2] for _, name in objects(printed)} == {"kueue.x-k8s.io"}


def test_a_cluster_that_does_not_answer_is_not_taken_for_an_empty_one(install, tmp_path):
    cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}
    config = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}], "clusters": [cluster]}
    (tmp_path / "config").write_text(yaml.dump(config))
    printed = install("--kubeconfig=config", code=1)
    assert (printed.stdout, "pass --offline" in printed.stderr) == ("", True)
    assert install("--kubeconfig=config", "--offline", "--crds-only").stderr == ""


def test_the_rights_follow_the_options(install, tmp_path):
    everything = granted(install())
    assert everything["secrets"] == {"create", "update"}
    assert not {"*", "escalate", "bind", "impersonate"} & set.union(*everything.values())

    (tmp_path / "render.yaml").write_text(RENDER_SETTING)
    flags = "--enable-scheme=TFJob,render", "--framework=render.yaml", "--gang-scheduler-name=volcano"
    printed = install(*flags, "--enable-watch-resources=Policy.v1.example.com")
    few = granted(printed)
    assert few["policies.example.com"] == {"list", "watch"}
    assert "patch" in few["renders.film.example.com"] and "create" in few["podgroups.scheduling.volcano.sh"]
    assert not {"pods/exec", "roles.rbac.authorization.k8s.io", "jobs.batch", "mpijobs.kubeflow.org"} & set(few)
    assert few["secrets"] == {"create", "update"}

    options = options_of(objects(printed)["Deployment", "shunter"])
    assert (options.schemes, options.frameworks) == (("tfjob", "render"), (RENDER_SETTING,))
    assert (options.gang_scheduler, options.watched) == ("volcano", (KindName("Policy", "v1", "example.com"),))


def test_a_kube_scheduler_runs_beside_it_unless_that_is_turned_off(install, tmp_path):
    (tmp_path / "cards.yaml").write_text("\ufeffnvidia:\r\n  resourceMemoryName: example.com/mem\r\n")
    printed = objects(install("--device-config-file=cards.yaml", "--node-lock-retry-timeout=58s"))
    config = yaml.safe_load(printed["ConfigMap", "shunter-scheduler"]["data"]["config.yaml"])
    (extender,) = config["extenders"]
    assert (extender["urlPrefix"], extender["httpTimeout"]) == ("http://127.0.0.1:8081", "60s")
    assert {"name": "example.com/mem", "ignoredByScheduler": True} in extender["managedResources"]
    assert config["profiles"][0]["schedulerName"] == options_of(printed["Deployment", "shunter"]).scheduler_name

    without = install("--no-scheduler")
    assert "registry.k8s.io" not in without.stdout and "path: /webhook" not in without.stdout
    assert objects(without)["ClusterRoleBinding", "shunter-kube-scheduler"]["subjects"] == []
    assert granted(without)["nodes"] == {"list", "watch"}


def test_trials_get_their_rights_and_services_only_with_experiments(install):
    printed = install("--image=shunter:7", "--trial-resources=Workflow.v1alpha1.argoproj.io", "--cluster-domain=lab")
    assert granted(printed)["workflows.argoproj.io"] == {"get", "list", "watch", "create", "patch", "delete"}
    deployment = objects(printed)["Deployment", "shunter"]
    assert options_of(deployment).trial_resources == (KindName("Workflow", "v1alpha1", "argoproj.io"),)
    told = {"--collector-image=shunter:7", "--db-manager-address=katib-db-manager.shunter-system.svc:6789"}
    assert told <= set(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    assert "externalName: katib-db-manager.shunter-system.svc.lab" in printed.stdout

    for flag in ("--without-crds=kubeflow.org", "--system-namespace=kubeflow"):
        assert "ExternalName" not in install(flag).stdout
    without = install("--enable-scheme=tfjob").stdout
    assert [word for word in ("db-manager", "trial", "experiments", "endpointslices") if word in without] == []


def test_a_chart_is_not_written_among_other_files(install, alone):
    (alone.folder / "values.yaml").write_text("mine")
    assert "holds other files" in install("--chart=.", code=2).stderr
    assert (alone.folder / "values.yaml").read_text() == "mine"
    for _ in range(2):
        assert install("--chart=chart", "--env=HF_TOKEN=hush").stdout == ""
    assert (alone.folder / "chart/objects.json").stat().st_mode & 0o077 == 0


def test_users_text_stays_text(install):
    printed = install("--env=A=$(HOME) 1", "--env=B=1e3", "--env=C=y", "--system-namespace=123")
    container, _ = objects(printed)["Deployment", "shunter"]["spec"]["template"]["spec"]["containers"]
    assert container["env"][0] == {"name": "A", "value": "$$(HOME) 1"}
    assert all(text in printed.stdout for text in ("value: '1e3'", "value: 'y'", "namespace: '123'"))


@pytest.mark.parametrize(
    "flag",
    [
        "--env=A",
        "--image=two words",
        "--system-namespace=Big",
        "--webhook-url=http://a",
        "--http-bind=:8080",
        "--toleration=a=b:Never",
        "--toleration=:NoSchedule",
        "--toleration=*=b",
        "--toleration=a:NoSchedule:30",
        "--node-selector=pool",
        "--node-selector=pool=two words",
        "--priority-class=High",
        "--image-pull-secret=a_b",
        "--requests=ram=1Gi",
        "--requests=memory=1GB",
        "--limits=memory=128Mi",
        "--chart=/dev/null/chart",
    ],
)
def test_a_bad_option_is_named(install, flag):
    printed = install(flag, code=2)
    assert (printed.stdout, flag.partition("=")[0] in printed.stderr) == ("", True)

"""How a TrainJob and its runtime are merged, and what is queued."""

import pytest

from shunter.model.job import UNLIMITED_RETRIES, Success
from shunter.model.resources import Resources
from shunter.model.workloads import GangRequest
from tests.manifests.trainjob.builders import BUILT_IN, Made, part, patch, runtime

PYTHON = BUILT_IN["python"]
QUEUE = "kueue.x-k8s.io/queue-name"
DATASET = {"dataset": {"storageUri": "s3://bucket/data"}}
CHANGES = {
    "serviceAccountName": "trainer",
    "nodeSelector": {"b": "new", "c": "new"},
    "tolerations": [{"key": "new", "operator": "Exists"}],
    "volumes": [{"name": "data", "hostPath": {"path": "/data"}}, {"name": "more", "emptyDir": {}}],
    "containers": [{"name": "node", "volumeMounts": [{"name": "more", "mountPath": "/more"}]}],
}
TARGET = {"targetJobs": [{"name": "node"}]}


@pytest.mark.parametrize(
    "spec",
    [
        {"podSpecOverrides": [TARGET | CHANGES]},
        {"podTemplateOverrides": [TARGET | {"spec": CHANGES}]},
        {"runtimePatches": [patch(**CHANGES)]},
    ],
    ids=["2.0", "2.1", "2.2"],
)
def test_each_shape_patches_the_pod_alike(spec):
    pod = {
        "nodeSelector": {"a": "old", "b": "old"},
        "tolerations": [{"key": "old", "operator": "Exists"}],
        "volumes": [{"name": "data", "emptyDir": {}}],
    }
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    made = Made(runtime(part(pod=pod, container=mounts), part("other", "")), **spec)
    got = made.pods["node-0"]["spec"]
    assert got["nodeSelector"] == {"a": "old", "b": "new", "c": "new"}
    assert [got[key] == CHANGES[key] for key in ("serviceAccountName", "tolerations", "volumes")] == [True] * 3
    assert [mount["mountPath"] for mount in made.container()["volumeMounts"]] == ["/data", "/more"]
    assert [each.key for each in made.roles["node"].constraints.node_selector] == ["a", "b", "c"]
    assert "nodeSelector" not in made.pods["other-0"]["spec"]


def test_later_patches_win_and_the_job_sets_labels_reach_the_pods():
    patches = [
        patch(manager=f"example.com/{name}", metadata={"labels": {"own": name}}, serviceAccountName=name)
        for name in "ab"
    ]
    given = runtime(metadata={"labels": {"team": "runtime", "own": "runtime", "kept": "runtime"}})
    pod = Made(given, runtimePatches=patches, labels={"team": "job"}).pods["node-0"]
    assert [pod["metadata"]["labels"][key] for key in ("own", "team", "kept")] == ["b", "job", "runtime"]
    assert pod["spec"]["serviceAccountName"] == "b"


def test_the_trainer_is_laid_over_the_runtimes_container():
    secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    base = {
        "command": ["old"],
        "args": ["--old"],
        "env": [secret, {"name": "B", "value": "old"}],
        "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
    }
    trainer = {
        "image": "mine",
        "args": [],
        "env": [{"name": "A", "value": "new"}],
        "resourcesPerNode": {"limits": {"cpu": 2}},
    }
    made = Made(runtime(part(container=base), policy={"numNodes": 3}), trainer=trainer)
    container = made.container()
    assert (container["image"], container["command"], container["args"]) == ("mine", ["old"], [])
    assert container["env"][-2:] == [{"name": "A", "value": "new"}, {"name": "B", "value": "old"}]
    assert (made.roles["node"].replicas, made.roles["node"].resources) == (3, Resources(2000, 2**30))


def test_an_initializer_runs_first_and_shares_a_claim_with_the_trainer():
    given = DATASET["dataset"] | {"env": [{"name": "REGION", "value": "eu"}], "secretRef": {"name": "keys"}}
    made = Made(PYTHON, initializer={"dataset": given})
    assert [(role.name, role.after) for role in made.job.roles] == [
        ("dataset-initializer", ()),
        ("node", ("dataset-initializer",)),
    ]
    assert made.env("dataset-initializer-0") == {
        "JOB_COMPLETION_INDEX": "0",
        "STORAGE_URI": "s3://bucket/data",
        "REGION": "eu",
    }
    assert made.container("dataset-initializer-0")["envFrom"] == [{"secretRef": {"name": "keys"}}]
    claim = made.companions["PersistentVolumeClaim"]
    assert (claim.kept, claim.body["metadata"]["name"], made.warnings) == (True, "initializer-j", ())
    for pod in made.pods.values():
        assert pod["spec"]["volumes"][-1:] == [
            {"name": "initializer", "persistentVolumeClaim": {"claimName": "initializer-j"}}
        ]


@pytest.mark.parametrize("name", BUILT_IN)
def test_with_nothing_to_fetch_there_is_no_initializer_and_no_claim(name):
    made = Made(BUILT_IN[name])
    assert (list(made.pods), list(made.companions), made.roles["node"].after) == (["node-0"], ["Service"], ())
    assert [mount["mountPath"] for mount in made.container()["volumeMounts"]] == ["/dev/shm"]
    assert (made.workload.pod_sets["node"].pinned, made.job.retries, made.warnings) == (True, 0, ())


@pytest.mark.parametrize(
    "knows", [{"env": [{"name": "STORAGE_URI", "value": "hf://a/b"}]}, {"command": ["fetch"]}, {"image": "my/fetcher"}]
)
def test_an_initializer_that_knows_its_source_runs(knows):
    fetch = part("fetch", "model-initializer", container={"image": "any/model-initializer:1"} | knows)
    assert list(Made(runtime(fetch, part())).pods) == ["fetch-0", "node-0"]


def test_a_claim_for_one_machine_is_warned_of_and_can_be_replaced():
    (warning,) = Made(PYTHON, initializer=DATASET, trainer={"numNodes": 2}).warnings
    assert "spec.trainer.numNodes: claim initializer is ReadWriteOnce" in warning
    volumes = [{"name": "initializer", "persistentVolumeClaim": {"claimName": "shared"}}]
    override = {"targetJobs": [{"name": "node"}, {"name": "dataset-initializer"}], "volumes": volumes}
    made = Made(PYTHON, initializer=DATASET, trainer={"numNodes": 2}, podSpecOverrides=[override])
    assert (made.warnings, list(made.companions), made.pods["node-1"]["spec"]["volumes"][1:]) == (
        (),
        ["Service"],
        volumes,
    )


@pytest.mark.parametrize(
    ("limit", "restarts", "annotations", "retries"),
    [
        (None, None, {}, 6),
        (0, None, {}, 0),
        (0, 3, {}, 3),
        (1, 2, {}, 5),
        (2**31 - 1, 2, {}, UNLIMITED_RETRIES),
        (0, None, {"shunter/retries": "2"}, 2),
        (5, 5, {"shunter/retries": "0"}, 0),
    ],
)
def test_retries(limit, restarts, annotations, retries):
    given = runtime(part(job={"backoffLimit": limit}), failurePolicy={"maxRestarts": restarts})
    made = Made(given, metadata={"annotations": annotations})
    assert made.job.retries == retries
    assert made.roles["node"].retried == "always" or not retries


def test_a_job_with_no_backoff_spends_none_of_anothers():
    made = Made(runtime(part("fetch", ""), part(job={"backoffLimit": 0})))
    assert (made.job.retries, [role.retried for role in made.job.roles]) == (6, ["always", "never"])


def test_success_policies_and_start_order():
    parts = (part("prepare", ""), part("cache", ""), part(dependsOn=[{"name": "prepare", "status": "Complete"}]))
    made = Made(
        runtime(*parts, successPolicy={"operator": "Any", "targetReplicatedJobs": ["node"]}), trainer={"numNodes": 2}
    )
    assert (made.job.success, [role.serves for role in made.job.roles]) == (Success(("node",)), [False, True, False])
    race = Made(runtime(*parts[:2], successPolicy={"operator": "Any"}, startupPolicy={"startupPolicyOrder": "InOrder"}))
    assert (race.job.success, race.roles["cache"].after_up) == (Success(("prepare", "cache"), "any"), ("prepare",))
    assert Made(runtime(*parts)).job.success is None


def test_pod_groups():
    assert Made(runtime()).workload.gang == GangRequest()
    assert Made(runtime(gang={"coscheduling": {}})).workload.gang == GangRequest(api="coscheduling", timeout_seconds=60)
    given = runtime(
        part(pod={"priorityClassName": "high"}),
        gang={"volcano": {"networkTopology": {"mode": "soft"}}},
        metadata={"annotations": {"scheduling.volcano.sh/queue-name": "q"}},
    )
    assert Made(given).workload.gang == GangRequest(
        api="volcano", queue="q", priority_class="high", network_topology={"mode": "soft"}
    )


def test_what_the_spec_says_of_the_whole_job():
    spec = {"suspend": True, "activeDeadlineSeconds": 9, "managedBy": "kueue.x-k8s.io/multikueue"}
    workload = Made(PYTHON, **spec).workload
    assert (workload.suspended, workload.job.timeout_seconds, workload.managed_by) == tuple(spec.values())
    assert Made(PYTHON, managedBy="trainer.kubeflow.org/trainjob-controller").workload.managed_by == ""


def test_a_queue_named_for_the_job_set_is_the_jobs_and_not_its_pods():
    made = Made(PYTHON, labels={QUEUE: "old-way"})
    assert made.job.queue == "old-way"
    assert QUEUE not in made.pods["node-0"]["metadata"]["labels"]
    assert Made(PYTHON, labels={QUEUE: "old-way"}, metadata={"labels": {QUEUE: "own"}}).job.queue == "own"

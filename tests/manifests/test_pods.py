import pytest

from shunter.manifests.jobs import read_job
from shunter.manifests.k8s.pods import grace_seconds, pod_use, read_pod_set
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.constraints import Toleration, TopologyRequest
from shunter.model.job import Role, TraceContext
from shunter.model.resources import CardShare, Resources
from shunter.model.workloads import ApiKind

MI = 2**20
JOB = ApiKind("batch", "v1", "Job", "jobs")


def container(name="main", requests=None, limits=None, **more):
    return {"name": name, "image": "i", "resources": {"requests": requests, "limits": limits}, **more}


def read(annotations=None, main="", **spec):
    def read_all(root):
        result = read_pod_set(root, "worker", 2, main)
        root.finish()
        return result

    template = {"metadata": {"annotations": annotations}, "spec": {"containers": [container()], **spec}}
    (role, pod_set), warnings = read_object(template, read_all)
    return role, pod_set, warnings


def job(roles=None, fields=None, **metadata):
    def read_all(root):
        result = read_job(root, JOB, "here", roles or (Role(),), **(fields or {}))
        root.finish()
        return result

    return read_object({"kind": "Job", "metadata": {"name": "j"} | metadata, "status": {"active": 1}}, read_all)


SIDECAR = container("proxy", {"cpu": "1"}, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [container("a", {"cpu": 0.5}), container("b", {"cpu": "250m"})]}, Resources(750)),
        ({"containers": [container("a", {"cpu": 1}, {"cpu": 2, "memory": "2Mi"})]}, Resources(1000, 2 * MI)),
        ({"containers": [container("a", {"cpu": "0"}, {"cpu": 2})]}, Resources()),
        (
            {
                "containers": [container("a", {"cpu": 1, "memory": "8Mi"})],
                "initContainers": [container("i", {"cpu": 3})],
            },
            Resources(3000, 8 * MI),
        ),
        ({"containers": [container("a", {"cpu": 1})], "initContainers": [SIDECAR]}, Resources(2000)),
        ({"initContainers": [SIDECAR, container("i", {"cpu": 3})]}, Resources(4000)),
        ({"initContainers": [container("i", {"cpu": 3}), SIDECAR]}, Resources(3000)),
        ({"containers": [container("a", {"cpu": 1})], "overhead": {"cpu": "100m"}}, Resources(1100)),
        ({"containers": [container("a", {"cpu": 1})], "resources": {"requests": {"cpu": 4}}}, Resources(4000)),
        (
            {"containers": [container("a", {"cpu": 1})], "resources": {"limits": {"cpu": 4, "memory": "4Mi"}}},
            Resources(1000, 4 * MI),
        ),
        ({"containers": [container(name, limits={"nvidia.com/gpu": 2}) for name in "ab"]}, Resources(gpus=4)),
        ({"containers": [container(limits={"nvidia.com/gpumem": "3k"})]}, Resources(gpus=1)),
    ],
)
def test_requests_add_up_as_the_scheduler_adds_them(spec, expected):
    role, pod_set, _ = read(**spec)
    assert role.resources == pod_use(pod_set.template["spec"]) == expected
    assert pod_set.pinned


@pytest.mark.parametrize(
    "spec",
    [{}, {"containers": 3}, {"containers": [None, {"resources": []}, container(requests={"cpu": [], "memory": -1})]}],
)
def test_a_malformed_pod_holds_nothing(spec):
    assert pod_use(spec) == Resources()


def test_hami_shares_and_other_resources():
    limits = {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000, "nvidia.com/priority": 1, "rdma/hca": 1}
    role, pod_set, _ = read({"nvidia.com/use-gputype": "A100"}, containers=[container(limits=limits)])
    assert (role.resources.gpus, role.share, role.extras) == (2, CardShare(3000 * MI), (("rdma/hca", 1),))
    assert role.constraints.cards.use_types == ("A100",)
    assert pod_set.pinned


def test_where_a_pod_may_run():
    terms = [
        {"matchExpressions": [{"key": "cards", "operator": "Gt", "values": ["4"]}]},
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]},
        {},
    ]
    role, pod_set, warnings = read(
        {"kueue.x-k8s.io/podset-required-topology": "example.com/rack"},
        nodeSelector={"zone": "a"},
        affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        tolerations=[{"key": "lost", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}],
        schedulingGates=[{"name": "shunter/admission"}],
    )
    selects = role.constraints.selects
    assert selects({"zone": "a", "cards": "8", "metadata.name": "n2"})
    assert selects({"zone": "a", "metadata.name": "n1"})
    assert not selects({"zone": "a", "metadata.name": "n2"})
    assert not selects({"zone": "b", "metadata.name": "n1"})
    assert role.constraints.tolerations == (Toleration("lost", "Exists", "", "NoExecute"),)
    assert role.constraints.topology == TopologyRequest("required", "example.com/rack")
    assert (pod_set.pinned, warnings) == (True, ())
    named = read(nodeName="n1")[0].constraints.selects
    assert (named({"metadata.name": "n1"}), named({"metadata.name": "n2"})) == (True, False)


@pytest.mark.parametrize(
    "spec",
    [
        {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}},
        {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]}}},
        {"topologySpreadConstraints": [{"maxSkew": 1}]},
        {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]},
        {"schedulerName": "volcano"},
        {"schedulingGates": [{"name": "example.com/wait"}]},
    ],
)
def test_what_placement_does_not_model_is_left_to_the_scheduler(spec):
    _, pod_set, warnings = read({"kueue.x-k8s.io/podset-required-topology": "rack"}, **spec)
    assert not pod_set.pinned
    assert "the topology may not hold" in warnings[0]


def test_the_main_container_and_the_grace_period():
    both = [container("a"), container("b")]
    default = {"kubectl.kubernetes.io/default-container": "b"}
    assert read(containers=both, main="absent")[1].container == "a"
    assert read(default, containers=both)[1].container == "b"
    assert read(default, containers=both, main="a")[1].container == "a"
    quick = read(terminationGracePeriodSeconds=2.0)[1]
    assert (grace_seconds({"a": quick}), grace_seconds({"a": quick, "b": read()[1]})) == (2, 30)


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"containers": []}, "spec.containers: is required"),
        ({"nodeselector": {}}, "spec.nodeselector: unknown field (did you mean 'nodeSelector'?)"),
        ({"containers": [container(comand=["x"])]}, "comand: unknown field (did you mean 'command'?)"),
        ({"containers": [container(command="python a.py")]}, "command: must be a list"),
        ({"containers": [container(env=[{"name": "A", "value": 1}])]}, "env[0].value: must be text"),
        ({"containers": [container(), container()]}, "'main' is listed twice"),
        ({"containers": [container(limits={"gpu": 1})]}, "unknown resource (did you mean 'nvidia.com/gpu'?)"),
        ({"containers": [container(limits={"memory": "8GB"})]}, "limits.memory: '8GB' is not a quantity"),
        ({"containers": [container("a", {"cpu": 2}, {"cpu": 1})]}, "requests.cpu: 2 is above the limit, 1"),
        ({"containers": [container(limits={"nvidia.com/gpu": 0.5})]}, "must be a whole number of cards"),
        ({"resourceClaims": [{"name": "gpu"}]}, "spec.resourceClaims[0]: must have exactly one of"),
    ],
)
def test_a_mistake_is_named(spec, problem):
    with pytest.raises(ManifestError) as raised:
        read(**spec)
    (only,) = raised.value.problems
    assert problem in only


def test_a_job_as_the_server_returns_it():
    uid = "0a1b2c3d-0000-4000-8000-123456789abc"
    read_back, warnings = job(
        fields={"timeout_seconds": 60, "retries": 6},
        namespace="ns",
        uid=uid,
        managedFields=[{"manager": "kubectl"}],
        labels={
            "kueue.x-k8s.io/queue-name": "q",
            "kueue.x-k8s.io/priority-class": "high",
            "kueue.x-k8s.io/max-exec-time-seconds": "90",
        },
        annotations={
            "shunter/record": "{}",
            "shunter/asked": "1",
            "kubectl.kubernetes.io/last-applied-configuration": "{}",
            "shunter/retries": "2",
            "shunter/autoscaled": "true",
        },
    )
    assert (read_back.namespace, read_back.queue, read_back.priority_class) == ("ns", "q", "high")
    assert (read_back.timeout_seconds, read_back.retries, read_back.roles[0].placed) == (60, 2, False)
    assert read_back.uid == read_back.trace.trace_id == uid.replace("-", "")
    assert set(read_back.annotations) == {"shunter/retries", "shunter/autoscaled"}
    assert (read_back.framework, warnings) == ("batch/Job", ())


def test_a_job_before_the_server_has_named_it():
    annotations = {"shunter/traceparent": f"00-{'a' * 32}-{'b' * 16}-00", "shunter/priority": "-5"}
    read_back, _ = job(name=None, generateName="train-", annotations=annotations)
    assert (read_back.name, read_back.namespace, len(read_back.uid)) == ("train-xxxxx", "here", 32)
    assert (read_back.priority, read_back.priority_class) == (-5, "")
    assert read_back.trace == TraceContext("a" * 32, "b" * 16, sampled=False)


def test_keys_that_do_nothing_are_warned_of():
    _, warnings = job(
        labels={"kueue.x-k8s.io/queuename": "q"},
        annotations={"kueue.x-k8s.io/queue-name": "q", "shunter/retry": "1", "shunter/traceparent": "no"},
    )
    for words in ("mean 'queue-name'", "belongs under metadata.labels", "mean 'retries'", "not a W3C traceparent"):
        assert sum(words in warning for warning in warnings) == 1


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"name": None}, "metadata.name: is required"),
        ({"annotations": {"shunter/retries": "many"}}, "must be a whole number from 0"),
        ({"labels": {"kueue.x-k8s.io/max-exec-time-seconds": "0"}}, "must be a whole number from 1"),
        ({"roles": (Role("a", 9000), Role("b", 1001))}, "asks for 10001 pods, and a job may have 10000"),
    ],
)
def test_bad_metadata_is_named(arguments, problem):
    with pytest.raises(ManifestError, match=problem):
        job(**arguments)

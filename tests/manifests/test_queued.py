"""Reading batch Jobs, external frameworks and plain pods, and what admission and the webhooks do to them."""

import copy

import pytest
import yaml

from shunter.manifests.integrations import batch, pods
from shunter.manifests.integrations.admitted import apply_merge, pin_to_node, plan_merge, undo_merge
from shunter.manifests.integrations.frameworks import TRAINING_APIS, read_frameworks
from shunter.manifests.integrations.webhook import check_new, check_update, hold_patch
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import with_value
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.constraints import Toleration
from shunter.model.errors import InvalidInputError
from shunter.model.queues import Catalog, ResourceFlavor
from shunter.model.resources import Assignment, Charge, Grant
from shunter.model.status import JobStatus
from shunter.model.text import decode_text
from tests.harness import ROOT
from tests.manifests.queued_samples import (
    GATE,
    KUEUE,
    QUEUE,
    RENDER_SETTING,
    job,
    job_set,
    owned,
    pod,
    ray_job,
    render,
    template,
)

FRAMEWORKS = read_frameworks([RENDER_SETTING])
MIN_PARALLELISM, FOLLOW = f"{KUEUE}job-min-parallelism", f"{KUEUE}job-completions-equal-parallelism"


def framework_of(manifest):
    return next(each for each in FRAMEWORKS if each.api.kind == manifest["kind"])


def read(manifest):
    return read_object(manifest, lambda root: framework_of(manifest).read(root, "default"))[0]


def sizes(manifest):
    return [(role.name, role.replicas, role.resources.cpu_millis) for role in read(manifest).job.roles]


@pytest.mark.parametrize(
    ("manifest", "roles"),
    [
        (job(), [("main", 1, 1000)]),
        (job(parallelism=5), [("main", 5, 1000)]),
        (job(parallelism=5, completions=3), [("main", 3, 1000)]),
        (job(completions=9), [("main", 1, 1000)]),
        (job_set(), [("driver", 1, 500), ("workers", 4, 250)]),
        (ray_job(), [("head", 1, 500), ("small-group", 2, 250), ("submitter", 1, 500)]),
        (
            ray_job(submitterPodTemplate=template("2")),
            [("head", 1, 500), ("small-group", 2, 250), ("submitter", 1, 2000)],
        ),
        (ray_job(submissionMode="SidecarMode"), [("head", 1, 1000), ("small-group", 2, 250)]),
        (ray_job(submissionMode="HTTPMode"), [("head", 1, 500), ("small-group", 2, 250)]),
        (
            with_value(ray_job(), ("spec", "rayClusterSpec", "workerGroupSpecs", 0, "suspend"), True),
            [("head", 1, 500), ("submitter", 1, 500)],
        ),
        (render(), [("director", 1, 500), ("light", 2, 500)]),
    ],
)
def test_roles(manifest, roles):
    assert sizes(manifest) == roles


def test_names_that_read_alike_stay_apart():
    manifest = render()
    manifest["spec"]["crews"] |= {name: {"pod": template()} for name in ("light", "1st", "é")}
    assert [name for name, *_ in sizes(manifest)] == ["director", "pods-1st", "light", "light-3", "pods"]


def test_a_numbered_name_does_not_take_the_place_of_another_role():
    manifest = ray_job()
    groups = [{"groupName": name, "template": template()} for name in ("w-3", "w", "W")]
    manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"] = groups
    assert [name for name, *_ in sizes(manifest)] == ["head", "w-3", "w", "w-4", "submitter"]


def test_a_role_named_by_a_field_is_queued_under_the_name_by_which_it_is_admitted():
    setting = RENDER_SETTING.replace("role: director", "roleFrom: metadata.name")
    setting = setting[: setting.index("  - each:")] + setting[setting.index("succeeded:") :]
    framework, film = read_frameworks([setting])[-1], render("noir")
    workload, _ = read_object(film, lambda root: framework.read(root, "default"))
    assert list(workload.pod_sets) == [part.role for part in framework.parts(film)] == ["noir"]


def test_a_job_is_never_retried_by_the_queue():
    manifest = job(backoffLimit=6, annotations={"shunter/retries": "3"})
    assert read(manifest).job.retries == 0
    assert "Shunter does not restart a Job" in check_new(manifest, FRAMEWORKS, "default")[0]


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        (job(parallelism=0), "spec: asks for no pods"),
        (job(parallelism="3"), "spec.parallelism: must be a number"),
        (job(parallelism=20_000), "asks for 20000 pods"),
        (
            job(parallelism=3, annotations={MIN_PARALLELISM: "4"}),
            "job-min-parallelism]: must be a whole number from 1 to 3",
        ),
        (job(parallelism=3, annotations={MIN_PARALLELISM: "²"}), "job-min-parallelism]: must be a whole number"),
        (job(parallelism=3, completions=3, annotations={FOLLOW: "true"}), "needs completionMode Indexed"),
        (job(annotations={FOLLOW: "yes"}), 'must be "true" or "false"'),
        (
            with_value(job_set(), ("metadata", "annotations", MIN_PARALLELISM), "1"),
            "only a batch Job can start with fewer pods than it asks for",
        ),
        (
            with_value(job_set(), ("spec", "replicatedJobs", 1, "replicas"), -1),
            "spec.replicatedJobs[1].replicas: must be",
        ),
        (ray_job(shutdownAfterJobFinishes=False), "spec.shutdownAfterJobFinishes: must be true"),
        (ray_job(clusterSelector={"ray.io/cluster": "old"}), "spec.clusterSelector: a job on an existing Ray cluster"),
        (with_value(render(), ("spec", "director"), None), "spec.director: is required"),
        (pod(group="g", of="two"), "pod-group-total-count]: must say how many pods"),
        (pod(annotations={pods.GROUP_COUNT: "2"}), "needs the label kueue.x-k8s.io/pod-group-name"),
        (pod(nodeName="a"), "spec.nodeName: a pod that names its node cannot wait"),
    ],
)
def test_what_cannot_be_queued_is_refused_by_field(manifest, problem):
    with pytest.raises(ManifestError) as refusal:
        check_new(manifest, FRAMEWORKS, "default")
    assert len(refusal.value.problems) == 1
    assert problem in str(refusal.value)


@pytest.mark.parametrize("key", ["prebuilt-workload-name", "elastic-job"])
def test_what_is_not_honoured_is_named(key):
    (warning,) = check_new(pod(group="g", annotations={KUEUE + key: "true"}), FRAMEWORKS, "default")
    assert f"{key}]: ignored" in warning


@pytest.mark.parametrize(
    ("manifest", "status", "end"),
    [
        (
            job(),
            {"conditions": [{"type": "Complete", "status": "False"}, {"type": "FailureTarget", "status": "True"}]},
            None,
        ),
        (job(), {"conditions": [{"type": "Failed", "status": "True", "message": "too often"}]}, (False, "too often")),
        (job_set(), {"conditions": [{"type": "Completed", "status": "True", "reason": "AllDone"}]}, (True, "AllDone")),
        (job_set(), {"conditions": "none"}, None),
        (ray_job(), {"jobDeploymentStatus": "Retrying", "jobStatus": "FAILED"}, None),
        (
            ray_job(),
            {"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED", "message": "by hand"},
            (False, "by hand"),
        ),
        (render(), {"phase": "Lost"}, (False, "status.phase is Lost")),
    ],
)
def test_ends(manifest, status, end):
    found = framework_of(manifest).end(manifest | {"status": status})
    assert (found and found[:2]) == end


@pytest.mark.parametrize(
    ("spec", "succeeded", "needed"),
    [({"completions": 10}, 7, 3), ({"completions": 10}, 8, 2), ({"completions": 10}, 10, 0), ({}, 1, 2)],
)
def test_a_job_needs_fewer_pods_near_its_end(spec, succeeded, needed):
    assert batch.pods_needed({"parallelism": 3} | spec, succeeded) == needed


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("kind: Render.v1.film.example.com", "kind: Render", "my.yaml:1: kind: 'Render' is not Kind.version.group"),
        ("kind: Render.v1.film.example.com", "kind: Job.v1.batch", "my.yaml:1: kind: Shunter knows Job already"),
        ("plural: renders", "plural: Renders", "my.yaml:2: plural: 'Renders' is not the kind's plural"),
        ("suspend:", "suspended:", "my.yaml:3: suspended: unknown field (did you mean 'suspend'?)"),
        ("spec.crews", "spec.crews[*]", "my.yaml:7: pods[1].each: must be keys joined by dots"),
        ("replicas: size", "replicas: 3", "my.yaml:9: pods[1].replicas: must name the field that holds the count"),
        ("    template: pod\n", "", "my.yaml:7: pods[1].template: is required"),
        (
            "- when: {status.phase: Done}",
            "- message: status.detail",
            "my.yaml:11: succeeded[0]: needs `condition: TYPE`",
        ),
        ("Done}", "{a: b}}", "my.yaml:11: succeeded[0].when[status.phase]: must be a value or a list"),
        (RENDER_SETTING, "# nothing\n", "my.yaml: describes no framework"),
        (
            RENDER_SETTING,
            RENDER_SETTING + "---\n" + RENDER_SETTING.replace("size", "count"),
            "my.yaml:16: kind: Render is described twice",
        ),
    ],
)
def test_a_bad_setting_is_named_by_file_line_and_field(old, new, problem):
    with pytest.raises(ManifestError) as refusal:
        read_frameworks([RENDER_SETTING.replace(old, new)], ["my.yaml"])
    assert [each[: len(problem)] for each in refusal.value.problems] == [problem]


def test_a_setting_as_windows_saves_it_reads_the_same():
    assert read_frameworks([decode_text(RENDER_SETTING.replace("\n", "\r\n").encode("utf-8-sig"), "q")]) == FRAMEWORKS


def test_a_setting_replaces_a_built_in_one():
    frameworks = read_frameworks([RENDER_SETTING.replace("Render.v1.film.example.com", "JobSet.v1.jobset.x-k8s.io")])
    assert [each.api.api_version for each in frameworks if each.api.kind == "JobSet"] == ["jobset.x-k8s.io/v1"]


def test_every_training_kind_is_known_as_an_owner():
    assert set(TRAINING_APIS) == {kind.api for kind in TRAINING_KINDS.values()}


def admitted(manifest, count=None):
    asked = read(manifest).job
    plan = tuple(Assignment(each.step, "a", each.role.resources) for each in asked.replicas())[:count]
    grant = Grant("q", {role.name: (Charge("spot", "cpu", 1),) for role in asked.roles})
    flavor = ResourceFlavor(
        name="spot", node_labels={"pool": "spot", "os": "x"}, tolerations=(Toleration("spot", "Exists"),)
    )
    merge = plan_merge(
        framework_of(manifest), manifest, asked, JobStatus(attempt=1, plan=plan, grant=grant), Catalog([flavor])
    )
    return apply_merge(framework_of(manifest), manifest, merge, asked.uid), merge


def test_a_merge_adds_to_what_the_user_wrote():
    own = {"key": "own", "operator": "Exists"}
    rack = {f"{KUEUE}podset-required-topology": "rack"}
    manifest = job(template=template("1", rack, nodeSelector={"os": "x"}, tolerations=[own]))
    started, merge = admitted(manifest)
    spec = started["spec"]["template"]["spec"]
    assert spec["nodeSelector"] == {"os": "x", "pool": "spot"}
    assert spec["tolerations"] == [own, {"key": "spot", "operator": "Exists"}]
    assert spec["schedulingGates"] == [GATE]
    assert undo_merge(framework_of(manifest), started, merge) == manifest


@pytest.mark.parametrize("manifest", [job(), job_set(), ray_job(), render()], ids=lambda each: each["kind"])
def test_a_job_reads_the_same_before_and_after_admission(manifest):
    untouched, framework = copy.deepcopy(manifest), framework_of(manifest)
    started, merge = admitted(manifest)
    assert manifest == untouched
    assert undo_merge(framework, started, merge) == manifest
    assert read(started).job != read(manifest).job == read(undo_merge(framework, started, merge)).job
    assert apply_merge(framework, started, merge, read(manifest).job.uid) == started


def test_a_partial_admission_is_undone_unless_the_user_has_chosen_another_size():
    manifest = job(
        parallelism=8, completions=8, completionMode="Indexed", annotations={MIN_PARALLELISM: "2", FOLLOW: "true"}
    )
    started, merge = admitted(manifest, 3)
    assert (started["spec"]["parallelism"], started["spec"]["completions"]) == (3, 3)
    assert read(undo_merge(framework_of(manifest), started, merge)).job == read(manifest).job
    started["spec"] |= {"parallelism": 5, "completions": 5}
    assert sizes(undo_merge(framework_of(manifest), started, merge)) == [("main", 5, 1000)]


def test_a_pin_narrows_each_term():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    narrowed = pin_to_node(pod(affinity={"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}), "n")
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    assert narrowed["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [each | pin for each in terms]


def group(*members):
    return pods.read_group(
        "g", members, [pods.read_group_member(each) for each in members], pods.group_size(members[0])
    ).job


def test_a_group_has_a_role_for_each_shape():
    members = [pod(name, cpu, group="g", of=3) for name, cpu in (("a", "1"), ("b", "2"), ("c", "1000m"))]
    assert sorted((role.replicas, role.resources.cpu_millis) for role in group(*members).roles) == [
        (1, 2000),
        (2, 1000),
    ]
    assert group(*members).roles == group(*reversed(members)).roles
    assert group(*members).name == "g"


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([pod(group="g")], "has 1 of its 2 pods, and waits for the rest"),
        ([pod(group="g"), pod(group="g", of=3)], "differ in kueue.x-k8s.io/pod-group-total-count: 2, 3"),
        ([pod(group="g"), pod(group="g", queue="other")], "differ in kueue.x-k8s.io/queue-name: main, other"),
    ],
)
def test_a_group_that_is_not_whole_says_so(members, reason):
    with pytest.raises(InvalidInputError, match=reason):
        group(*members)


def held(manifest, **options):
    return [(each["path"], each["value"]) for each in hold_patch(manifest, FRAMEWORKS, **options)]


def test_what_bears_the_label_is_held_at_creation():
    assert held(job(suspend=False)) == [("/spec/suspend", True)]
    assert held(with_value(render(), ("spec", "policy"), None)) == [("/spec/policy", {"paused": True})]
    assert held(pod(gates=[{"name": "other"}])) == [("/spec/schedulingGates", [{"name": "other"}, GATE])]
    in_system = with_value(job(suspend=False), ("metadata", "namespace"), "kube-system")
    for manifest in (job(), pod(), job(suspend=False, queue=None), in_system, owned(job(suspend=False), job_set())):
        assert held(manifest) == []


def test_only_a_controllers_own_pod_passes_as_part_of_a_job():
    marked, gated = pod(gates=(), labels={"shunter/job-uid": "0"}), [("/spec/schedulingGates", [GATE])]
    assert held(owned(marked, job())) == []
    assert held(owned(marked, job()), trusted=False) == gated
    assert held(marked) == gated
    assert held(owned(pod(gates=()), job())) == gated


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        (job(), job(queue="other"), None),
        (job(), job(queue=None, suspend=False), None),
        (job(suspend=False), job(), None),
        (job(suspend=False), job(suspend=False, labels={f"{KUEUE}priority-class": "high"}), None),
        (owned(job(), job_set()), owned(job(suspend=False), job_set()), None),
        (
            job(annotations={f"{KUEUE}admission-gated-by": "a,b"}),
            job(annotations={f"{KUEUE}admission-gated-by": "b"}),
            None,
        ),
        (pod(), pod(queue="other"), None),
        (job(), job(suspend=False), "spec.suspend"),
        (job(suspend=False), job(queue="other"), f"metadata.labels[{QUEUE}]"),
        (job(suspend=False), job(suspend=False, queue=None), f"metadata.labels[{QUEUE}]"),
        (job(), owned(job(), job_set()), "metadata.ownerReferences"),
        (
            job(),
            job(annotations={f"{KUEUE}admission-gated-by": "a"}),
            f"metadata.annotations[{KUEUE}admission-gated-by]",
        ),
        (pod(), pod(gates=()), "spec.schedulingGates"),
        (pod(gates=()), pod(gates=(), queue=None), f"metadata.labels[{QUEUE}]"),
        (pod(), pod(labels={"shunter/job-uid": "0"}), "metadata.labels[shunter/job-uid]"),
    ],
)
def test_updates(old, new, field):
    assert [each.split(": ")[0] for each in check_update(old, new, FRAMEWORKS)] == ([field] if field else [])


def test_kueues_examples(corpus):
    outcomes = {}
    for path in sorted((corpus / "kueue" / "examples").rglob("*.yaml")):
        for manifest in filter(None, yaml.safe_load_all(path.read_text())):
            if manifest["kind"] in ("Job", "JobSet", "RayJob", "Pod", "Deployment"):
                try:
                    outcomes[path.name] = check_new(manifest, FRAMEWORKS, "default")
                except ManifestError as error:
                    outcomes[path.name] = error.problems
    assert len(outcomes) == 9
    assert [name for name, remarks in outcomes.items() if remarks] == []


def test_the_manuals_setting_is_the_one_that_is_tested():
    assert f"```yaml\n{RENDER_SETTING}```" in (ROOT / "docs/guides/other-jobs.md").read_text()

"""External frameworks. The tests stand in for their controllers, making pods from the templates as those do."""

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import stays, wait_until
from tests.cluster.plane.training import shut_down
from tests.cluster.queueing import HIGH, RACK, furnish, make_queue, open_crd, reaches, told
from tests.manifests.queued_samples import KUEUE, QUEUE, RENDER_SETTING, job, job_set, owned, ray_job, render


def crd(kind, version, group):
    return open_crd(kind, f"{kind.lower()}s", f"{group}/{version}")


@pytest.fixture(scope="module", autouse=True)
def running(plane, crds, cluster, module_kubelet, module_operator, tmp_path_factory):
    kinds = ("Render", "v1", "film.example.com"), ("JobSet", "v1alpha2", "jobset.x-k8s.io"), ("RayJob", "v1", "ray.io")
    plane.install_crds(*(crd(*kind) for kind in kinds))
    furnish(cluster, module_kubelet)
    module_kubelet.automate()
    setting = tmp_path_factory.mktemp("setting") / "render.yaml"
    setting.write_text(RENDER_SETTING)
    return module_operator("--framework", setting)


def make_pods(kube, template, *names, labels=None, **spec):
    metadata = template.get("metadata", {})
    metadata = metadata | {"labels": metadata.get("labels", {}) | (labels or {})}
    for name in names:
        pod = {"metadata": metadata | {"name": name}, "spec": template["spec"] | spec}
        kube.create({"apiVersion": "v1", "kind": "Pod"} | pod)


def set_status(kube, kind, name, **status):
    kube.patch(kind, name, {"status": status}, subresource="status")


def test_a_framework_of_ones_own_is_admitted_preempted_and_counted(kube, running):
    make_queue(kube, {"spot": 2})
    written = kube.create(render())
    spec = reaches(kube, "Render", "film", "Starting")["spec"]
    assert spec["policy"] == {"paused": False}
    make_pods(kube, spec["director"], "director")
    make_pods(kube, spec["crews"]["Light"]["pod"], "light-a", "light-b")
    reaches(kube, "Render", "film", "Running")
    assert {pod["spec"]["nodeName"] for pod in kube.pods(3)} == {"spot"}

    kube.create(job("urgent", "2", labels=HIGH))
    kube.wait("Render", "film", lambda now: now["spec"]["policy"]["paused"])
    for name in ("director", "light-a", "light-b"):
        assert kube.get("Job", "urgent")["spec"]["suspend"]
        kube.delete("Pod", name)
    assert reaches(kube, "Render", "film", "Queued")["spec"] == written["spec"]
    kube.delete("Job", reaches(kube, "Job", "urgent", "Running"))

    reaches(kube, "Render", "film", "Starting", attempt=2)
    set_status(kube, "Render", "film", phase="Crashed", detail="the lights went out")
    assert read_record(reaches(kube, "Render", "film", "Failed")).status().end.message == "the lights went out"
    assert running.metric("shunter_workloads_total", framework="film.example.com/Render") == 1


def test_a_job_set_whose_jobs_run_in_turn_is_one_running_job(kube, running):
    make_queue(kube, {"steady": "1500m"})
    kube.create(job_set())
    started = reaches(kube, "JobSet", "set", "Starting")
    driver = started["spec"]["replicatedJobs"][0]["template"]["spec"]
    driver["template"]["metadata"]["labels"][QUEUE] = "main"
    kube.create(owned(job("set-driver", suspend=False, **driver), started))
    reaches(kube, "JobSet", "set", "Running")
    child = kube.get("Job", "set-driver")
    assert not child["spec"]["suspend"] and not read_record(child) and not read_record(kube.pods(1)[0])

    done = {"type": "Completed", "status": "True", "reason": "AllJobsCompleted"}
    set_status(kube, "JobSet", "set", conditions=[done])
    reaches(kube, "JobSet", "set", "Complete")
    assert running.metric("shunter_workloads_total", framework="jobset.x-k8s.io/JobSet") == 1


def test_a_job_set_gives_back_the_quota_of_finished_jobs_and_queues_for_it_if_they_restart(kube):
    make_queue(kube, {"steady": "1500m"})
    kube.create(job_set())
    reaches(kube, "JobSet", "set", "Starting")
    kube.create(job("next"))
    reaches(kube, "Job", "next", "Queued")
    done = [{"name": "driver", "succeeded": 1}, {"name": "workers", "succeeded": 1}]
    set_status(kube, "JobSet", "set", replicatedJobsStatus=done)
    reaches(kube, "Job", "next", "Running")

    kube.patch("JobSet", "set", {"metadata": {"annotations": {"shunter/suspend": "true"}}})
    reaches(kube, "JobSet", "set", "Suspended")
    kube.patch("JobSet", "set", {"metadata": {"annotations": {"shunter/suspend": None}}})
    plan = read_record(reaches(kube, "JobSet", "set", "Starting", attempt=2)).status().plan
    assert [place.role for place in plan] == ["workers"] * 2

    set_status(kube, "JobSet", "set", replicatedJobsStatus=[], restarts=1)
    record = read_record(reaches(kube, "JobSet", "set", "Queued", attempt=2))
    assert record.job.replica_count == 5


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize("kind", ["JobSet", "RayJob"])
def test_a_pod_that_exits_0_on_being_interrupted_is_no_success(kube, module_kubelet, kind, is_replaced):
    make_queue(kube, {"steady": 2})
    kube.create(job_set("j") if kind == "JobSet" else ray_job("j", submissionMode="HTTPMode"))
    spec = reaches(kube, kind, "j", "Starting")["spec"]
    if kind == "JobSet":
        template = spec["replicatedJobs"][1]["template"]["spec"]["template"]
        make_pods(kube, spec["replicatedJobs"][0]["template"]["spec"]["template"], "driver")
        make_pods(kube, template, "third", "fourth")
        template["metadata"]["labels"]["batch.kubernetes.io/job-name"] = "j-workers-0"
        done = {"conditions": [{"type": "Completed", "status": "True"}]}
    else:
        template = spec["rayClusterSpec"]["workerGroupSpecs"][0]["template"]
        make_pods(kube, spec["rayClusterSpec"]["headGroupSpec"]["template"], "head")
        done = {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}

    def start(name, index):
        template["metadata"]["annotations"] = {"batch.kubernetes.io/job-completion-index": index}
        make_pods(kube, template, name)
        kube.wait("Pod", name, lambda now: now["status"]["phase"] == "Running")

    start("victim", "0")
    start("other", "1")
    reaches(kube, kind, "j", "Running")
    shut_down(module_kubelet, kube.get("Pod", "victim"), 0)
    kube.delete("Pod", "victim")
    # Another kind's watch may be ahead of that on pods, so each step waits for the record.
    kube.wait(kind, "j", lambda now: "unmended" in read_record(now).memo)
    if is_replaced:
        start("replacement", "0")
        kube.wait(kind, "j", lambda now: "unmended" not in read_record(now).memo)
    set_status(kube, kind, "j", **done)
    end = read_record(reaches(kube, kind, "j", "Complete" if is_replaced else "Failed")).status().end
    assert is_replaced or (end.reason == "Lost" and "pod victim was stopped by its node" in end.message)


def test_a_ray_job_that_loses_its_head_is_queued_again(kube, module_kubelet):
    make_queue(kube, {"steady": 1})
    kube.create(ray_job(submissionMode="HTTPMode"))
    cluster = reaches(kube, "RayJob", "ray", "Starting")["spec"]["rayClusterSpec"]
    make_pods(kube, cluster["headGroupSpec"]["template"], "head")
    make_pods(kube, cluster["workerGroupSpecs"][0]["template"], "one", "two")
    reaches(kube, "RayJob", "ray", "Running")
    shut_down(module_kubelet, kube.get("Pod", "head"), 143)
    status = read_record(kube.wait("RayJob", "ray", lambda now: now["spec"]["suspend"])).status()
    assert "pod head was stopped by its node" in status.last_eviction.message


def test_the_jobs_of_an_evicted_job_set_lose_its_flavor(kube):
    make_queue(kube, {"spot": "1500m"})
    kube.create(job_set())
    started = reaches(kube, "JobSet", "set", "Starting")
    driver = started["spec"]["replicatedJobs"][0]["template"]["spec"]
    driver["template"]["spec"]["nodeSelector"]["kubernetes.io/os"] = "linux"
    labels = {"jobset.sigs.k8s.io/jobset-name": "set"}
    kube.create(owned(job("set-driver", queue=None, labels=labels, suspend=False, **driver), started))
    kube.pods(1)
    kube.patch("JobSet", "set", {"metadata": {"annotations": {"shunter/suspend": "true"}}})
    kube.wait("JobSet", "set", lambda now: now["spec"]["suspend"])
    kube.patch("Job", "set-driver", {"spec": {"suspend": True}})
    child = kube.wait("Job", "set-driver", lambda now: "pool" not in now["spec"]["template"]["spec"]["nodeSelector"])
    spec = child["spec"]["template"]["spec"]
    assert (spec["nodeSelector"], spec.get("tolerations")) == ({"kubernetes.io/os": "linux"}, None)


def test_naming_an_owner_or_a_job_gets_no_more_than_its_quota(kube):
    make_queue(kube, {"steady": 1})
    waiting = kube.create(job_set())
    kube.create(owned(job("stowaway", suspend=False), waiting))
    kube.wait("Job", "stowaway", lambda now: now["spec"]["suspend"])
    wait_until(lambda: told(kube, "stowaway", "part of JobSet 'set', which no queue has admitted"))

    kube.create(render(crew=0))
    director = reaches(kube, "Render", "film", "Starting")["spec"]["director"]
    make_pods(kube, director, "one", "two", labels={QUEUE: "main"}, schedulingGates=[{"name": "shunter/admission"}])
    reaches(kube, "Render", "film", "Running")
    stays(lambda: kube.get("Pod", "two")["spec"].get("schedulingGates"), "the second pod's gate", 0.5)


def test_a_ray_job_is_charged_for_its_submitter_and_may_end_before_any_pod_is_seen(kube, running):
    make_queue(kube, {"steady": "1500m"})
    counted = running.metric("shunter_workloads_total", framework="ray.io/RayJob")
    kube.create([ray_job(), ray_job("kept", shutdownAfterJobFinishes=False, suspend=False)])
    spec = reaches(kube, "RayJob", "ray", "Starting")["spec"]
    assert spec["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["nodeSelector"] == {"pool": "steady"}
    assert not spec["suspend"] and "submitterPodTemplate" not in spec
    wait_until(lambda: told(kube, "kept", "spec.shutdownAfterJobFinishes: must be true"))
    kube.wait("RayJob", "kept", lambda now: now["spec"]["suspend"])
    reaches(kube, "Job", kube.create(job("next", "100m")), "Queued")
    set_status(kube, "RayJob", "ray", jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
    reaches(kube, "RayJob", "ray", "Complete")
    reaches(kube, "Job", "next", "Running")
    assert running.metric("shunter_workloads_total", framework="ray.io/RayJob") == counted + 1


def test_an_interactive_ray_job_that_waits_for_its_user_can_be_evicted(kube):
    make_queue(kube, {"steady": 1})
    kube.create(ray_job(submissionMode="InteractiveMode"))
    reaches(kube, "RayJob", "ray", "Starting")
    set_status(kube, "RayJob", "ray", jobDeploymentStatus="Waiting")
    kube.create(job("urgent", labels=HIGH))
    assert kube.wait("RayJob", "ray", lambda now: now["status"]["jobDeploymentStatus"] == "Suspending")["spec"][
        "suspend"
    ]


def test_a_pin_that_does_not_hold_is_planned_again(kube, module_kubelet):
    make_queue(kube, {"racked": 1})
    manifest = render(crew=0)
    manifest["spec"]["director"]["metadata"] = {"annotations": {f"{KUEUE}podset-required-topology": RACK}}
    kube.create(manifest)
    started = reaches(kube, "Render", "film", "Starting")
    (planned,) = read_record(started).status().plan
    module_kubelet.cordon(planned.node)
    make_pods(kube, started["spec"]["director"], "director")
    kube.wait("Render", "film", lambda now: now["spec"]["policy"]["paused"])
    kube.delete("Pod", "director")
    started = reaches(kube, "Render", "film", "Starting", attempt=2)
    make_pods(kube, started["spec"]["director"], "director")
    reaches(kube, "Render", "film", "Running")
    assert kube.pods(1)[0]["spec"]["nodeName"] != planned.node
    module_kubelet.cordon(planned.node, False)


def test_a_forced_cancel_does_not_wait_for_the_controller(kube):
    make_queue(kube, {"steady": 1})
    kube.create(render(crew=0))
    make_pods(kube, reaches(kube, "Render", "film", "Starting")["spec"]["director"], "director")
    reaches(kube, "Render", "film", "Running")
    kube.patch("Render", "film", {"metadata": {"annotations": {"shunter/cancel": "force"}}})
    wait_until(lambda: not kube.get("Pod", "director"), "its deletion", 20)
    assert reaches(kube, "Render", "film", "Cancelled")["spec"]["policy"]["paused"]


def test_a_job_set_that_kueue_started_is_adopted_with_its_pods(kube, running):
    make_queue(kube, {"steady": 1})
    running.kill()
    manifest = job_set()
    manifest["spec"]["suspend"] = False
    for each, count in zip(manifest["spec"]["replicatedJobs"], (1, 4), strict=True):
        template = each["template"]["spec"]["template"]
        template["metadata"] = {"labels": {f"{KUEUE}podset": each["name"]}, "annotations": {f"{KUEUE}workload": "w"}}
        template["spec"]["nodeSelector"] = {"pool": "steady"}
        make_pods(kube, template, *(f"{each['name']}-{index}" for index in range(count)))
    written = kube.create(manifest)
    kube.pods(5)
    running.start()
    adopted = reaches(kube, "JobSet", "set", "Running")
    assert adopted["spec"] == written["spec"]
    assert all(step.bound for step in read_record(adopted).status().steps.values())
    kube.create(job("next", "100m"))
    reaches(kube, "Job", "next", "Queued")

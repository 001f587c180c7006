"""The labelled jobs of every framework, and the jobs and pods that are part of them."""

from collections.abc import Container, Sequence
from functools import partial

from shunter.kube.pods.cache import has_ended, owners_of
from shunter.kube.pods.disruptions import disruption_of
from shunter.kube.record import uid_of
from shunter.manifests.integrations.common import EXEMPT_NAMESPACE, annotation_of, is_gated, job_owner, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS, Framework
from shunter.manifests.k8s.names import JOB_UID, QUEUE, STEP
from shunter.manifests.parsing.paths import at
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import JobKey, OperatorContext

_KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"
"""Kueue puts it on the templates of a job that it starts."""


class JobIndex:
    """An index of the labelled jobs, by which a job's owner, child jobs and pods are found."""

    def __init__(self, context: OperatorContext, frameworks: Sequence[Framework]) -> None:
        self._wake, self._pods = context.wake, context.pods
        self._exempt = (EXEMPT_NAMESPACE, context.options.system_namespace)
        self.frameworks = frameworks
        self._kinds = [each.api for each in frameworks]
        self._jobs: dict[tuple[str, str], tuple[Framework, Object]] = {}
        self._children: dict[str, set[JobKey]] = {}
        self._pods_by_workload: dict[tuple[str, str], dict[str, Object]] = {}
        self._jobs_by_workload: dict[tuple[str, str], JobKey] = {}
        self._counted: dict[str, set[str]] = {}
        self._pods.listen(self._pod_changed)
        for each in frameworks:
            context.watches.add(each.api, partial(self._changed, each), selector=QUEUE, required=each.is_batch_job)

    def is_exempt(self, namespace: str) -> bool:
        """Tell whether nothing in this namespace is queued."""
        return namespace in self._exempt

    def owner_of(self, manifest: Object) -> Object | None:
        """Return the owner reference to the job that this job is part of, or None."""
        owner = job_owner(manifest, self._kinds)
        return owner[1] if owner else None

    def may_run(self, namespace: str, owner: Object) -> bool:
        """Tell whether this owner is a queued job that has been started, so that its child jobs may run."""
        framework, manifest = self._jobs.get((namespace, owner["uid"].replace("-", "")), (None, {}))
        if framework is None or framework.is_suspended(manifest) or framework.end(manifest):
            return False
        outer = self.owner_of(manifest)
        return outer is None or (
            not framework.wraps and bool(self.wrapper_of(manifest)) and self.may_run(namespace, outer)
        )

    def wrapper_of(self, manifest: Object) -> Object | None:
        """Return the owner reference to the queued job, such as an AppWrapper, that has this object as a component."""
        owner = self.owner_of(manifest)
        known = self._jobs.get((manifest["metadata"]["namespace"], owner["uid"].replace("-", ""))) if owner else None
        return owner if known and known[0].wraps else None

    def has_owning_job(self, pod: Object) -> bool:
        """Tell whether the pod is some job's, and so is not queued by itself."""
        namespace = pod["metadata"]["namespace"]
        if any((namespace, uid) in self._jobs for uid in owners_of(pod)):
            return True
        if is_gated(pod) or (owner := job_owner(pod, (*self._kinds, *TRAINING_APIS))) is None:
            return False
        # One that was queued by itself, since its owner names no queue, has been given a step of its own job.
        return not annotation_of(pod, STEP) or label_of(pod, JOB_UID) == owner[1]["uid"].replace("-", "")

    def pods_of(self, framework: Framework, manifest: Object) -> list[Object]:
        """Return the job's pods, with those that were made while Kueue ran it."""
        namespace = manifest["metadata"]["namespace"]
        pods = self._pods.of(namespace, uid_of(manifest))
        if self._pods_by_workload and (workload := _kueue_workload(framework, manifest)):
            pods = pods | self._pods_by_workload.get((namespace, workload), {})
        return list(pods.values())

    def counted_pods(self, manifest: Object) -> Container[str]:
        """Return the uids of the pods that a batch Job has counted, and that may have been disrupted."""
        return self._counted.get(uid_of(manifest), ())

    def _note_counted(self, uid: str, job: Object | None) -> None:
        """Remember which possibly disrupted pods the Job controller is counting in this version of the status."""
        if job is None:
            self._counted.pop(uid, None)
        # The controller lists a pod here for one version of the status, which an adapter might never be shown.
        for outcome in ("succeeded", "failed"):
            for pod_uid in at(job, ("status", "uncountedTerminatedPods", outcome)) or ():
                pod = self._pods.by_uid.get(pod_uid)
                if pod is None or not has_ended(pod) or disruption_of(pod):
                    self._counted.setdefault(uid, set()).add(pod_uid)

    def _changed(self, framework: Framework, old: Object | None, new: Object | None) -> None:
        """Index a job that has changed, and wake it and its child jobs."""
        manifest = new or old
        assert manifest
        namespace, uid = manifest["metadata"]["namespace"], uid_of(manifest)
        if self.is_exempt(namespace):
            return
        key = JobKey(framework.api.framework, namespace, manifest["metadata"]["name"])
        self._note_counted(uid, new)
        if old:
            self._jobs.pop((namespace, uid), None)
            if self._jobs_by_workload:
                self._jobs_by_workload.pop((namespace, _kueue_workload(framework, old)), None)
            if (owner := self.owner_of(old)) and (siblings := self._children.get(owner["uid"])):
                siblings.discard(key)
                if not siblings:
                    del self._children[owner["uid"]]
        if new:
            self._jobs[namespace, uid] = framework, new
            if not framework.is_batch_job and (workload := _kueue_workload(framework, new)):
                self._jobs_by_workload[namespace, workload] = key
            if owner := self.owner_of(new):
                self._children.setdefault(owner["uid"], set()).add(key)
        for each in (key, *self._children.get(manifest["metadata"]["uid"], ())):
            self._wake(each)

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        """Index a pod by the Kueue Workload that it names, and wake that Workload's job."""
        for pod in (old, new):
            if pod and (workload := annotation_of(pod, _KUEUE_WORKLOAD)):
                workload_key, name = (pod["metadata"]["namespace"], workload), pod["metadata"]["name"]
                pods = self._pods_by_workload.setdefault(workload_key, {})
                pods[name] = pod
                if pod is old:
                    del pods[name]
                    if not pods:
                        del self._pods_by_workload[workload_key]
                if key := self._jobs_by_workload.get(workload_key):
                    self._wake(key)


def _kueue_workload(framework: Framework, manifest: Object) -> str:
    """Return the name of the Workload that Kueue wrote on the job's templates, or ""."""
    names = (annotation_of(part.changeable(manifest) or {}, _KUEUE_WORKLOAD) for part in framework.parts(manifest))
    return next(filter(None, names), "")

"""Finds jobs on a cluster, among all the kinds that Shunter can queue. A search costs one request for each kind."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cache

from shunter.client.kubernetes.job_object import JobObject
from shunter.client.kubernetes.session import Session
from shunter.kube.api.errors import ApiError
from shunter.kube.api.hangup import Hangup
from shunter.kube.operator_options import KindName
from shunter.kube.record import NewerRecordError, annotations_of, read_record
from shunter.manifests.integrations.common import job_owner, label_of
from shunter.manifests.integrations.frameworks import TRAINING_APIS, read_frameworks
from shunter.manifests.integrations.pods import group_of, stateful_set_of
from shunter.manifests.k8s import names
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.kubeflow.trainjob.names import TRAIN_JOB
from shunter.model.errors import InvalidInputError, NotFoundError, did_you_mean, job_replaced
from shunter.model.workloads import ApiKind, Object


@cache
def job_kinds() -> tuple[ApiKind, ...]:
    """Return the kinds among which a job is looked for when none is named."""
    return (*TRAINING_APIS, *(framework.api for framework in read_frameworks(())), POD)


def known_kind(text: str) -> ApiKind | None:
    """Return the built-in job kind that the text names as kubectl would: `pytorchjob`, `PyTorchJobs` or `job.batch`."""
    word, _, group = text.lower().partition(".")
    named = (kind for kind in job_kinds() if word in (kind.kind.lower(), kind.plural))
    return next((kind for kind in named if group in ("", kind.group, f"{kind.version}.{kind.group}")), None)


class JobFinder:
    """Looks up, lists and watches jobs of any kind in the session's namespace."""

    def __init__(self, session: Session, train_jobs_only: bool) -> None:
        self._session, self._train_jobs_only = session, train_jobs_only
        self._external: dict[str, ApiKind] = {}
        """The external kinds that the user has named, by framework."""

    def kind_of(self, framework: str) -> ApiKind:
        """Return the Kubernetes kind of the jobs that have this `framework`."""
        return self._external.get(framework) or next(kind for kind in job_kinds() if kind.framework == framework)

    def find(self, reference: str) -> JobObject:
        """Return the job called `NAME`, `KIND/NAME`, or for an external framework `Kind.version.group/NAME`."""
        kind_text, _, name = str(reference).rpartition("/")
        kinds = (self._resolve_kind(kind_text),) if kind_text else self._searched_kinds()
        answers = self._session.for_each(lambda kind: self._look_up(kind, name), kinds)
        found = [each for each in answers if isinstance(each, JobObject)]
        if len(found) > 1:
            choices = " or ".join(f"{each.kind.kind.lower()}/{name}" for each in found)
            raise InvalidInputError(f"{name!r} names jobs of several kinds; write {choices}")
        if found:
            return found[0]
        if isinstance(answers[0], ApiError):
            raise answers[0]
        raise NotFoundError(
            f"there is no job {reference!r} in namespace {self._session.namespace}; `shunter jobs` lists them"
        )

    def search(self, namespace: str) -> list[JobObject]:
        """List the jobs of a namespace, or of all if it is empty. It raises a 403 only if no kind may be listed."""
        session, kinds = self._session, self._searched_kinds()

        def list_kind(kind: ApiKind) -> list[Object] | None:
            return session.list_if_allowed(kind, namespace, selector="" if kind in TRAINING_APIS else names.QUEUE)

        lists = session.for_each(list_kind, kinds)
        if lists[0] is None and not any(lists):
            session.api.list(kinds[0], namespace)  # This raises the 403, which names the missing right.
        return [job for kind, listed in zip(kinds, lists, strict=True) for job in self._jobs_among(kind, listed or ())]

    def watch(
        self, kind: ApiKind, name: str, uid: str, seconds: float, hangup: Hangup | None = None
    ) -> Iterator[JobObject]:
        """Yield the job at once, and after each change for `seconds`. Raise once it is deleted or replaced."""
        # A group's record moves from pod to pod, and its uid changes while its pods are being made.
        which = {"selector": names.QUEUE} if kind == POD else {"field_selector": f"metadata.name={name}"}
        comes_back = False
        for objects in self._session.watch(kind, self._session.namespace, seconds, hangup, **which):
            found = (
                _find_pod_job(objects.values(), name)
                if kind == POD
                else objects.get(name) and _read_job(kind, objects[name])
            )
            if not found and comes_back:
                continue
            if not found:
                raise NotFoundError(f"job {name!r} was deleted")
            comes_back = kind == POD and stateful_set_of(found.manifest) is not None
            if found.job.uid != uid and kind != POD:
                raise job_replaced(name)
            yield found

    def members(self, found: JobObject) -> list[Object]:
        """Return the objects that make up the job: one, or the pods of a group."""
        if found.kind != POD or not group_of(found.manifest):
            return [found.manifest]
        pods = self._session.api.list(POD, found.job.namespace, selector=names.QUEUE)
        return [pod for pod in pods if group_of(pod) == found.job.name]

    def _searched_kinds(self) -> tuple[ApiKind, ...]:
        return (TRAIN_JOB,) if self._train_jobs_only else job_kinds()

    def _resolve_kind(self, text: str) -> ApiKind:
        """Return the kind that the user wrote before a job's name. An external one is looked up on the cluster.

        It is then remembered for `kind_of`.
        """
        if kind := known_kind(text):
            return kind
        if text.count(".") < 2:
            words = [kind.kind.lower() for kind in job_kinds()]
            raise NotFoundError(
                f"{text!r} is not a kind of job{did_you_mean(text.lower(), words)}; use one of {', '.join(words)}, "
                "or Kind.version.group"
            )
        if (kind := self._session.api.discover(KindName.parse(text, "the job's kind"))) is None:
            raise NotFoundError(f"the cluster has no kind {text}")
        self._external[kind.framework] = kind
        return kind

    def _look_up(self, kind: ApiKind, name: str) -> JobObject | ApiError | None:
        """Return the job of this kind and name, None if there is none, or the error if the caller may not look."""
        api, namespace = self._session.api, self._session.namespace
        try:
            if kind == POD:
                return _find_pod_job(api.list(POD, namespace, selector=names.QUEUE), name)
            manifest = api.get(kind, namespace, name)
        except InvalidInputError as error:
            if "not a valid name" in str(error):
                return None
            raise
        except ApiError as error:
            if error.status != 403:
                raise
            return error
        return _read_job(kind, manifest) if manifest and _is_job(kind, manifest) else None

    def _jobs_among(self, kind: ApiKind, objects: Iterable[Object]) -> Iterator[JobObject]:
        """Yield the jobs among the objects of one kind, leaving out those that a newer Shunter recorded."""
        for members in _group_pods(objects).values() if kind == POD else ([each] for each in objects):
            try:
                if _is_job(kind, members[0]):
                    yield _read_pod_group(members) if kind == POD else _read_job(kind, members[0])
            except NewerRecordError as error:
                self._session.notify(f"{kind.kind} {members[0]['metadata']['name']} is left out: {error}")


def _is_job(kind: ApiKind, manifest: Object) -> bool:
    """Tell whether an object is a job of its own: one of Kubeflow's kinds, or one with a queue label or a record.

    An object that another job owns is part of that job, even with a queue label, unless it has its own record.
    """
    if kind in TRAINING_APIS:
        return True
    if job_owner(manifest, job_kinds()):
        with contextlib.suppress(NewerRecordError):
            return read_record(manifest) is not None
    return bool(label_of(manifest, names.QUEUE)) or names.RECORD in annotations_of(manifest)


def _read_job(kind: ApiKind, manifest: Object) -> JobObject:
    return JobObject.read(kind, manifest, read_record(manifest))


def _group_pods(pods: Iterable[Object]) -> dict[tuple[str, str], list[Object]]:
    """Group pods by namespace and pod group, oldest first. A pod in no group is a group of its own."""
    groups: dict[tuple[str, str], list[Object]] = {}
    for pod in sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        groups.setdefault((pod["metadata"]["namespace"], group_of(pod) or pod["metadata"]["name"]), []).append(pod)
    return groups


def _find_pod_job(pods: Iterable[Object], name: str) -> JobObject | None:
    """Return the job that is the pod or pod group of this name."""
    members = next((members for (_, group), members in _group_pods(pods).items() if group == name), None)
    return _read_pod_group(members) if members and _is_job(POD, members[0]) else None


def _read_pod_group(members: list[Object]) -> JobObject:
    """Return a pod group as one job, from the pod that has the newest record."""
    name = group_of(members[0]) or members[0]["metadata"]["name"]
    kept = [JobObject.read(POD, pod, record) for pod in members if (record := read_record(pod))]
    newest = max(kept, key=lambda found: (found.status.submitted_at, found.status.version), default=None)
    return newest or JobObject.read(POD, members[0], None, name)

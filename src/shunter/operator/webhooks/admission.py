"""Mutates and validates writes of jobs, queues and studies, with the readers that the operator itself uses.

Each `check_` function guards what only the operator may do, and returns one line for each field that is wrong.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shunter.install.crds import KUEUE, TRAINER, WORKLOAD
from shunter.install.scope import Scope
from shunter.kube.api.async_client import Api
from shunter.kube.api.discovery import Discovery
from shunter.kube.kueue_configuration import read_configuration
from shunter.kube.operator_options import CONFIGURATION_KEY, KindName, Options
from shunter.kube.record import NewerRecordError, annotations_of, read_record
from shunter.kube.upstream_controllers import KUEUE as UPSTREAM_KUEUE
from shunter.kube.upstream_controllers import UpstreamControllers
from shunter.manifests.integrations import serving, webhook
from shunter.manifests.integrations.common import is_gated, job_owner, label_of, without_status
from shunter.manifests.integrations.framework import Framework
from shunter.manifests.integrations.frameworks import TRAINING_APIS
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.names import PRIORITY, PRIORITY_CLASS, QUEUE, RECORD, SIDE_POD
from shunter.manifests.k8s.pods import pod_use
from shunter.manifests.k8s.requests import pod_requests
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow import trainjob
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.kubeflow.v1 import mpi_over_ssh
from shunter.manifests.kueue import workloads
from shunter.manifests.kueue.served import read_queue_object
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.paths import at, json_patch, with_value
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_QUEUE, Job
from shunter.model.resources import Resources
from shunter.model.workloads import ApiKind, Object
from shunter.operator.priorities import PriorityLimit
from shunter.operator.webhooks import experiments
from shunter.operator.webhooks.experiments import NewExperiments, Reader
from shunter.operator.webhooks.reviews import Request, Verdict
from shunter.operator.webhooks.snapshots import check_snapshot_cap

_TRAIN_JOB = trainjob.TRAIN_JOB_KIND.api
_FIELD = f"metadata.annotations[{RECORD}]"
_WORKLOAD_CLASS = KindName("WorkloadPriorityClass", "", KUEUE)


class _Reading(NamedTuple):
    """What a reader made of a manifest: its result and warnings, or its problems."""

    read: object = None
    warnings: Sequence[str] = ()
    problems: Sequence[str] = ()


class Admission:
    """The handlers of the mutating, default-queue and validating webhooks."""

    def __init__(self, api: Api, options: Options, upstream: UpstreamControllers) -> None:
        scope = Scope.of(options)
        self._experiments = NewExperiments(api, options, scope)
        self._api, self._frameworks, self._upstream = api, scope.frameworks, upstream
        self._training = {each.framework for each in scope.training}
        self._queued = {each.framework for each in scope.queued}
        self._snapshot_cap = options.snapshot_cap
        self._snapshot_users = [kind for kind in (_TRAIN_JOB, EXPERIMENT) if options.handles(kind.kind)]

    async def mutate(self, request: Request) -> Verdict:
        """Protect a job's record, hold a new queued job until it is admitted, and normalize an Experiment."""
        if request.framework == EXPERIMENT.framework and not self._upstream.owner_of(request.framework):
            return Verdict(patch=json_patch(request.new, experiments.normalize_experiment(request.new)))
        if serving.is_serving(request.new) and not self._upstream.owner_of(UPSTREAM_KUEUE):
            return Verdict(patch=json_patch(request.new, serving.hand_down(request.old, request.new)))
        by_label = request.framework in self._queued
        if not (by_label or request.framework in self._training):
            return Verdict()
        restored, patch = restore_record(request.old, request.new, by_label=by_label)
        if by_label and request.old is None and not self._upstream.owner_of(UPSTREAM_KUEUE):
            trusted = request.user_info.username in webhook.JOB_CONTROLLERS
            patch += webhook.hold_patch(restored, self._frameworks, trusted=trusted)
        return Verdict(patch=patch)

    async def add_default_queue(self, request: Request) -> Verdict:
        """Give the queue `default` to a job or pod that names none, and then mutate it as one that came with the label.

        The leader decides in which namespaces this is called.
        """
        if request.old is None and (_takes_no_quota(request) or await self._has_unqueued_owner(request)):
            return Verdict()
        labelled = with_value(request.new, ("metadata", "labels", QUEUE), DEFAULT_QUEUE)
        verdict = await self.mutate(replace(request, new=labelled))
        return replace(verdict, patch=[*json_patch(request.new, labelled), *verdict.patch])

    async def _has_unqueued_owner(self, request: Request) -> bool:
        """Tell whether its owner is a job that an upstream controller runs, or that is older than the queue."""
        found = job_owner(request.new, [*(each.api for each in self._frameworks), *TRAINING_APIS])
        if found is None:
            return False
        kind, reference = found
        if kind in TRAINING_APIS:
            return bool(self._upstream.owner_of(kind.framework))
        # Anyone can write an owner reference, so the owner is looked up.
        owner = await self._api.get(kind, request.namespace, reference["name"])
        return owner is not None and owner["metadata"]["uid"] == reference["uid"] and not label_of(owner, QUEUE)

    async def validate(self, request: Request) -> Verdict:
        """Return the verdict on a write: a refusal if it is invalid, or its snapshot or priority is over a limit.

        The operator applies the limit on priorities to whatever gets past this.
        """
        verdict, number = await self._check_object(request), _priority_number(request.new)
        users, cap = self._snapshot_users, self._snapshot_cap
        is_new = request.old is None and not verdict.refusal
        if is_new and (excess := await check_snapshot_cap(self._api, users, request.new, request.namespace, cap)):
            return _refusal(excess)
        if verdict.refusal or number is None or (request.old and number == _priority_number(request.old)):
            return verdict
        is_job = request.framework in self._training or request.framework in self._queued
        if not is_job or any(map(self._upstream.owner_of, (request.framework, UPSTREAM_KUEUE))):
            return verdict
        # The classes are not cached, since one may have been applied just now.
        classes, pod_classes = await asyncio.gather(self._workload_classes(), self._api.list(kinds.PRIORITY_CLASS))
        objection = PriorityLimit(classes, pod_classes).objection(number)
        return Verdict(refusal=objection) if objection else verdict

    async def _workload_classes(self) -> dict[str, int]:
        """Fetch the value of each WorkloadPriorityClass, by name."""
        kind = await Discovery(self._api).find(_WORKLOAD_CLASS)
        return {each["metadata"]["name"]: each.get("value", 0) for each in await self._api.list(kind)} if kind else {}

    async def _check_object(self, request: Request) -> Verdict:
        """Return a refusal if the record is forged, and otherwise the verdict of the check for the object's kind."""
        by_label, is_training = request.framework in self._queued, request.framework in self._training
        # Also while an upstream controller runs: it never writes a record, and we would trust one on taking over.
        if (by_label or is_training) and (forged := check_record(request.old, request.new, by_label=by_label)):
            return _refusal(forged)
        owner_of = self._upstream.owner_of
        if is_training:
            owner = owner_of(request.framework)
            return self._check_upstream_job(request, owner) if owner else await self._check_training_job(request)
        if request.framework == EXPERIMENT.framework:
            return Verdict() if owner_of(request.framework) else await self._check_experiment(request)
        if request.kind.group == TRAINER and request.kind.kind != _TRAIN_JOB.kind:
            return Verdict() if owner_of(_TRAIN_JOB.framework) else _validate_with(request, _read_runtime)
        if request.framework == kinds.CONFIG_MAP.framework:
            return _validate_with(request, _read_settings)
        if owner_of(UPSTREAM_KUEUE):
            return Verdict()
        if request.framework == WORKLOAD.framework:
            return _refusal(workloads.check_write(request.old, request.new))
        if request.kind.group == KUEUE:
            return _validate_with(request, read_queue_object)
        return self._check_queued_job(request)

    def _check_upstream_job(self, request: Request, upstream_owner: str) -> Verdict:
        """Return a refusal if the write starts a queued job that an upstream controller would run without Kueue.

        Nothing would then hold the job to its quota.
        """
        path = TRAINING_KINDS[request.kind.kind].suspend_path
        starts = not at(request.new, path) and (request.old is None or at(request.old, path))
        if starts and label_of(request.new, QUEUE) and not self._upstream.owner_of(UPSTREAM_KUEUE):
            cause = f"no queue can hold a {request.kind.kind} without Kueue while {upstream_owner}"
            return _refusal([f"metadata.labels[{QUEUE}]: {cause}"])
        return Verdict()

    async def _check_training_job(self, request: Request) -> Verdict:
        """Validate a Kubeflow training job, and refuse a change of queue or larger pods while it is admitted."""
        kind, old, new = TRAINING_KINDS[request.kind.kind], request.old, request.new
        runtimes = await self._fetch_runtimes(request.namespace, new) if kind.api == _TRAIN_JOB else {}

        def read(manifest: Object) -> tuple[Job, Sequence[str]]:
            workload, warnings = read_object(
                without_status(manifest),
                lambda root: kind.read(root, request.namespace, lambda name, _: runtimes[name]),
            )
            return workload.job, warnings

        refused = trainjob.check_update(old, new) if old and kind.api == _TRAIN_JOB else []
        refused += mpi_over_ssh.check_update(old, new) if old and kind.api.kind == mpi_over_ssh.INFO.kind else []
        refused += webhook.check_priority_class(old, new) if old else []
        if old and is_admitted(old):
            refused += check_queue(old, new)
            if old.get("spec") != new.get("spec"):
                refused += check_growth(*(_requests_by_role(_try_reader(each, read).read) for each in (old, new)))
        return _refusal(refused) if refused else _validate_with(request, read)

    async def _check_experiment(self, request: Request) -> Verdict:
        """Validate a new Experiment, or a change to one."""
        if request.old:
            return _validate_with(request, experiments.read_change(request.old, request.new))
        find_runtimes = partial(self._fetch_runtimes, request.namespace)
        return _validate_with(request, await self._experiments.reader(request.new, request.namespace, find_runtimes))

    async def _fetch_runtimes(self, namespace: str, job: Object) -> dict[str, Object | None]:
        """Fetch, by kind, the runtimes of the name that a TrainJob refers to.

        They are not cached, since one may have been applied just now.
        """
        name = at(job, ("spec", "runtimeRef", "name"))

        async def find(kind: ApiKind) -> Object | None:
            with suppress(InvalidInputError):  # The reader names the field.
                return await self._api.get(kind, namespace, name) if isinstance(name, str) else None
            return None

        found = await asyncio.gather(*map(find, trainjob.RUNTIME_KINDS))
        return {kind.kind: runtime for kind, runtime in zip(trainjob.RUNTIME_KINDS, found, strict=True)}

    def _check_queued_job(self, request: Request) -> Verdict:
        """Validate a job that is queued by its label: it must be held when new, and not grow once admitted."""
        old, new, namespace = request.old, request.new, request.namespace
        framework = next((each for each in self._frameworks if each.api.framework == request.framework), None)

        if old is None:
            # Another's mutating webhook may have undone ours.
            trusted = request.user_info.username in webhook.JOB_CONTROLLERS
            unheld = request.framework in self._queued and webhook.hold_patch(new, self._frameworks, trusted=trusted)
            refused = ["spec: another webhook has undone the hold that makes it wait for its queue"] if unheld else []
        else:
            refused = webhook.check_update(old, new, self._frameworks)
            if framework and is_admitted(old):
                refused += check_growth(*(_requests_by_template(framework, each) for each in (old, new)))
            elif request.framework == POD.framework and not is_gated(old):
                refused += check_growth(*({"spec.containers": pod_use(each["spec"])} for each in (old, new)))
        if refused:
            return _refusal(refused)
        return _validate_with(request, lambda each: (None, webhook.check_new(each, self._frameworks, namespace)))


def _takes_no_quota(request: Request) -> bool:
    """Tell whether it is a pod that moves a job's files and asks for nothing. The job may be waiting for it."""
    if request.framework != POD.framework or not label_of(request.new, SIDE_POD):
        return False
    return not any(pod_requests(request.new["spec"]).values()) and not request.new["spec"].get("resourceClaims")


def _validate_with(request: Request, read: Reader) -> Verdict:
    """Read the new object, and return a verdict that refuses it for its problems or passes on its warnings.

    Problems and warnings that the old object had too are left out, so a bad object can still be suspended or have its
    finalizers removed.
    """
    new = _try_reader(request.new, read)
    old = _try_reader(request.old, read) if request.old and (new.problems or new.warnings) else _Reading()
    if problems := [each for each in new.problems if each not in old.problems]:
        return _refusal(problems, code=400)
    return Verdict(warnings=[each for each in new.warnings if each not in old.warnings])


def _try_reader(manifest: Object, read: Reader) -> _Reading:
    """Run a reader on a manifest, and catch its problems."""
    try:
        return _Reading(*read(manifest))
    except ManifestError as error:
        return _Reading(problems=error.problems)


def _requests_by_role(job: object) -> dict[str, Resources]:
    """Return what one pod of each role asks for, by the field to name in a refusal."""
    return {f"spec ({role.name})": role.resources for role in job.roles} if isinstance(job, Job) else {}


def _requests_by_template(framework: Framework, manifest: Object) -> dict[str, Resources]:
    """Return what each pod template asks for, by its path."""
    paths = (part.template for part in framework.parts(manifest))
    return {".".join(map(str, path)): pod_use(at(manifest, (*path, "spec")) or {}) for path in paths}


def _refusal(problems: Sequence[str], code: int = 403) -> Verdict:
    """Return a verdict that refuses for these problems, one to a line."""
    return Verdict(refusal="\n".join(problems), code=code)


def _read_runtime(manifest: Object) -> tuple[object, Sequence[str]]:
    return read_object(without_status(manifest), trainjob.read_runtime)


def _read_settings(config_map: Object) -> tuple[object, Sequence[str]]:
    """Read the Configuration in a ConfigMap. If it has none, warn of the keys that are ignored."""
    files = config_map.get("data") or {}
    if files.get(CONFIGURATION_KEY, "").strip():
        return read_configuration(config_map), ()
    hint = f"only {CONFIGURATION_KEY} is read"
    return None, [f"data[{name}]: ignored: {hint}" for name in files if name != CONFIGURATION_KEY]


def restore_record(old: Object | None, new: Object, *, by_label: bool) -> tuple[Object, list[Object]]:
    """Return the object with the record annotation that it should have, and the patch to it.

    A write that drops the record gets it back, and a child that copied its owner's loses it. With `by_label`, the
    object is ours only if it names a queue.
    """
    record = annotations_of(new).get(RECORD)
    if old is None:
        # Some controllers copy a job's annotations to what they make for it.
        is_child = any(owner.get("controller") for owner in new["metadata"].get("ownerReferences") or ())
        wanted = None if is_child else record
    elif by_label and not _is_labelled(old):
        wanted = record
    elif by_label and not _is_labelled(new):
        wanted = None
    else:
        wanted = annotations_of(old).get(RECORD) if record is None else record
    restored = new if wanted == record else with_value(new, ("metadata", "annotations", RECORD), wanted)
    return restored, json_patch(new, restored)


def check_record(old: Object | None, new: Object, *, by_label: bool) -> list[str]:
    """Return why the write is refused, if it adds or changes the record annotation, and otherwise an empty list.

    `by_label` says that objects of this kind are ours only if they have the queue label. Others are not checked.
    """
    record = annotations_of(new).get(RECORD)
    if by_label and not _is_labelled(new):
        return []
    if old is None or (by_label and not _is_labelled(old)):
        return [] if record is None else [f"{_FIELD}: only Shunter's operator may write it; remove it"]
    if record != annotations_of(old).get(RECORD):
        return [f"{_FIELD}: only Shunter's operator may change it"]
    return []


def is_admitted(manifest: Object) -> bool:
    """Tell whether the job holds room, by its record.

    A record in a newer format counts as admitted.
    """
    try:
        record = read_record(manifest)
    except NewerRecordError:  # From a newer replica, in the middle of an upgrade.
        return True
    return record is not None and record.status().state.holds_room


def check_queue(old: Object, new: Object) -> list[str]:
    """Return why the write is refused, if it changes an admitted job's queue label, and otherwise an empty list."""
    if label_of(old, QUEUE) == label_of(new, QUEUE):
        return []
    return [f"metadata.labels[{QUEUE}]: can change only while the job waits"]


def check_growth(before: Mapping[str, Resources], after: Mapping[str, Resources]) -> list[str]:
    """Return a message for each field whose pods ask for more than before, given an admitted job's requests by field.

    A larger number of pods does not count, since that goes through the queue.
    """
    grown = {field: asked.beyond(before[field]) for field, asked in after.items() if field in before}
    return [
        f"{field}: asks for {more.describe()} more for each pod than was admitted; `shunter suspend` the job first"
        for field, more in grown.items()
        if more
    ]


def _is_labelled(manifest: Object) -> bool:
    """Tell whether the object has the queue label. An empty value counts, as it does for the operator's watches."""
    return QUEUE in (manifest["metadata"].get("labels") or {})


def _priority_number(manifest: Object) -> int | None:
    """Return the priority that a job asks for as a number, unless it names a class, which goes first."""
    with suppress(KeyError, ValueError):
        return None if label_of(manifest, PRIORITY_CLASS) else int(annotations_of(manifest)[PRIORITY])
    return None

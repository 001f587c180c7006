"""Takes the operator out of a cluster. Each step is safe to repeat, so an uninstall that stops can be run again."""

import contextlib
import time
from collections.abc import Callable, Iterator

from shunter.install import crd_conversion, db_manager
from shunter.install.crds import DEFINITIONS
from shunter.install.deployment import SELECTOR
from shunter.install.doctor.survey import installed_options, leader_of, running_upstream_controllers
from shunter.install.labels import OURS, is_ours
from shunter.install.namespaces import DISOWN, SHARED_NAMESPACES
from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError
from shunter.kube.api.requests import PatchStyle
from shunter.kube.objects import KUEUE_FINALIZERS
from shunter.kube.operator_options import NAME, Options
from shunter.kube.record import NewerRecordError, read_record
from shunter.kube.upstream_controllers import KUEUE
from shunter.manifests.integrations.admitted import Additions
from shunter.manifests.integrations.common import GATES
from shunter.manifests.integrations.frameworks import Framework, read_frameworks
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.names import GATE, PLACEHOLDER, QUEUE
from shunter.manifests.k8s.placeholders import is_placeholder
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.parsing.paths import at, json_patch
from shunter.model.errors import UnavailableError
from shunter.model.units import name_some, plural
from shunter.model.workloads import ApiKind, Object

_STOP_SECONDS = 120
_PAUSE_SECONDS = 0.5
_GATES = ("spec", "schedulingGates")
_INSTALLED_KINDS = (
    kinds.PRIORITY_CLASS,
    kinds.DISRUPTION_BUDGET,
    kinds.SERVICE,
    kinds.SECRET,
    kinds.CONFIG_MAP,
    kinds.ROLE_BINDING,
    kinds.ROLE,
    kinds.CLUSTER_ROLE_BINDING,
    kinds.CLUSTER_ROLE,
    kinds.SERVICE_ACCOUNT,
)


class Uninstaller:
    """Removes Shunter's installation from a cluster, and gives `report` a line for each thing that it does."""

    def __init__(self, api: BlockingApi, namespace: str, report: Callable[[str], None]) -> None:
        self._api, self._namespace, self._report = api, namespace, report

    def run(self) -> None:
        """Remove the webhooks and the operator, release the pods and jobs that they held, and delete what remains.

        CRDs, jobs, studies, queues, runtimes, settings and namespaces are kept.
        """
        api = self._api
        self._check_namespace()
        options = installed_options(api, self._namespace) or Options()
        upstream = running_upstream_controllers(api)
        has_kueue = KUEUE in upstream
        for kind in (kinds.MUTATING, kinds.VALIDATING):
            self._delete(kind, "", NAME)
        for crd in self._taken_over_crds():
            self._migrate_storage(crd)
        self._stop_operator()
        for crd in self._taken_over_crds():
            self._release_conversion(crd)
        for pod in filter(is_placeholder, api.list(POD, selector=PLACEHOLDER)):
            api.delete(POD, pod["metadata"]["namespace"], pod["metadata"]["name"], grace_seconds=0)
        self._free_pods((GATE,) if has_kueue else GATES, finalizers=not has_kueue)
        for framework in read_frameworks(options.frameworks):
            self._free_jobs(framework, has_kueue)
        for definition in DEFINITIONS:
            if definition.is_job and definition.api.framework not in upstream:
                self._report_training(definition.api)
        if EXPERIMENT.framework not in upstream:
            self._report_studies()
        homes = dict.fromkeys((self._namespace, *SHARED_NAMESPACES))
        for name in SHARED_NAMESPACES:
            if (found := api.get(kinds.NAMESPACE, "", name)) and is_ours(found):
                api.patch(kinds.NAMESPACE, "", name, DISOWN)
        for kind in _INSTALLED_KINDS:
            for namespace in homes if kind.namespaced else ("",):
                for each in api.list(kind, namespace, selector=OURS):
                    self._delete(kind, namespace, each["metadata"]["name"])
        self._delete(kinds.ENDPOINT_SLICE, self._namespace, db_manager.SERVICE)
        self._delete(kinds.LEASE, self._namespace, NAME)
        self._report("kept the CRDs, jobs, studies, queues, runtimes, settings and namespaces")

    def _check_namespace(self) -> None:
        """Raise an error if the operator is installed in another namespace than the one given."""
        for each in self._api.list(kinds.DEPLOYMENT, selector=OURS, field_selector=f"metadata.name={NAME}"):
            if (found := each["metadata"]["namespace"]) != self._namespace:
                raise UnavailableError(f"the operator is in the namespace {found}; pass --system-namespace {found}")

    def _delete(self, kind: ApiKind, namespace: str, name: str) -> None:
        """Delete the object, and report that if it existed."""
        if self._api.delete(kind, namespace, name):
            self._report(f"deleted {kind.kind} {namespace}/{name}" if namespace else f"deleted {kind.kind} {name}")

    def _stop_operator(self) -> None:
        """Delete the Deployment, and wait until its pods are gone and nobody holds the Lease.

        Raise UnavailableError if the pods outlast `_STOP_SECONDS`, or if an operator elsewhere still renews the Lease.
        """
        self._delete(kinds.DEPLOYMENT, self._namespace, NAME)
        deadline = time.monotonic() + _STOP_SECONDS
        while pods := self._api.list(POD, self._namespace, selector=SELECTOR):
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"the operator's pods are still there: {_names(pods)}; run this again once they have gone"
                )
            time.sleep(_PAUSE_SECONDS)
        # A pod that was killed leaves its name in the Lease, but does not renew it.
        seen = self._api.get(kinds.LEASE, self._namespace, NAME)
        while leader := leader_of(lease := self._api.get(kinds.LEASE, self._namespace, NAME)):
            if lease != seen:
                raise UnavailableError(f"an operator is still running, as {leader}; stop it, and run this again")
            time.sleep(_PAUSE_SECONDS)

    def _taken_over_crds(self) -> list[Object]:
        """Return those of Kueue's CRDs whose conversion Shunter has taken over."""
        found = (self._api.get(kinds.CRD, "", name) for name in crd_conversion.KUEUE_CRDS)
        return [crd for crd in found if crd and crd_conversion.is_taken_over(crd)]

    def _kueue_can_convert(self, crd: Object) -> bool:
        """Return whether the Service that converted this CRD before we took over still exists."""
        service = (crd_conversion.former_client_config(crd) or {}).get("service")
        return bool(service and self._api.get(kinds.SERVICE, service["namespace"], service["name"]))

    def _migrate_storage(self, crd: Object) -> None:
        """Rewrite all the CRD's objects in its storage version, and then make that its only `storedVersions`.

        It must run while the operator can still convert them: an object that is stored in another version would lose
        fields afterwards. A failure to rewrite one is reported, not raised.
        """
        kind = crd_conversion.stored_kind(crd)
        if crd["status"]["storedVersions"] == [kind.version]:
            return
        try:
            for each in self._api.list(kind):
                self._patch(kind, each, {})
        except ApiError as error:
            self._report(f"cannot store every {kind.kind} as {kind.version}: {error}")
        else:
            status = {"status": {"storedVersions": [kind.version]}}
            self._api.patch(kinds.CRD, "", crd["metadata"]["name"], status, subresource="status")

    def _release_conversion(self, crd: Object) -> None:
        """Give the CRD's conversion back to Kueue, or else turn it off, unless that would lose fields."""
        name, version = crd["metadata"]["name"], crd_conversion.stored_kind(crd).version
        if self._kueue_can_convert(crd):
            self._api.patch(kinds.CRD, "", name, crd_conversion.hand_back(crd))
            self._report(f"gave the conversion of {name} back to Kueue")
        elif crd["status"]["storedVersions"] == [version]:
            self._api.patch(kinds.CRD, "", name, crd_conversion.disable_conversion(crd))
            self._report(f"nothing converts {name} now, so use only {version}")
        else:
            self._report(
                f"the conversion of {name} now fails, and turning it off would lose fields; install Kueue or Shunter"
            )

    def _free_pods(self, gates: tuple[str, ...], *, finalizers: bool) -> None:
        """Remove these scheduling gates from the pods that have them, and with `finalizers` Kueue's finalizers too."""
        freed = []
        labelled = self._api.list(POD, selector=QUEUE)
        unbound = self._api.list(POD, selector=f"!{QUEUE}", field_selector="spec.nodeName=")
        for pod in labelled + unbound:
            # The patches name no resourceVersion, since kube-scheduler and the kubelets go on writing these pods.
            if ours := [each["name"] for each in at(pod, _GATES) or () if each["name"] in gates]:
                lifted = [{"name": name, "$patch": "delete"} for name in ours]
                pod = self._patch(POD, pod, {"spec": {"schedulingGates": lifted}}, style="strategic")
                freed.append(pod)
            if finalizers and any(each in KUEUE_FINALIZERS for each in pod["metadata"].get("finalizers") or ()):
                patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": list(KUEUE_FINALIZERS)}}
                self._patch(POD, pod, patch, style="strategic")
        if freed:
            self._report(
                f"removed the scheduling gate of {plural(len(freed), 'pod')}, which can now start: {_names(freed)}"
            )

    def _free_jobs(self, framework: Framework, has_kueue: bool) -> None:
        """Remove our gate from the pod templates of a framework's unfinished queued jobs.

        Those that are left suspended are reported, unless `has_kueue` says that Kueue runs and will start them.
        """
        kind, waiting = framework.api, []
        for job in self._list_if_served(kind, QUEUE):
            if framework.end(job):
                continue
            if framework.is_suspended(job):
                waiting.append(job)
            freed = job
            for part in framework.parts(job):
                if (template := part.changeable(job)) and {"name": GATE} in (at(template, _GATES) or ()):
                    freed = part.changed(freed, Additions(gate=True).remove_from(template))
            if freed is not job:
                self._free_template(kind, job, freed)
        if waiting and not has_kueue:
            fix = f"to start one, set its {'.'.join(framework.suspend_path)} to false"
            self._report(f"left {plural(len(waiting), kind.kind)} suspended: {_names(waiting)}; {fix}")

    def _free_template(self, kind: ApiKind, job: Object, freed: Object) -> None:
        """Patch the job into `freed`, its copy without our gate, or report that its template cannot change."""
        metadata = job["metadata"]
        try:
            self._api.patch(kind, metadata["namespace"], metadata["name"], json_patch(job, freed), style="json")
        except ApiError:
            self._report(
                f"the pod template of {kind.kind} {_names([job])} cannot change while it runs; "
                f"if it makes another pod, take {GATE} out of that pod's spec.schedulingGates"
            )

    def _report_training(self, kind: ApiKind) -> None:
        """Report the unfinished training jobs of this kind, which nothing will manage now."""
        if left := [job for job in self._list_if_served(kind) if _is_unfinished(job)]:
            consequence = "their pods carry on, but nothing starts, restarts or ends them"
            self._report(f"left {plural(len(left), f'unfinished {kind.kind}')}; {consequence}: {_names(left)}")

    def _report_studies(self) -> None:
        """Report the unfinished Experiments, which nothing will manage now."""
        if left := [each for each in self._list_if_served(EXPERIMENT) if not at(each, ("status", "completionTime"))]:
            consequence = "no trial starts, and the collectors of those that run wait for an operator"
            self._report(f"left {plural(len(left), 'unfinished Experiment')}; {consequence}: {_names(left)}")

    def _list_if_served(self, kind: ApiKind, selector: str = "") -> Iterator[Object]:
        if self._api.discover(kind):
            yield from self._api.list(kind, selector=selector)

    def _patch(self, kind: ApiKind, found: Object, patch: Object, *, style: PatchStyle = "merge") -> Object:
        """Patch the object and return the result, or return it unchanged if it has been deleted."""
        metadata = found["metadata"]
        try:
            return self._api.patch(kind, metadata.get("namespace", ""), metadata["name"], patch, style=style)
        except ApiError as error:
            if error.status != 404:
                raise
            return found


def _is_unfinished(job: Object) -> bool:
    """Return whether the job has a record that shows it as unfinished, or one that a newer Shunter wrote."""
    with contextlib.suppress(NewerRecordError):
        record = read_record(job)
        return record is not None and not record.status().state.finished
    return True


def _names(objects: list[Object]) -> str:
    """Return the first few of the objects' `namespace/name`, for a message."""
    return name_some(["{namespace}/{name}".format_map(each["metadata"]) for each in objects])

"""Answers the admission checks that ask the Cluster Autoscaler for a job's nodes, with ProvisioningRequests."""

import time
from collections import Counter
from collections.abc import Callable

from shunter.kube.api.errors import ApiError
from shunter.kube.operator_options import KindName
from shunter.kube.record import annotations_of
from shunter.manifests.integrations.admitted import admission_additions
from shunter.manifests.k8s.kinds import POD_TEMPLATE, PROVISIONING_REQUEST
from shunter.manifests.k8s.names import JOB_UID
from shunter.manifests.kueue import provisioning
from shunter.manifests.kueue.check_states import PENDING, READY, check_state, retry_count
from shunter.manifests.kueue.provisioning import Answer, RequestedPods, limited_name
from shunter.model.queues import ProvisioningRequestConfig
from shunter.model.status import JobStatus
from shunter.model.workloads import Object
from shunter.operator.jobs.interface import OperatorContext, TrackedJob
from shunter.operator.kueue.stored_workloads import Children, WorkloadKey

_RETRY_SECONDS = 10


class ProvisioningChecks:
    """Keeps one ProvisioningRequest for each such check of each job that holds quota. The job's Workload owns it."""

    def __init__(self, context: OperatorContext, wake: Callable[[WorkloadKey, float], None]) -> None:
        """Start watching the requests. `wake` has a Workload looked at again after so many seconds."""
        self._api, self._catalog, self._wake = context.api, context.catalog, wake
        self._requests = Children(lambda key: wake(key, 0))
        any_version = KindName(PROVISIONING_REQUEST.kind, "", PROVISIONING_REQUEST.group)
        self._watch = context.watches.add(any_version, self._requests.changed, selector=JOB_UID, required=False)

    async def answer(self, tracked: TrackedJob, status: JobStatus, owner: Object, entry: Object) -> Object:
        """Return a check's entry in the Workload as it should now be, and make its request if that is missing.

        The entry of another controller's check is returned as it is. `owner` is a reference to the Workload.
        """
        check = self._catalog().checks.get(entry["name"])
        config = self._catalog().provisioning_configs.get(check.config) if check else None
        if config is None or status.stopping:
            return entry
        key, retries = (tracked.key.namespace, owner["name"]), retry_count(entry)
        name, pods = _request_name(key, entry["name"], status), self._pods_to_request(tracked, status, config)
        if request := self._requests.of(key).get(name):
            roles = [role for each in pods for role in each.roles]
            answer = provisioning.read_answer(request, config, roles, retries, status.state.holds_room)
        elif not status.awaits_checks:
            return entry
        elif not pods:
            answer = Answer(READY, "the provisioning request is not needed")
        else:
            answer = Answer(PENDING, await self._create(tracked, owner, name, config, pods))
        counted = {"retryCount": retries} if retries else {}
        wanted = check_state(entry["name"], answer.state, answer.message, time.time(), **answer.fields, **counted)
        return entry if wanted | {"lastTransitionTime": entry.get("lastTransitionTime")} == entry else wanted

    async def delete_unused(self, key: WorkloadKey, status: JobStatus | None) -> None:
        """Delete the Workload's requests, with their PodTemplates, but for those of the hold that the job has now."""
        used = [_request_name(key, check, status) for check in status.hold.checks] if status and status.hold else []
        for name, request in list(self._requests.of(key).items()):
            if name not in used and self._watch.kind and "deletionTimestamp" not in request["metadata"]:
                for pod_set in request["spec"]["podSets"]:
                    if (template := pod_set["podTemplateRef"]["name"]).startswith(f"ppt-{name}"[:200]):
                        await self._api.delete(POD_TEMPLATE, key[0], template)
                await self._api.delete(self._watch.kind, key[0], name, uid=request["metadata"]["uid"])

    def _pods_to_request(
        self, tracked: TrackedJob, status: JobStatus, config: ProvisioningRequestConfig
    ) -> list[RequestedPods]:
        """Return the pod sets for which nodes are needed, with the node labels and tolerations of their flavors."""
        counts, roles = Counter(place.role for place in (status.hold or status).plan), []
        for role, template in tracked.templates().items():
            flavored = admission_additions(template, role, tracked.job, status, self._catalog()).add_to(template)
            roles.append(RequestedPods((role,), flavored, counts[role]))
        return provisioning.pods_to_request(roles, config)

    async def _create(
        self,
        tracked: TrackedJob,
        owner: Object,
        name: str,
        config: ProvisioningRequestConfig,
        pods: list[RequestedPods],
    ) -> str:
        """Create a request and its PodTemplates, and return the check's message, which tells of any refusal."""
        namespace, kind = tracked.key.namespace, self._watch.kind
        if kind is None:
            self._wake((namespace, owner["name"]), _RETRY_SECONDS)
            return "the cluster has no CRD for ProvisioningRequests; the Cluster Autoscaler must be set up for them"
        metadata = {"namespace": namespace, "labels": {JOB_UID: tracked.job.uid}, "ownerReferences": [owner]}
        by_name = {limited_name(f"ppt-{name}-{each.roles[0]}"): each for each in pods}
        counts = {template: each.replicas for template, each in by_name.items()}
        objects = [
            (POD_TEMPLATE, template, {"template": provisioning.template_to_request(each.template)})
            for template, each in by_name.items()
        ]
        objects.append(
            (kind, name, {"spec": provisioning.request_spec(config, counts, annotations_of(tracked.manifest))})
        )
        for api, its_name, fields in objects:
            try:
                await self._api.create(api, {"metadata": metadata | {"name": its_name}, **fields})
            except ApiError as error:
                if error.status != 409:
                    self._wake((namespace, owner["name"]), _RETRY_SECONDS)
                    return f"cannot create the {api.kind} {its_name}: {error}"
        return f"the autoscaler has yet to answer ProvisioningRequest {name}"


def _request_name(key: WorkloadKey, check: str, status: JobStatus) -> str:
    return limited_name(f"{key[1]}-{check}-{status.holds}")

"""Turns the job that a manifest asks for into the job that is queued on this cluster."""

from functools import partial

from msgspec.structs import replace

from shunter.kube.upstream_controllers import HAMI
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.pod_defaults import is_extended
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_PRIORITY_CLASS, PART_OF_ANOTHER, Job, Role, StoredPod
from shunter.model.resources import Resources
from shunter.model.workloads import Workload
from shunter.operator.jobs.interface import JobKey, OperatorContext
from shunter.operator.jobs.memo import PriorityEdit
from shunter.operator.kueue.catalog import QueueObjects
from shunter.operator.leader.devices import Devices
from shunter.operator.leader.pod_defaults import PodDefaults


class JobDefaults:
    """Applies the cluster's priorities, GPU sharing and pod defaults to jobs."""

    def __init__(
        self,
        context: OperatorContext,
        queues: QueueObjects,
        exporters: tuple[str, ...],
        defaults: PodDefaults,
        devices: Devices,
    ) -> None:
        self._queues, self._exporters, self._defaults, self._devices = queues, exporters, defaults, devices
        self._sharing, self._autoscaled = context.sharing, context.options.autoscaled
        self._hami_runs, self._needs_extender = partial(context.upstream_of, HAMI), context.needs_extender

    def has_dry_runs(self, key: JobKey, workload: Workload) -> bool:
        """Tell whether the dry runs of the job's pods have been answered, and ask for those that are missing.

        The job is woken as each answer comes.
        """
        if key.framework == POD.framework:
            return True
        answered = [self._defaults.dry_runs.is_answered(key, each.template) for each in workload.pod_sets.values()]
        return all(answered)

    def job_to_queue(self, workload: Workload) -> Job:
        """Return the job for the core: with its priority, its shares of cards, and its pods as they will be stored."""
        job = self._with_priority(workload)
        roles = tuple(self._role_to_queue(role, workload) for role in job.roles)
        trace = replace(job.trace, exporters=self._exporters)
        return replace(job, roles=roles, trace=trace, discreet=True, labels={}, annotations={})

    def check_new(self, workload: Workload, job: Job) -> None:
        """Raise InvalidInputError if a new job's pods could not be given their cards."""
        for role in job.roles:
            pod_set = workload.pod_sets.get(role.name)
            if job.gang_scheduler:
                # Beside HAMi's own scheduler, the gang scheduler may be a profile of that.
                if role.share and (job.gang_scheduler.lower() == "volcano" or not self._hami_runs()):
                    raise InvalidInputError(
                        f"{role.name}: a share of a card cannot be had through the gang scheduler "
                        f"{job.gang_scheduler}; ask for whole cards, or run the operator without --gang-scheduler-name"
                    )
                continue
            if not (pod_set and role.resources.gpus and self._needs_extender(role.share is not None)):
                continue
            sharing, template = self._sharing, pod_set.template
            if sharing.uses_our_scheduler(template) and (objection := sharing.refusal_reason(template)):
                raise InvalidInputError(f"{role.name}: {objection}")

    def amendment(self, workload: Workload, queued: Job, active: bool, edit: PriorityEdit | None) -> Job | None:
        """Return the job as its edited manifest asks for it, or None if that is nothing new.

        `queued` is the job as the core has it, and `active` says that it holds room. The job keeps its trace, and a
        change in the value of its priority class is no edit. `edit` is a priority that was set in its Workload.
        """
        asked = replace(self.job_to_queue(workload), trace=queued.trace)
        if edit:
            asked = replace(asked, priority=edit.priority, priority_class="")
        if active:
            # It has its place, so a change in how places are found does not restart it.
            earlier = {role.name: role for role in queued.roles}
            roles = tuple(_with_earlier_placement(earlier.get(role.name, role), role) for role in asked.roles)
            asked = replace(asked, roles=roles, gang_scheduler=queued.gang_scheduler)
        same_class = asked.priority_class and asked.priority_class == queued.priority_class
        return None if (replace(asked, priority=queued.priority) if same_class else asked) == queued else asked

    def _role_to_queue(self, role: Role, workload: Workload) -> Role:
        """Return the role under the cluster's GPU sharing, and unplaced if another scheduler chooses its nodes."""
        if pod_set := workload.pod_sets.get(role.name):
            role = self._sharing.adjust_role(role, pod_set.template)
        if workload.job.queue == PART_OF_ANOTHER:
            return replace(role, placed=False, stored=StoredPod(Resources()))
        if self._devices.stand_behind(role):
            role = replace(role, placed=False)
        # HAMi's scheduler would not give a share the card that was planned.
        if self._autoscaled or workload.job.gang_scheduler or (role.share and self._hami_runs()):
            role = replace(role, placed=False)
        return self._with_stored_pod(role, workload) if pod_set else role

    def _with_stored_pod(self, role: Role, workload: Workload) -> Role:
        """Return the role with what its pods will really take, once the cluster has applied its defaults."""
        pod_set, sharing = workload.pod_sets[role.name], self._sharing
        if workload.job.framework == POD.framework:
            stored = self._defaults.measure_pod(role, pod_set)
        else:
            extended = role.resources.gpus and self._needs_extender(role.share is not None)
            through_extender = bool(extended and sharing.uses_our_scheduler(pod_set.template))
            namespace = workload.job.namespace
            stored = self._defaults.predict_pod(role, pod_set, namespace, through_extender=through_extender)
        if role.constraints.claims:
            stored = replace(stored, devices=self._devices.claimed_by(role, workload.job.namespace))
        if role.extras and (self._hami_runs() or not sharing.uses_our_scheduler(pod_set.template)):
            # Another scheduler may give out resources that no node lists, such as the memory of a device.
            unknown = any(is_extended(name) and self._defaults.no_node_has(name) for name, _ in role.extras)
            return replace(role, stored=stored, placed=role.placed and not unknown)
        return replace(role, stored=stored)

    def _with_priority(self, workload: Workload) -> Job:
        """Return the job with its priority: a number within the limit, a named class, or that of its pods' class."""
        job, classes = workload.job, self._queues.catalog().priority_classes
        if not job.priority_class:
            return replace(job, priority=self._queues.priority_limit().allowed(job.priority))
        has_default = DEFAULT_PRIORITY_CLASS in classes and not workload.pod_priority_class
        if job.priority_class == DEFAULT_PRIORITY_CLASS and not has_default:
            return replace(job, priority=self._queues.priority_of(workload.pod_priority_class), priority_class="")
        return job


def _with_earlier_placement(earlier: Role, role: Role) -> Role:
    """Return the role with the placement policies and the topology request that it had earlier."""
    was, now = earlier.constraints, role.constraints
    cards = replace(now.cards, best_linked=was.cards.best_linked, unused_only=was.cards.unused_only)
    constraints = replace(now, cards=cards, node_policy=was.node_policy, card_policy=was.card_policy)
    constraints = replace(constraints, topology=was.topology)
    return replace(role, placed=earlier.placed, constraints=constraints)

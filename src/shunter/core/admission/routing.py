"""Finds the ClusterQueue that a job belongs to, or says why it has none."""

from shunter.core.admission.flavors import Site
from shunter.core.admission.queue import CohortTree, Queue
from shunter.core.admission.quota import Account, build_accounts
from shunter.model.errors import did_you_mean
from shunter.model.job import DEFAULT_QUEUE, PART_OF_ANOTHER, Job
from shunter.model.queues import Catalog, Defaults, StopPolicy
from shunter.model.status import JobStatus
from shunter.model.units import name_some
from shunter.model.views import Reason

NO_SUCH_QUEUE = "NoSuchQueue"


def manages_unlabelled_jobs(catalog: Catalog, namespace: str) -> bool:
    """Return whether, on a cluster, a job that names no queue goes to the namespace's LocalQueue `default`."""
    wanted = catalog.configuration.manage_unlabelled or (namespace, DEFAULT_QUEUE) in catalog.local_queues
    return wanted and catalog.selects_namespace(catalog.configuration.managed_namespaces, namespace)


def checks_of_every_job(catalog: Catalog, job: Job) -> tuple[str, ...]:
    """Return the admission checks that a job of this queue must pass, whichever flavors it gets."""
    local = catalog.local_queues.get((job.namespace, job.queue))
    if not (queue := catalog.cluster_queues.get(local.cluster_queue) if local else None):
        return ()
    flavors = {name for group in queue.groups for name in group.flavors}
    return tuple(each.name for each in queue.checks if not each.flavors or flavors.issubset(each.flavors))


class QueueDirectory:
    """All the ClusterQueues by name, with the built-in queue under the empty name."""

    def __init__(self, site: Site, defaults: Defaults) -> None:
        self._catalog = catalog = site.catalog
        self._one_machine = site.one_machine
        self.built_in = Queue(None, Account(""), CohortTree(), site, defaults)
        self._by_name = {"": self.built_in}
        trees: dict[Account, CohortTree] = {}
        for name, account in build_accounts(catalog).items():
            tree = trees.setdefault(account.path[0], CohortTree())
            self._by_name[name] = Queue(catalog.cluster_queues[name], account, tree, site, defaults)
        self.queues = list(self._by_name.values())

    def named(self, cluster_queue: str) -> Queue | None:
        """Return the ClusterQueue with this name, or None."""
        return self._by_name.get(cluster_queue)

    def replaces_built_in(self, namespace: str, name: str) -> bool:
        """Return whether this is a LocalQueue that has taken the built-in queue's name."""
        return name == DEFAULT_QUEUE and (namespace, name) in self._catalog.local_queues

    def route_job(self, job: Job, status: JobStatus) -> Queue | Reason:
        """Return the job's ClusterQueue, or the reason why it has none, as `route` does.

        But a job that joined a LocalQueue named `default` does not fall back to the built-in queue once that LocalQueue
        is deleted, since it would escape its quota.
        """
        route = self.route(job.namespace, job.queue)
        if route is self.built_in and status.under_quota:
            return self._missing_queue_reason(job.namespace, job.queue)
        return route

    def route(self, namespace: str, name: str) -> Queue | Reason:
        """Return the ClusterQueue that would admit a job of this LocalQueue, or the reason why none would.

        Jobs that entered the built-in queue go on using it until a LocalQueue takes its name. On a cluster,
        `manageJobsWithoutQueueName` closes it.
        """
        local = self._catalog.local_queues.get((namespace, name))
        if local is None and name == PART_OF_ANOTHER and not self._one_machine:
            return self.built_in
        if local is None:
            is_built_in = name == DEFAULT_QUEUE and (
                self._one_machine or not manages_unlabelled_jobs(self._catalog, namespace)
            )
            return self.built_in if is_built_in else self._missing_queue_reason(namespace, name)
        if local.stop_policy is not StopPolicy.NONE:
            return Reason("QueueStopped", f"LocalQueue {name} has stopPolicy {local.stop_policy}")
        queue = self._by_name.get(local.cluster_queue)
        if queue is None:
            return Reason("QueueInactive", f"LocalQueue {name} needs the ClusterQueue {local.cluster_queue}; apply it")
        if queue.inactive_reason:
            return queue.inactive_reason
        if queue.spec.namespaces is None or not self._catalog.selects_namespace(queue.spec.namespaces, namespace):
            problem = f"the namespaceSelector of ClusterQueue {queue.name} does not select namespace {namespace}"
            return Reason("NamespaceMismatch", f"{problem}; `namespaceSelector: {{}}` selects every one")
        return queue

    def takes_new_jobs(self, namespace: str, name: str) -> bool:
        """Return whether a new job may name this LocalQueue.

        Once there is a ClusterQueue the built-in queue is closed, or it would be a way around every quota.
        """
        catalog = self._catalog
        return (namespace, name) in catalog.local_queues or (name == DEFAULT_QUEUE and not catalog.cluster_queues)

    def describe_missing_queue(self, namespace: str, name: str) -> str:
        """Return the error for a submission to a LocalQueue that does not exist, with the fix."""
        catalog, here = self._catalog, self._local_queue_names(namespace)
        elsewhere = [each.namespace for each in catalog.local_queues.values() if each.name == name]
        if not catalog.cluster_queues and not catalog.local_queues:
            return f"there is no queue {name!r}; the only queue is {DEFAULT_QUEUE!r} until `shunter apply` adds others"
        if elsewhere:
            fix = f"it is in namespace {name_some(elsewhere)}, so use --namespace {elsewhere[0]}"
        elif here:
            fix = f"choose one of {name_some(here)} with --queue"
            fix += f", or apply a LocalQueue named {DEFAULT_QUEUE}" if name == DEFAULT_QUEUE else ""
        else:
            fix = "jobs enter a ClusterQueue through a LocalQueue, so apply one there"
        return f"there is no LocalQueue {name!r} in namespace {namespace}{did_you_mean(name, here)}; {fix}"

    def _missing_queue_reason(self, namespace: str, name: str) -> Reason:
        """Return the reason for a waiting job whose LocalQueue is missing. It tells nothing of other namespaces."""
        here = self._local_queue_names(namespace)
        fix = "apply it" + (f", or choose one of {name_some(here)}" if here else "")
        return Reason(NO_SUCH_QUEUE, f"there is no LocalQueue {name} in namespace {namespace}; {fix}")

    def _local_queue_names(self, namespace: str) -> list[str]:
        return [each.name for each in self._catalog.local_queues.values() if each.namespace == namespace]

"""The checks of `shunter doctor` on a cluster. They change nothing."""

import base64
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property

from cryptography import x509

from shunter.install import crd_conversion, db_manager
from shunter.install.bundle import guess_kind
from shunter.install.crds import KUEUE, definitions
from shunter.install.doctor.configuration import check_configuration
from shunter.install.doctor.cut_over import CutOver
from shunter.install.doctor.lab import LabChecks
from shunter.install.doctor.rights import missing_rights, rights_of, service_account
from shunter.install.doctor.survey import installed_options, leader_of, running_upstream_controllers, served_kind
from shunter.install.labels import is_ours
from shunter.install.leftovers import called_frameworks
from shunter.install.rbac import READ, Rule, allow, cluster_rules, own_namespace_rules
from shunter.install.scope import Scope
from shunter.kube import autoscalers
from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError, one_line
from shunter.kube.api.requests import path_of
from shunter.kube.nodes import registration_fault
from shunter.kube.operator_options import NAME, KindName, Options
from shunter.kube.upstream_controllers import HAMI, WORK_OF
from shunter.kube.upstream_controllers import KUEUE as UPSTREAM_KUEUE
from shunter.manifests.hami.registration import REGISTER
from shunter.manifests.integrations.common import annotation_of
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.kinds import NODE
from shunter.manifests.katib.names import EXPERIMENT
from shunter.manifests.kubeflow.trainjob import read_runtime
from shunter.manifests.kubeflow.trainjob.names import CLUSTER_RUNTIME
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.errors import InvalidInputError, ShunterError
from shunter.model.findings import Finding
from shunter.model.units import format_duration, name_some, plural
from shunter.model.workloads import ApiKind, Object

_OLDEST_MINOR = 30
"""The first minor version of Kubernetes in which webhooks' match conditions are stable."""
_API_SERVICE = ApiKind("apiregistration.k8s.io", "v1", "APIService", "apiservices", False)
_INSTALL = "run `shunter install --image IMAGE | kubectl apply -f -`, with the operator's options"
_Check = Callable[[], Iterator[Finding]]


class ClusterChecks:
    """Checks a cluster and Shunter's installation in it."""

    def __init__(self, api: BlockingApi, system_namespace: str, namespace: str) -> None:
        """Prepare the checks. The operator is in `system_namespace`, and the caller runs jobs in `namespace`."""
        self._api, self._system, self._namespace = api, system_namespace, namespace
        self._log_fix = f"see `kubectl -n {system_namespace} logs deployment/{NAME}`"

    def findings(self) -> Iterator[Finding]:
        """Run every check, and yield its findings. An error in one check becomes a finding too.

        If the API server cannot be reached or refuses the credentials, that is the only finding.
        """
        try:
            yield self._check_server()
        except ApiError as error:
            yield Finding("cluster", "broken", str(error))
            return
        lab = LabChecks(self._api, self._system, self._namespace)
        checks: dict[str, _Check] = {
            "crds": self._check_crds,
            "operator": self._check_operator,
            "webhooks": self._check_webhooks,
            "rbac": self._check_rbac,
            "rivals": self._check_upstream_controllers,
            "cut-over": self._check_cut_over,
            "settings": lambda: check_configuration(self._api, self._system),
            "autoscaler": self._check_autoscaler,
            "leftovers": self._check_leftovers,
            "conversion": self._check_conversion,
            "gangs": self._check_gangs,
            "cards": self._check_cards,
            "runtimes": self._check_runtimes,
            "tuning": self._check_tuning,
            "queues": self._check_queues,
            "nodes": lab.check_nodes,
            "gpus": lab.check_gpus,
            "image": lab.check_image,
            "storage": lab.check_storage,
            "isolation": lab.check_isolation,
            "accounts": lab.check_accounts,
            "you": self._check_own_rights,
        }
        for name, check in checks.items():
            try:
                yield from check()
            except ApiError as error:
                if error.status == 403:
                    yield Finding(name, "unknown", f"not checked: {str(error).partition('; ')[0]}")
                else:
                    yield Finding(name, "broken", str(error))
            except InvalidInputError as error:
                yield Finding(name, "broken", f"the operator's options are wrong: {one_line(str(error))}", _INSTALL)

    @cached_property
    def _installed_options(self) -> Options | None:
        """The options in the operator's Deployment, or None if there is no Deployment."""
        return installed_options(self._api, self._system)

    @cached_property
    def _options(self) -> Options:
        """The installed options, or the defaults if there are none or they cannot be read."""
        try:
            return self._installed_options or Options(system_namespace=self._system)
        except ShunterError:
            return Options(system_namespace=self._system)

    @cached_property
    def _upstream(self) -> dict[str, str]:
        """For each framework whose upstream controller runs, a sentence that says how to stop it."""
        return running_upstream_controllers(self._api)

    def _kueue_kind(self, kind: str) -> ApiKind | None:
        """Return one of Kueue's kinds in the newest version that the cluster serves, or None if it serves none."""
        return served_kind(self._api, KindName(kind, "", KUEUE))

    def _check_server(self) -> Finding:
        """Check that the API server answers, accepts our credentials, and is new enough."""
        version = self._api.request("GET", "/version")["gitVersion"]
        self._api.request("GET", "/apis")  # Anyone may ask for the version, so only this tries the credentials.
        found = f"Kubernetes {version} at {self._api.server}"
        if (minor := re.match(r"v1\.(\d+)", version)) and int(minor[1]) < _OLDEST_MINOR:
            return Finding("cluster", "broken", found, f"upgrade it to 1.{_OLDEST_MINOR} or later")
        return Finding("cluster", "ok", found)

    def _check_crds(self) -> Iterator[Finding]:
        """Check that the cluster serves every kind that the operator needs."""
        wanted = definitions(self._options)
        missing = [each.api.kind for each in wanted if not served_kind(self._api, each.api)]
        if missing:
            fix = f"{_INSTALL}; if another version of a kind is in the way, leave the kind out by --enable-scheme"
            yield Finding("crds", "broken", f"the cluster does not serve {name_some(missing)}", fix)
        else:
            yield Finding("crds", "ok", f"all {len(wanted)} kinds are served")

    def _check_operator(self) -> Iterator[Finding]:
        """Check that the operator's replicas are ready, and that one of them leads."""
        deployment = self._api.get(kinds.DEPLOYMENT, self._system, NAME)
        leader = leader_of(self._api.get(kinds.LEASE, self._system, NAME))
        if deployment is None:
            if leader:
                yield Finding("operator", "ok", f"it runs outside the cluster, as {leader}")
            else:
                message = f"no operator runs in {self._system}, and none elsewhere holds its Lease"
                yield Finding("operator", "broken", message, f"{_INSTALL}, or pass --system-namespace")
            return
        ready, wanted = deployment["status"].get("readyReplicas", 0), deployment["spec"]["replicas"]
        message = f"{ready} of {plural(wanted, 'replica')} ready, and {leader or 'none'} is the leader"
        look = f"see `kubectl -n {self._system} describe pods`" if ready < wanted else self._log_fix
        if not wanted:
            look = f"run `kubectl -n {self._system} scale deployment {NAME} --replicas=2`"
        if leader and ready >= wanted:
            yield Finding("operator", "ok", message)
        else:
            yield Finding("operator", "warning" if leader else "broken", message, look)

    def _check_webhooks(self) -> Iterator[Finding]:
        """Check that the webhooks are registered, have a valid certificate, and answer a dry run."""
        found = [self._api.get(kind, "", NAME) for kind in (kinds.MUTATING, kinds.VALIDATING)]
        if not all(found):
            message = "they are not registered, so nothing holds queued jobs back or guards their records"
            yield Finding("webhooks", "broken" if self._installed_options else "warning", message, _INSTALL)
            return
        callers = [webhook["clientConfig"] for each in found if each for webhook in each.get("webhooks", ())]
        left = min((_ca_expiry(caller.get("caBundle", "")) for caller in callers), default=0) - time.time()
        if left <= 0:
            yield Finding("webhooks", "broken", "their certificate is missing or has expired", self._log_fix)
            return
        if flavor := self._kueue_kind("ResourceFlavor"):
            trial = {"apiVersion": flavor.api_version, "kind": flavor.kind, "metadata": {"generateName": "doctor-"}}
            try:
                self._api.request("POST", path_of(flavor), {"dryRun": "All"}, trial)
            except ApiError as error:
                if not (call := re.search(r'failed calling webhook "([^"]*)".*?(?=; the object|$)', str(error))):
                    raise
                if f".{NAME}." in call[1]:
                    yield Finding("webhooks", "broken", f"no job can be made: {call[0]}", self._log_fix)
                else:
                    yield Finding("webhooks", "unknown", f"not tried, since the webhook {call[1]} fails first")
                return
            yield Finding("webhooks", "ok", f"they answer, with certificates good for {format_duration(left)}")

    def _check_rbac(self) -> Iterator[Finding]:
        """Check that the operator's service account has the rights that its options need."""
        if options := self._installed_options:
            everywhere = cluster_rules(options, lambda name: self._api.discover(name) or guess_kind(name))
            needed = rights_of(everywhere, "") + rights_of(own_namespace_rules(options), self._system)
            if lacking := missing_rights(self._api, needed, service_account(self._system, NAME)):
                yield Finding("rbac", "broken", f"the operator may not {name_some(lacking)}", _INSTALL)
            else:
                yield Finding("rbac", "ok", "the operator has the rights that its options need")

    def _check_upstream_controllers(self) -> Iterator[Finding]:
        """Warn of each upstream controller that still runs, and say what Shunter leaves to it."""
        wanted = {name: text for name, text in self._upstream.items() if self._is_handled(name)}
        kueue = wanted.get(UPSTREAM_KUEUE)
        for sentence in sorted(dict.fromkeys(wanted.values()), key=lambda each: each == kueue):
            names = [name.rpartition("/")[2] for name, text in wanted.items() if text == sentence]
            cause, _, fix = sentence.partition("; ")
            if sentence == kueue and wanted.keys() - WORK_OF.keys():
                fix = f"once Kubeflow's controllers have stopped, {fix}"
            left = WORK_OF.get(names[0]) or name_some(names)
            yield Finding("rivals", "warning", f"{cause}, so Shunter leaves {left} alone", fix)
        if not wanted:
            yield Finding("rivals", "ok", "no upstream controller is in the way")

    def _check_cut_over(self) -> Iterator[Finding]:
        """Check what would change for queues and jobs if the running upstream controllers stopped."""
        if any(name != HAMI and self._is_handled(name) for name in self._upstream):
            yield from CutOver(self._api, self._options, self._upstream).findings()

    def _is_handled(self, framework: str) -> bool:
        """Return whether the operator would manage this framework if its upstream controller stopped."""
        return framework in WORK_OF or self._options.handles(framework.rpartition("/")[2])

    def _check_autoscaler(self) -> Iterator[Finding]:
        """Say how the cluster's autoscaler, if it has one, is asked for nodes."""
        config_maps = self._api.list(kinds.CONFIG_MAP, field_selector=f"metadata.name={autoscalers.STATUS_CONFIG_MAP}")
        pools = self._api.discover(KindName(autoscalers.NODE_POOL.kind, "v1", autoscalers.NODE_POOL.group))
        labels = (each["metadata"].get("labels") or {} for each in self._api.list(NODE))
        if name := autoscalers.find_autoscaler(config_maps, bool(pools and self._api.list(pools)), labels):
            how = "its own pods, as --autoscaled is set" if self._options.autoscaled else "placeholder pods"
            yield Finding("autoscaler", "ok", f"a job that lacks room asks {name} for nodes with {how}")

    def _check_leftovers(self) -> Iterator[Finding]:
        """Find the webhooks and APIServices that still call an upstream controller that has stopped."""
        dead = [
            (f"{kind.kind.lower()} {each['metadata']['name']}", "refuses jobs, since its controller has stopped")
            for kind in (kinds.MUTATING, kinds.VALIDATING)
            for each in self._api.list(kind)
            if (served := called_frameworks(each))
            and not self._upstream.keys() & set(served)
            and any(webhook["failurePolicy"] == "Fail" for webhook in each["webhooks"])
        ]
        dead += [
            (f"apiservice {each['metadata']['name']}", "keeps namespaces from being deleted, since Kueue has stopped")
            for each in self._api.list(_API_SERVICE)
            if each["spec"].get("group") == f"visibility.{KUEUE}" and UPSTREAM_KUEUE not in self._upstream
        ]
        for name, harm in dead:
            yield Finding("leftovers", "broken", f"{name} {harm}", f"run `kubectl delete {name}`")
        if not dead:
            yield Finding("leftovers", "ok", "nothing calls an upstream controller that has stopped")

    def _check_conversion(self) -> Iterator[Finding]:
        """Check that Kueue's own CRDs can still be read in each version, now that Kueue has stopped."""
        found = (self._api.get(kinds.CRD, "", name) for name in crd_conversion.KUEUE_CRDS)
        calling = [crd for crd in found if crd and not is_ours(crd) and crd_conversion.webhook_client_config(crd)]
        if not calling or UPSTREAM_KUEUE in self._upstream:
            return
        if dead := [crd["spec"]["names"]["kind"] for crd in calling if not crd_conversion.is_taken_over(crd)]:
            message = f"{name_some(dead)} would be converted by Kueue, which has stopped"
            yield Finding("conversion", "broken", message, "start the operator with its webhooks, and it takes over")
            return
        for crd in calling:
            for version in (each["name"] for each in crd["spec"]["versions"] if each["served"]):
                kind = crd_conversion.stored_kind(crd)._replace(version=version)
                self._api.request("GET", path_of(kind), {"limit": 1})
        yield Finding("conversion", "ok", f"Shunter converts {plural(len(calling), 'kind')} of Kueue's")

    def _check_gangs(self) -> Iterator[Finding]:
        """Check that the cluster serves the PodGroup kind of the gang scheduler, if one is set."""
        scheduler = self._options.gang_scheduler
        if (group := self._options.pod_group) and self._api.discover(group):
            yield Finding("gangs", "ok", f"gangs go to {scheduler}, whose PodGroup is served")
        elif group:
            message = f"gangs go to {scheduler}, but the cluster has no {group.plural}.{group.group}"
            yield Finding("gangs", "broken", message, "install that scheduler, or drop --gang-scheduler-name")

    def _check_cards(self) -> Iterator[Finding]:
        """Check that the cards of HAMi's device plugin can be read, and that a scheduler gives them out."""
        nodes = [each for each in self._api.list(NODE) if annotation_of(each, REGISTER)]
        for node in nodes:
            if fault := registration_fault(node):
                name = node["metadata"]["name"]
                yield Finding("cards", "warning", f"{name}: {fault}", "restart HAMi's device plugin on that node")
        if not nodes or HAMI in self._upstream:
            return
        found = f"HAMi's device plugin is on {plural(len(nodes), 'node')}"
        if scheduler := self._options.scheduler_name:
            yield Finding("cards", "ok", f"{found}, whose pods go to the scheduler {scheduler}")
        elif self._installed_options:
            fix = f"{_INSTALL}, and without --no-scheduler"
            yield Finding("cards", "broken", f"{found}, but no scheduler gives out their cards", fix)

    def _check_runtimes(self) -> Iterator[Finding]:
        """Check that there are ClusterTrainingRuntimes, and that each can be read."""
        if not (self._options.handles("TrainJob") and self._api.discover(CLUSTER_RUNTIME)):
            return
        runtimes, usable = self._api.list(CLUSTER_RUNTIME), []
        for runtime in runtimes:
            try:
                read_object(runtime, read_runtime)
                usable.append(runtime["metadata"]["name"])
            except ManifestError as error:
                yield Finding("runtimes", "warning", error.problems[0], "mend it, or no TrainJob can use it")
        if usable:
            yield Finding("runtimes", "ok", name_some(usable))
        elif not runtimes:
            fix = "start the operator, or run `shunter install --runtimes-only | kubectl apply -f -`"
            yield Finding("runtimes", "broken", "there is no ClusterTrainingRuntime, so no TrainJob can run", fix)

    def _check_tuning(self) -> Iterator[Finding]:
        """Check that trials can reach the DB manager, if Shunter runs the Experiments."""
        options = self._installed_options
        if options and options.handles("Experiment") and EXPERIMENT.framework not in self._upstream:
            yield db_manager.check_services(self._api, self._system, _INSTALL, self._log_fix)

    def _check_queues(self) -> Iterator[Finding]:
        """Warn of each inactive ClusterQueue, and of each inactive LocalQueue in the caller's namespace."""
        local, shared = self._kueue_kind("LocalQueue"), self._kueue_kind("ClusterQueue")
        if not (local and shared):
            return
        yield from _inactive_queue_warnings(self._api.list(local, self._namespace))
        queues = self._api.list(shared)
        yield from (inactive := list(_inactive_queue_warnings(queues)))
        if not inactive:
            found = f"{plural(len(queues), 'ClusterQueue')}, none inactive"
            yield Finding("queues", "ok", found if queues else "there are none, so jobs enter the built-in queue")

    def _check_own_rights(self) -> Iterator[Finding]:
        """Check that the caller may run jobs and read their logs in their namespace."""
        jobs = Scope.of(self._options).submitted
        rules = [*allow(jobs, (*READ, "create", "patch", "delete")), Rule("", ("pods", "pods/log"), ("get",))]
        if lacking := missing_rights(self._api, rights_of(rules, self._namespace), None):
            fix = f"ask for `kubectl -n {self._namespace} create rolebinding NAME --clusterrole=edit --user=YOU`"
            yield Finding("you", "warning", f"in {self._namespace} you may not {name_some(lacking)}", fix)
        else:
            yield Finding("you", "ok", f"you may run jobs in {self._namespace}")


def _inactive_queue_warnings(queues: list[Object]) -> Iterator[Finding]:
    for queue in queues:
        for condition in queue.get("status", {}).get("conditions") or ():
            if (condition.get("type"), condition.get("status")) == ("Active", "False"):
                name = f"{queue['kind']} {queue['metadata']['name']}"
                yield Finding("queues", "warning", f"{name} admits nothing: {condition.get('message')}")


def _ca_expiry(bundle: str) -> float:
    """Return when the last certificate of a `caBundle` expires, or 0 if it holds none."""
    try:
        authorities = x509.load_pem_x509_certificates(base64.b64decode(bundle))
    except ValueError:
        return 0
    return max(each.not_valid_after_utc.timestamp() for each in authorities)

"""Builds the objects that `shunter install` prints, without those that the cluster has from someone else."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from shunter import __version__
from shunter.install import db_manager, scheduler
from shunter.install.crds import KUBEFLOW, TRAINER, crd, definitions
from shunter.install.deployment import DeploymentSettings, operator_objects
from shunter.install.labels import OURS, is_ours, our_object
from shunter.install.namespaces import SDK_NAMESPACE, SHARED_NAMESPACES, namespace_object
from shunter.install.rbac import EVERYONE, Rule, operator_roles, role_and_binding, user_roles
from shunter.install.registration import configurations, service_account_user
from shunter.kube.operator_options import NAME, KindName, Options
from shunter.manifests.k8s import kinds, placeholders
from shunter.model.workloads import ApiKind, Object

if TYPE_CHECKING:
    from shunter.kube.api.client import BlockingApi

SDK_CONFIG_MAP = "kubeflow-trainer-public"
"""The ConfigMap that Kubeflow's SDK reads at each start, and warns about if it cannot."""


class Bundle:
    """Builds the objects of an installation, and tells `notify` what it left out or assumed."""

    def __init__(
        self, options: Options, api: "BlockingApi | None", left_out: Collection[str], notify: Callable[[str], None]
    ) -> None:
        """Prepare to build for the cluster behind `api`, which is None if there is no cluster to ask.

        The CRDs of the API groups in `left_out` are always left out. Other objects are left out only if the cluster has
        them from someone else.
        """
        self._options, self._api, self._left_out, self._notify = options, api, left_out, notify

    def crds(self) -> list[Object]:
        """Return the CRDs to install, without those that the cluster has from someone else."""
        wanted = [each for each in definitions(self._options) if each.api.group not in self._left_out]
        foreign = [each.name for each in wanted if self._is_foreign(kinds.CRD, "", each.name)]
        if foreign:
            self._notify(f"leaving out the CRDs that the cluster has from someone else: {', '.join(foreign)}")
        return [crd(each) for each in wanted if each.name not in foreign]

    def all_objects(self, settings: DeploymentSettings) -> list[Object]:
        """Return every object to install, in the order in which to apply them.

        The webhook configurations come before the operator's Deployment, so that the operator is ready only once the
        API server can call its webhooks.
        """
        options = self._options
        objects = [
            *self.crds(),
            *operator_roles(options, self._resolve_kind),
            *user_roles(options),
            our_object(kinds.PRIORITY_CLASS, placeholders.CLASS_NAME, **placeholders.CLASS_FIELDS),
            *self._sdk_objects(),
            *self._db_manager_services(),
            *configurations(options, service_account_user(options)).values(),
            *operator_objects(options, settings),
        ]
        return [*self._namespaces(objects), *objects, *self._revoked_bindings(objects)]

    def scheduler_image(self) -> str:
        """Return the kube-scheduler image of the cluster's version, or else a default, of which the user is told.

        kube-scheduler may be no newer than the API server, and one minor version older at most.
        """
        served = self._api.request("GET", "/version").get("gitVersion", "") if self._api else ""
        if version := re.match(r"v\d+\.\d+\.\d+", served):
            return f"{scheduler.IMAGE}:{version[0]}"
        self._notify(f"assuming that the cluster runs {scheduler.VERSION}; if it does not, pass --scheduler-image")
        return f"{scheduler.IMAGE}:{scheduler.VERSION}"

    def _sdk_objects(self) -> list[Object]:
        """Return the ConfigMap that Kubeflow's SDK reads, and the role that lets everyone read it.

        There are none if TrainJobs are left out, or if the cluster has that ConfigMap from someone else.
        """
        if not self._options.handles("TrainJob") or TRAINER in self._left_out:
            return []
        if self._is_foreign(kinds.CONFIG_MAP, SDK_NAMESPACE, SDK_CONFIG_MAP):
            return []
        data = {"kubeflow_trainer_version": f"{NAME}-{__version__}"}
        return [
            our_object(kinds.CONFIG_MAP, SDK_CONFIG_MAP, SDK_NAMESPACE, data=data),
            *role_and_binding(
                f"{NAME}-public", SDK_NAMESPACE, [Rule("", ("configmaps",), ("get",), (SDK_CONFIG_MAP,))], EVERYONE
            ),
        ]

    def _db_manager_services(self) -> list[Object]:
        """Return the Services of the DB manager, without any whose name Katib's own has taken."""
        options = self._options
        if options.webhook_url or not options.handles("Experiment"):
            return []
        services = {options.system_namespace: [db_manager.service(options)]}
        if KUBEFLOW not in self._left_out:
            services.setdefault(db_manager.KATIB_NAMESPACE, [db_manager.alias_service(options)])
        for namespace in [each for each in services if self._is_foreign(kinds.SERVICE, each, db_manager.SERVICE)]:
            del services[namespace]
            self._notify(
                f"leaving out the Service {namespace}/{db_manager.SERVICE}, which is Katib's; "
                "once Katib has stopped, delete it and install again"
            )
        return [each for objects in services.values() for each in objects]

    def _namespaces(self, objects: list[Object]) -> list[Object]:
        """Return the Namespaces that `objects` need and the cluster lacks, and those that bear our label.

        A tool that prunes would delete one with our label if it were no longer printed.
        """
        needed, printed = {each["metadata"].get("namespace") for each in objects}, []
        for name in dict.fromkeys((self._options.system_namespace, *SHARED_NAMESPACES)):
            found = self._api.get(kinds.NAMESPACE, "", name) if self._api else None
            if is_ours(found) if found else name in needed:
                printed.append(namespace_object(name))
        return printed

    def _revoked_bindings(self, objects: list[Object]) -> list[Object]:
        """Return our role bindings that are not among `objects`, each with its subjects removed.

        They belong to options that are now off. `kubectl apply` deletes nothing, so emptying them is what takes their
        rights away.
        """
        bindings = scheduler.role_bindings(self._options)
        if self._api:
            bindings = self._api.list(kinds.CLUSTER_ROLE_BINDING, selector=OURS)
            for namespace in dict.fromkeys((self._options.system_namespace, SDK_NAMESPACE)):
                bindings += self._api.list(kinds.ROLE_BINDING, namespace, selector=OURS)
        wanted, revoked = set(map(_identity, objects)), []
        for binding in bindings:
            _, namespace, name = identity = _identity(binding)
            if identity not in wanted and name.startswith(NAME):
                kind = kinds.ROLE_BINDING if namespace else kinds.CLUSTER_ROLE_BINDING
                revoked.append(our_object(kind, name, namespace, roleRef=binding["roleRef"], subjects=[]))
        return revoked

    def _is_foreign(self, kind: ApiKind, namespace: str, name: str) -> bool:
        """Return whether the cluster has this object from someone else than Shunter."""
        found = self._api.get(kind, namespace, name) if self._api else None
        return found is not None and not is_ours(found)

    def _resolve_kind(self, name: KindName) -> ApiKind:
        """Return the kind as the cluster serves it, or else a guess, of which the user is told."""
        if self._api and (found := self._api.discover(name)):
            return found
        guessed = guess_kind(name)
        self._notify(
            f"assuming that the plural of {name} is {guessed.plural}; if not, install again once its CRD is there"
        )
        return guessed


def _identity(manifest: Object) -> tuple[str, str, str]:
    """Return the object's kind, namespace and name."""
    return manifest["kind"], manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"]


def guess_kind(name: KindName) -> ApiKind:
    """Return the kind with its plural guessed, by the rule that CRD generators follow."""
    word = name.kind.lower()
    if re.search(r"[^aeiou]y$", word):
        plural = f"{word[:-1]}ies"
    else:
        plural = word if word == "endpoints" else word + ("es" if re.search(r"(s|x|z|ch|sh)$", word) else "s")
    return ApiKind(name.group, name.version, name.kind, plural)

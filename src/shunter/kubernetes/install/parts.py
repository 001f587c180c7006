"""All that `shunter install` prints, less what a cluster has from someone else."""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from shunter import __version__
from shunter.kubernetes.install import db_manager, scheduler
from shunter.kubernetes.install.crds import KUBEFLOW, TRAINER, crd, definitions
from shunter.kubernetes.install.deployment import Running, operator_parts
from shunter.kubernetes.install.marks import is_ours, part
from shunter.kubernetes.install.registration import account_of, configurations
from shunter.kubernetes.install.rights import EVERYONE, Rule, granted, operator_roles, user_roles
from shunter.kubernetes.options import NAME, KindName, Options
from shunter.model import kinds
from shunter.model.workloads import ApiKind, Object

if TYPE_CHECKING:
    from shunter.kubernetes.blocking import BlockingApi

SDK_NAMESPACE = "kubeflow-system"
SDK_CONFIG_MAP = "kubeflow-trainer-public"
"""Kubeflow's SDK warns at each start unless it can read this."""


class Parts:
    def __init__(
        self, options: Options, api: "BlockingApi | None", theirs: Collection[str], notify: Callable[[str], None]
    ) -> None:
        """`theirs` are the API groups whose CRDs are left out in any case. With no `api`, nothing else is."""
        self._options, self._api, self._theirs, self._notify = options, api, theirs, notify

    def crds(self) -> list[Object]:
        wanted = [each for each in definitions(self._options) if each.api.group not in self._theirs]
        foreign = [each.name for each in wanted if self._is_foreign(kinds.CRD, "", each.name)]
        if foreign:
            self._notify(f"leaving out the CRDs that the cluster has from someone else: {', '.join(foreign)}")
        return [crd(each) for each in wanted if each.name not in foreign]

    def everything(self, running: Running) -> list[Object]:
        """The webhooks come before the operator, which is then ready only once they can call it."""
        options = self._options
        return [
            *self._namespace(options.system_namespace),
            *self.crds(),
            *operator_roles(options, self._resolved),
            *user_roles(options),
            *self._for_the_sdk(),
            *self._db_manager(),
            *configurations(options, account_of(options)).values(),
            *operator_parts(options, running),
        ]

    def scheduler_image(self) -> str:
        """kube-scheduler may be no newer than the API server, and one minor version older at most."""
        served = self._api.request("GET", "/version").get("gitVersion", "") if self._api else ""
        if version := re.match(r"v\d+\.\d+\.\d+", served):
            return f"{scheduler.IMAGE}:{version[0]}"
        self._notify(f"taking the cluster to be {scheduler.VERSION}; if it is not, pass --scheduler-image")
        return f"{scheduler.IMAGE}:{scheduler.VERSION}"

    def _for_the_sdk(self) -> list[Object]:
        if not self._options.handles("TrainJob") or TRAINER in self._theirs:
            return []
        if self._is_foreign(kinds.CONFIG_MAP, SDK_NAMESPACE, SDK_CONFIG_MAP):
            return []
        data = {"kubeflow_trainer_version": f"{NAME}-{__version__}"}
        return [
            *self._shared_namespace(SDK_NAMESPACE),
            part(kinds.CONFIG_MAP, SDK_CONFIG_MAP, SDK_NAMESPACE, data=data),
            *granted(
                f"{NAME}-public", SDK_NAMESPACE, [Rule("", ("configmaps",), ("get",), (SDK_CONFIG_MAP,))], EVERYONE
            ),
        ]

    def _db_manager(self) -> list[Object]:
        options = self._options
        if options.webhook_url or not options.handles("Experiment"):
            return []
        services = {options.system_namespace: [db_manager.service(options)]}
        if KUBEFLOW not in self._theirs:
            alias = [*self._shared_namespace(db_manager.KATIB_NAMESPACE), db_manager.alias(options)]
            services.setdefault(db_manager.KATIB_NAMESPACE, alias)
        for namespace in [each for each in services if self._is_foreign(kinds.SERVICE, each, db_manager.SERVICE)]:
            del services[namespace]
            self._notify(
                f"leaving out the Service {namespace}/{db_manager.SERVICE}, which is Katib's; "
                "once Katib has stopped, delete it and install again"
            )
        return [each for objects in services.values() for each in objects]

    def _shared_namespace(self, name: str) -> list[Object]:
        """Others may have moved in since we made it, so `kubectl delete` must not be given one that exists."""
        is_there = name == self._options.system_namespace or (self._api and self._api.get(kinds.NAMESPACE, "", name))
        return [] if is_there else [part(kinds.NAMESPACE, name)]

    def _namespace(self, name: str) -> list[Object]:
        return [] if self._is_foreign(kinds.NAMESPACE, "", name) else [part(kinds.NAMESPACE, name)]

    def _is_foreign(self, kind: ApiKind, namespace: str, name: str) -> bool:
        found = self._api.get(kind, namespace, name) if self._api else None
        return found is not None and not is_ours(found)

    def _resolved(self, name: KindName) -> ApiKind:
        if self._api and (found := self._api.discover(name)):
            return found
        guessed = guess_kind(name)
        self._notify(
            f"taking the plural of {name} to be {guessed.plural}; if it is not, install again once its CRD is there"
        )
        return guessed


def guess_kind(name: KindName) -> ApiKind:
    """By the rule that CRD generators follow."""
    word = name.kind.lower()
    if re.search(r"[^aeiou]y$", word):
        plural = f"{word[:-1]}ies"
    else:
        plural = word if word == "endpoints" else word + ("es" if re.search(r"(s|x|z|ch|sh)$", word) else "s")
    return ApiKind(name.group, name.version, name.kind, plural)

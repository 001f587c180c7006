"""Reads AdmissionCheck and ProvisioningRequestConfig, and the list of checks in a ClusterQueue."""

from shunter.manifests.k8s.meta import check_unique, read_label_key, read_name
from shunter.manifests.kueue.quotas import read_resource_name
from shunter.manifests.parsing.fields import Field, only_in
from shunter.manifests.refusals import NO_MULTIKUEUE
from shunter.model.queues import (
    PROVISIONING_CONTROLLER,
    AdmissionCheck,
    CheckRule,
    ProvisioningRequestConfig,
    ResourceGroup,
)

_MULTIKUEUE_CONTROLLER = "kueue.x-k8s.io/multikueue"
_MOST_CHECKS = 8
"""A Workload has room for the states of this many."""
_LONGEST_PARAMETER = 255


def read_check_rules(spec: Field, groups: tuple[ResourceGroup, ...]) -> tuple[CheckRule, ...]:
    """Read a ClusterQueue's admission checks. `groups` are its resource groups, whose flavors a check may name."""
    plain, strategy = only_in("v1beta1", spec, "admissionChecks"), spec["admissionChecksStrategy"]["admissionChecks"]
    if plain.value and strategy.value:
        plain.error("cannot be combined with admissionChecksStrategy")
    own = {name for group in groups for name in group.flavors}
    listed = [(each, list[Field]()) for each in plain.items(most=_MOST_CHECKS)]
    listed += [(each["name"].required(), each["onFlavors"].items()) for each in strategy.items(most=_MOST_CHECKS)]
    rules, seen = [], set[str]()
    for name, flavors in listed:
        rules.append(CheckRule(read_name(name), tuple(map(read_name, flavors))))
        check_unique(name, rules[-1].name, seen)
        for flavor in flavors:
            if not flavor.failed and flavor.value not in own:
                flavor.warn(f"{flavor.shown} is not a flavor in spec.resourceGroups, so the check never applies to it")
    return tuple(rules)


def read_admission_check(root: Field, name: str, namespace: str) -> AdmissionCheck:
    spec = root["spec"]
    controller, parameters = spec["controllerName"].required(), spec["parameters"]
    only_in("v1beta1", spec, "retryDelayMinutes").integer(0, 0)
    if controller.text() == _MULTIKUEUE_CONTROLLER:
        controller.error(NO_MULTIKUEUE)
    elif controller.value == "":
        controller.error("is required")
    if controller.value == PROVISIONING_CONTROLLER:
        parameters["apiGroup"].required().choice("kueue.x-k8s.io")
        parameters["kind"].required().choice("ProvisioningRequestConfig")
        config = read_name(parameters["name"].required())
        return AdmissionCheck(name=name, controller=PROVISIONING_CONTROLLER, config=config)
    for key in ("apiGroup", "kind", "name") if parameters else ():
        parameters[key].required().text()
    return AdmissionCheck(name=name, controller=controller.text())


def read_provisioning_config(root: Field, name: str, namespace: str) -> ProvisioningRequestConfig:
    spec, default = root["spec"], ProvisioningRequestConfig(provisioning_class="")
    retry, parameters, merging = spec["retryStrategy"], spec["parameters"].entries(), spec["podSetMergePolicy"]
    for value in parameters.values():
        if len(value.text()) > _LONGEST_PARAMETER:
            value.error(f"must have at most {_LONGEST_PARAMETER} characters")
    selected = spec["podSetUpdates"]["nodeSelector"].items(most=8)
    return ProvisioningRequestConfig(
        name=name,
        provisioning_class=read_name(spec["provisioningClassName"].required()),
        parameters={key: value.text() for key, value in parameters.items()},
        managed_resources=tuple(map(read_resource_name, spec["managedResources"].items(most=100))),
        most_retries=retry["backoffLimitCount"].integer(default.most_retries, 0),
        first_backoff_seconds=retry["backoffBaseSeconds"].integer(default.first_backoff_seconds, 0),
        longest_backoff_seconds=retry["backoffMaxSeconds"].integer(default.longest_backoff_seconds, 0),
        node_selector={
            read_label_key(each["key"].required()): each["valueFromProvisioningClassDetail"].required().text()
            for each in selected
        },
        merge_policy=merging.choice("IdenticalPodTemplates", "IdenticalWorkloadSchedulingRequirements")
        if merging
        else "",
    )

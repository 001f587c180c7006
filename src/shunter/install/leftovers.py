"""What Kueue and Kubeflow leave in a cluster when their controllers stop."""

from shunter.install.crds import DEFINITIONS, KUEUE
from shunter.kube.operator_options import KindName
from shunter.kube.upstream_controllers import KUEUE as UPSTREAM_KUEUE
from shunter.model.workloads import Object

WORKLOAD = KindName("Workload", "", KUEUE)
_WEBHOOK_ENDINGS = ("kubeflow.org", ".kb.io")
"""How the names of upstream's webhooks end. The second is Kubebuilder's, which other projects have too."""


def called_frameworks(configuration: Object) -> list[str]:
    """Return the frameworks whose upstream controller a webhook configuration calls.

    The list is empty if the configuration is neither Kueue's nor Kubeflow's.
    """
    webhooks = [each for each in configuration.get("webhooks") or () if each["name"].endswith(_WEBHOOK_ENDINGS)]
    guarded = {
        (group, resource)
        for each in webhooks
        for rule in each.get("rules") or ()
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }
    if any(group == KUEUE for group, _ in guarded):
        return [UPSTREAM_KUEUE]
    driven = (each.api for each in DEFINITIONS if each.scheme == each.api.kind)
    return [api.framework for api in driven if (api.group, api.plural) in guarded]

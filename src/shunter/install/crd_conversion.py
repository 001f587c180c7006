"""Takes over the conversion webhook of Kueue's own CRDs, and gives it back. Each change is a merge patch of a CRD."""

import msgspec

from shunter.install.crds import DEFINITIONS, KUEUE
from shunter.install.endpoint import CONVERT, client_config
from shunter.install.labels import is_ours
from shunter.kube.operator_options import Options
from shunter.kube.record import annotations_of
from shunter.manifests.kueue.conversion import DIFFERING_KINDS
from shunter.model.workloads import ApiKind, Object

KUEUE_CRDS = (
    *(each.name for each in DEFINITIONS if each.api.group == KUEUE),
    *(f"{plural}.{KUEUE}" for plural in ("multikueueconfigs", "multikueueclusters")),
)
REPLACED = "conversion.shunter/replaced"
"""The annotation in which a CRD keeps the settings that we replaced."""

_INJECTORS = (
    "cert-manager.io/inject-ca-from",
    "cert-manager.io/inject-ca-from-secret",
    "service.beta.openshift.io/inject-cabundle",
)
"""The annotations with which another controller would keep putting its own CA into the CRD."""


class _Replaced(msgspec.Struct):
    """What a CRD had before we took over: its webhook's `clientConfig`, and its CA injectors' annotations."""

    client_config: Object | None = None
    injectors: dict[str, str] = {}


def webhook_client_config(crd: Object) -> Object | None:
    """Return the `clientConfig` of the CRD's conversion webhook, or None if it has none."""
    config: Object | None = crd["spec"].get("conversion", {}).get("webhook", {}).get("clientConfig")
    return config


def is_taken_over(crd: Object) -> bool:
    """Return whether Shunter has taken over the CRD's conversion."""
    return REPLACED in annotations_of(crd)


def take_over(crd: Object, options: Options, bundle: str) -> Object | None:
    """Return the patch that points the CRD's conversion webhook at Shunter, or None if there is nothing to change.

    `bundle` is the `caBundle` of Shunter's webhooks. The patch saves the old settings in the annotation `REPLACED`, and
    removes the CA injectors' annotations. Our own CRDs need no webhook, since their open schemas prune nothing.
    """
    versions, found = {version["name"] for version in crd["spec"]["versions"]}, webhook_client_config(crd)
    differs = crd["spec"]["names"]["kind"] in DIFFERING_KINDS and not is_ours(crd)
    if versions != {"v1beta1", "v1beta2"} or not (found or differs):
        return None
    wanted = client_config(options, CONVERT) | {"caBundle": bundle}
    injectors = {key: value for key, value in annotations_of(crd).items() if key in _INJECTORS}
    if found == wanted and not injectors:
        return None
    replaced = _read_replaced(crd) if is_taken_over(crd) else _Replaced(found)
    replaced.injectors |= injectors
    return _conversion_patch(crd, wanted, {REPLACED: msgspec.json.encode(replaced).decode()} | dict.fromkeys(injectors))


def former_client_config(crd: Object) -> Object | None:
    """Return the `clientConfig` that the CRD had before we took over."""
    return _read_replaced(crd).client_config


def hand_back(crd: Object) -> Object:
    """Return the patch that restores the conversion that the CRD had before we took over."""
    replaced = _read_replaced(crd)
    return _conversion_patch(crd, replaced.client_config, {REPLACED: None, **replaced.injectors})


def disable_conversion(crd: Object) -> Object:
    """Return the patch that leaves the CRD with no conversion webhook."""
    return _conversion_patch(crd, None, {REPLACED: None})


def _read_replaced(crd: Object) -> _Replaced:
    try:
        return msgspec.json.decode(annotations_of(crd).get(REPLACED, "{}"), type=_Replaced)
    except msgspec.DecodeError:
        return _Replaced()


def _conversion_patch(crd: Object, config: Object | None, annotations: dict[str, str | None]) -> Object:
    """Return the patch that sets these annotations and the conversion webhook, or with no `config` removes that."""
    conversion: Object = {"strategy": "None", "webhook": None}
    if config:
        whole = dict.fromkeys(("url", "service", "caBundle")) | config
        conversion = {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": whole}}
    return {
        "metadata": {"resourceVersion": crd["metadata"]["resourceVersion"], "annotations": annotations},
        "spec": {"conversion": conversion},
    }


def stored_kind(crd: Object) -> ApiKind:
    """Return the CRD's kind in its storage version."""
    spec = crd["spec"]
    version = next(each["name"] for each in spec["versions"] if each["storage"])
    return ApiKind(
        spec["group"], version, spec["names"]["kind"], spec["names"]["plural"], spec["scope"] == "Namespaced"
    )

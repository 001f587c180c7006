"""Reads the types that many kinds hold: metadata, names, labels, selectors, taints and tolerations."""

import re

from shunter.manifests.parsing.fields import INT32, Field, near_miss
from shunter.manifests.parsing.problems import clip
from shunter.model.constraints import Requirement, Selector, Taint, Toleration, selector_of
from shunter.model.queues import Namespace

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*"
_LABEL_VALUE = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_OUR_PREFIX = "shunter/"
_NAME_LABEL = "kubernetes.io/metadata.name"
SERVER_METADATA = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
)
METADATA_KEYS = frozenset({"name", "namespace", "labels", "annotations", *SERVER_METADATA})


def read_metadata(root: Field, annotations: tuple[str, ...]) -> None:
    """Check the metadata of a queue object or a ConfigMap, and report what is wrong. It returns nothing.

    It accepts what a server adds, and of Shunter's annotations only those in `annotations`.
    """
    root.ignore("status")
    metadata = root["metadata"]
    metadata.ignore("name", "namespace", "labels", *SERVER_METADATA)
    for key in metadata["annotations"].names():
        if key.lower().startswith(_OUR_PREFIX) and key not in annotations:
            hint = near_miss(key, annotations) if _is_misspelling(key, annotations) else ""
            takes = f"; this kind takes {' and '.join(annotations) or 'no shunter/ annotation'}"
            annotation(root, key).error(f"unknown annotation{hint or takes}")
    for key in annotations:
        metadata["labels"].peek(key).refuse("belongs under metadata.annotations")


def annotation(root: Field, key: str) -> Field:
    """Return the field of one of the object's annotations, and report it if it is there but null."""
    field = root["metadata"]["annotations"].peek(key)
    if field.node is not None and not field:
        field.error("has no value")
    return field


def is_valid_name(name: str) -> bool:
    return len(name) <= 253 and re.fullmatch(_SUBDOMAIN, name) is not None


def read_name(field: Field) -> str:
    """Read and check an object's name. Return "" if there is none."""
    name = field.text()
    if field and not is_valid_name(name):
        mended = re.sub(r"[^a-z0-9]+", "-", name[:253].lower()).strip("-")
        field.error(
            f"{field.shown} is not a valid name: use up to 253 lower-case letters, digits, '-' and '.', "
            f"such as {clip(mended) or 'team-a'!r}"
        )
    return name


def read_reference(field: Field) -> str | None:
    """Read the name of another object. Return None if it is absent or "", which templates write to mean none."""
    return None if field.value == "" else read_name(field) or None


def namespace_fault(name: str) -> str | None:
    """Return why this is not a valid name for a namespace, or None if it is one."""
    if len(name) <= 63 and re.fullmatch(_DNS_LABEL, name):
        return None
    return f"{clip(name)!r} is not a valid namespace: use up to 63 lower-case letters, digits and '-'"


def read_namespace_name(field: Field, default: str) -> str:
    """Read a namespace's name, which is `default` if the field is absent or empty, and report it if it is invalid."""
    name = field.text() or default
    if fault := namespace_fault(name):
        field.error(fault)
    return name


def check_key(field: Field, key: str, noun: str = "label key") -> str:
    """Report the key on `field` if it is not a valid label key, and return it.

    Resource names have the same form, so `noun` is what the message calls the key.
    """
    prefix, slash, name = key.rpartition("/")
    if not re.fullmatch(_LABEL_VALUE, name) or (
        slash and not (len(prefix) <= 253 and re.fullmatch(_SUBDOMAIN, prefix))
    ):
        field.error(f"{clip(key)!r} is not a valid {noun}: after an optional 'example.com/', use {_LABEL_RULE}")
    return key


def read_label_key(field: Field) -> str:
    return check_key(field, field.text()) if field else ""


def read_label_value(field: Field) -> str:
    value = field.text()
    if value and not re.fullmatch(_LABEL_VALUE, value):
        field.error(f"{field.shown} is not a valid label value: use {_LABEL_RULE}")
    return value


def read_labels(field: Field, most: int = INT32) -> dict[str, str]:
    """Return all the field's labels, and report an error for a bad key or value, or for more than `most`."""
    labels = {check_key(value, key): read_label_value(value) for key, value in field.entries().items()}
    if len(labels) > most:
        field.error(f"must hold at most {most} labels, but holds {len(labels)}")
    return labels


def read_annotations(field: Field) -> dict[str, str]:
    return {key: field.peek(key).text() for key in field.names()}


def read_selector(field: Field) -> Selector:
    """Read a label selector's `matchLabels` and `matchExpressions`."""
    requirements = list(selector_of(read_labels(field["matchLabels"])))
    for expression in field["matchExpressions"].items():
        key, named, listed = expression["key"].required(), expression["operator"].required(), expression["values"]
        requirement = Requirement(
            read_label_key(key),
            named.choice("In", "NotIn", "Exists", "DoesNotExist"),
            tuple(read_label_value(value) for value in listed.items()),
        )
        takes_values = requirement.operator in ("In", "NotIn")
        if named and not named.failed and takes_values != bool(requirement.values):
            listed.error(f"must {'list a value' if takes_values else 'be empty'} for operator {requirement.operator}")
        requirements.append(requirement)
    return tuple(requirements)


def read_taints(field: Field, most: int = INT32) -> tuple[Taint, ...]:
    taints, seen = [], set[str]()
    for entry in field.items(most=most):
        entry.ignore("timeAdded")
        taint = Taint(
            read_label_key(entry["key"].required()),
            read_label_value(entry["value"]),
            entry["effect"].required().choice("NoSchedule", "PreferNoSchedule", "NoExecute"),
        )
        if taint.key:
            check_unique(entry, f"{taint.key}:{taint.effect}", seen)
        taints.append(taint)
    return tuple(taints)


def read_tolerations(field: Field, most: int = INT32, *, of_pod: bool = False) -> tuple[Toleration, ...]:
    """Read a list of at most `most` tolerations.

    `of_pod` says that they are a pod's, which go to Kubernetes as they are. In any others, `tolerationSeconds` is
    ignored with a warning.
    """
    return tuple(_read_toleration(entry, of_pod) for entry in field.items(most=most))


def check_unique(field: Field, name: str, seen: set[str]) -> None:
    """Report the name on `field` if it is in `seen`, and then add it."""
    if name and name in seen:
        field.error(f"{clip(name)!r} is listed twice")
    seen.add(name)


def read_namespace(root: Field, name: str, namespace: str) -> Namespace:
    """Read a Namespace object, of which only the labels matter."""
    root["spec"].ignore("finalizers")
    labels = read_labels(root["metadata"]["labels"])
    # The server gives every namespace this label, whatever the manifest says.
    labels.pop(_NAME_LABEL, None)
    return Namespace(name=name, labels=labels)


def _read_toleration(entry: Field, of_pod: bool) -> Toleration:
    key, operator, value, effect = entry["key"], entry["operator"], entry["value"], entry["effect"]
    toleration = Toleration(
        read_label_key(key) if key.value != "" else "",
        operator.choice("Equal", "Exists") if operator.value != "" else "Equal",
        read_label_value(value),
        effect.choice("NoSchedule", "PreferNoSchedule", "NoExecute") if effect and effect.value != "" else "",
    )
    if toleration.operator == "Exists" and toleration.value:
        value.error("must be empty for operator Exists")
    if toleration.operator == "Equal" and key.value in (None, "") and isinstance(entry.value, dict):
        operator.error("must be Exists when there is no key")
    seconds = entry["tolerationSeconds"]
    if seconds.integer(None, -(2**63), 2**63 - 1) is not None:
        if toleration.effect != "NoExecute":
            seconds.error("needs effect NoExecute")
        if not of_pod:
            seconds.warn("ignored: the taint is tolerated for as long as the job runs")
    return toleration


def _is_misspelling(key: str, known: tuple[str, ...]) -> bool:
    """Tell whether the key is close to a known annotation.

    Their common prefix `shunter/` is left out, since it would make any two look alike.
    """
    return bool(near_miss(key[len(_OUR_PREFIX) :], tuple(name.removeprefix(_OUR_PREFIX) for name in known)))

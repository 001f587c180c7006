"""Reads the values of command-line flags that become fields of a pod."""

import re
from collections.abc import Callable
from typing import TypeVar

from shunter.manifests.k8s.meta import read_tolerations
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.objects import read_object
from shunter.manifests.parsing.problems import ManifestError
from shunter.model.errors import InvalidInputError
from shunter.model.workloads import Object

_Value = TypeVar("_Value")
_TOLERATION = re.compile(r"(?P<key>[^=:]*)(?:=(?P<value>[^:]*))?(?::(?P<effect>\w*)(?::(?P<seconds>-?[0-9]{1,18}))?)?")
_ANY_KEY = "*"


def parse_toleration(text: str) -> Object:
    """Parse KEY[=VALUE][:EFFECT[:SECONDS]], which starts as `kubectl taint` spells a taint."""
    match = _TOLERATION.fullmatch(text)
    if not (match and match["key"]):
        raise InvalidInputError(f"--toleration: {text!r} is not KEY[=VALUE][:EFFECT], such as dedicated=ops:NoSchedule")
    parts = {
        "key": "" if match["key"] == _ANY_KEY else match["key"],
        "operator": "Exists" if match["value"] is None else "Equal",
        "value": match["value"],
        "effect": match["effect"],
    }
    toleration: Object = {name: part for name, part in parts.items() if part}
    if match["seconds"]:
        toleration["tolerationSeconds"] = int(match["seconds"])
    checked("--toleration", [toleration], lambda field: read_tolerations(field, of_pod=True))
    return toleration


def format_toleration(toleration: Object) -> str:
    """Return the toleration as `--toleration` takes it."""
    text: str = toleration.get("key") or _ANY_KEY
    if toleration.get("operator") != "Exists":
        text += f"={toleration.get('value', '')}"
    return f"{text}:{toleration.get('effect', '')}:{toleration.get('tolerationSeconds', '')}".rstrip(":")


def checked(flag: str, value: _Value, read: Callable[[Field], object]) -> _Value:
    """Return the value if the reader of manifests accepts it, and otherwise raise an error that names the flag."""
    try:
        read_object({flag: value}, lambda root: read(root[flag]))
    except ManifestError as error:
        raise InvalidInputError(error.problems[0].replace(f"[{flag}]", flag, 1)) from None
    return value

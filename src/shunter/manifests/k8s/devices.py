"""Reads a pod's claims under Dynamic Resource Allocation (DRA), and counts the devices that a claim asks for."""

from collections import Counter

from shunter.manifests.k8s.meta import read_name
from shunter.manifests.k8s.requests import mappings
from shunter.manifests.parsing.fields import Field
from shunter.manifests.parsing.paths import at
from shunter.model.errors import InvalidInputError
from shunter.model.queues import DEVICE_CLASS_PREFIX
from shunter.model.workloads import Object

CLAIM_KINDS = {"resourceClaimTemplateName": "ResourceClaimTemplate", "resourceClaimName": "ResourceClaim"}


def read_claims(field: Field) -> tuple[tuple[str, str], ...]:
    """Read a pod's `resourceClaims` as the kind and the name of the object that each refers to."""
    claims = []
    for entry in field.items():
        entry["name"].required().text()
        named = [(kind, read_name(entry[key])) for key, kind in CLAIM_KINDS.items() if entry[key]]
        if len(named) != 1:
            entry.error(f"must have exactly one of {' and '.join(CLAIM_KINDS)}")
        claims += named[:1]
    return tuple(claims)


def device_requests(claim: Object) -> list[Object]:
    """Return the requests of a ResourceClaim or a ResourceClaimTemplate."""
    spec = at(claim, ("spec", "spec")) or claim.get("spec")
    return list(mappings(at(spec, ("devices", "requests"))))


def count_devices(requests: list[Object]) -> Counter[str]:
    """Return the most devices that a claim's requests can get, by the resource name of their class.

    Of a request with alternatives, each is counted. Raise InvalidInputError for one whose count cannot be known.
    """
    total = Counter[str]()
    for request in requests:
        most = Counter[str]()
        # Before v1beta2 of the API, a request had no `exactly`.
        for each in list(mappings(request.get("firstAvailable"))) or [request.get("exactly") or request]:
            if each.get("allocationMode") == "All":
                raise InvalidInputError(f"its request {request['name']} has allocationMode All; give a count")
            most |= Counter({DEVICE_CLASS_PREFIX + each["deviceClassName"]: each.get("count", 1)})
        total += most
    return total

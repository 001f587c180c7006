"""Asks the API server which rights someone has."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shunter.install.rbac import Rule
from shunter.kube.api.client import BlockingApi
from shunter.model.workloads import Object

_REVIEWS = "/apis/authorization.k8s.io/v1"


class Right(NamedTuple):
    """One permission, as an access review asks about it."""

    verb: str
    group: str
    resource: str
    name: str
    namespace: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}.{self.group}" if self.group else f"{self.verb} {self.resource}"


def rights_of(rules: list[Rule], namespace: str) -> list[Right]:
    """Expand RBAC rules into one right for each verb and resource."""
    return [
        Right(verb, rule.group, resource, next(iter(rule.names), ""), namespace)
        for rule in rules
        for resource in rule.resources
        for verb in rule.verbs
    ]


def service_account(namespace: str, name: str) -> Object:
    """Return the subject of an access review for a service account."""
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
    return {"user": f"system:serviceaccount:{namespace}:{name}", "groups": groups}


def held_rights(api: BlockingApi, rights: list[Right], subject: Object | None) -> list[Right]:
    """Return those of the rights that the subject has.

    `subject` has the `user` and `groups` for an access review. With None, the caller's own rights are reviewed.
    """
    path = f"{_REVIEWS}/{'' if subject else 'self'}subjectaccessreviews"

    def is_allowed(right: Right) -> bool:
        resource, _, subresource = right.resource.partition("/")
        asked = right._asdict() | {"resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": asked, **(subject or {})}}
        return bool(api.request("POST", path, body=review)["status"]["allowed"])

    with ThreadPoolExecutor(8) as threads:
        return [right for right, allowed in zip(rights, threads.map(is_allowed, rights), strict=True) if allowed]


def missing_rights(api: BlockingApi, rights: list[Right], subject: Object | None) -> list[str]:
    """Return those of the rights that the subject lacks, as text."""
    held = set(held_rights(api, rights, subject))
    return list(dict.fromkeys(str(right) for right in rights if right not in held))

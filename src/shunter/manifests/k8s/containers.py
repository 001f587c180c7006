"""Checks the containers of a pod template, only as deep as Shunter reads or adds to them."""

from shunter.manifests.hami import resources as hami
from shunter.manifests.k8s.meta import check_key, check_unique
from shunter.manifests.parsing.fields import Field, near_miss
from shunter.model.errors import InvalidInputError
from shunter.model.queues import CPU, MEMORY
from shunter.model.resources import MIB, CardShare, covering_share

_KEYS = frozenset(
    """args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe resizePolicy
    resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath
    terminationMessagePolicy tty volumeDevices volumeMounts workingDir""".split()  # noqa: SIM905
)
_PORT_KEYS = frozenset({"name", "containerPort", "hostIP", "hostPort", "protocol"})
_STANDARD_RESOURCES = (CPU, MEMORY, "ephemeral-storage")


def check_containers(spec: Field) -> list[str]:
    """Check every container of a pod spec, and return the names of those that are not init containers."""
    seen: set[str] = set()
    for container in spec["initContainers"].items():
        check_container(container, seen)
    return [check_container(container, seen) for container in spec["containers"].items()]


def check_resources(resources: Field) -> None:
    """Check the names and amounts of a `resources` block, and that no request is above its limit."""
    resources.names()
    for claim in resources["claims"].items():
        claim["name"].required().text()
        claim["request"].text()
    limits, requests = resources["limits"].entries(), resources["requests"].entries()
    for name, amount in (*limits.items(), *requests.items()):
        if name not in hami.RESOURCE_NAMES:
            _check_amount(name, amount)
    for name in _STANDARD_RESOURCES:
        if name in limits and name in requests and requests[name].value != limits[name].value:
            asked, most = requests[name].quantity(), limits[name].quantity()
            if asked is not None and most is not None and asked > most:
                requests[name].error(f"{requests[name].shown} is above the limit, {limits[name].shown}")


def check_env(env: Field) -> None:
    for variable in env.items():
        variable.names()
        variable["name"].required().text()
        variable["value"].text()
        variable["valueFrom"].names()


def read_share(spec: Field) -> CardShare | None:
    """Return the share of each card that the pod asks for, or None if it asks for whole cards or for no card.

    A replica has one share, which must be large enough for any of its containers. A bad request is reported.
    """
    shares: list[CardShare | None] = []
    for container in (*spec["containers"].items(), *spec["initContainers"].items()):
        resources = container["resources"]
        if not resources:
            continue
        asked = {
            name: part.peek(name).value
            for part in (resources["limits"], resources["requests"])
            for name in part.names()
            if name in hami.RESOURCE_NAMES
        }
        try:
            count, share = hami.read_gpu_request(asked, "") if asked else (0, None)
        except InvalidInputError as error:
            resources.error(str(error))
            continue
        if count and shares and share != shares[0]:
            resources.warn("asks for another share of a card than an earlier container, so each counts as the largest")
        if count:
            shares.append(share)
    return covering_share(shares)


def check_container(container: Field, seen: set[str]) -> str:
    """Check one container, and return its name. `seen` collects the names, to catch a repeat."""
    container.allow(_KEYS)
    name = container["name"].required().text()
    if container["name"].value == "":
        container["name"].error("is required")
    check_unique(container["name"], name, seen)
    for key in container.names():
        if key in ("image", "workingDir"):
            container[key].text()
        elif key in ("command", "args"):
            for word in container[key].items():
                word.text()
        elif key in ("envFrom", "volumeMounts"):
            for entry in container[key].items():
                entry.names()
                entry.peek("name").text()
        elif key == "env":
            check_env(container[key])
        elif key == "resources":
            check_resources(container[key])
        elif key == "ports":
            for port in container[key].items():
                port.allow(_PORT_KEYS)
                port["name"].text()
                port["protocol"].text()
                port["containerPort"].required().integer(0, 1, 65535)
    return name


def is_standard_resource(name: str) -> bool:
    """Tell whether Kubernetes itself defines the resource, as it does CPU, memory and huge pages."""
    return name in _STANDARD_RESOURCES or name.startswith("hugepages-")


def _check_amount(name: str, amount: Field) -> None:
    """Check one resource's name and quantity."""
    if "/" in name:
        check_key(amount, name, "resource name")
    elif not is_standard_resource(name):
        word, known = (
            (f"nvidia.com/{name}", hami.RESOURCE_NAMES) if "gpu" in name.lower() else (name, _STANDARD_RESOURCES)
        )
        hint = near_miss(word, known)
        amount.error(f"unknown resource{hint or '; a device has a name such as nvidia.com/gpu'}")
    size = amount.quantity()
    if name == MEMORY and size and size < MIB:
        amount.warn(f"{amount.shown} is less than 1Mi; write Mi or Gi after the number")

"""The checks of `shunter doctor` for the steps in docs/guides/lab.md. They change nothing.

Other clusters do well without those steps. So a missing step is a warning only if a namespace has the label `LAB`.
Elsewhere its result is `ok`, and its fix is only advice.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePosixPath

from shunter.install.crds import TRAINER
from shunter.install.doctor.isolation import BEYOND_BASELINE, ROOT_ON_NODE, allowed_actions
from shunter.install.doctor.rights import Right, held_rights, service_account
from shunter.kube.api.client import BlockingApi
from shunter.kube.api.errors import ApiError
from shunter.kube.nodes import is_ready
from shunter.kube.operator_options import NAME
from shunter.manifests.integrations.common import label_of
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.names import DEFAULT_CLAIM
from shunter.manifests.parsing.paths import at
from shunter.model.findings import Finding
from shunter.model.job import DEFAULT_NAMESPACE
from shunter.model.queues import GPU
from shunter.model.units import name_some, parse_quantity, plural
from shunter.model.workloads import ApiKind, Object

LAB = "shunter/lab"
"""This label, with the value `true`, marks the namespace of one person in a lab."""
_GUIDE = "docs/guides/lab.md"
_VOLUME = ApiKind("", "v1", "PersistentVolume", "persistentvolumes", False)
_GPU_LABELS = ("feature.node.kubernetes.io/pci-10de.present", "nvidia.com/gpu.present")
"""The labels by which NVIDIA's chart finds the nodes that have a GPU."""
_MOST_LISTED_IMAGES = 50
"""How many images a kubelet lists in its node's status, by default."""


class LabChecks:
    """Checks the nodes, their GPUs and images, and each person's account, folder and limits."""

    def __init__(self, api: BlockingApi, system_namespace: str, namespace: str) -> None:
        """Prepare the checks. The operator is in `system_namespace`, and the caller runs jobs in `namespace`."""
        self._api, self._system, self._namespace = api, system_namespace, namespace

    def check_nodes(self) -> Iterator[Finding]:
        """Check that there are nodes, and that each is ready."""
        if not self._nodes:
            yield self._missing("nodes", "the cluster has no nodes", f"see step 2 of {_GUIDE}")
        elif down := [_name(node) for node in self._nodes if not is_ready(node)]:
            message = f"{len(down)} of {plural(len(self._nodes), 'node')} not ready: {name_some(down)}"
            yield self._missing("nodes", message, f"see `kubectl describe node {down[0]}`")
        else:
            yield Finding("nodes", "ok", f"{plural(len(self._nodes), 'node')} ready: {_names(self._nodes)}")

    def check_gpus(self) -> Iterator[Finding]:
        """Check that some node offers GPUs, and that every node which is known to have one does."""
        fix = f"for NVIDIA's toolkit and device plugin, see steps 1 to 3 of {_GUIDE}"
        offering = [node for node in self._nodes if _offers_gpus(node)]
        equipped = (node for node in self._nodes if any(label_of(node, key) == "true" for key in _GPU_LABELS))
        if idle := [node for node in equipped if not _offers_gpus(node)]:
            yield self._missing("gpus", f"NVIDIA's hardware is in {_names(idle)}, but no {GPU} is offered there", fix)
        elif offering:
            yield Finding("gpus", "ok", f"GPUs are offered on {plural(len(offering), 'node')}: {_names(offering)}")
        else:
            yield self._missing("gpus", f"no node offers {GPU}", fix)

    def check_image(self) -> Iterator[Finding]:
        """Check that every node has the operator's image, if its name says that no registry has it."""
        container = at(
            self._api.get(kinds.DEPLOYMENT, self._system, NAME), ("spec", "template", "spec", "containers", 0)
        )
        if not container or not container["image"].startswith("localhost/"):
            return
        image, fix = container["image"], f"see step 4 of {_GUIDE}"
        if container["imagePullPolicy"] == "Always":
            message = f"nodes try to pull {image} even if they have it, as its pull policy is Always"
            yield self._missing("image", message, f"give it a tag other than latest, and {fix}")
            return
        listed = {_name(node): at(node, ("status", "images")) or () for node in self._nodes}
        without = [name for name, images in listed.items() if all(image not in (i.get("names") or ()) for i in images)]
        if lacking := [name for name in without if len(listed[name]) < _MOST_LISTED_IMAGES]:
            yield self._missing("image", f"{image} is not on {name_some(lacking)}", fix)
        elif without:
            yield Finding(
                "image", "unknown", f"not checked: only the largest images of {name_some(without)} are listed"
            )
        elif listed:
            yield Finding("image", "ok", f"{image} is on every node")

    def check_storage(self) -> Iterator[Finding]:
        """Check that each namespace has one default claim that all nodes can write to, on a folder of its own."""
        sound = {}
        for namespace in self._namespaces:
            claims = self._api.list(kinds.VOLUME_CLAIM, namespace, selector=f"{DEFAULT_CLAIM}=true")
            if fault := self._claim_fault(namespace, claims):
                yield fault
            else:
                sound[namespace] = claims[0]
        overlaps = list(self._overlapping_folders({name: sound[name] for name in self._people if name in sound}))
        yield from overlaps
        if sound and not overlaps:
            yield Finding("storage", "ok", f"checkpoints have a shared claim in {name_some(list(sound))}")

    def check_isolation(self) -> Iterator[Finding]:
        """Check that each namespace refuses root on a node, and that a person's also refuses what `baseline` allows."""
        sound = []
        for namespace in self._namespaces:
            try:
                faults = list(self._isolation_faults(namespace))
            except ApiError as error:
                faults = [Finding("isolation", "unknown", f"not checked: {str(error).partition('; ')[0]}")]
            yield from faults
            if not faults:
                sound.append(namespace)
        if sound:
            yield Finding("isolation", "ok", f"pods cannot get root on a node from {name_some(sound)}")

    def check_accounts(self) -> Iterator[Finding]:
        """Check that someone may run jobs in each person's namespace, and that nobody there may lift its limits."""
        if not self._people:
            message = f"no namespace that you may see has the label {LAB}=true"
            yield Finding("accounts", "ok", message, f"to give each person an account, see step 7 of {_GUIDE}")
            return
        faults = [fault for namespace in self._people for fault in self._account_faults(namespace)]
        yield from faults
        if not faults:
            yield Finding("accounts", "ok", f"{name_some(self._people)} may run jobs, and may not lift their limits")

    @cached_property
    def _nodes(self) -> list[Object]:
        return self._api.list(kinds.NODE)

    @cached_property
    def _people(self) -> list[str]:
        """The namespaces that have the label `LAB`. A caller who may not list namespaces sees only their own."""
        try:
            return [_name(each) for each in self._api.list(kinds.NAMESPACE, selector=f"{LAB}=true")]
        except ApiError as error:
            if error.status != 403:
                raise
        own = self._api.get(kinds.NAMESPACE, "", self._namespace) or {}
        return [self._namespace] if label_of(own, LAB) == "true" else []

    @cached_property
    def _namespaces(self) -> list[str]:
        """Each person's namespace, and the caller's. In a lab, nobody runs jobs in `default`."""
        if self._people and self._namespace in (DEFAULT_NAMESPACE, *self._people):
            return self._people
        return [*self._people, self._namespace]

    def _missing(self, check: str, message: str, fix: str) -> Finding:
        """Return the finding for a missing step, which is a warning only in a lab."""
        return Finding(check, "warning" if self._people else "ok", message, fix)

    def _claim_fault(self, namespace: str, claims: list[Object]) -> Finding | None:
        """Return what is wrong with the claims that a namespace has labelled as its default, or None."""
        if not claims:
            fix = f"to keep checkpoints, label a ReadWriteMany claim {DEFAULT_CLAIM}=true, as in step 7 of {_GUIDE}"
            return self._missing("storage", f"{namespace} has no default claim", fix)
        name = _name(claims[-1])
        if len(claims) > 1:
            message = f"{namespace} has {len(claims)} default claims: {_names(claims)}"
            return Finding(
                "storage", "broken", message, f"run `kubectl -n {namespace} label pvc {name} {DEFAULT_CLAIM}-`"
            )
        if "ReadWriteMany" not in claims[0]["spec"]["accessModes"]:
            message = f"the claim {namespace}/{name} is not ReadWriteMany"
            return self._missing("storage", message, "label one that is, or no job can use it on several nodes")
        if at(claims[0], ("status", "phase")) != "Bound":
            message = f"the claim {namespace}/{name} has no volume"
            return self._missing("storage", message, f"see `kubectl -n {namespace} describe pvc {name}`")
        return None

    def _overlapping_folders(self, claims: dict[str, Object]) -> Iterator[Finding]:
        """Warn of each person whose NFS folder is, or holds, that of another. `claims` is by namespace."""
        if len(claims) < 2:
            return
        shares = {_name(volume): volume["spec"].get("nfs") for volume in self._api.list(_VOLUME)}
        folders = {
            namespace: PurePosixPath(f"{share['server']}:{share['path']}")
            for namespace, claim in claims.items()
            if (share := shares.get(claim["spec"]["volumeName"]))
        }
        for outer, inner in itertools.combinations(sorted(folders, key=folders.__getitem__), 2):
            if folders[inner].is_relative_to(folders[outer]):
                message = f"{outer} can read and change the files of {inner} in {folders[inner]}"
                yield Finding(
                    "storage", "warning", message, f"give each a folder of their own, as in step 7 of {_GUIDE}"
                )

    def _isolation_faults(self, namespace: str) -> Iterator[Finding]:
        """Yield what the namespace allows and should not."""
        if allowed := allowed_actions(self._api, namespace, ROOT_ON_NODE):
            message = f"users of {namespace} may {' and '.join(allowed)}, and so get root on a node"
            label = f"kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=baseline"
            yield self._missing("isolation", message, f"to forbid that, run `{label}`")
        if namespace in self._people and (allowed := allowed_actions(self._api, namespace, BEYOND_BASELINE)):
            message = f"users of {namespace} may {', '.join(allowed)}"
            yield Finding("isolation", "warning", message, f"apply the policy in step 6 of {_GUIDE}")

    def _account_faults(self, namespace: str) -> Iterator[Finding]:
        """Yield a warning if nobody may run jobs in the namespace, and one for each user who may do too much."""
        submit = Right("create", TRAINER, "trainjobs", "", namespace)
        excessive = {
            Right("patch", "", "namespaces", namespace, namespace): "change its Pod Security level",
            Right("update", "", "namespaces", namespace, namespace): "change its Pod Security level",
            Right("create", "", _VOLUME.plural, "", ""): "create a volume on any host path",
            Right("create", "", "pods", "", "kube-system"): "run pods in kube-system",
            Right("create", "", "pods", "", self._system): f"run pods in {self._system}",
        }
        held = {
            name: held_rights(self._api, [submit, *excessive], subject)
            for name, subject in self._subjects(namespace).items()
        }
        if not any(submit in rights for rights in held.values()):
            yield Finding("accounts", "warning", f"nobody may run jobs in {namespace}", f"see step 7 of {_GUIDE}")
        for name, rights in held.items():
            if actions := dict.fromkeys(excessive[right] for right in rights if right != submit):
                message = f"in {namespace}, {name} may {', '.join(actions)}"
                yield Finding("accounts", "warning", message, "bind it to no more than the role edit, and only there")

    def _subjects(self, namespace: str) -> dict[str, Object]:
        """Return, by description, everyone whom the namespace's RoleBindings name, and all its service accounts.

        The role `edit` may act as any service account of its namespace, so their rights are the person's too.
        """
        bindings = self._api.list(kinds.ROLE_BINDING, namespace)
        named = [subject for binding in bindings for subject in binding.get("subjects") or ()]
        accounts = self._api.list(kinds.SERVICE_ACCOUNT, namespace)
        named += [{"kind": "ServiceAccount", "name": _name(each)} for each in accounts]
        subjects: dict[str, Object] = {}
        for each in named:
            name, home = each["name"], each.get("namespace") or namespace
            if each["kind"] == "User":
                subjects[f"the user {name}"] = {"user": name, "groups": ["system:authenticated"]}
            elif each["kind"] == "Group":
                subjects[f"the group {name}"] = {"groups": [name, "system:authenticated"]}
            else:
                subjects[f"the service account {home}/{name}"] = service_account(home, name)
        return subjects


def _name(manifest: Object) -> str:
    return str(manifest["metadata"]["name"])


def _names(manifests: list[Object]) -> str:
    return name_some([_name(each) for each in manifests])


def _offers_gpus(node: Object) -> bool:
    """Tell whether the node offers whole GPUs, or parts of them such as MIG's."""
    offered = at(node, ("status", "allocatable")) or {}
    return any(name.startswith("nvidia.com/") and parse_quantity(amount) for name, amount in offered.items())

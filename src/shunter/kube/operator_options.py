"""The options that `shunter operator` runs by, and from which `shunter install` works out what to grant."""

import ipaddress
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from shunter.model.errors import InvalidInputError
from shunter.model.workloads import ApiKind

SYSTEM_NAMESPACE = "shunter-system"
NAME = "shunter"
"""The name of the Deployment, its Service, its service account, the Lease and the webhook configurations."""
FIELD_MANAGER = "shunter-operator"
"""The mark of the operator's writes, which the webhooks let pass, even if a person shares its user name."""
LAST_VALID_CONFIG_MAP = "shunter-last-valid"
CONFIG_MAP = "shunter-config"
"""The ConfigMap in the operator's namespace that holds Kueue's Configuration under `CONFIGURATION_KEY`."""
CONFIGURATION_KEY = "controller_manager_config.yaml"

VOLCANO_POD_GROUP = ApiKind("scheduling.volcano.sh", "v1beta1", "PodGroup", "podgroups")
COSCHEDULING_POD_GROUP = ApiKind("scheduling.x-k8s.io", "v1alpha1", "PodGroup", "podgroups")


class KindName(NamedTuple):
    """A kind by name, version and group. Only the API server knows its plural and its scope."""

    kind: str
    version: str
    group: str

    @classmethod
    def parse(cls, text: str, what: str) -> "KindName":
        """Parse `Kind.version.group`. `what` names the option in an error."""
        kind, version, group = (*text.strip().split(".", 2), "", "")[:3]
        if not (kind.isalnum() and version.isalnum() and version.startswith("v")):
            raise InvalidInputError(
                f"{what}: {text!r} is not Kind.version.group, such as PodGroup.v1beta1.scheduling.volcano.sh"
            )
        return cls(kind, version, group)

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Options(Struct, frozen=True, kw_only=True):
    """The options of `shunter operator`."""

    kubeconfig: str | None = None
    context: str | None = None
    system_namespace: str = SYSTEM_NAMESPACE
    schemes: tuple[str, ...] = ()
    """The kinds to handle, in lower case. Empty is all of them."""
    frameworks: tuple[str, ...] = ()
    """The text of each file of external frameworks, besides those that are built in."""
    watched: tuple[KindName, ...] = ()
    trial_resources: tuple[KindName, ...] = ()
    """The kinds that trials may be, or may have between them and their pods, besides those that it handles."""
    gang_scheduler: str = ""
    autoscaled: bool = False
    """Whether an autoscaler makes nodes for pending pods, so that jobs are admitted on quota alone."""
    leader_elect: bool = False
    http_bind: str = "127.0.0.1:8081"
    metrics_bind: str = "127.0.0.1:8080"
    webhook_bind: str = ""
    """The address of the webhooks. If it is set, the operator issues its certificate and serves them."""
    webhook_url: str = ""
    """Where the API server reaches the webhooks, if not through the Service."""
    certificate_seconds: float = 90 * 86400
    """How long each of the webhooks' certificates is valid."""
    db_manager_bind: str = ""
    """The address of Katib's DB manager. If it is set, the leader serves that."""
    db_manager_address: str = ""
    """The address of the DB manager that the pods of trials are given."""
    collector_image: str = ""
    """Shunter's own image, for the container that reads a trial's files or its Prometheus metrics."""
    kubectl_image: str = ""
    cluster_domain: str = ""
    policy: str = "least-waste"
    min_run_seconds: float = 0
    backfill_wait_seconds: float = 600
    snapshot_cap: int = 512 * 2**20
    """How many bytes of snapshots the Secrets of all namespaces may hold together."""
    scheduler_name: str = ""
    """The name of the kube-scheduler that calls the extender. With none, pods keep the scheduler that they name."""
    keeps_default_scheduler: bool = False
    device_config: str = ""
    """The text of HAMi's `device-config.yaml`."""
    node_policy: str = ""
    card_policy: str = ""
    node_labels: tuple[str, ...] = ()
    """Labels as `KEY=VALUE`. The cards of HAMi's plugin are used only on nodes that have them all."""
    lock_seconds: float = 300
    lock_wait_seconds: float = 28
    reservation_seconds: float = 60
    profiling: bool = False
    pyroscope_url: str = ""
    """A Pyroscope server. If it is set, the operator profiles itself and pushes there."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    def handles(self, kind: str) -> bool:
        """Return whether `--enable-scheme` leaves this kind enabled."""
        return not self.schemes or kind.lower() in self.schemes

    @property
    def pod_group(self) -> ApiKind | None:
        """The PodGroup kind of the gang scheduler, if one is set."""
        if not self.gang_scheduler:
            return None
        return VOLCANO_POD_GROUP if self.gang_scheduler.lower() == "volcano" else COSCHEDULING_POD_GROUP


_FLAG_OF = {
    "system_namespace": "system-namespace",
    "schemes": "enable-scheme",
    "frameworks": "framework-text",
    "watched": "enable-watch-resources",
    "trial_resources": "trial-resources",
    "gang_scheduler": "gang-scheduler-name",
    "autoscaled": "autoscaled",
    "leader_elect": "leader-elect",
    "http_bind": "http-bind",
    "metrics_bind": "metrics-bind-address",
    "webhook_bind": "webhook-bind",
    "webhook_url": "webhook-url",
    "certificate_seconds": "certificate-lifetime",
    "db_manager_bind": "db-manager-bind",
    "db_manager_address": "db-manager-address",
    "collector_image": "collector-image",
    "kubectl_image": "mpi-kubectl-delivery-image",
    "cluster_domain": "cluster-domain",
    "policy": "policy",
    "min_run_seconds": "min-run-time",
    "backfill_wait_seconds": "backfill-wait",
    "snapshot_cap": "snapshot-cap",
    "scheduler_name": "scheduler-name",
    "keeps_default_scheduler": "force-overwrite-default-scheduler=false",
    "device_config": "device-config-text",
    "node_policy": "node-scheduler-policy",
    "card_policy": "gpu-scheduler-policy",
    "node_labels": "node-label-selector",
    "lock_seconds": "node-lock-timeout",
    "lock_wait_seconds": "node-lock-retry-timeout",
    "reservation_seconds": "reservation-timeout",
    "profiling": "profiling",
    "pyroscope_url": "pyroscope-url",
    "log_level": "log-level",
}


def flags_of(options: Options) -> list[str]:
    """Return the flags that give `shunter operator` these options, apart from the kubeconfig and its context."""
    flags, default = [], Options()
    for name, flag in _FLAG_OF.items():
        value = getattr(options, name)
        if value == getattr(default, name):
            continue
        for each in value if isinstance(value, tuple) else (value,):
            text = f"{each:.15g}s" if name.endswith("_seconds") else each
            flags.append(f"--{flag}" if each is True else f"--{flag}={text}")
    return flags


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def split_address(address: str, what: str) -> tuple[str, int]:
    """Return the host and the port of `HOST:PORT`. The host is empty for every interface."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdecimal() and int(port) < 2**16):
        raise InvalidInputError(f"{what}: {address!r} is not HOST:PORT or :PORT, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)

"""A person at the command line, and the shared folder that they have as a claim."""

from tests.cluster.harness import wait_until
from tests.harness import Shunter


class Person(Shunter):
    """Runs `shunter --backend kubernetes` in a project's folder, with the rights that `kube` has."""

    backend, address = "kubernetes", "10.200.0.1"

    def __init__(self, kube, folder):
        folder.mkdir(exist_ok=True)
        super().__init__(kube.folder / "home", folder, config=None)
        self.kube, self.namespace = kube, kube.namespace

    @property
    def env(self):
        return self.kube.env | {"SHUNTER_BACKEND": "kubernetes"}


def with_role(kube, role):
    """An account that has only one of Kubernetes' own roles, in this namespace."""
    account = kube.as_account(role)
    kube.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--serviceaccount={kube.namespace}:{role}")
    wait_until(lambda: account.kubectl("get", "trainjobs", code=None).returncode == 0, "RBAC to notice")
    return account


def make_claim(kube, folder, name="home", default=True):
    """The rig's nodes all see this machine's folders, as a lab's servers see an NFS export."""
    folder.mkdir()
    folder.chmod(0o777)
    shared, volume = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, f"{kube.namespace}-{name}"
    spec = shared | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec})
    metadata = {"name": name, "labels": {"shunter/checkpoints": "true"} if default else {}}
    spec = shared | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": volume}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
    kube.wait("PersistentVolumeClaim", name, lambda now: now["status"]["phase"] == "Bound")
    return folder

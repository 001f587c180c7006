"""`shunter apply` and `shunter delete -f` with the objects that stand beside a job in its file."""

import json

import pytest

from tests.cluster.plane.test_frameworks import crd
from tests.cluster.plane.training import QUEUE
from tests.manifests.training_jobs import manifest

FILE = """
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers: [{name: main, image: none}]
---
apiVersion: v1
kind: Pod
metadata: {name: shell}
spec:
  serviceAccountName: trainer
  containers: [{name: main, image: none}]
---
apiVersion: v1
kind: Service
metadata: {name: train, labels: {kueue.x-k8s.io/queue-name: team}}
spec: {clusterIP: None, selector: {job-name: train}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: code}
data: {train.py: "print(1)"}
binaryData: {weights: AAEC}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {token: secret}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "train:pods"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}
subjects: [{kind: ServiceAccount, name: trainer}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reader}
rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: trainer}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: board}
spec:
  replicas: 0
  selector: {matchLabels: {app: board}}
  template:
    metadata: {labels: {app: board}}
    spec:
      containers: [{name: main, image: none}]
"""
OBJECTS = {
    "Job": "train",
    "Pod": "shell",
    "Service": "train",
    "ConfigMap": "code",
    "Secret": "login",
    "PersistentVolumeClaim": "data",
    "RoleBinding": "train:pods",
    "Role": "reader",
    "ServiceAccount": "trainer",
    "Deployment": "board",
}


def shunter(kube, *arguments, text=FILE, code=0):
    return kube.shunter(*arguments, "--backend=kubernetes", "-f", "-", input=text, code=code)


def outcomes(printed):
    return [line.split()[1] for line in printed.stdout.splitlines()]


def present(kube):
    found = {kind: kube.get(kind, name) for kind, name in OBJECTS.items()}
    return {kind for kind, each in found.items() if each and "deletionTimestamp" not in each["metadata"]}


def test_they_are_applied_and_deleted_with_the_job_but_for_its_data(kube):
    assert outcomes(shunter(kube, "apply", "--dry-run")) == ["unchecked"] * 8 + ["valid"] * 2
    assert outcomes(shunter(kube, "apply")) == ["created"] * 10
    assert present(kube) == set(OBJECTS)
    assert kube.get("ConfigMap", "code")["binaryData"] == {"weights": "AAEC"}
    assert outcomes(shunter(kube, "apply")) == ["unchanged"] * 10

    assert "/data was kept" in shunter(kube, "delete").stderr
    assert present(kube) == {"PersistentVolumeClaim"}
    shunter(kube, "delete", "--checkpoints")
    assert present(kube) == set()


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("clusterIP:", "clusterIp:", ".spec.clusterIp"),
        ("roleRef: {apiGroup", "roleRef: {group", ".roleRef.group"),
        ("kind: Secret", "kind: Secrets", "the cluster has no kind Secrets"),
        ("{name: login}", "{name: ..}", "metadata.name: '..' is not a valid name"),
        ("{name: login}", "{}", "metadata.name: is required"),
        ("{name: login}", "{name: login, namespace: ..}", "not a valid namespace"),
        ("apps/v1", "../v1", "apiVersion: '../v1' is not"),
        (
            "Deployment\nmetadata: {name: board}",
            f"ReplicaSet\nmetadata: {{name: board, labels: {{{QUEUE}: team}}}}",
            "does not queue this kind",
        ),
        ("batch/v1\nkind: Job", "kubeflow.org/v1\nkind: PytorchJob", "did you mean 'PyTorchJob'"),
    ],
)
def test_one_that_is_wrong_is_named_and_nothing_is_applied(kube, right, wrong, said):
    assert said in shunter(kube, "apply", text=FILE.replace(right, wrong), code=2).stderr
    assert present(kube) == set()


def test_a_job_that_the_operator_would_not_see_is_refused(plane, kube):
    plane.install_crds(crd("MPIJob", "v2beta1", "kubeflow.org"))
    job = manifest("MPIJob", {"Launcher": 1}) | {"apiVersion": "kubeflow.org/v2beta1"}
    refused = shunter(kube, "apply", text=json.dumps(job), code=2)
    assert "mpijobs.kubeflow.org does not serve v1" in refused.stderr
    assert kube.list("MPIJob") == []


def test_they_are_applied_with_the_callers_rights(kube):
    resources = ["pods", "services", "configmaps", "persistentvolumeclaims", "serviceaccounts", "jobs", "deployments"]
    rules = [
        {
            "apiGroups": ["*"],
            "resources": [*resources, "roles", "rolebindings"],
            "verbs": ["get", "create", "patch", "delete"],
        }
    ]
    refused = shunter(kube.as_account("ada", rules), "apply", code=1)
    assert "secrets" in refused.stderr and present(kube) == set()
    allowed = [*rules, {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get", "create", "patch"]}]
    shunter(kube.as_account("grace", allowed), "apply")
    assert present(kube) == set(OBJECTS)

"""A project goes to the cluster and its results come back, for a person who has only the role `edit`."""

import json
import os
import random
import shlex
import shutil
import signal
import sys
import zlib

import pytest

from tests.cluster.harness import name_of, wait_until
from tests.cluster.nodes import images
from tests.cluster.nodes.people import Person, make_claim, with_role
from tests.conformance.options import apply_queue, ended_hooks, python, write
from tests.harness import ROOT
from tests.manual.blocks import block

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def person(kube, tmp_path):
    return Person(with_role(kube, "edit"), tmp_path / "project")


def secrets(kube, kind="shunter/snapshot"):
    return sorted(map(name_of, kube.list("Secret", fields=f"type={kind}")))


def train_preempt_and_evaluate(user, *only_here):
    """Runs the manual's commands in a copy of the example, with a queue that holds just the training."""
    shutil.copytree(ROOT / "examples/project", user.folder, dirs_exist_ok=True)
    # On the rig, this runtime brings PyTorch into the image.
    instead = shlex.join([*only_here, "--runtime", "torch-distributed"])
    lines = block("docs/guides/kubernetes-client.md", "shunter cp").commands
    train, evaluate, wait, copy = (shlex.split(line.replace("--image IMAGE", instead))[1:] for line in lines)
    user(train[0], "--priority", "-1", "--cpu", "1100m", *train[1:], "--epochs", "12", "--pause", "0.5")
    user(*evaluate)
    wait_until(lambda: "epoch 2 " in user.logs("train"), "a checkpoint", seconds=180)
    nodes = {each["node"] for each in user.status("train")["replicas"]}
    user("run", "--cpu", "500m", *python("pass"))
    assert user.finish("train")["preemptions"] == 1
    user(*wait)
    assert "epoch 2 " in user.logs("train", "--attempt", "1")
    assert user.logs("train", "--attempt", "2").count("resumed after epoch") == 2
    user(*copy)
    return json.loads((user.folder / "result.json").read_text()), nodes


def test_a_preempted_training_and_its_evaluation_end_alike_on_two_nodes_and_on_one_machine(
    kube, person, alone, tmp_path, monkeypatch
):
    claim = make_claim(kube, tmp_path / "claim", default=False)
    remove = apply_queue(Person(kube, tmp_path), "2300m", preempts=True)
    try:
        result, nodes = train_preempt_and_evaluate(person, "--image", images.TORCH, "--checkpoint-claim", "home")
    finally:
        remove()
    assert (result["epochs"], len(nodes)) == (12, 2) and result["accuracy"] > 0.95
    assert not list(claim.glob("checkpoints/*.cut-off-*")), "pods that were seen to stop need no copy"

    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    alone.folder, alone.namespace = tmp_path / "here", "here"
    alone.folder.mkdir()
    apply_queue(alone, "2300m", preempts=True)
    assert train_preempt_and_evaluate(alone)[0] == result


def test_a_snapshot_with_no_claim_is_shared_in_secrets_until_its_last_job_is_deleted(kube, person):
    (person.folder / "weights").write_bytes(data := random.Random(1).randbytes(21 << 20))
    write(person.folder, {"main.py": "import zlib; print(zlib.crc32(open('weights', 'rb').read()))"})
    said = person("run", "--name", "a", "--snapshot", "--", "python3", "main.py")
    assert said.stdout == f"{zlib.crc32(data)}\n" and "no $SHUNTER_CHECKPOINT_DIR" in said.stderr
    assert len(first := secrets(kube)) == 23
    os.utime(person.folder / "main.py", (1, 1))
    person("run", "--name", "b", "--snapshot", "--", "python3", "main.py")
    person("delete", "a")
    assert person("rerun", "b").stdout == said.stdout
    person("delete", "b")
    assert secrets(kube) == first
    person("delete", "b-r2")
    wait_until(lambda: not kube.list("Secret"), "the Secrets to go")


def test_a_snapshot_on_a_claim_runs_in_a_locked_down_pod_and_goes_with_its_last_job(kube, person, tmp_path):
    claim, data = make_claim(kube, tmp_path / "claim"), make_claim(kube, tmp_path / "data", "data", default=False)
    kube.kubectl("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    runtime = kube.get("ClusterTrainingRuntime", "python")
    pod = runtime["spec"]["template"]["spec"]["replicatedJobs"][-1]["template"]["spec"]["template"]["spec"]
    pod["securityContext"] = {"runAsNonRoot": True, "runAsUser": 4321, "seccompProfile": {"type": "RuntimeDefault"}}
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True}
    pod["containers"][0]["securityContext"] = locked
    kube.create(runtime | {"kind": "TrainingRuntime", "metadata": {"name": "python"}})

    script = 'cat data/a > "$SHUNTER_CHECKPOINT_DIR/out"; echo more > data/b; id -u'
    write(person.folder, {"go.sh": script, "data/a": "the project's"})
    (data / "a").write_text("the claim's")
    run = "--snapshot", "--volume", "claim:data:/shunter/project/data", "--volume", "claim:home:/home:ro"
    for name in "ab":
        assert person("run", "--name", name, *run, "--on-end", "ls", "--", "sh", "go.sh").stdout == "4321\n"
    assert ended_hooks(person, "b")[0]["output"] == "data\ngo.sh\n"
    person("cp", "a:out", "out")
    person("cp", "a:/shunter/project/data", ".")
    assert [(person.folder / name).read_text() for name in ("out", "data/b")] == ["the claim's", "more\n"]
    assert "none of the volumes" in person("cp", "a:/tmp", ".", code=2).stderr
    assert len(list((claim / "snapshots").iterdir())) == 1 and secrets(kube) == []

    assert "stay in checkpoints/a-" in person("delete", "a").stderr
    assert len(list((claim / "snapshots").iterdir())) == 1
    person("delete", "b", "--checkpoints")
    assert [path.name for path in claim.glob("*/*/*")] == ["out"] and not list((claim / "snapshots").iterdir())
    wait_until(lambda: not kube.list("Pod"), "every pod to go")


def test_a_copy_that_is_interrupted_leaves_nothing(kube, person, tmp_path):
    make_claim(kube, tmp_path / "claim")
    person(
        "run",
        "--name",
        "j",
        *python("import os; open(os.environ['SHUNTER_CHECKPOINT_DIR'] + '/a', 'w').truncate(9 << 30)"),
    )
    with person.popen("cp", "j:a", "a") as copying:
        wait_until(lambda: list(person.folder.glob(".shunter-*/unpacked/top")), "the copy to begin")
        copying.send_signal(signal.SIGINT)
    assert (copying.returncode, list(person.folder.iterdir())) in [(130, []), (-signal.SIGINT, [])]
    assert kube.list("Pod", "shunter/side-pod") == []


def test_a_snapshot_that_cannot_reach_its_claim_leaves_nothing(kube, person, tmp_path):
    make_claim(kube, tmp_path / "claim")
    write(person.folder, {"main.py": ""})
    for image, cause in [("localhost/absent:1", "localhost/absent"), (images.KUBECTL, "takes `python3`")]:
        said = person("run", "--snapshot", "--image", image, "--", "python3", "main.py", code=None)
        assert said.returncode and cause in said.stderr.splitlines()[-1]
        assert kube.list("TrainJob") == []
    wait_until(lambda: not kube.list("Pod"), "every pod to go")

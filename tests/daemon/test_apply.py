"""Jobs from manifests, run as real processes."""

import json
import sys

import pytest
import yaml

from tests.harness import ROOT, is_alive, until
from tests.manifests.training_jobs import group, manifest

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))"
QUEUES = """
{apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: team}, spec: {namespaceSelector: {}}}
---
{apiVersion: kueue.x-k8s.io/v1beta2, kind: LocalQueue, metadata: {name: default}, spec: {clusterQueue: team}}
"""


def apply(shunter, *objects, code=0, verb="apply"):
    documents = (each if isinstance(each, str) else yaml.safe_dump(each) for each in objects)
    return shunter(verb, "-f", "-", input="---\n".join(documents), code=code)


def python(shunter, source, replicas=1, restart=None, **container):
    return group(replicas, restart, command=list(shunter.python(source)[1:]), **container)


def train_job(runtime="python", name="j", **trainer):
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer}
    return {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def batch_job(command, **spec):
    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i", "command": command}]}}
    metadata = {"generateName": "batch-"}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template, **spec}}


def test_the_example_pytorchjob_reduces_across_its_replicas(shunter):
    (shunter.folder / "examples").symlink_to(ROOT / "examples")
    applied = shunter("apply", "-f", "examples/pytorchjob.yaml", env={"PATH": "/nonexistent"})
    assert applied.stdout == f"pytorchjob/{shunter.namespace}/allreduce created\n"
    assert applied.stderr.count("uses no images") == 1
    job = shunter.finish("allreduce")
    assert (job["state"], job["framework"]) == ("Complete", "kubeflow.org/PyTorchJob"), shunter.logs("allreduce")
    assert "rank 1 of 2" in shunter.logs("allreduce", "--step", "worker-0")


def test_an_elastic_pytorchjob_meets_through_torchrun(shunter):
    command = ["torchrun", str(ROOT / "examples/allreduce.py")]
    policy = {"minReplicas": 2, "maxReplicas": 2}
    apply(
        shunter,
        manifest("PyTorchJob", {"Worker": group(2, "Never", command=command)}, elasticPolicy=policy, nprocPerNode="1"),
    )
    assert shunter.finish("j")["state"] == "Complete", shunter.logs("j")
    logs = shunter.logs("j", "--step", "worker-0") + shunter.logs("j", "--step", "worker-1")
    assert "rank 0 of 2" in logs and "rank 1 of 2" in logs


def test_a_parameter_server_is_reached_and_then_stopped(shunter):
    source = """
        import json, socket
        config = json.loads(os.environ["TF_CONFIG"])
        task, address = config["task"], lambda text: (text.split(":")[0], int(text.split(":")[1]))
        own = socket.create_server(address(config["cluster"][task["type"]][task["index"]]))
        while task["type"] == "ps":
            own.accept()[0].sendall(b"weights")
        wait_for("go")
        while (peer := socket.socket()).connect_ex(address(config["cluster"]["ps"][0])):
            time.sleep(0.01)
        print(peer.recv(9))
    """
    groups = {"PS": python(shunter, source), "Worker": python(shunter, source, 2)}
    apply(shunter, manifest("TFJob", groups, successPolicy="AllWorkers"))
    server = shunter.reach("j", "Running")["replicas"][0]
    shunter.open()
    job = shunter.finish("j")
    assert [each["state"] for each in job["replicas"]] == ["Stopped", "Succeeded", "Succeeded"]
    assert (job["state"], job["exit_code"], is_alive(server["pid"])) == ("Complete", 0, False)
    assert "weights" in shunter.logs("j", "--step", "worker-1")


def test_the_exit_code_policy_retries_only_a_killed_replica(shunter):
    source = "os.kill(os.getpid(), 9) if os.environ['SHUNTER_ATTEMPT'] == '1' else sys.exit(3)"
    apply(shunter, manifest("JAXJob", {"Worker": python(shunter, source, restart="ExitCode")}))
    job = shunter.finish("j")
    assert (job["state"], job["attempts"], job["exit_code"]) == ("Failed", 2, 3)
    assert "retries allowed: any number" in shunter("status", "j").stdout


def test_a_container_becomes_a_process(shunter):
    (shunter.folder / "work").mkdir()
    env = [
        {"name": "A", "value": "x $(B)"},
        {"name": "B", "value": "$(A)!"},
        {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {
            "name": "I",
            "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['training.kubeflow.org/replica-index']"}},
        },
        {"name": "CORES", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k", "optional": True}}},
    ]
    worker = group(
        2,
        command=[sys.executable, "-c", SHOW],
        args=["$(B)", "$$(B)", "$(NONE)", "$(SHUNTER_ATTEMPT)", "it's; $HOME"],
        env=env,
        workingDir="work",
        resources={"limits": {"cpu": "1500m"}},
    )
    apply(shunter, manifest("PaddleJob", {"Worker": worker}))
    assert shunter.finish("j")["state"] == "Complete"
    (_, _, leader), (arguments, folder, told) = (json.loads(shunter.logs("j", "--step", f"worker-{n}")) for n in (0, 1))
    assert arguments == ["x $(B)!", "$(B)", "$(NONE)", "1", "it's; $HOME"]
    assert folder == str(shunter.folder / "work")
    assert [told.get(name) for name in ("POD", "I", "CORES", "KEY")] == ["j-worker-1", "1", "2", None]
    assert leader["PADDLE_MASTER"] == told["PADDLE_MASTER"]
    assert told["PADDLE_MASTER"].startswith("127.0.0.1:")


def test_applying_again_suspending_and_deleting(shunter):
    job, key = manifest("JAXJob", {"Worker": python(shunter, "wait_for('go')")}), f"jaxjob/{shunter.namespace}/j"
    suspended = job | {"spec": job["spec"] | {"runPolicy": {"suspend": True}}}
    assert apply(shunter, suspended).stdout == f"{key} created\n"
    assert (apply(shunter, suspended).stdout, shunter.status("j")["state"]) == (f"{key} unchanged\n", "Suspended")
    assert apply(shunter, job).stdout == f"{key} configured\n"
    pid = shunter.reach("j", "Running")["replicas"][0]["pid"]
    again = apply(shunter, json.dumps(job, sort_keys=True))
    assert (again.stdout, again.stderr) == (f"{key} unchanged\n", "")
    other = manifest("JAXJob", {"Worker": group(command=["true"])})
    assert "already exists (Running) and differs" in apply(shunter, other, code=None).stderr
    assert "there is no tfjob/" in apply(shunter, manifest("TFJob", {}), verb="delete", code=None).stderr
    assert apply(shunter, job, verb="delete").stdout == f"{key} deleted\n"
    assert (is_alive(pid), shunter.json("jobs")) == (False, [])


def test_a_suspend_flag_is_compared_with_the_one_last_applied(shunter):
    job = manifest("JAXJob", {"Worker": python(shunter, "wait_for('go')")})
    apply(shunter, job)
    apply(shunter, job | {"spec": job["spec"] | {"runPolicy": {"suspend": True}}})
    shunter.reach("j", "Suspended")
    assert apply(shunter, job).stdout.endswith(" configured\n")
    shunter("suspend", "j")
    shunter.reach("j", "Suspended")
    assert apply(shunter, job).stdout.endswith(" unchanged\n")


def test_a_batch_job(shunter):
    command = ["sh", "-c", "echo index $JOB_COMPLETION_INDEX; test $SHUNTER_ATTEMPT = 2"]
    applied = apply(shunter, batch_job(command, parallelism=2, completions=2, completionMode="Indexed"))
    name = applied.stdout.split()[0].rpartition("/")[2]
    job = shunter.finish(name)
    assert (name[:6], job["state"], job["attempts"], job["framework"]) == ("batch-", "Complete", 2, "batch/Job")
    assert shunter.logs(name, "--step", "main-1", "--attempt", "2") == "index 1\n"
    assert "all of them restart" in applied.stderr


def test_a_runtime_is_kept_and_its_steps_run_in_order(alone):
    def step(name, script, **more):
        containers = [{"name": name, "image": "i", "command": ["sh", "-c", script]}]
        labels = {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"} if name == "node" else {}
        template = {"metadata": {"labels": labels}, "spec": {"template": {"spec": {"containers": containers}}}}
        return {"name": name, "template": template, **more}

    train = step("node", "cat data; echo $PET_NODE_RANK", dependsOn=[{"name": "fetch", "status": "Complete"}])
    steps = [step("fetch", "until test -e go; do sleep 0.01; done; echo fetched > data"), train]
    runtime = {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": "staged"},
        "spec": {"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": steps}}},
    }
    both = apply(alone, train_job("staged", numNodes=2), runtime).stdout
    assert both == "clustertrainingruntime/staged created\ntrainjob/default/j created\n"
    until(lambda: alone.status("j")["replicas"][0]["state"] == "Running")
    alone.kill_daemon()
    alone.open()
    assert (alone.finish("j")["state"], alone.logs("j", "--step", "node-1")) == ("Complete", "fetched\n1\n")

    apply(alone, train_job("staged", "later"), train_job(name="plain", command=["echo", "built in"]))
    assert [alone.finish(name)["runtime"] for name in ("later", "plain")] == ["staged", "python"]
    assert alone.logs("plain") == "built in\n"
    assert alone("delete", "clustertrainingruntime/staged", "trainjob/later").stdout.count("deleted") == 2
    assert "there is no ClusterTrainingRuntime 'staged'" in apply(alone, train_job("staged", "last"), code=2).stderr


def test_one_refused_job_keeps_everything_out(alone):
    fine = worker(resources={"limits": {"cpu": 1}})
    huge = manifest("JAXJob", {"Worker": group(command=["true"], resources={"limits": {"cpu": 999}})}, name="huge")
    complaint = apply(alone, QUEUES, fine, huge, code=2).stderr
    assert "jaxjob/default/huge: the job can never start" in complaint and "nothing was applied" in complaint
    assert "no two may" in apply(alone, fine, train_job(command=["true"]), code=None).stderr
    assert alone.json("jobs") == []
    assert "there is no clusterqueue/team" in alone("delete", "cq/team", code=None).stderr
    assert "jaxjob/default/j: the job cannot start as things are" in apply(alone, QUEUES, fine).stderr
    assert apply(alone, QUEUES, fine, huge, verb="delete").stdout.count("deleted") == 3


def worker(pod=None, **container):
    return manifest("JAXJob", {"Worker": group(pod=pod, **{"command": ["true"], **container})})


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (worker(command=None, args=["a"]), "worker: container jax has no command"),
        (worker(command=["no-such-program"]), "worker: program 'no-such-program' was not found"),
        (worker(workingDir="/no/such"), "workingDir '/no/such' is no folder"),
        (worker(args=["a\0"]), "holds a NUL character"),
        (worker(env=[{"name": "K", "valueFrom": {"secretKeyRef": {"name": "s"}}}]), "K comes from secretKeyRef"),
        (worker(envFrom=[{"secretRef": {"name": "s"}}]), "envFrom needs a cluster's"),
        (worker({"initContainers": [{"name": "first", "image": "i"}]}), "init container first cannot run"),
        (worker(resources={"limits": {"nvidia.com/mig-1g.5gb": 1}}), "MIG profiles work only on a cluster"),
        (worker({"resourceClaims": [{"name": "a", "resourceClaimName": "a"}]}), "DRA works only on a cluster"),
        (manifest("MPIJob", {"Launcher": group(command=["true"])}), "its launcher enters other pods"),
        (batch_job(["true"], completions=3), "each pod of a Job runs once"),
    ],
)
def test_what_one_machine_cannot_do_is_refused_and_a_dry_run_warns_of_it(shunter, job, problem):
    from shunter.client.backend import open_jobs
    from shunter.client.daemon.apply import check_files
    from shunter.manifests.parsing.problems import ManifestError

    sources = [("job.json", json.dumps(job).encode())]
    with pytest.raises(ManifestError, match=rf"^job.json:1: .*{problem}"):
        open_jobs(None, shunter.namespace, print).apply_manifests(sources)
    (warning,) = check_files(sources, "default").warnings
    assert "would be refused by the local backend" in warning and problem in warning


def test_a_dry_run_needs_no_daemon_and_no_cluster(alone):
    job = worker(
        {
            "securityContext": {"runAsUser": 1},
            "initContainers": [{"name": "p", "image": "i", "restartPolicy": "Always"}],
        },
        volumeMounts=[{"name": "data", "mountPath": "/data"}, {"name": "shm", "mountPath": "/dev/shm"}],
    )
    (alone.folder / "jobs.yaml").write_text(yaml.safe_dump_all([job, train_job("torch-distribute", "t")]))
    checked = alone("apply", "-f", "jobs.yaml", "--dry-run")
    assert checked.stdout == "jaxjob/default/j valid (dry run)\ntrainjob/default/t valid (dry run)\n"
    expected = ("and not p", "securityContext: ignored", "volume data is not mounted", "mean 'torch-distributed'")
    assert [words in line for words, line in zip(expected, checked.stderr.splitlines(), strict=True)] == [True] * 4
    nowhere = {"KUBECONFIG": str(alone.folder / "absent")}
    for_cluster = alone("--backend", "kubernetes", "apply", "-f", "jobs.yaml", "--dry-run", env=nowhere)
    assert (for_cluster.stdout, for_cluster.stderr) == (checked.stdout, "")
    assert not (alone.home / "shunter.db").exists()

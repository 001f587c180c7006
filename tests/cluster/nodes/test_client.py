"""The command line and the Python client, with pods that really run in an image that has only Python."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shunter as package
from shunter.client.backend import open_jobs
from shunter.client.lines import split_lines
from shunter.kube.api.hangup import Hangup
from shunter.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient, options, update_trainjob_status
from tests.cluster.harness import wait_until
from tests.cluster.nodes import images

pytestmark = pytest.mark.usefixtures("installed")
GREETING = "hello"


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def client(kube, spans):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return TrainerClient(KubernetesBackendConfig(config_file=str(kube.kubeconfig)), provider)


@pytest.fixture
def shunter(kube, tmp_path):
    told = {"SHUNTER_BACKEND": "kubernetes", "SHUNTER_HOME": str(tmp_path), "OF_THE_CALLER": "secret"}
    return lambda *arguments, **more: kube.shunter(*arguments, env=told, **more)


def greet(whom):
    return f"{GREETING} {whom}"


def hold(gate):
    while not os.path.exists(gate):
        time.sleep(0.05)


def patch_pod(**spec):
    template = options.PodTemplatePatch(spec=options.PodSpecPatch(**spec))
    job = options.ReplicatedJobPatch("node", options.JobTemplatePatch(spec=options.JobSpecPatch(template)))
    return options.RuntimePatch(
        options.TrainingRuntimeSpecPatch(options.JobSetTemplatePatch(spec=options.JobSetSpecPatch([job])))
    )


def test_a_function_runs_and_reports_in_a_locked_down_pod_and_is_traced_into_it(client, shunter, spans):
    def fit(path, limit, lr=1.0, epochs=1):
        text = '"$5" `id` $(RANK) $$ \\n EOM é'
        print(json.dumps([text, path == Path("a"), limit == float("inf"), lr, epochs, greet(os.environ["WHO"])]))
        print(os.getuid(), os.access("/tmp", os.W_OK))
        for epoch in range(epochs):
            package.report(loss=lr / (epoch + 1), step=epoch)
        update_trainjob_status(progress_percent=100)
        print("filler\n" * 1500, end="")

    locked = options.ContainerPatch("node", security_context={"readOnlyRootFilesystem": True, "runAsUser": 4321})
    arguments = {"path": Path("a"), "limit": float("inf"), "lr": 0.1, "epochs": 2}
    trainer = CustomTrainer(func=fit, func_args=arguments, env={"WHO": "$(RANK)"})
    name = client.train("python", trainer=trainer, options=[patch_pod(containers=[locked])])
    job = client.wait_for_job_status(name)
    assert (job.metrics, job.progress_percent) == ({"loss": 0.05}, 100)
    first, second, *rest = client.get_job_logs(name)
    assert json.loads(first) == ['"$5" `id` $(RANK) $$ \\n EOM é', True, True, 0.1, 2, "hello $(RANK)"]
    assert (second, rest) == ("4321 False", ["filler"] * 1500)
    assert [(point.step, point.value) for point in client.get_job_metrics(name)] == [(0, 0.1), (1, 0.05)]
    assert shunter("logs", name, "--tail", "2").stdout == "filler\nfiller\n"

    by_id = {f"{span.context.span_id:016x}": span for span in spans.get_finished_spans()}
    span, lineage = next(each for each in by_id.values() if each.name == "prepare function"), []
    while span.parent:
        span = by_id[f"{span.parent.span_id:016x}"]
        lineage.append(span.name)
    assert lineage == ["replica node-0", "attempt 1", "job", "TrainerClient.train"]
    drawn = json.loads(shunter("trace", name, "-o", "json").stdout)
    assert {"queue", "scheduling", "container start", "prepare function"} <= {each["name"] for each in drawn}
    assert {each["trace_id"] for each in drawn} == {f"{span.context.trace_id:032x}"}


def test_waiting_on_a_job_that_raises_says_where_and_why(client):
    def fit():
        if os.environ["RANK"] == "3":
            raise ValueError("the loss is nan")
        hold("never")

    name = client.train("python", trainer=CustomTrainer(func=fit, num_nodes=2), options=[options.ProcsPerNode(2)])
    with pytest.raises(RuntimeError) as raised:
        client.wait_for_job_status(name, timeout=3600)
    assert f"job {name} failed: node-1 exited with code 1: ValueError: the loss is nan" in str(raised.value)
    assert str(raised.value).endswith('raise ValueError("the loss is nan")\n  ValueError: the loss is nan')


def test_following_yields_each_line_once_as_it_comes_though_the_streams_break(client, kube, capfd, monkeypatch):
    def fit():
        for n, data in enumerate([b"first\n", b"10%\r", b"100%\n", b"bad \xff\n"]):
            os.write(1, data)
            package.report(step=n, seen=n)
            hold(f"/tmp/seen-{n}")
        os.write(1, b"last")

    connections, holding, seen = [], Hangup.holding, []
    monkeypatch.setattr(Hangup, "holding", lambda self, each: (connections.append(each), holding(self, each))[1])
    name = client.train("python", trainer=CustomTrainer(func=fit))
    for line in client.get_job_logs(name, follow=True):
        if len(seen) in (0, 2):
            for each in {each for each in connections if each.fileno() >= 0}:
                socket.socket.shutdown(each, socket.SHUT_RDWR)
            connections.clear()
        if len(seen) < 4:
            kube.kubectl("exec", f"{name}-node-0-0", "--", "touch", f"/tmp/seen-{len(seen)}", code=None)
        seen.append(line)
    assert seen == ["first", "10%", "100%", "bad \ufffd", "last"]
    assert capfd.readouterr() == ("", "")


def test_cancelling_reaches_a_child_that_left_its_session_and_then_kills_it(client, kube):
    def fit():
        child = "import signal, time; signal.signal(15, lambda *_: print('deaf')); print('ready'); time.sleep(600)"
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run([sys.executable, "-c", child], start_new_session=True)

    name = client.train("python", trainer=CustomTrainer(func=fit), options=[options.GracePeriodSeconds(2)])
    lines = client.get_job_logs(name, follow=True)
    assert next(lines) == "ready"
    assert client.cancel_job(name).state == "Cancelled"
    assert list(lines) == ["deaf"]
    assert all(pod["status"]["phase"] == "Failed" for pod in kube.list("Pod"))
    statuses = {span.name: span.status for span in client.get_job_trace(name)}
    assert (statuses["job"], statuses["replica node-0"]) == ("cancelled", "cancelled")


def test_run_streams_every_node_and_attempt_and_exits_with_the_jobs_code(shunter):
    script = """if True:
        import os, socket, sys, time
        attempt, rank = os.environ["SHUNTER_ATTEMPT"], os.environ["RANK"]
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        print(attempt, rank, os.environ["WORLD_SIZE"], os.environ.get("OF_THE_CALLER"), sys.argv[1])
        if rank == "0":
            socket.create_server(("", address[1])).accept()
            sys.exit(6 + int(attempt))
        while socket.socket().connect_ex(address):
            time.sleep(0.1)
    """
    result = shunter("run", "--nodes", "2", "--retries", "1", "--", "python", "-c", script, "$(RANK)$$", code=8)
    lines = result.stdout.splitlines()
    assert [sorted(lines[:2]), sorted(lines[2:])] == [
        [f"[node-{rank}] {attempt} {rank} 2 None $(RANK)$$" for rank in (0, 1)] for attempt in (1, 2)
    ]
    assert "node-0 exited with code 7" in result.stderr and "retry 1 of 1" in result.stderr


def test_run_starts_a_program_that_is_not_python_as_it_is(shunter, kube):
    result = shunter(
        "run", "--name", "j", "--env", "A=$$", "--", "sh", "-c", 'echo $$ $A ${RANK-none}; printf "no end"'
    )
    assert result.stdout == "1 $$ none\nno end"


def test_a_batch_jobs_log_is_followed_from_its_tail(shunter, kube):
    script = "echo 1; echo 2; echo 3; until [ -e /tmp/go ]; do sleep 0.1; done; echo 4"
    container = {"name": "main", "image": images.PYTHON, "command": ["sh", "-c", script]}
    spec = {"template": {"spec": {"containers": [container], "restartPolicy": "Never"}}}
    metadata = {"name": "j", "labels": {"kueue.x-k8s.io/queue-name": "default"}}
    kube.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    wait_until(lambda: shunter("logs", "j").stdout == "1\n2\n3\n", "its first lines")
    jobs = open_jobs("kubernetes", None, print, kubeconfig=str(kube.kubeconfig))
    lines = map(str, split_lines(jobs.logs("j", "main-0", follow=True, tail=1)))
    assert next(lines) == "3"
    kube.kubectl("exec", "job/j", "--", "touch", "/tmp/go", code=None)
    assert list(lines) == ["4"]


def test_inside_a_pod_the_cluster_and_the_accounts_namespace_are_the_default(installed):
    said = installed.kube.kubectl("exec", "deployment/shunter", "--", "shunter", "jobs").stderr
    assert "no jobs in namespace shunter-system" in said


def test_why_says_when_an_image_cannot_be_had(shunter, kube):
    shunter("run", "--name", "j", "--detach", "--image", "localhost/No-Such-Name", "--", "true")
    wait_until(lambda: "InvalidImageName" in shunter("why", "j", "-o", "json").stdout, "the hindrance")
    assert shunter("delete", "j").stdout == "j deleted\n"


def test_torchrun_finds_its_peers(shunter):
    script = "echo rank $RANK of $WORLD_SIZE"
    result = shunter(
        "run", "--nodes", "2", "--procs-per-node", "2", "--", "torchrun", "--no-python", "sh", "-c", script
    )
    assert sorted(line for line in result.stdout.splitlines() if " of 4" in line) == [
        f"[node-{rank // 2}] rank {rank} of 4" for rank in range(4)
    ]


def test_under_an_mpi_runtime_a_function_is_started_by_mpirun(client, kube):
    def fit():
        from mpi4py import MPI

        ranks = MPI.COMM_WORLD.gather((os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MINE"]))
        if ranks:
            print(ranks)
            package.report(ranks=len(ranks))

    def part(name, **labels):
        pod = {"spec": {"containers": [{"name": "node", "image": images.MPI}]}}
        return {
            "name": name,
            "template": {"metadata": {"labels": labels}, "spec": {"backoffLimit": 0, "template": pod}},
        }

    parts = [part("node"), part("launcher", **{"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"})]
    spec = {"mlPolicy": {"mpi": {"runLauncherAsNode": True}}, "template": {"spec": {"replicatedJobs": parts}}}
    kind = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainingRuntime"}
    kube.create(kind | {"metadata": {"name": "mpi"}, "spec": spec})
    env = {"MINE": "x"}
    name = client.train("mpi", trainer=CustomTrainer(func=fit, env=env), options=[options.ProcsPerNode(2)])
    assert "\n".join(client.get_job_logs(name, follow=True)) == "[('0', '2', 'x'), ('1', '2', 'x')]"
    job = client.wait_for_job_status(name)
    assert ([step.name for step in job.steps], job.metrics) == (["node-0"], {"ranks": 2})


def test_a_runtimes_packages_are_asked_of_its_image(client):
    assert "torch" in client.get_runtime_packages("torch-distributed")
    assert client.list_jobs() == []


def test_a_job_has_its_claim_its_secret_and_room_in_shared_memory(kube, shunter):
    kube.kubectl("create", "secret", "generic", "hub", "--from-literal=TOKEN=opens")
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": f"/tmp/{kube.namespace}"}}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": kube.namespace}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        kube.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": kube.namespace}, "spec": spec})
    run = "run", "--image", images.PYTHON, "--node-selector", "kubernetes.io/hostname=node-2"
    write = "open('/dev/shm/a', 'wb').write(bytes(100 << 20)); open('/out/a', 'w').write(os.environ['TOKEN'])"
    mount = f"--volume=claim:{kube.namespace}"
    shunter(*run, f"{mount}:/out", "--env-secret=TOKEN=hub", "--", "python3", "-c", f"import os; {write}")
    read = "import os; print(open('/in/a').read(), os.access('/in', os.W_OK))"
    assert shunter(*run, f"{mount}:/in:ro", "--", "python3", "-c", read).stdout == "opens False\n"

"""Queues on a real daemon, with real processes."""

import json
import shutil
import subprocess

import pytest

from shunter.trainer import CustomTrainer, TrainerClient
from shunter.trainer.options import Labels, MinNodes, Name, Priority, Queue
from tests.harness import ROOT

TWO_TEAMS = (ROOT / "examples/queues/two-teams.yaml").read_text()
FOUR_CARDS = "[machine]\ncpu = 32\nmemory = '128Gi'\ngpus = [" + "{ model = 'A100', memory = '40Gi' }," * 4 + "]\n"
CHECKPOINTS = """
    import pathlib, signal
    saved = pathlib.Path(os.environ["SHUNTER_CHECKPOINT_DIR"], "saved")
    if saved.exists():
        sys.exit(print("resumed from", saved.read_text()))
    def save(*_):
        wait_for("may-save")
        saved.write_text("epoch 7")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print("training")
    wait_for("never")
"""


@pytest.fixture
def lab(alone):
    alone.configure(FOUR_CARDS)
    alone("apply", "-f", "-", input=TWO_TEAMS)
    return alone


def quota(lab, queue, resource="nvidia.com/gpu"):
    (found,) = (each for each in lab.json("queues") if each["name"] == queue)
    return next(each for each in found["quotas"] if each["resource"] == resource)


def test_a_borrower_checkpoints_makes_way_and_resumes_even_across_a_crash(lab):
    borrower = lab.start("--queue", "research", "--gpus", "4", "--grace", "60s", *lab.python(CHECKPOINTS))
    lab.see(borrower, "training")
    assert (quota(lab, "research")["borrowed"], quota(lab, "product")["available"]) == (2, 0)

    owner = lab.start("--queue", "product", "--gpus", "2", *lab.gated())
    assert lab.json("why", owner)["blocked_by"] == [borrower]
    lab.kill_daemon()
    assert lab.status(owner)["reason"] == "WaitingForPreemptedWorkloads"
    lab.open("may-save")
    lab.reach(owner, "Running")
    assert lab.status(borrower)["state"] == "Queued"
    assert f"preempted by {owner}, as queue product took back quota" in lab("why", borrower).stdout

    lab.open()
    job = lab.finish(borrower)
    assert (job["state"], job["attempts"], job["preemptions"], job["retries"]) == ("Complete", 2, 1, 0)
    assert "resumed from epoch 7" in lab.logs(borrower)


def test_an_attached_run_is_told_of_its_preemption(lab):
    lab.open("may-save")
    with lab.popen("run", "--name", "low", "--queue", "research", "--gpus", "4", *lab.python(CHECKPOINTS)) as run:
        assert run.stdout.readline() == "training\n"
        lab("run", "--name", "high", "--queue", "research", "--priority", "urgent", "--gpus", "1", "--", "true")
        output, remarks = run.communicate()
    assert (run.returncode, output) == (0, "resumed from epoch 7\n")
    assert "preempted by high, whose priority of 100 is above its 0" in remarks


def test_queues_persist_and_change_under_running_jobs(lab):
    running = lab.start("--queue", "research", "--gpus", "4", *lab.gated())
    before = lab.json("queues")
    lab("daemon", "stop")
    assert lab.json("queues") == before

    (lab.folder / "queues.yaml").write_text(TWO_TEAMS.replace("gpu, nominalQuota: 2", "gpu, nominalQuota: 1", 1))
    changes = lab.json("apply", "-f", "queues.yaml")["changes"]
    assert [each["key"] for each in changes if each["outcome"] != "unchanged"] == ["clusterqueue/research"]
    assert quota(lab, "research")["borrowed"] == 3
    assert "LocalQueue research admits nothing" in lab("delete", "ClusterQueue/research").stderr
    assert lab("delete", "-f", "queues.yaml").stdout.count("deleted") == 5
    lab.kill_daemon()
    assert [each["name"] for each in lab.json("queues")] == ["default"]
    assert lab.status(running)["state"] == "Running"
    assert lab.status(lab.start("--gpus", "1", "--", "true"))["state"] == "Queued", "its cards are still its own"


def test_a_folder_with_any_error_applies_nothing(alone):
    (alone.folder / "queues").mkdir()
    (alone.folder / "queues/a.yaml").write_text(TWO_TEAMS)
    (alone.folder / "queues/notes.txt").write_text("not a manifest")
    assert alone("apply", "-f", "queues", "--dry-run").stdout.count("valid (dry run)") == 6
    alone("daemon", "status", code=1)

    slip = "apiVersion: kueue.x-k8s.io/v1beta2\nkind: Cohort\nmetadata: {name: lab}\nspec:\n  parentname: org\n"
    (alone.folder / "queues/b.yml").write_text(slip)
    complaint = alone("apply", "-f", "queues", code=2).stderr
    assert "queues/b.yml:5" in complaint and "did you mean 'parentName'" in complaint
    (alone.folder / "queues/b.yml").write_text(slip.replace("parentname: org", "parentName: lab"))
    assert "lab" in alone("apply", "-f", "queues", code=2).stderr
    assert [each["name"] for each in alone.json("queues")] == ["default"]


def test_all_that_was_applied_can_be_listed(lab):
    listed = {each["key"]: each["summary"] for each in lab.json("queues", "--applied")}
    assert listed["workloadpriorityclass/urgent"] == "priority 100"
    assert listed["clusterqueue/product"].startswith("in cohort lab; any: 16 CPU, 64Gi memory, 2 GPUs; preempts Lower")
    assert lab("delete", *listed).stdout.count("deleted") == 6


def test_kueues_labels_are_obeyed_and_a_slip_in_one_is_pointed_out(lab):
    labels = ("--label", "kueue.x-k8s.io/queue-name=product", "--label", "kueue.x-k8s.io/max-exec-time-seconds=1")
    slips = ("--annotation", "nvidia.com/use-gputpye=H100", "--annotation", "kueue.x-k8s.io/priority-class=urgent")
    remarks = lab("run", *labels, *slips, *lab.gated(), code=124).stderr
    assert "nvidia.com/use-gputpye has no effect (did you mean 'use-gputype'?)" in remarks
    assert "priority-class has no effect; it belongs among the labels" in remarks


def test_a_job_beyond_its_quota_waits_and_is_told_so_at_submit(lab):
    lab("delete", "cq/product", "lq/product")
    submitted = lab("run", "--detach", "--name", "big", "--queue", "research", "--gpus", "3", "--", "true")
    assert "the most that queue research can ever have of flavor any is 2" in submitted.stderr
    lab("apply", "-f", "-", input=TWO_TEAMS)
    assert lab.finish("big")["state"] == "Complete"


def test_a_partly_admitted_gang_is_told_its_real_size(lab):
    tell = lab.python("print(os.environ['RANK'], os.environ['WORLD_SIZE'], os.environ['PET_NNODES'])")
    result = lab(
        "run", "--name", "job", "--queue", "research", "--nodes", "9", "--min-nodes", "2", "--gpus", "1", *tell
    )
    assert sorted(result.stdout.splitlines()) == [f"[node-{rank}] {rank} 4 4" for rank in range(4)]
    assert result.stderr.count("starting with 4 of 9 replicas") == 1
    assert len(lab.status("job")["replicas"]) == 4


def test_a_replica_that_has_finished_gives_its_card_back(lab):
    gang = lab.start("--queue", "research", "--nodes", "4", "--gpus", "1", *lab.python("wait_for(os.environ['RANK'])"))
    waiting = lab.start("--queue", "research", "--gpus", "1", *lab.gated())
    lab.open("2")
    assert lab.reach(waiting, "Running")["replicas"][0]["gpus"] == lab.status(gang)["replicas"][2]["gpus"]


def test_a_drained_card_stays_closed_across_a_restart(alone):
    alone.configure(FOUR_CARDS)
    name = alone.start(
        "--gpu-memory", "8Gi", *alone.python("print(os.environ['CUDA_VISIBLE_DEVICES']); wait_for('go')")
    )
    alone.see(name, "0")
    assert alone("drain", "0").stdout.startswith("GPU 0 is Cordoned\n")
    alone.see(name, "1")
    alone.kill_daemon()
    cards = alone.json("nodes")[0]["gpus"]
    assert [(card["state"], card["jobs"]) for card in cards[:2]] == [("Cordoned", []), ("Ready", [name])]

    alone("cordon", "--all")
    waiting = alone.start("--", "true")
    assert "this machine is cordoned" in alone("why", waiting).stdout
    alone("uncordon", "--all")
    assert alone.finish(waiting)["state"] == "Complete"
    assert {card["state"] for card in alone.json("nodes")[0]["gpus"]} == {"Ready"}


def test_the_backfill_wait_is_a_setting_and_runs_on_the_daemons_clock(alone):
    alone.configure(FOUR_CARDS + "[scheduling]\nbackfill_wait = '1h'\n")
    alone.start("--gpus", "1", *alone.gated())
    big = alone.start("--gpus", "4", "--", "true")
    alone("run", "--gpus", "1", "--", "true")
    alone.configure(FOUR_CARDS + "[scheduling]\nbackfill_wait = '1ms'\n")
    held = alone.start("--gpus", "1", "--", "true")
    assert alone.json("why", held)["blocked_by"] == [big]
    alone.open()
    assert alone.finish(held)["started_at"] >= alone.finish(big)["ended_at"]


def test_a_minimum_run_time_ends_with_no_other_event(lab):
    lab.configure(FOUR_CARDS + "[scheduling]\nmin_run_time = '2s'\n")
    low = lab.start("--queue", "research", "--gpus", "4", *lab.gated())
    high = lab.start("--queue", "research", "--gpus", "4", "--priority", "1", "--", "true")
    assert lab.finish(high)["started_at"] >= lab.status(low)["started_at"] + 2


def test_from_python(lab):
    def fit():
        import os

        print(os.getenv("WORLD_SIZE", 1), os.environ["SHUNTER_GPU_MEMORY"])

    client = TrainerClient()

    def train(name, resources, *options, nodes=1):
        trainer = CustomTrainer(func=fit, num_nodes=nodes, resources_per_node=resources)
        client.train("python", trainer=trainer, options=[Name(name), *options])
        client.wait_for_job_status(name, polling_interval=1)
        return list(client.get_job_logs(name))

    assert train("ours", {"gpu_memory": "25%"}, Queue("product"), Priority("urgent"), MinNodes(1), nodes=9) == [
        "4 10240"
    ]
    labels = Labels({"kueue.x-k8s.io/queue-name": "research", "kueue.x-k8s.io/priority-class": "urgent"})
    assert train("theirs", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000}, labels) == ["1 3000"]
    assert [(job["cluster_queue"], job["priority"]) for job in lab.json("jobs")] == [
        ("product", 100),
        ("research", 100),
    ]
    assert client.explain_job("ours").summary == "ours is Complete"
    with pytest.raises(ValueError, match="MIG profiles work only on a cluster"):
        train("mig", {"mig-1g.5gb": 1})


def test_metrics(lab):
    borrower = lab.start("--queue", "research", "--gpus", "4", *lab.gated())
    lab.reach(borrower, "Running")
    lab.reach(lab.start("--queue", "product", "--gpu-memory", "10Gi", "--gpu-cores", "30", *lab.gated()), "Running")
    samples = lab.json("metrics")

    def values(name, **labels):
        return [each["value"] for each in samples if each["name"] == name and labels.items() <= each["labels"].items()]

    assert values("shunter_preemptions_total", queue="research", reason="InCohortReclamation") == [1]
    assert values("shunter_workloads", queue="research", state="Queued") == [1]
    assert values("shunter_quota_used", resource="nvidia.com/gpu") == [1, 0]
    assert values("shunter_gpu_memory_allocated_bytes") == [10 * 2**30, 0, 0, 0]
    assert values("shunter_gpu_cores_allocated_ratio", index="0") == [0.3]
    assert values("shunter_scheduler_bind_duration_seconds_count", phase="total", result="success") == [2]
    assert not [each for each in samples if borrower in json.dumps(each)]
    if not shutil.which("promtool"):
        pytest.skip("the rest needs promtool, from Debian's prometheus")
    subprocess.run(["promtool", "check", "metrics"], input=lab("metrics").stdout, text=True, check=True)

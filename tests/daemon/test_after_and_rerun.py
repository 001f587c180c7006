"""Prerequisites, reruns and changes of priority, on a real daemon."""

import pytest

from shunter.trainer import options

SWEEP = ("--param", "x=choice(1,2)", "--minimize", "loss", "--algorithm", "grid", "--detach")


def submit(client, name, script, *more):
    return client.train("python", options=[options.Name(name), options.TrainerCommand(["sh", "-c", script]), *more])


def test_prerequisites_and_a_new_priority_outlive_the_daemon(alone):
    alone.start("--name", "data", *alone.gated())
    alone("tune", "--name", "sweep", *SWEEP, *alone.python("wait_for('tune'); print('loss=1')"), "{x}")
    alone.start("--name", "train", "--after", "data", "--after", "sweep", "--", "true")
    assert alone("priority", "train", "-5").stdout == "train has priority -5, and is Queued\n"
    alone.kill_daemon()
    alone.open()
    alone.finish("data")
    assert alone("why", "train").stdout == "train is waiting for sweep\n  it starts once study sweep is Complete\n"
    alone.open("tune")
    job = alone.finish("train")
    assert (job["state"], job["priority"], job["after"]) == ("Complete", -5, ["data", "sweep"])
    assert job["started_at"] >= alone.status("sweep")["ended_at"]


def test_a_deleted_prerequisite_cancels_an_attached_run(shunter, client):
    submit(client, "data", "true", options.Suspend())
    with shunter.popen("run", "--name", "train", "--after", "data", "--", "true") as run:
        assert "it starts once data is Complete" in run.stderr.readline()
        client.delete_job("data")
        assert run.stderr.read() == "shunter: job train is Cancelled: it was to run after data, which is Cancelled\n"
    assert run.returncode == 130


def test_a_pipeline_that_failed_is_run_again(shunter, client):
    submit(client, "data", "test -e mended", options.Suspend())
    submit(client, "other", "true")
    client.wait_for_job_status("other")
    submit(client, "train", "true", options.After("data"), options.After(["other"]))
    assert sorted(shunter.status("train")["after"]) == ["data", "other"]
    with pytest.raises(ValueError, match="'data' is Suspended; wait for it or cancel it"):
        client.rerun_job("data")
    client.resume_job("data")
    client.wait_for_job_status("train", "Cancelled")
    with pytest.raises(ValueError, match="data is Failed, so a job after it would never start"):
        client.rerun_job("train")
    with pytest.raises(ValueError, match="there is no job or study 'dta' to run after"):
        client.rerun_job("train", after="dta")
    shunter.open("mended")
    assert client.rerun_job("train", after=client.rerun_job("data")) == "train-r2"
    client.wait_for_job_status("train-r2")
    assert client.rerun_job("train-r2") == "train-r3"


def test_a_rerun_has_the_first_ones_surroundings_and_exit_code(shunter, client, tmp_path_factory):
    first, name = shunter.folder, "n" * 63
    shunter(
        "run", "--name", name, "--priority", "3", "--", "sh", "-c", "echo $WHO $PWD; exit 7", env={"WHO": "a"}, code=7
    )
    shunter.folder = tmp_path_factory.mktemp("elsewhere")
    assert shunter("rerun", name, env={"WHO": "b"}, code=7).stdout == f"a {first}\n"
    old, new = shunter.json("jobs")
    assert (new["name"], new["priority"]) == ("n" * 60 + "-r2", 3)
    assert old["trace_id"] != new["trace_id"] and old["checkpoint_dir"] != new["checkpoint_dir"]
    with pytest.raises(ValueError, match="already exists"):
        client.rerun_job(name, new_name=name)
    with pytest.raises(ValueError, match="is Failed, so it cannot be given a priority"):
        client.set_job_priority(name, 1)


def test_a_manifest_is_run_again(shunter, client):
    (shunter.folder / "job.yaml").write_text(MANIFEST)
    shunter("apply", "-f", "job.yaml")
    client.wait_for_job_status("pair")
    client.wait_for_job_status(client.rerun_job("pair"))
    assert list(client.get_job_logs("pair-r2", "worker-0")) == ["pair-r2 1 127.0.0.1"]


MANIFEST = """
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: pair}
spec:
  pytorchReplicaSpecs:
    Master: &replica
      template:
        spec:
          containers:
            - {name: pytorch, image: none, command: [sh, -c, "echo $SHUNTER_JOB $RANK $MASTER_ADDR"]}
    Worker: *replica
"""

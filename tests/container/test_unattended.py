"""Prerequisites, hooks, stalls and reruns, for jobs in containers."""

from shunter.trainer.options import After, OnEnd, Suspend, WhenSilent
from tests.daemon.test_after_and_rerun import submit
from tests.daemon.test_hooks import outcomes


def test_a_dependent_calls_its_hook_on_the_machine_and_is_run_again(shunter, client):
    submit(client, "data", "true", Suspend())
    submit(client, "train", "hostname", After("data"), OnEnd("echo $SHUNTER_JOB $SHUNTER_STATE >> ended"))
    assert client.explain_job("train").blocked_by == ("data",)
    client.resume_job("data")
    outcomes(client, "train")
    outcomes(client, client.rerun_job("train"))
    assert (shunter.folder / "ended").read_text() == "train Complete\ntrain-r2 Complete\n"
    assert next(client.get_job_logs("train-r2")).startswith("train-r2")


def test_a_silent_container_is_stopped(shunter, client):
    submit(client, "job", "trap exit TERM; sleep 600 & wait", WhenSilent(stop=1))
    assert shunter.finish("job")["reason"] == "Silent"

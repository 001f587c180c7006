import os
import subprocess

import pytest


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run --runtime torch -- true", "unknown runtime 'torch' (did you mean 'torch-distributed'?)"),
        ("run --memory 8GB -- true", "--memory: '8GB' is not an amount of memory; write 8Gi"),
        ("run -- no-such-program", "program 'no-such-program' was not found on PATH; check its spelling"),
        ("run -- source env/bin/activate", "is a command of the shell, and not a program; run it yourself before"),
        ("run -- train.py", "run it with Python: python train.py"),
        ("run -- ./plain.sh", "run `chmod +x ./plain.sh`"),
        ("run -- ./stale.sh", "asks for '/no/python', which does not exist"),
        ("run -- ./windows.sh", "Windows line endings"),
        (
            "run --nodes 2 --gpus 8 -- true",
            "needs 16 GPUs over 2 nodes and this machine has 64 CPU, 64Gi memory, 0 GPUs",
        ),
        ("run --gpu-memory 8Gi -- true", "needs 1 GPU and this machine has 64 CPU, 64Gi memory, 0 GPUs"),
        ("run --gpu-memory 8 -- true", "write 8Gi"),
        ("run --gpu-memory 120% -- true", "from 1 to 100"),
        ("run --gpu-cores 0.5 -- true", "whole percentage"),
        ("run --gpus 0 --gpu-cores 5 -- true", "and 0 GPUs"),
        ("run --nodes 2 --min-nodes 3 -- true", "above the job's full size"),
        ("run --annotation nvidia.com/vgpu-mode=mig -- true", "dynamic MIG is not supported"),
        ("apply -f nothing.yaml", "cannot read nothing.yaml: No such file"),
        ("apply -f .", "has no file that ends in .yaml"),
        ("delete clusterqeue/a", "did you mean 'clusterqueue'"),
        ("delete cq/a", "there is no clusterqueue/a"),
        ("delete", "name a job"),
        ("cordon", "or else say --all"),
        ("drain 0", "there is no GPU '0'"),
        ("run --cpu 65 -- true", "ask for less"),
        ("run --nodes 0 -- true", "--nodes: '0' must be a whole number, 1 or more"),
        ("run --nodes 2000000000 -- true", "ask for 1024 or fewer"),
        ("run --name My_Job -- true", "such as 'my-job'"),
        ("run --queue research -- true", "the only queue is 'default'"),
        ("run --priority urgent -- true", "no priority class 'urgent'; give a whole number"),
        ("run --timeout soon -- true", "such as 90s"),
        ("run --env DEBUG -- true", "write --env DEBUG=VALUE"),
        ("run --env SHUNTER_JOB=x -- true", "Shunter sets SHUNTER_JOB itself"),
        ("run --volume .:/data -- true", "are for containers and clusters; add --backend container"),
        ("run --toleration spot -- true", "are for clusters; add --backend kubernetes"),
        ("run --node 2 -- true", "--nodes"),
        ("run", "put the command after --"),
        ("status missing", "there is no job 'missing'"),
        ("logs ../../etc", "there is no job '../../etc'"),
        ("jobs -o yaml", "'yaml' is not one of"),
        ("stats", "did you mean 'status'?"),
    ],
)
def test_one_line_no_traceback_and_nothing_left_behind(shunter, arguments, complaint):
    (shunter.folder / "train.py").touch()
    (shunter.folder / "plain.sh").touch()
    for name, text in (("windows.sh", b"#!/bin/sh\r\ntrue\r\n"), ("stale.sh", b"#!/no/python\n")):
        (shunter.folder / name).write_bytes(text)
        (shunter.folder / name).chmod(0o755)
    before = set(shunter.home.glob("jobs/*"))
    result = shunter(*arguments.split(), code=2)
    (line,) = result.stderr.splitlines()
    assert complaint in line
    assert (result.stdout, shunter.json("jobs"), set(shunter.home.glob("jobs/*"))) == ("", [], before)


def test_a_taken_name_leaves_the_first_job_as_it_was(shunter):
    shunter("run", "--name", "job", "--", "echo", "first")
    (line,) = shunter("run", "--name", "job", "--", "echo", "second", code=2).stderr.splitlines()
    assert "already exists (Complete); choose another name, or run `shunter delete job`" in line
    assert shunter.logs("job") == "first\n"


def test_a_step_that_is_not_valid_unicode(shunter):
    shunter("run", "--name", "job", "--", "true")
    (line,) = shunter("logs", "job", "--step", os.fsdecode(b"\xff"), code=2).stderr.splitlines()
    assert "has no step '?'" in line


def test_bad_settings_start_no_daemon(alone):
    alone.configure("[machine]\nmemory = '8GB'")
    (line,) = alone("run", "--", "true", code=2).stderr.splitlines()
    assert f"{alone.home}/config.toml: machine.memory: '8GB' is not an amount of memory; write 8Gi" in line
    assert [path.name for path in alone.home.iterdir()] == ["config.toml"]


def test_a_slip_in_the_settings_stops_new_jobs_but_not_control_of_old_ones(alone):
    doomed = alone.start(*alone.gated("never"))
    with alone.popen("run", *alone.python("print('up'); wait_for('go')")) as run:
        run.stdout.readline()
        alone.configure("[machine")
        assert "is not valid TOML" in alone("run", "--", "true", code=2).stderr
        assert "is not valid TOML" in alone("cancel", doomed).stderr
        alone.open()
        assert run.wait() == 0
    assert alone("daemon", "stop").stdout == "the daemon has stopped\n"


def test_a_home_that_is_a_file(alone):
    (line,) = alone("jobs", env={"SHUNTER_HOME": str(alone.home / "config.toml")}, code=2).stderr.splitlines()
    assert "set SHUNTER_HOME to a folder" in line


def test_piped_input_that_a_job_will_not_see_is_pointed_out(shunter):
    assert "will not see" in shunter("run", "--detach", "--", "python", "-", input="print(1)").stderr
    assert "will not see" not in shunter("run", "--detach", "--", "true", input="unrelated").stderr
    attached = shunter("run", "--", "python", "-", input="print(1)")
    assert attached.stdout == "1\n" and "will not see" not in attached.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_not_a_failed_job(shunter):
    with open("/dev/full", "w") as full:
        result = subprocess.run(shunter.command("run", "echo", "hi"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 74
    assert result.stderr.splitlines()[-1] == "shunter: cannot use standard output: No space left on device"

"""Commands and functions in containers: what they are given, and what they are kept from."""

import json
import os
import socket
import subprocess
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from shunter.trainer import CustomTrainer, CustomTrainerContainer, TrainerClient, options
from tests.container.engine import PYTHON, TORCH
from tests.harness import ROOT, Shunter


def output_of(client, trainer, *chosen, runtime="python", **arguments):
    name = client.train(runtime, trainer=trainer, options=chosen, **arguments)
    client.wait_for_job_status(name)
    return list(client.get_job_logs(name))


def test_a_command_has_its_volumes_and_limits_and_nothing_of_the_callers(shunter, engine, tmp_path):
    for folder in ("in", "out: é"):
        (tmp_path / folder).mkdir()
    (tmp_path / "in" / "data").write_text("7\n")
    script = """
        cat data > /out/copy; touch more; hostname; echo "${OF_THE_CALLER:-unset} $GIVEN $NVIDIA_VISIBLE_DEVICES"
        cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/memory/memory.limit_in_bytes; exit 3"""
    chosen = ["--volume", "./in:/in:ro", "--volume", "./out: é:/out", "--workdir", "/in", "-e", "GIVEN=$x"]
    limits = ["--cpu", "500m", "--memory", "64Mi"]
    ran = shunter("run", "--name", "a", *chosen, *limits, "--", "sh", "-c", script, code=3, env={"OF_THE_CALLER": "x"})
    assert ran.stdout.splitlines() == ["a-node-0-0", "unset $x void", "50000", str(64 * 2**20)]
    assert "touch: more: Read-only file system" in ran.stderr
    assert (tmp_path / "out: é" / "copy").read_text() == "7\n"
    assert engine.holdings() == []


def test_a_user_who_is_not_root_owns_what_their_job_writes(engine):
    group = os.stat(engine.host.removeprefix("unix://")).st_gid
    user = {"user": 4321, "group": 4321, "extra_groups": [group]}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, 4321, 4321)
        theirs = Shunter(Path(folder, "home"), Path(folder), config=None)
        # Debian's Python, as the one that runs the tests may lie in a home folder.
        theirs.command = lambda *arguments: ["/usr/bin/python3", "-m", "shunter", *arguments]
        if subprocess.run(["test", "-r", ROOT / "pyproject.toml"], **user).returncode:
            pytest.skip("other users cannot read this checkout")
        script = "import getpass, shunter; shunter.report(loss=1); open('/out/model', 'w').write(getpass.getuser())"
        user["env"] = {"HOME": folder, "LOGNAME": "guest", "PYTHONPATH": f"{ROOT}/src:{sysconfig.get_path('platlib')}"}
        try:
            theirs("run", "--name", "a", "--volume", ".:/out", "--", "python", "-c", script, **user)
            assert json.loads(theirs("status", "a", "-o", "json", **user).stdout)["metrics"] == {"loss": 1}
            assert (Path(folder, "model").read_text(), Path(folder, "model").stat().st_uid) == ("guest", 4321)
            assert str(group) in theirs("run", "--", "id", "-G", **user).stdout.split()
            assert (
                "join the group that owns it"
                in theirs("run", "--", "true", code=1, **user | {"extra_groups": []}).stderr
            )
        finally:
            theirs("daemon", "stop", **user)


def test_a_named_volume_is_the_engines_if_it_has_one_and_else_a_folder(shunter, engine):
    engine.api.create_volume("theirs")
    volumes = "--volume", "theirs:/a", "--volume", "ours:/b"
    shunter("run", *volumes, "--", "sh", "-c", "echo 1 > /a/file; echo 2 > /b/file")
    assert shunter("run", *volumes, "--", "cat", "/a/file", "/b/file").stdout == "1\n2\n"
    assert shunter("run", "--volume", "claim:ours:/c:ro", "--", "cat", "/c/file").stdout == "2\n"
    assert [each.name for each in (shunter.home / "volumes" / shunter.namespace).iterdir()] == ["ours"]
    engine.api.remove_volume("theirs")


def test_a_container_that_outgrows_its_memory_says_so(shunter):
    shunter("run", "--name", "a", "--memory", "32Mi", "--", "python", "-c", "b'x' * 2**28", code=137)
    assert "the container ran out of its 32Mi of memory; ask for more" in shunter.status("a")["message"]


def test_an_images_own_command_runs_with_the_arguments_given(client, engine):
    made = engine.api.create_container(PYTHON, "true")
    engine.api.commit(made, "localhost/greeter", "1", conf={"Entrypoint": ["echo", "hello"], "Cmd": ["world"]})
    engine.api.remove_container(made)
    trainer = CustomTrainerContainer("localhost/greeter:1")
    assert output_of(client, trainer) == ["hello world"]
    assert output_of(client, trainer, options.TrainerArgs(["you"])) == ["hello you"]
    assert output_of(client, trainer, options.TrainerCommand(["echo"])) == [""]


def test_checkpoints_last_across_attempts(shunter):
    script = 'cd "$SHUNTER_CHECKPOINT_DIR"; test -e saved || { echo 1 > saved; exit 1; }; cat saved'
    assert shunter("run", "--name", "a", "--retries", "1", "--", "sh", "-c", script).stdout == "1\n"
    assert Path(shunter.status("a")["checkpoint_dir"], "saved").read_text() == "1\n"


def test_pytorch_reduces_across_containers(config):
    def reduce():
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        total = torch.tensor([torch.distributed.get_rank() + 1])
        torch.distributed.all_reduce(total)
        print("sum", total.item(), socket.gethostname(), os.environ["MASTER_ADDR"])
        torch.distributed.destroy_process_group()

    config.volumes = [f"{sysconfig.get_path('platlib')}:/opt/packages:ro"]
    trainer = CustomTrainer(func=reduce, image=TORCH, num_nodes=2)
    assert "sum 3 a-node-0-0 a-node-0-0.a" in output_of(TrainerClient(config), trainer, options.Name("a"), runtime=None)


def test_the_nodes_of_a_job_with_the_longest_name_find_each_other(shunter):
    script = """if True:
        import os, socket, time
        if os.environ["RANK"] == "0":
            peer, (address, _) = socket.create_server(("", 5000)).accept()
            print(socket.gethostname(), socket.gethostbyname(socket.gethostbyaddr(address)[0]) == address)
        else:
            leader = socket.socket()
            while leader.connect_ex((os.environ["MASTER_ADDR"], 5000)):
                time.sleep(0.05)
            leader.recv(1)
    """
    ran = shunter("run", "--name", "n" * 63, "--nodes", "2", "--", "python", "-c", script)
    assert ran.stdout == f"[node-0] {'n' * 54}-node-0-0 True\n"


def test_packages_are_installed_once_by_the_images_python(config, tmp_path):
    def use():
        import tiny

        print(tiny.VALUE)
        subprocess.run(["tiny"], check=True)

    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "VALUE = 4\ndef main(): print('script')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("tiny-1.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    config.volumes = [".:/wheels:ro", "/usr/share/python-wheels:/usr/share/python-wheels:ro"]
    client = TrainerClient(config)
    trainer = CustomTrainer(func=use, packages_to_install=["/wheels/tiny-1-py3-none-any.whl"], env={"PIP_NO_INDEX": 1})
    for name, said in (("first", "Building"), ("second", "Using the cached")):
        assert output_of(client, trainer, options.Name(name)) == ["4", "script"]
        assert next(client.get_job_logs(name, "setup")).startswith(said)


def test_a_container_that_is_to_be_kept_is_stopped_and_kept(config, engine):
    config.auto_remove = False
    assert output_of(TrainerClient(config), CustomTrainer(func=lambda: print("kept"))) == ["kept"]
    (kept,) = engine.containers()
    assert (kept["State"], engine.api.logs(kept)) == ("exited", b"kept\n")
    engine.api.remove_container(kept)


def test_a_job_of_one_node_runs_even_when_the_engine_has_no_network_left(shunter, engine):
    made = []
    try:
        for subnet in ("172.18.0.0/15", "172.20.0.0/14", "172.24.0.0/13", "192.168.0.0/16"):  # All of Docker's pools.
            made.append(engine.api.create_network(f"filler-{len(made)}", ipam={"Config": [{"Subnet": subnet}]}))
        look = "import os, socket; print(socket.gethostbyname(os.environ['MASTER_ADDR']))"
        assert (
            shunter("run", "--runtime", "torch-distributed", "--image", PYTHON, "--", "python", "-c", look).stdout
            == "127.0.0.1\n"
        )
        assert "run `docker network prune`" in shunter("run", "--nodes", "2", "--", "true", code=1).stderr
    finally:
        for network in made:
            engine.api.remove_network(network["Id"])


def test_cards_are_asked_of_the_engine(alone):
    alone.configure("[machine]\ngpus = [{ model = 'A100', memory = '40Gi' }]\n")
    said = alone("run", "--gpus", "1", "--", "true", code=1).stderr
    assert "[[gpu]]; for GPUs the engine needs the NVIDIA Container Toolkit" in said


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--image localhost/absent:1 --pull never", "is not on this machine, and the pull policy is Never; pull or"),
        ("--image Upper", "not the name of an image"),
        ("--pull sometimes", "not one of Always, IfNotPresent, Never"),
        ("--volume ./absent:/data", "absent at /data: it does not exist"),
        ("--volume /tmp", "is not SOURCE:TARGET"),
        ("--workdir here", "must be an absolute path"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_job(shunter, arguments, complaint):
    (line,) = shunter("run", *arguments.split(), "--", "true", code=2).stderr.splitlines()
    assert complaint in line
    assert shunter.json("jobs") == []


def test_no_engine_gets_one_line(shunter, tmp_path):
    (line,) = shunter("run", "--", "true", code=1, env={"DOCKER_HOST": f"unix://{tmp_path}/no"}).stderr.splitlines()
    assert f"no container engine answers at unix://{tmp_path}/no; start Docker" in line
    assert "name one by its socket" in shunter("run", "--", "true", code=2, env={"DOCKER_HOST": "tcp://[::1]:1"}).stderr


def test_a_program_that_the_image_lacks_is_named(shunter):
    assert "absent" in shunter("run", "--", "absent", code=127).stderr


def test_doctor_checks_the_engine(shunter, tmp_path):
    for host, result in ((os.environ["DOCKER_HOST"], "ok"), (f"unix://{tmp_path}/no", "broken")):
        findings = json.loads(shunter("doctor", "-o", "json", code=None, env={"DOCKER_HOST": host}).stdout)
        assert [each["result"] for each in findings if each["check"] == "engine"] == [result]


@pytest.mark.parametrize("processes", [1, 2])
def test_stdout_and_stderr_stay_apart(shunter, processes):
    ran = shunter("run", "--procs-per-node", str(processes), "--", "sh", "-c", "echo out; echo err >&2")
    assert (ran.stdout, ran.stderr.count("err\n")) == ("out\n" * processes, processes)


def test_a_lone_process_is_no_rank_and_printed_metrics_have_their_ranks(shunter):
    assert shunter("run", "--", "sh", "-c", "echo ${RANK-none} ${LOCAL_RANK-none}").stdout == "none none\n"
    shunter("run", "--name", "job", "--procs-per-node", "3", "--", "sh", "-c", "echo loss$RANK=0.5")
    ranks = {each["name"]: each["rank"] for each in shunter.json("metrics", "job")}
    assert ranks == {f"loss{rank}": rank for rank in range(3)}

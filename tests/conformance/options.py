"""Every option of `run` and `tune`, through the command line. A subclass gives it the fixture `site`.

A site is a `Shunter` in a namespace of its own, with a `backend`. Its folder is the project. test_coverage.py checks
that no option is left out.
"""

import http.server
import json
import queue
import threading
import zipfile

import pytest

from tests.harness import ROOT, until

EXCEPTIONS = {
    cells[0].strip("`"): (cells[1].split(", "), cells[2])
    for line in (ROOT / "docs/reference/backends.md").read_text().splitlines()
    if line.startswith("| `--") and (cells := [cell.strip() for cell in line.strip("|").split("|")])
}
"""By option, the backends that lack it and what they do with it, as the manual says."""
EXAMPLES = {
    "--image": "localhost/python:local",
    "--volume": "/tmp:/data",
    "--workdir": "/tmp",
    "--pull": "Never",
    "--checkpoint-claim": "home",
    "--node-selector": "kubernetes.io/os=linux",
    "--toleration": "tests/any",
    "--env-secret": "WORD=words",
}
SAVE = "import os; open(os.environ['SHUNTER_CHECKPOINT_DIR'] + '/model', 'w').write({!r})"
LOAD = "import os; print(open(os.environ['SHUNTER_AFTER_DIRS'] + '/model').read())"


def python(code, *arguments):
    return "--", "python3", "-c", code, *arguments


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def apply_queue(site, cpus, preempts=False):
    """The LocalQueues `main` and `default`, and the priority class that is named after the namespace."""
    name = site.namespace
    quotas = [{"name": "cpu", "nominalQuota": cpus}, {"name": "memory", "nominalQuota": "8Gi"}]
    groups = [{"coveredResources": ["cpu", "memory"], "flavors": [{"name": name, "resources": quotas}]}]
    preemption = {"withinClusterQueue": "LowerPriority" if preempts else "Never"}
    objects = [
        ("ResourceFlavor", name, {}),
        ("ClusterQueue", name, {"spec": {"namespaceSelector": {}, "resourceGroups": groups, "preemption": preemption}}),
        *(("LocalQueue", each, {"spec": {"clusterQueue": name}}) for each in ("main", "default")),
        ("WorkloadPriorityClass", name, {"value": 50}),
    ]
    head = {"apiVersion": "kueue.x-k8s.io/v1beta2"}
    text = "\n---\n".join(
        json.dumps(head | {"kind": kind, "metadata": {"name": own}} | rest) for kind, own, rest in objects
    )
    site("apply", "-f", "-", input=text)
    return lambda: site("delete", "-f", "-", input=text)


def ended_hooks(site, name):
    def ended():
        hooks = site.json("hooks", name)
        return all(each["state"] in ("Succeeded", "Failed") for each in hooks) and hooks

    return until(ended, "the hooks to end")


class OptionConformance:
    @pytest.fixture
    def main_queue(self, site):
        remove = apply_queue(site, "250m")
        yield
        remove()

    @pytest.fixture
    def webhook(self, site):
        """A server's URL, and the events that it has been sent."""
        events = queue.Queue()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                events.put((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
                self.send_response(204)
                self.end_headers()

        with http.server.HTTPServer((site.address, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            yield f"http://{site.address}:{server.server_port}/s3cret", events
            server.shutdown()

    def test_what_a_backend_lacks_is_as_the_manual_says(self, site):
        assert EXCEPTIONS.keys() == EXAMPLES.keys()
        for option, (backends, outcome) in EXCEPTIONS.items():
            if site.backend in backends:
                said = site("run", option, EXAMPLES[option], *python("pass"), code={"Refused": 2, "A note": 0}[outcome])
                assert ("add --backend" if outcome == "Refused" else "backend uses no") in said.stderr
        assert len(site.json("jobs", "--all")) == sum(
            site.backend in backends and outcome == "A note" for backends, outcome in EXCEPTIONS.values()
        )

    def test_the_options_that_only_some_backends_have_work_on_those(self, site):
        given = {option: value for option, value in EXAMPLES.items() if site.backend not in EXCEPTIONS[option][0]}
        write(site.folder, {"input/a": "mounted"})
        given |= {"--volume": f"{site.folder}/input:/data:ro"} if "--volume" in given else {}
        code = "import os; print(os.getcwd(), os.path.exists('/data/a') and open('/data/a').read(), os.getenv('WORD'))"
        said = site("run", *(word for pair in given.items() for word in pair), *python(code)).stdout
        expected = {"local": f"{site.folder} False None", "container": "/tmp mounted None"}
        assert said == expected.get(site.backend, "/tmp mounted secret") + "\n"

    def test_a_jobs_size_queue_and_marks(self, site, main_queue):
        name = site.start(
            *("--name", "sized", "--nodes", "3", "--min-nodes", "2", "--procs-per-node", "2", "--runtime", "python"),
            *("--cpu", "100m", "--memory", "200Mi", "--queue", "main", "--priority", "-7", "--no-own-launcher"),
            *("--env", "WORD=$(RANK)", "--label", "team=a", "--annotation", "note=b"),
            *python("import os; print(*map(os.getenv, ['WORD', 'RANK', 'WORLD_SIZE']))"),
        )
        job = site.finish(name)
        assert (name, job["state"], job["nodes"], job["queue"], job["priority"]) == ("sized", "Complete", 2, "main", -7)
        assert (job["labels"]["team"], job["annotations"]["note"]) == ("a", "b")
        assert (job["resources_per_node"]["cpu_millis"], job["resources_per_node"]["memory_bytes"]) == (100, 200 << 20)
        assert sorted(site.logs(name, "--step", "node-1").splitlines()) == ["$(RANK) 2 4", "$(RANK) 3 4"]
        own = site(
            "run",
            "--procs-per-node",
            "2",
            "--runtime",
            "python",
            "--own-launcher",
            *python("import os; print(os.getenv('PET_NPROC_PER_NODE'))"),
        )
        assert own.stdout == "2\n"

    def test_every_attempts_log_and_metrics_stay_and_limits_end_a_job(self, site):
        tries = "import os, sys; n = int(os.environ['SHUNTER_ATTEMPT']); print(f'loss={1 / n}'); sys.exit(n < 2)"
        stays = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); time.sleep(600)"
        retried = site.start("--retries", "1", *python(tries))
        timed = site.start("--timeout", "3s", "--grace", "1s", *python(stays))
        silent = site.start("--warn-silent", "1s", "--stop-silent", "12s", "--grace", "1s", *python(stays))
        assert site.finish(retried)["attempts"] == 2
        assert [site.logs(retried, "--attempt", number) for number in "12"] == ["loss=1.0\n", "loss=0.5\n"]
        assert [(each["attempt"], each["value"]) for each in site.json("metrics", retried)] == [(1, 1.0), (2, 0.5)]
        assert site.finish(timed)["exit_code"] == 124
        assert "after 12s with no output" in site.finish(silent)["message"]
        told = [each["message"] for each in site.json("status", silent, "--events")["events"]]
        assert "it has given no output for over 1s" in told

    def test_a_card_is_chosen_and_shared(self, carded):
        name = carded.start(
            *("--gpus", "1", "--gpu-memory", "4Gi", "--gpu-cores", "30", "--gpu-type", "T4", "--gpu-id", carded.card),
            *("--warn-idle", "1s", "--stop-idle", "1s", *python("import time; time.sleep(3)")),
        )
        job = carded.finish(name)
        assert (job["replicas"][0]["gpus"], job["gpu_share"]["memory_bytes"], job["gpu_share"]["cores"]) == (
            [carded.card],
            4 << 30,
            30,
        )
        # No test machine has NVIDIA's toolkit. Nor can these cards be read, so they never count as idle.
        assert "Container Toolkit" in job["message"] if carded.backend == "container" else job["state"] == "Complete"

    def test_a_snapshot_has_the_project_as_it_was_and_its_packages(self, site):
        script = (
            "import os, tiny, own; print(tiny.WORD, own.WORD, open('../linked').read(), os.path.exists('../data/a'))"
        )
        files = {
            "job/main.py": script,
            "job/own.py": "WORD = 'first'",
            "real": "real",
            "data/a": "",
            ".gitignore": "data/",
        }
        write(site.folder, files | {".git/HEAD": "", "job/needs.txt": "--no-index\n./tiny-1-py3-none-any.whl\n"})
        (site.folder / "linked").symlink_to(site.folder / "real")
        with zipfile.ZipFile(site.folder / "job/tiny-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tiny.py", "WORD = 'installed'")
            wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
            wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr("tiny-1.dist-info/RECORD", "")
        site.folder /= "job"
        asked = "--name", "copy", "--snapshot", "--requirements", "needs.txt", *site.with_pip
        said = site("run", *asked, "--", "python3", str(site.folder / "main.py"))
        expected = f"installed first real {site.backend == 'local'}\n"
        assert said.stdout.endswith(expected)
        assert ("leaves out data/" in said.stderr) == (site.backend != "local")
        write(site.folder, {"own.py": "WORD = 'second'"})
        assert site("rerun", "copy").stdout.endswith(expected)

    def test_a_job_runs_after_another_reads_its_checkpoints_and_is_rerun(self, site, main_queue):
        blocked = "--queue", "main", "--cpu", "200m"
        holder = site.start(*blocked, "--grace", "0", *python("import time; time.sleep(600)"))
        site.reach(holder, "Running")
        site.start("--name", "first", "--priority", "-1", *blocked, *python(SAVE.format("weights")))
        site.start("--name", "second", "--after", "first", *python(LOAD))
        site.start("--name", "doomed", "--after", holder, *python(LOAD))
        assert "once first is Complete" in site("why", "second").stdout
        assert "priority 50" in site("priority", "first", site.namespace).stdout
        assert "priority -3" in site("priority", "first", "-3").stdout
        assert "has started, so its priority stays" in site("priority", holder, "-1", code=2).stderr
        site("cancel", holder)
        assert site.finish("second")["state"] == "Complete"
        assert site.logs("second") == site("rerun", "second").stdout == "weights\n"
        assert site.finish("doomed")["message"] == f"it was to run after {holder}, which is Cancelled"
        assert "would never start" in site("rerun", "doomed", code=2).stderr
        assert site("rerun", "doomed", "--after", "first").stdout == "weights\n"
        assert "no job or study 'absent'" in site("run", "--after", "absent", *python(LOAD), code=2).stderr
        assert site.finish(site("rerun", "first", "--detach").stdout.strip())["priority"] == -1

        site("cp", "first:model", ".")
        site("cp", "first:", "all")
        assert (site.folder / "model").read_text() == (site.folder / "all/model").read_text() == "weights"
        links = "mkdir e; echo m > e/m; ln -s e last; ln -s . self; ln -s $PWD/e/m whole; ln -s no gone; mkfifo pipe"
        site("run", "--name", "linked", "--", "sh", "-c", f"cd $SHUNTER_CHECKPOINT_DIR; {links}; ln -s ../last/m e/up")
        site("cp", "linked:", "links")
        kept = {each.name: each.is_symlink() and str(each.readlink()) for each in (site.folder / "links").iterdir()}
        assert kept == {"e": False, "last": "e", "self": ".", "whole": "e/m"}
        site("cp", "linked:last", ".")
        assert (site.folder / "last/up").read_text() == "m\n"
        assert "first:absent" in site("cp", "first:absent", "model", code=2).stderr
        assert (site.folder / "model").read_text() == "weights" and not list(site.folder.glob(".shunter-*"))

    def test_hooks_are_told_the_end(self, site, webhook):
        url, events = webhook
        tell = 'echo $SHUNTER_JOB $SHUNTER_STATE $SHUNTER_EXIT_CODE; cat "$SHUNTER_CHECKPOINT_DIR/model"'
        fails = SAVE.format("weights") + "; import shunter; shunter.report(loss=0.5); exit(3)"
        site.start("--name", "slow", "--on-end", "sleep 600", "--hook-timeout", "1s", *python("pass"))
        site("run", "--name", "ends", "--on-end", tell, "--webhook", url, *python(fails), code=3)
        path, event = events.get(timeout=60)
        assert (path, event["name"], event["exit_code"], event["metrics"]) == ("/s3cret", "ends", 3, {"loss": 0.5})
        outputs = {each["kind"]: (each["state"], each["output"]) for each in ended_hooks(site, "ends")}
        assert outputs == {
            "command": ("Succeeded", "ends Failed 3\nweights"),
            "webhook": ("Succeeded", "the server answered 204\n"),
        }
        assert "did not finish in time" in ended_hooks(site, "slow")[0]["message"]
        assert events.empty()

    def test_a_study_takes_a_snapshot_waits_for_a_job_and_calls_its_hooks(self, site, webhook):
        url, events = webhook
        script = f"import sys\n{LOAD}\nx = float(sys.argv[1])\nprint(f'score is {{x}}, size is {{2 * x}}')"
        script += "\nopen(os.environ['SHUNTER_CHECKPOINT_DIR'] + '/x', 'w').write(sys.argv[1])"
        write(site.folder, {"trial.py": script})
        site.start("--name", "first", *python("import time; time.sleep(3); " + SAVE.format("weights")))
        study = json.loads(
            site(
                *("tune", "--name", "s", "--param", "x=choice(1,2)", "--maximize", "score", "--algorithm", "grid"),
                *(
                    "--parallel",
                    "2",
                    "--metric",
                    "size",
                    "--filter",
                    r"(\w+) is ([\d.]+)",
                    "--snapshot",
                    "--after",
                    "first",
                ),
                *("--webhook", url, "--on-end", "echo $SHUNTER_JOB $SHUNTER_STATE", "--output", "json"),
                *("--", "python3", "trial.py", "{x}"),
            ).stdout
        )
        assert (study["state"], study["best"]["metrics"]) == ("Complete", {"score": 2, "size": 4})
        site("cp", "s:x", ".")
        assert (site.folder / "x").read_text() == "2"
        assert site.logs("s-0").startswith("weights\n")
        event = events.get(timeout=60)[1]
        assert (event["kind"], event["best"]["parameters"]) == ("study", {"x": 2})
        assert ended_hooks(site, "s")[0]["output"] == "s Complete\n" and events.empty()
        assert site.json("hooks", "s-0") == []
        assert "is a trial" in site("rerun", "s-0", code=2).stderr

    def test_a_studys_search_and_its_ends(self, site):
        def tune(name, *arguments):
            site("tune", "--name", name, "--detach", "--param", "x=uniform(0,1)", "--minimize", "loss", *arguments)

        in_a_file = python("import sys; print('loss=' + sys.argv[1], file=open(sys.argv[2], 'w'))", "{x}", "{metrics}")
        search = "--seed", "7", "--algorithm", "tpe", "--setting", "n_startup_trials=2", "--collector", "file"
        stopping = "--early-stopping", "median", "--stopping-setting", "start_step=2"
        tune("a", "--trials", "1", *search, *stopping, *in_a_file)
        tune("b", "--trials", "5", "--goal", "2", *search, *in_a_file)
        tune("c", "--trials", "5", "--max-failed", "1", *python("import time; time.sleep(3); exit(1)", "{x}"))
        tune("d", "--trials", "1", "--after", "c", *in_a_file[:-1])
        a, b, c, d = map(site.finish, "abcd")
        assert a["best"]["parameters"] == b["best"]["parameters"] == {"x": a["best"]["metrics"]["loss"]}
        assert (a["early_stopping"]["settings"], a["algorithm"]["settings"]["n_startup_trials"]) == (
            {"start_step": "2"},
            "2",
        )
        assert [each["reason"] for each in (a, b, c)] == ["MaxTrialsReached", "GoalReached", "TooManyFailures"]
        assert (d["state"], d["message"], d["counts"]) == (
            "Cancelled",
            "it was to run after study c, which is Failed",
            {},
        )

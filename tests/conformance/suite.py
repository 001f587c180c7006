"""What every backend must do alike. A subclass gives it the fixture `config`, a backend config with its own namespace.

The jobs share no file with the tests, and need nothing but Python. Pods take seconds to start, so one job serves many
assertions. test_coverage.py finds the calls here by the names `client`, `optimizer`, `jobs` and `studies`.
"""

import dataclasses
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shunter
from shunter.client import jobs as interface
from shunter.client.backend import open_jobs
from shunter.client.lines import split_lines
from shunter.client.request import JobRequest
from shunter.client.resource_options import Priority
from shunter.client.studies import StudyRequest
from shunter.manifests.reading import read_identities
from shunter.model.errors import ConflictError, InvalidInputError, NotFoundError
from shunter.model.studies.study import Algorithm, Choice, Objective
from shunter.optimizer import GridSearch, OptimizerClient, Search, TrainJobTemplate, TrialConfig
from shunter.trainer import CustomTrainer, TrainerClient, options
from tests.harness import until

GREETING = "hello"
COUNT_AND_HOLD = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
print("one", "loss=0.5", "attempt " + os.environ["SHUNTER_ATTEMPT"], sep="\\n", flush=True)
time.sleep(600)
"""


def greet(whom):
    return f"{GREETING} {whom}"


def hold():
    time.sleep(600)


def python(code, *arguments, **settings):
    return JobRequest(command=["python3", "-c", code, *arguments], runtime="python", **settings)


def advance(jobs, job, state):
    """Follow the job's changes until it is in this state."""
    while job.state != state:
        assert not job.state.finished, job.message
        job = jobs.next_change(job)
    return job


def text(pages):
    return [str(line) for line in split_lines(pages)]


def files(*objects):
    return [("objects.yaml", "\n---\n".join(map(json.dumps, objects)).encode())]


def outcomes(report):
    return {change.key: change.outcome for change in report.changes}


class Conformance:
    on_one_machine = True
    """Whether the backend is the daemon, which has every capability, and whose profiler the tests leave off."""

    @pytest.fixture
    def jobs(self, config):
        return open_jobs(config._backend, config.namespace, print, kubeconfig=getattr(config, "config_file", None))

    @pytest.fixture
    def studies(self, jobs):
        return jobs.studies

    @pytest.fixture
    def spans(self):
        return InMemorySpanExporter()

    @pytest.fixture
    def client(self, config, spans):
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        return TrainerClient(config, provider)

    def test_printed_metrics_are_collected_and_give_way_to_reported_ones(self, client):
        def fit():
            for epoch in (1, 2):
                shunter.report(accuracy=epoch / 8, step=epoch)
                print(f"epoch {epoch} accuracy={epoch / 8:.1f} | val loss={1 / epoch}")

        name = client.train("python", trainer=CustomTrainer(func=fit))
        client.wait_for_job_status(name)
        assert [(each.name, each.step, each.value, each.source) for each in client.get_job_metrics(name)] == [
            ("accuracy", 1, 0.125, "report"),
            ("accuracy", 2, 0.25, "report"),
            ("val loss", 1, 1.0, "text"),
            ("val loss", 2, 0.5, "text"),
        ]

    def test_arguments_arrive_unchanged_and_logs_reports_and_spans_come_back(self, client, spans):
        def fit(path, limit, lr=1.0, epochs=1):
            text = '"$5" `id` $(RANK) $$ \\n\nEOM é'
            print(json.dumps([text, path == Path("a"), limit == float("inf"), lr, epochs, greet(os.environ["WHO"])]))
            for epoch in range(epochs):
                shunter.report(loss=lr / (epoch + 1), step=epoch)
            os.write(1, b"10%\r100%\nbad \xff\nlast")

        arguments = {"path": Path("a"), "limit": float("inf"), "lr": 0.1, "epochs": 2}
        name = client.train("python", trainer=CustomTrainer(func=fit, func_args=arguments, env={"WHO": "$(RANK)"}))
        first, *rest = followed = list(client.get_job_logs(name, follow=True))
        assert json.loads(first) == ['"$5" `id` $(RANK) $$ \\n\nEOM é', True, True, 0.1, 2, "hello $(RANK)"]
        assert rest == ["10%", "100%", "bad \ufffd", "last"]
        job = client.wait_for_job_status(name)
        assert (job.status, job.state, job.exit_code, job.metrics) == ("Complete", "Complete", 0, {"loss": 0.05})
        assert list(client.get_job_logs(name)) == followed
        assert [(point.step, point.value) for point in client.get_job_metrics(name)] == [(0, 0.1), (1, 0.05)]

        (call,) = (span.context for span in spans.get_finished_spans() if span.name == "TrainerClient.train")
        trace = {span.span_id: span for span in client.get_job_trace(name)}
        assert {span.trace_id for span in trace.values()} == {f"{call.trace_id:032x}"}
        assert "queue" in {span.name for span in trace.values()}
        lineage = [next(span for span in trace.values() if span.name == "prepare function")]
        while lineage[-1].parent_id in trace:
            lineage.append(trace[lineage[-1].parent_id])
        assert [span.name for span in lineage] == ["prepare function", "replica node-0", "attempt 1", "job"]
        assert lineage[-1].parent_id == f"{call.span_id:016x}"

    def test_statuses_from_suspended_to_cancelled_with_grace_and_deleted(self, client):
        def fit():
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
            print("ready")
            hold()

        name = client.train("python", trainer=CustomTrainer(func=fit), options=[options.Suspend(), options.Priority(7)])
        job = client.wait_for_job_status(name, {"Suspended"})
        assert (job.status, job.priority, job.runtime.name) == ("Created", 7, "python")
        assert client.suspend_job(name).state == client.explain_job(name).state == "Suspended"
        with pytest.raises(TimeoutError, match="still Suspended"):
            client.wait_for_job_status(name, timeout=0.05)
        client.resume_job(name)
        lines = client.get_job_logs(name, follow=True)
        assert next(lines) == "ready"
        assert [step.name for step in client.wait_for_job_status(name, {"Running"}).steps] == ["node-0"]
        job = client.cancel_job(name)
        assert (job.status, job.state, job.exit_code) == ("Failed", "Cancelled", 130)
        assert list(lines) == ["saved"]
        assert [each.name for each in client.list_jobs()] == [name]
        assert client.get_job(name).state == client.get_job_events(name)[-1].reason == "Cancelled"
        client.delete_job(name)
        assert client.list_jobs() == []

    def test_bad_input_is_refused_and_leaves_no_job(self, client):
        client.train("python", trainer=CustomTrainer(func=hold), options=[options.Name("taken"), options.Suspend()])
        for settings, arguments, complaint in [
            ({"func_args": {"lr": 1}}, {}, "func_args do not fit hold"),
            ({"num_nodes": 0}, {}, "num_nodes"),
            ({"resources_per_node": {"memory": "8GB"}}, {}, "write 8Gi"),
            ({}, {"runtime": "absent"}, "runtime 'absent'"),
            ({}, {"options": [options.Name("No_Good")]}, "such as 'no-good'"),
            ({}, {"options": [options.Name("taken")]}, "already exists"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                client.train(**{"runtime": "python", "trainer": CustomTrainer(func=hold, **settings)} | arguments)
        for call in (client.get_job, client.get_job_logs, client.cancel_job, client.wait_for_job_status):
            with pytest.raises(ValueError, match="there is no job 'absent'"):
                call("absent")
        assert [job.name for job in client.list_jobs()] == ["taken"]

    def test_a_failure_stops_the_gang_spends_a_retry_and_says_where_and_why(self, client):
        def fit():
            if os.environ["RANK"] == "1":
                raise ValueError(f"the loss is nan in attempt {os.environ['SHUNTER_ATTEMPT']}")
            hold()

        name = client.train("python", trainer=CustomTrainer(func=fit, num_nodes=2), options=[options.Retries(1)])
        with pytest.raises(RuntimeError, match=f"job {name} failed: node-1 exited with code 1") as raised:
            client.wait_for_job_status(name, timeout=3600, polling_interval=1800)
        assert str(raised.value).endswith("\n  ValueError: the loss is nan in attempt 2")
        job = client.wait_for_job_status(name, {"Failed"})
        assert (job.status, job.exit_code, [step.status for step in job.steps]) == ("Failed", 1, ["Failed", "Failed"])

    def test_the_ranks_of_two_nodes_find_each_other(self, client):
        def meet():
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            mine = "/".join(os.environ[name] for name in ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"))
            if os.environ["RANK"] == "0":
                socket.getaddrinfo(host, port)  # On a cluster, the name of a pod comes a moment after the pod.
                server = socket.create_server(("", port))
                return print(*sorted([mine, *(server.accept()[0].recv(99).decode() for _ in range(3))]))
            while True:
                try:
                    return socket.create_connection((host, port)).sendall(mine.encode())
                except OSError:  # Rank 0 may not have started.
                    time.sleep(0.05)

        name = client.train("python", trainer=CustomTrainer(func=meet, num_nodes=2), options=[options.ProcsPerNode(2)])
        assert [step.name for step in client.wait_for_job_status(name).steps] == ["node-0", "node-1"]
        assert list(client.get_job_logs(name)) == ["0/0/0/4 1/0/1/4 2/1/0/4 3/1/1/4"]

    def test_a_study_finds_the_best_of_a_grid(self, config):
        def bowl(x, centre):
            if x == centre:
                shunter.report(loss=0.5)
            else:
                print(f"loss={abs(x - centre)}")

        optimizer = OptimizerClient(config)
        name = optimizer.optimize(
            TrainJobTemplate(CustomTrainer(func=bowl, func_args={"centre": 2}), "python"),
            search_space={"x": Search.choice([1, 2])},
            algorithm=GridSearch(),
            trial_config=TrialConfig(num_trials=2, parallel_trials=2),
        )
        study = optimizer.wait_for_job_status(name)
        assert sorted(float(trial.metrics[0].latest) for trial in study.trials) == [0.5, 1]
        assert optimizer.get_best_results(name).parameters == {"x": 2}
        (other,) = (trial.name for trial in optimizer.get_job(name).trials if trial.parameters == {"x": 1})
        assert list(optimizer.get_job_logs(name, other)) == ["loss=1"]
        assert optimizer.explain_job(name).state == "Complete"
        assert {event.involved_object_name for event in optimizer.get_job_events(name)} >= {name, other}
        assert len({span.trace_id for span in optimizer.get_job_trace(name)}) == 1
        optimizer.delete_job(name)
        assert optimizer.list_jobs() == []

    def test_a_study_is_suspended_resumed_cancelled_and_extended(self, config):
        def wait(x):
            hold()

        optimizer = OptimizerClient(config)
        name = optimizer.optimize(
            TrainJobTemplate(CustomTrainer(func=wait), "python"),
            search_space={"x": Search.uniform(0, 1)},
            trial_config=TrialConfig(num_trials=1),
        )
        assert optimizer.suspend_job(name).state == "Suspended"
        assert optimizer.resume_job(name).state in ("Queued", "Running")
        assert optimizer.cancel_job(name, force=True).state == "Cancelled"
        optimizer.extend_job(name, 1)
        assert optimizer.get_job(name).state in ("Queued", "Running")
        assert optimizer.cancel_job(name, force=True).state == "Cancelled"

    def test_runtimes_are_listed_and_an_unknown_one_is_refused(self, client, jobs):
        names = [runtime.name for runtime in jobs.runtimes()]
        assert {"python", "torch-distributed"} <= set(names)
        assert [runtime.name for runtime in client.list_runtimes()] == names
        assert jobs.runtime("torch-distributed").framework == "torch"
        assert client.get_runtime("torch-distributed").trainer.framework == "torch"
        assert (jobs.runtime("python").image != "local") == jobs.uses_images
        for call in (jobs.runtime, client.get_runtime_packages, client.list_jobs):
            with pytest.raises(ValueError, match=r"unknown runtime 'pyton'.*did you mean 'python'"):
                call("pyton")

    def test_a_job_is_followed_through_two_attempts_to_its_deletion(self, jobs):
        job = jobs.wait_until_seen(jobs.start(python(COUNT_AND_HOLD, name="j", labels={"team": "a"}), None))
        assert (job.name, job.namespace, job.labels["team"]) == ("j", jobs.namespace, "a")
        name = jobs.qualified_name(job)
        assert jobs.is_job_name(name) and not jobs.is_job_name("clusterqueue/j")
        lines = map(str, split_lines(jobs.logs(name, "node-0", follow=True)))
        assert [next(lines) for _ in range(3)] == ["one", "loss=0.5", "attempt 1"]
        job = advance(jobs, jobs.get(name), "Running")
        assert jobs.next_change(job, 0.05).version == job.version
        assert text(jobs.log_tail(name, "node-0", 2, 1000)) == ["loss=0.5", "attempt 1"]
        assert text(jobs.logs(name, None, follow=False, tail=1)) == ["attempt 1"]
        for step, attempt, complaint in [("node-1", None, "no step 'node-1'"), ("node-0", 2, "no attempt 2")]:
            with pytest.raises(NotFoundError, match=complaint):
                list(jobs.logs(name, step, follow=False, attempt=attempt))
        assert [(each.name, each.value, each.attempt) for each in jobs.points(name)] == [("loss", 0.5, 1)]
        assert [node.name for node in jobs.nodes() if f"{jobs.namespace}/j" in node.jobs] == [job.replicas[0].node]
        (queue,) = jobs.queues()
        assert (queue.name, queue.built_in, queue.running >= 1) == (job.queue, True, True)

        suspended = jobs.wait_until_settled(jobs.suspend(name, uid=job.uid))
        assert (suspended.state, next(lines)) == ("Suspended", "saved")
        assert jobs.explain(name).state == jobs.explain(name, fresh=False).state == "Suspended"
        assert jobs.resume(name, uid=job.uid).state != "Suspended"
        assert [next(lines) for _ in range(3)] == ["one", "loss=0.5", "attempt 2"]
        assert text(jobs.logs(name, "node-0", follow=False, attempt=2, tail=1)) == ["attempt 2"]

        ended = jobs.wait_until_settled(jobs.cancel(name, force=True, uid=job.uid))
        assert (ended.state, ended.attempts, ended.retries) == ("Cancelled", 2, 0)
        assert list(lines) in ([], ["saved"])  # A kubelet gives even a killed pod a moment.
        assert jobs.cancel(name).version == ended.version
        for change in (jobs.suspend, jobs.resume):
            with pytest.raises(ConflictError, match="is Cancelled, so it cannot be"):
                change(name)
        history = jobs.events_between(name, 0, ended.version)
        assert (history[0].reason, history[-1].reason, len(history)) == ("Submitted", "Cancelled", ended.version)
        assert [event for event in jobs.events(name) if event in history] == history
        assert jobs.events_between(name, job.version, suspended.version)[-1].reason == "Suspended"
        spans = {span.name: span for span in jobs.trace(name).spans}
        assert spans["job"].status == "cancelled" and spans["attempt 1"].end <= spans["attempt 2"].start

        last_seen = []
        deleted = jobs.delete([name], False, lambda each: last_seen.append(jobs.get(each.name).uid))
        assert [each.uid for each in deleted] == last_seen == [job.uid]
        with pytest.raises(NotFoundError):
            jobs.next_change(ended)

    def test_jobs_are_searched_and_one_that_took_a_name_is_left_alone(self, jobs):
        def submit(name, runtime="python"):
            request = dataclasses.replace(python("pass", name=name, suspended=True), runtime=runtime)
            return advance(jobs, jobs.start(request, None), "Suspended")

        def names(**query):
            found = jobs.search(**query)
            return [job.name for job in found.jobs if job.namespace == jobs.namespace], found.left_out

        first, _, _ = submit("c"), submit("b", "torch-distributed"), submit("a")
        for name in "cb":
            jobs.wait_until_settled(jobs.cancel(name))
        assert names() == names(everywhere=True) == (["c", "b", "a"], 0)
        assert names(states=["Cancelled"]) == (["c", "b"], 0)
        assert names(runtime="python") == (["c", "a"], 0)
        assert names(most_finished=1) == (["b", "a"], 1)

        assert [job.name for job in jobs.delete(["c", "b"], True, checkpoints=True)] == ["c", "b"]
        second = submit("c")
        for change in (jobs.cancel, jobs.suspend, jobs.resume):
            with pytest.raises(NotFoundError, match="another has taken its name"):
                change("c", uid=first.uid)
        with pytest.raises(NotFoundError, match="another has taken its name"):
            list(jobs.delete(["c"], False, uids={"c": first.uid}))
        with pytest.raises(NotFoundError, match="another has taken its name"):
            jobs.next_change(first, 0)
        assert (jobs.get("c").version, names()) == (second.version, (["a", "c"], 0))
        for call in (jobs.get, jobs.events, jobs.explain, jobs.trace, jobs.points, jobs.suspend, jobs.resume):
            for name in ("b", "No Good"):
                with pytest.raises(NotFoundError, match=f"there is no job '{name}'"):
                    call(name)

    def test_manifests_are_checked_applied_and_deleted(self, jobs):
        flavor = {
            "apiVersion": "kueue.x-k8s.io/v1beta2",
            "kind": "ResourceFlavor",
            "metadata": {"name": jobs.namespace},
        }
        spec = {"runtimeRef": {"name": "python"}, "suspend": True, "trainer": {"command": ["python3", "-c", "pass"]}}
        job = {
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": {"name": "j"},
            "spec": spec,
        }
        keys = flavor_key, job_key = f"resourceflavor/{jobs.namespace}", f"trainjob/{jobs.namespace}/j"

        def is_applied():
            return flavor_key in {each.key for each in jobs.applied_objects()}

        def delete(*objects):
            return jobs.delete_objects(read_identities(files(*objects), jobs.namespace), False, False)

        assert tuple(key for key, _ in jobs.check_manifests(files(flavor, job)).everything) == keys
        with pytest.raises(InvalidInputError, match="absent"):
            jobs.apply_manifests(files(flavor, job | {"spec": spec | {"runtimeRef": {"name": "absent"}}}))
        assert not is_applied()

        assert outcomes(jobs.apply_manifests(files(flavor, job))) == dict.fromkeys(keys, "created")
        assert is_applied() and advance(jobs, jobs.get("j"), "Suspended").runtime == "python"
        changed = flavor | {"spec": {"nodeLabels": {"a": "b"}}}
        assert outcomes(jobs.apply_manifests(files(changed, job))) == {flavor_key: "configured", job_key: "unchanged"}

        assert outcomes(delete(job)) == {job_key: "deleted"}
        report = delete(flavor, job)
        assert (outcomes(report), report.warnings) == ({flavor_key: "deleted"}, (f"there is no {job_key}",))
        assert not is_applied() and jobs.search().jobs == []
        with pytest.raises(NotFoundError, match=f"there is no {job_key}"):
            delete(job)

    def test_the_profile_of_the_control_plane_is_given_if_its_profiler_runs(self, jobs):
        if self.on_one_machine:
            with pytest.raises(ConflictError, match=r"\[profiling\]"):
                jobs.control_plane_profile(60)
        else:
            profile = jobs.control_plane_profile(60)
            assert profile.start < profile.end

    def test_a_job_is_reprioritized_calls_its_hook_and_is_rerun(self, client, jobs):
        asked = [options.Name("j"), options.Suspend(), options.OnEnd("true")]
        client.train("python", trainer=CustomTrainer(func=greet, func_args={"whom": "you"}), options=asked)
        assert (jobs.prioritize("j", Priority(3, "")).priority, client.set_job_priority("j", 4).priority) == (3, 4)
        assert [(hook.kind, hook.state) for hook in jobs.hooks("j")] == [("command", "Waiting")]
        assert client.get_job_hooks("j") == jobs.hooks("j")
        with pytest.raises(ConflictError, match="is Suspended; wait for it"):
            jobs.rerun("j")
        advance(jobs, jobs.resume("j"), "Complete")
        assert (jobs.rerun("j").name, client.rerun_job("j", new_name="again")) == ("j-r2", "again")
        assert client.wait_for_job_status("again").priority == 0
        for copy in (jobs.copy_files, client.copy_job_files):
            with pytest.raises(NotFoundError, match=r"j:absent|'j' has no checkpoint claim"):
                copy("j", "absent", ".")
        with pytest.raises(NotFoundError, match="there is no job 'k'"):
            jobs.fetch_files("k", "", Path("copy"))

    def test_each_capability_works_or_is_refused_by_name(self, client, jobs):
        capabilities = interface.Capability.__subclasses__()
        assert [isinstance(jobs, each) for each in capabilities] == [self.on_one_machine] * len(capabilities)
        assert jobs.on_cluster != self.on_one_machine
        if not self.on_one_machine:
            with pytest.raises(InvalidInputError, match=f"the {jobs.backend} backend keeps checkpoints in claims"):
                interface.SupportsKeptFiles.require(jobs)
            return

        def save():
            Path(os.environ["SHUNTER_CHECKPOINT_DIR"], "model").write_text("weights")

        asked = [options.Name("j"), options.Suspend(), options.OnEnd("true")]
        client.train("python", trainer=CustomTrainer(func=save), options=asked)
        with pytest.raises(ConflictError, match="Suspended"):
            jobs.profile("j", 1, None, False)
        try:
            assert [node.state for node in jobs.cordon("cordon", [])] == ["Cordoned"]
            assert jobs.resume("j").state == "Queued"
        finally:
            assert [node.state for node in jobs.cordon("uncordon", [])] == ["Ready"]
        advance(jobs, jobs.get("j"), "Complete")
        assert b"# TYPE shunter_" in jobs.daemon_metrics(False)

        assert jobs.find_kept("j") is None
        client.delete_job("j")
        (kept,) = jobs.kept_files()
        assert jobs.find_kept("j") == kept and Path(kept.paths[0], "model").read_text() == "weights"
        jobs.delete_kept(kept)
        # They stay for as long as the job's hook runs.
        until(lambda: jobs.kept_files() == [], "the checkpoints to be removed")

    def test_a_study_is_followed_extended_and_deleted_with_its_trials(self, jobs, studies):
        request = StudyRequest(
            job=python("import sys; print('loss=' + sys.argv[1])", "{x}", name="s", suspended=True),
            space=(Choice("x", (1, 2, 3)),),
            objective=Objective("loss"),
            algorithm=Algorithm("grid"),
            max_trials=1,
        )
        uid = studies.start(request, None).uid
        with pytest.raises(ConflictError, match="a study named 's' already exists"):
            studies.start(request, None)
        study = studies.wait_until_settled("s")
        assert (study.uid, study.state, study.trials) == (uid, "Suspended", [])
        studies.resume("s")
        changes = studies.follow("s")
        first = next(trial for study in changes for trial in study.trials if trial.state.finished)
        assert (first.number, first.metrics) == (0, {"loss": first.parameters["x"]})
        study = studies.wait_until_settled("s")
        assert (study.state, study.best.name) == ("Complete", first.name)
        assert text(jobs.logs(studies.job_name(study, first.name), None, follow=False)) == [
            f"loss={first.parameters['x']}"
        ]
        for change in (studies.suspend, studies.resume):
            with pytest.raises(ConflictError, match="is Complete, so it cannot be"):
                change("s")
        studies.cancel("s")
        assert studies.wait_until_settled("s").state == "Complete"

        studies.extend("s", 2, parallel=2)
        study = studies.get("s")
        assert (study.max_trials, study.parallel) == (3, 2)
        assert studies.wait_until_settled("s").state == "Complete"
        study = studies.get("s")
        assert (sorted(trial.metrics["loss"] for trial in study.trials), study.best.parameters) == ([1, 2, 3], {"x": 1})
        assert [(each.uid, each.counts, each.trials) for each in studies.search()] == [(uid, study.counts, [])]
        assert uid in {each.uid for each in studies.search(everywhere=True)}

        studies.delete("s")
        with pytest.raises(NotFoundError):
            list(changes)
        for call in (studies.get, studies.cancel, studies.suspend, studies.resume, studies.delete):
            with pytest.raises(NotFoundError, match="there is no study 's'"):
                call("s")
        assert studies.search() == []
        until(lambda: not jobs.search().jobs, "the trials' jobs to go")

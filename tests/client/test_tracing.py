import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from shunter.trainer import CustomTrainer, LocalProcessBackendConfig, TrainerClient, options
from tests.harness import is_alive, until


class Traced:
    def __init__(self, namespace, **settings):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(**settings)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.client = TrainerClient(LocalProcessBackendConfig(namespace=namespace), tracer_provider=self.provider)
        self.span = self.provider.get_tracer("test").start_as_current_span

    def spans(self, name=None):
        return [span for span in self.exporter.get_finished_spans() if name in (None, span.name)]

    def ancestry(self, name):
        by_id = {span.context.span_id: span for span in self.spans()}
        (span,), names = self.spans(name), []
        while span.parent:
            span = by_id[span.parent.span_id]
            names.append(span.name)
        return names


@pytest.fixture
def traced(shunter):
    return Traced(shunter.namespace)


def make_span(name):
    with trace.get_tracer("user").start_as_current_span(name):
        pass


def hold():
    while not os.path.exists("go"):
        time.sleep(0.01)


def test_one_trace_from_the_callers_span_into_the_jobs_threads_and_children(traced):
    def fit():
        with trace.get_tracer("user").start_as_current_span("epoch", attributes={"n": 1}):
            make_span("step")
        workers = [threading.Thread(target=make_span, args=["in a thread"])]
        workers += [multiprocessing.get_context(how).Process(target=make_span, args=[how]) for how in ("fork", "spawn")]
        for worker in workers:
            worker.start()
            worker.join()

    with traced.span("pipeline"):
        name = traced.client.train(trainer=CustomTrainer(func=fit))
    with ThreadPoolExecutor() as pool:
        pool.submit(traced.client.wait_for_job_status, name).result()
    above = ["replica node-0", "attempt 1", "job", "TrainerClient.train", "pipeline"]
    assert traced.ancestry("step") == ["epoch", *above]
    for span in ("in a thread", "fork", "spawn", "prepare function"):
        assert traced.ancestry(span) == above
    assert (traced.ancestry("queue"), traced.ancestry("placement")) == (above[2:], above[1:])
    assert traced.spans("epoch")[0].attributes == {"n": 1}
    assert traced.client.get_job(name).trace_id == f"{traced.spans('pipeline')[0].context.trace_id:032x}"


def test_a_tracer_of_the_callers_becomes_one_of_the_jobs(traced):
    tracer = traced.provider.get_tracer("training")

    def fit():
        tracer.start_span("shipped").end()

    traced.client.wait_for_job_status(traced.client.train(trainer=CustomTrainer(func=fit)))
    assert traced.ancestry("shipped")[0] == "replica node-0"
    assert traced.spans("shipped")[0].instrumentation_scope.name == "training"


def test_waiting_again_replays_no_span_twice(traced):
    name = traced.client.train(trainer=CustomTrainer(func=hold))
    traced.client.wait_for_job_status(name, {"Running"})
    assert (len(traced.spans("queue")), traced.spans("job")) == (1, [])
    Path("go").touch()
    for _ in range(2):
        traced.client.wait_for_job_status(name)
    ids = [f"{span.context.span_id:016x}" for span in traced.spans() if span.instrumentation_scope.name == "shunter"]
    assert sorted(ids) == sorted(span.span_id for span in traced.client.get_job_trace(name))


def test_every_public_call_is_a_span_that_records_its_exception(traced):
    calls = [name for name in vars(TrainerClient) if not name.startswith("_")]
    traced.client.list_runtimes()
    for call in set(calls) - {"list_runtimes"}:
        with pytest.raises(ValueError, match="missing"):
            getattr(traced.client, call)(
                "missing", *{"set_job_priority": [1], "copy_job_files": ["", "."]}.get(call, [])
            )
        (span,) = traced.spans(f"TrainerClient.{call}")
        assert span.status.status_code is trace.StatusCode.ERROR
        assert "missing" in span.events[-1].attributes["exception.message"]
    assert len(traced.spans()) == len(calls)


def test_cancelling_a_silent_job_ends_its_processes_and_its_span_and_leaves_the_context(traced):
    def fit():
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with trace.get_tracer("user").start_as_current_span("stuck"):
                Path("pid").write_text(str(os.getpid()))
                hold()
        hold()

    with traced.span("pipeline"):
        before = context.get_current()
        name = traced.client.train(trainer=CustomTrainer(func=fit), options=[options.GracePeriodSeconds(0.3)])
        pid = int(until(lambda: Path("pid").exists() and Path("pid").read_text()))
        assert {span.name: span.status for span in traced.client.get_job_trace(name)}["stuck"] == "running"
        unread = traced.client.get_job_logs(name, follow=True)
        assert context.get_current() == before
        traced.client.delete_job(name)
        assert context.get_current() == before
    del unread
    assert not is_alive(pid)
    for span in ("job", "replica node-0", "stuck"):
        assert traced.spans(span)[0].attributes["shunter.outcome"] == "cancelled"
    assert len(traced.spans("TrainerClient.get_job_logs")) == 1


def test_no_variable_or_argument_reaches_a_span(traced, shunter, monkeypatch):
    def fit(token):
        with trace.get_tracer("user").start_as_current_span("log in"):
            raise ValueError(f"rejected {token} {os.environ['KEY']} {os.environ['INHERITED']}")

    class Unshippable:
        def __reduce__(self):
            raise TypeError("holds s3cret")

    monkeypatch.setenv("INHERITED", "s3cret-inherited")
    name = traced.client.train(
        trainer=CustomTrainer(func=fit, func_args={"token": "s3cret-a"}, env={"KEY": "s3cret-e"})
    )
    with pytest.raises(RuntimeError, match="s3cret-a s3cret-e s3cret-inherited"):
        traced.client.wait_for_job_status(name)
    with pytest.raises(ValueError, match="s3cret"):
        traced.client.train(trainer=CustomTrainer(func=fit, func_args={"token": Unshippable()}))
    shunter("run", "--name", "command", "--", "false", "--password=s3cret", code=1)
    everything = [span.to_json() for span in traced.spans()] + [shunter.json("trace", job) for job in (name, "command")]
    assert "exited with code 1" in str(everything)
    assert "rejected [redacted] [redacted] [redacted]" in str(everything)
    assert "s3cret" not in str(everything)


def test_an_unsampled_trace_is_not_replayed_but_can_still_be_drawn(shunter):
    traced = Traced(shunter.namespace, sampler=sampling.ALWAYS_OFF)
    name = traced.client.train(trainer=CustomTrainer(func=make_span, func_args={"name": "mine"}))
    traced.client.wait_for_job_status(name)
    assert traced.spans() == []
    assert "      mine " in shunter("trace", name).stdout


def test_a_client_with_no_provider_leaves_the_callers_span_alone(traced, client):
    with traced.span("pipeline") as pipeline:
        name = client.train(trainer=CustomTrainer(func=make_span, func_args={"name": "mine"}))
        with pytest.raises(ValueError, match="no job"):
            client.get_job("missing")
        assert pipeline.is_recording()
    assert (pipeline.events, dict(pipeline.attributes)) == ((), {})
    assert client.get_job_trace(name)[0].parent_id == f"{pipeline.context.span_id:016x}"


def test_a_function_may_set_its_own_provider(client):
    def fit():
        early = trace.get_tracer("made before the provider")
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        early.start_span("own").end()
        print(f"{exporter.get_finished_spans()[0].parent.span_id:016x}")

    name = client.train(trainer=CustomTrainer(func=fit))
    (parent,) = client.get_job_logs(name, follow=True)
    spans = {span.name: span for span in client.get_job_trace(name)}
    assert parent == spans["own"].parent_id == spans["replica node-0"].span_id


def test_a_function_that_makes_no_spans_does_not_pay_for_opentelemetry(client):
    name = client.train(trainer=CustomTrainer(func=lambda: print("opentelemetry" in sys.modules)))
    assert list(client.get_job_logs(name, follow=True)) == ["False"]


def test_the_global_provider_is_used_even_if_it_is_set_after_the_client_is_made(shunter):
    script = """if True:
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from shunter.trainer import CustomTrainer, TrainerClient
        client = TrainerClient()
        trace.set_tracer_provider(TracerProvider())
        exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
        trace.get_tracer_provider().add_span_processor(export.SimpleSpanProcessor(exporter))
        client.wait_for_job_status(client.train(trainer=CustomTrainer(func=lambda: None)))
    """
    names = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert {"TrainerClient.train", "job", "replica node-0", "TrainerClient.wait_for_job_status"} <= set(names)


@pytest.mark.parametrize(("traceparent", "joined"), [(f"00-{'a' * 32}-{'b' * 16}-01", True), ("00-junk", False)])
def test_run_continues_the_trace_in_its_environment(shunter, traceparent, joined):
    name = shunter.start("--", "true", env={"TRACEPARENT": traceparent})
    root = shunter.json("trace", name)[0]
    assert (root["trace_id"] == "a" * 32, root["parent_id"]) == (joined, "b" * 16 if joined else None)
    assert {"name", "trace_id", "span_id", "parent_id", "start", "end", "status", "attributes"} <= root.keys()

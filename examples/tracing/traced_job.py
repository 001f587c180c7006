"""One trace, from a span of the caller's own to spans made inside the job. README.md has the set-ups."""

import argparse
import hashlib

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from shunter.trainer import CustomTrainer, TrainerClient


def work(epochs):
    tracer = trace.get_tracer("example")
    for epoch in range(epochs):
        with tracer.start_as_current_span("epoch", attributes={"epoch": epoch}):
            hashlib.pbkdf2_hmac("sha256", b"stands in", b"for training", 200_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter", choices=["console", "otlp"])
    exporter = ConsoleSpanExporter() if parser.parse_args().exporter == "console" else OTLPSpanExporter()

    provider = TracerProvider(resource=Resource.create({"service.name": "my-pipeline"}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    client = TrainerClient(tracer_provider=provider)

    with provider.get_tracer("example").start_as_current_span("nightly training"):
        name = client.train(runtime="python", trainer=CustomTrainer(func=work, func_args={"epochs": 3}, num_nodes=2))
        client.wait_for_job_status(name)
    provider.shutdown()
    print(f"Also try: shunter trace {name}")

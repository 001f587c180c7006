"""The half of `tracing` that needs OpenTelemetry. It is imported only after user code has imported that."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry import context, trace

from shunter.injob import journal, redaction, variables

_MOST_SPANS_PER_PROCESS = 50_000


def adopt() -> None:
    """Replace three functions of the API, which has no hook for a default parent or a default provider."""
    api: Any = sys.modules["opentelemetry.trace"]
    replica = _replica_context()
    get_current, get_provider, set_provider = (context.get_current, api.get_tracer_provider, api.set_tracer_provider)
    unless_set = _DefaultProvider(get_provider)

    @functools.wraps(get_current)
    def current_or_replica() -> context.Context:
        return get_current() or replica

    @functools.wraps(get_provider)
    def provider_or_default() -> trace.TracerProvider:
        provider = get_provider()
        return unless_set if isinstance(provider, trace.ProxyTracerProvider) else provider

    @functools.wraps(set_provider)
    def set_and_record(tracer_provider: Any) -> None:
        was_unset = isinstance(get_provider(), trace.ProxyTracerProvider)
        set_provider(tracer_provider)
        if was_unset and hasattr(tracer_provider, "add_span_processor"):
            tracer_provider.add_span_processor(_recorder(self_exported=True))

    context.get_current = current_or_replica
    api.get_tracer_provider = provider_or_default
    api.set_tracer_provider = set_and_record


def _replica_context() -> context.Context:
    _, trace_id, span_id, flags = os.environ[variables.TRACEPARENT].split("-")
    state = trace.TraceState.from_header([os.environ.get(variables.TRACESTATE, "")])
    parent = trace.SpanContext(int(trace_id, 16), int(span_id, 16), True, trace.TraceFlags(int(flags, 16)), state)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), context.Context())


class _DefaultProvider(trace.ProxyTracerProvider):
    """Records spans until user code sets a provider, and defers to that one afterwards."""

    def __init__(self, get_provider: Any) -> None:
        self._get_provider = get_provider
        self._lock = threading.RLock()
        self._own: trace.TracerProvider | None = None

    def get_tracer(self, *scope: Any, **more: Any) -> trace.Tracer:
        return _Tracer(self, scope, more)

    def current(self) -> trace.TracerProvider:
        provider: trace.TracerProvider = self._get_provider()
        if not isinstance(provider, trace.ProxyTracerProvider):
            return provider
        with self._lock:
            self._own = self._own or _recording_provider()
            return self._own


class _Tracer(trace.Tracer):
    def __init__(self, default: _DefaultProvider, scope: tuple[Any, ...], more: dict[str, Any]) -> None:
        self._default = default
        self._tracer_of = functools.lru_cache(1)(lambda provider: provider.get_tracer(*scope, **more))

    def start_span(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer_of(self._default.current()).start_span(*args, **kwargs)

    def start_as_current_span(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer_of(self._default.current()).start_as_current_span(*args, **kwargs)


def _recording_provider() -> trace.TracerProvider:
    try:
        from opentelemetry.sdk.trace import TracerProvider, sampling
    except ImportError:
        return trace.NoOpTracerProvider()
    # Sampling decides what is exported. `shunter trace` shows every job's spans.
    provider = TracerProvider(sampler=sampling.ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(_recorder(self_exported=False))
    return provider


def _recorder(self_exported: bool) -> Any:
    from opentelemetry.sdk.trace import SpanProcessor

    started, kept = itertools.count(), set()

    class Recorder(SpanProcessor):
        """Writes a span when it starts too, so that a running or killed job shows what it was doing."""

        def on_start(self, span: Any, parent_context: Any = None) -> None:
            count = next(started)
            if count < _MOST_SPANS_PER_PROCESS:
                kept.add(span.context.span_id)
                _write(span, self_exported)
            elif count == _MOST_SPANS_PER_PROCESS:
                print(f"shunter: only the first {count} spans of a process are kept", file=sys.stderr)

        def on_end(self, span: Any) -> None:
            if span.context.span_id in kept:
                kept.discard(span.context.span_id)
                _write(span, self_exported)

    return Recorder()


def _write(span: Any, self_exported: bool) -> None:
    failed = span.status.status_code is trace.StatusCode.ERROR
    record = {
        "name": str(span.name),
        "trace_id": f"{span.context.trace_id:032x}",
        "span_id": f"{span.context.span_id:016x}",
        "parent_id": f"{span.parent.span_id:016x}" if span.parent else None,
        "start": span.start_time / 1e9,
        "end": span.end_time / 1e9 if span.end_time else None,
        "status": "running" if not span.end_time else "error" if failed else "ok",
        "message": redaction.redact(span.status.description or ""),
        "attributes": _plain(span.attributes or {}),
        "events": [
            {"name": str(event.name), "time": event.timestamp / 1e9, "attributes": _of_event(event)}
            for event in span.events
        ],
        "kind": span.kind.name,
        "scope": span.instrumentation_scope.name if span.instrumentation_scope else "",
    }
    journal.append(variables.SPANS_FILE, {"span": record, "self_exported": self_exported})


def _of_event(event: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = _plain(event.attributes or {})
    for key in attributes.keys() & {"exception.message", "exception.stacktrace"}:
        attributes[key] = redaction.redact(str(attributes[key]))
    return attributes


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return journal.json_number(value) if isinstance(value, float) else value

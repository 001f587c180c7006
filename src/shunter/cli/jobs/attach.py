"""Follows a job that `run` has submitted: prints its output and its events, and handles Ctrl-C."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from typing import Self

from shunter.cli.jobs.log_printing import StreamsPrinter
from shunter.cli.terminal import exit_interrupted, say
from shunter.client.jobs import Jobs
from shunter.injob.otel_settings import CONSOLE
from shunter.model.errors import NotFoundError, ShunterError
from shunter.model.state import EXIT_CANCELLED, JobState
from shunter.model.transitions import FailureKind
from shunter.model.units import format_duration
from shunter.model.views import JobEvent, JobView

_NOTABLE = ("Retrying", "Suspended", "Resumed", "Preempted", "Evicted", "Requeued", "AdmittedInPart", "Revived")
_WARNINGS = (FailureKind.SILENT, FailureKind.IDLE, FailureKind.WRONG_GPU)
_Cancel = Callable[[bool], object]
"""A function that cancels a job or a study. Its argument says whether to kill it at once."""


class CancelOnInterrupt:
    """Turns Ctrl-C into a cancel, the second into a forced one, and the third into leaving.

    No exception is raised into the reader of the logs, so that nothing that the job says as it stops is lost.
    """

    def __init__(self, *, may_abort: bool = False) -> None:
        """With `may_abort`, a second Ctrl-C breaks off a submit that has yet to return, and that then undoes itself."""
        self.count, self._may_abort = 0, may_abort
        self._target: tuple[str, _Cancel] | None = None
        self._requests: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGINT, self._on_interrupt)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            exit_interrupted()
        # Ctrl-C also ends `tee` in `run | tee`, and then we get here while the cancel is still on its way.
        for request in self._requests:
            request.join()
        signal.signal(signal.SIGINT, self._previous)

    def set_target(self, name: str, cancel: _Cancel) -> None:
        """Set the job or study that Ctrl-C cancels, and cancel it now if Ctrl-C was already pressed."""
        self._target = name, cancel
        if self.count:
            self._cancel(name, cancel, force=self.count > 1)

    def exit_if_cancelled(self, code: int) -> None:
        """Exit as an interrupted program does, if Ctrl-C was pressed and `code` is that of a cancelled job.

        Call it after the `with` block, which waits until the cancel has been sent.
        """
        if self.count and code == EXIT_CANCELLED:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            exit_interrupted()

    def _on_interrupt(self, *_: object) -> None:
        """Count a Ctrl-C, and send the cancel that it stands for, or exit at the third."""
        self.count += 1
        if self.count > 2:
            exit_interrupted()
        if self._target is None and self._may_abort and self.count > 1:
            raise KeyboardInterrupt
        if self._target is not None:
            # On a thread: the code that we interrupted may hold the locks that a request or a print needs.
            self._requests.append(threading.Thread(target=self._cancel, args=(*self._target, self.count > 1)))
            self._requests[-1].start()

    def _cancel(self, name: str, cancel: _Cancel, force: bool) -> None:
        """Say that the job or study is being cancelled, and cancel it. An error in doing so is ignored."""
        with contextlib.suppress(OSError):
            say(f"killing {name}" if force else f"cancelling {name}; press Ctrl-C again to kill it now")
        with contextlib.suppress(ShunterError):  # The reader of the logs meets the same trouble, and reports it.
            cancel(force)


def attach(jobs: Jobs, job: JobView, interrupts: CancelOnInterrupt) -> int:
    """Follow a job until it ends, say how it ended, and return the exit code for `run`.

    If the job asks for the console exporter, its spans are printed at the end.
    """
    job = jobs.wait_until_seen(job)
    message = job.message if job.version else jobs.explain(jobs.qualified_name(job)).reasons[0].message
    say(f"job {job.name} " + (f"is queued: {message}" if job.state is JobState.QUEUED else "is starting"))
    if job.asked_nodes > job.nodes:
        say(f"starting with {job.nodes} of {job.asked_nodes} replicas")
    try:
        _stream_output(jobs, job)
        job = jobs.get(jobs.qualified_name(job))
    except NotFoundError:
        say(f"job {job.name} was deleted")
        return EXIT_CANCELLED
    except OSError:
        if interrupts.count:
            return EXIT_CANCELLED
        say(f"job {job.name} goes on without a reader; stop it with `shunter cancel {job.name}`")
        raise
    if not job.state.finished:
        say(f"job {job.name} is to be cancelled, and has not started")
        return EXIT_CANCELLED
    if CONSOLE in job.trace_exporters and job.trace_sampled:
        from shunter.telemetry.exporters import export

        export(jobs.trace(jobs.qualified_name(job)).spans, CONSOLE)
    if job.state is JobState.COMPLETE:
        say(f"job {job.name} is Complete after {format_duration(job.run_seconds)}")
    else:
        say(f"job {job.name} is {job.state}" + (f": {job.message}" if job.reason != "Cancelled" else ""))
    return 1 if job.exit_code is None else job.exit_code


def _stream_output(jobs: Jobs, job: JobView) -> None:
    """Print a job's output until it ends, with its notable events in their places between the attempts."""
    printer, seen_version = StreamsPrinter(prefixed=job.asked_nodes > 1), job.version
    name, reasons_said = jobs.qualified_name(job), {job.reason}
    for page in jobs.logs(name, None, follow=True):
        # The event of a failure follows that attempt's output and comes before the next one's.
        events = jobs.events_between(name, seen_version, page.version) if page.version > seen_version else []
        shown = page.chunks[0].attempt if page.chunks else 0
        earlier = [event for event in events if event.attempt < shown]
        for event in earlier:
            _say_event(printer, event)
        printer.show(page.chunks)
        for event in events[len(earlier) :] if page.caught_up else ():
            _say_event(printer, event)
        seen_version = page.version if page.caught_up else seen_version + len(earlier)
        if page.hindrance and page.hindrance.code not in reasons_said:
            reasons_said.add(page.hindrance.code)
            printer.finish()
            say(f"job {job.name} is waiting: {page.hindrance.message}")
    printer.finish()


def _say_event(printer: StreamsPrinter, event: JobEvent) -> None:
    """Say an event on a line of its own, if it is one that the user should see."""
    if event.reason in (*_NOTABLE, *_WARNINGS):
        printer.finish()
        say(f"warning: {event.message}" if event.reason in _WARNINGS else event.message)

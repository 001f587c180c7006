"""Builds what the daemon needs to run a job, from the user's request and from this process's environment."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping

from shunter.client import commands, images, kueue_metadata
from shunter.client.request import JobRequest, check_min_nodes, check_request_text, warn_of_unread_input
from shunter.client.traces import ParentSpan, trace_context
from shunter.core.frameworks.runtimes import PYTHON, TORCH, Runtime, find_runtime
from shunter.host.limits import soft_limits
from shunter.injob import variables
from shunter.injob.processes import ranks
from shunter.manifests.hami.resources import read_constraints
from shunter.manifests.k8s.names import QUEUE
from shunter.model.errors import InvalidInputError
from shunter.model.job import DEFAULT_GRACE_SECONDS, DEFAULT_QUEUE, TRAINER_ROLE, Job, Role
from shunter.model.submission import Origin, Packages, Program, Submission, escape_os_text


def build_submission(
    request: JobRequest,
    namespace: str,
    parent: ParentSpan | None,
    notify: Callable[[str], None],
    *,
    check_program: bool = True,
) -> Submission:
    """Check a request, and return it as a submission for the daemon, with the caller's directory and variables.

    Without `check_program`, the command's program need not exist, as when a study's parameter names it.
    """
    check_request_text(request)
    environ = inherited_environ()
    effective = {**environ, **request.env}
    if request.command and check_program and request.containment is None:
        commands.check_environment(request.command, effective.get("PATH", os.defpath), notify)
        commands.check_program(request.command[0], effective.get("PATH", os.defpath))
    runtime = choose_runtime(request)
    processes = request.processes or runtime.default_processes(request.resources)
    nodes = request.nodes or 1
    commands.check_descriptors(request.command)
    commands.check_launcher(request.command, nodes, request.resources.gpus)
    if request.resources.gpus and request.containment is None and commands.sets_visible_devices(request.command):
        notify(
            "the command sets CUDA_VISIBLE_DEVICES, which for a program other than Python may name another job's GPU; "
            "leave that out, since Shunter sets it to the job's own"
        )
    for warning in kueue_metadata.ineffective_key_warnings(request.labels, request.annotations):
        notify(warning)
    priority = request.priority or kueue_metadata.priority(request.labels)
    min_nodes = request.min_nodes or kueue_metadata.min_nodes(request.annotations)
    timeouts = filter(None, (request.timeout_seconds, kueue_metadata.timeout_seconds(request.labels)))
    check_min_nodes(min_nodes, nodes)
    constraints = read_constraints(request.annotations)
    job = Job(
        uid=os.urandom(16).hex(),
        name=request.resolve_name(),
        namespace=namespace,
        runtime=runtime.name,
        title=request.display_title(),
        roles=(Role(TRAINER_ROLE, nodes, processes, request.resources, request.share, constraints, min_nodes),),
        queue=request.labels.get(QUEUE, DEFAULT_QUEUE) if request.queue is None else request.queue,
        priority=priority.value,
        priority_class=priority.class_name,
        retries=request.retries,
        timeout_seconds=min(timeouts, default=None),
        grace_seconds=DEFAULT_GRACE_SECONDS if request.grace_seconds is None else request.grace_seconds,
        labels=request.labels,
        annotations=request.annotations,
        trace=trace_context(parent, effective, notify),
    )
    command = tuple(map(escape_os_text, request.command))
    program = Program(command, request.function, _escape_environ(request.env), _has_own_launcher(request))
    packages = Packages(
        tuple(map(escape_os_text, request.packages)),
        tuple(request.index_urls),
        escape_os_text(request.requirements_file),
    )
    submission = Submission(
        job,
        {TRAINER_ROLE: program},
        build_origin(environ),
        packages if request.packages or request.requirements_file else None,
        request.suspended,
        containment=request.containment,
        downloads=tuple(request.downloads),
        attachment=request.attachment,
    )
    return submission.with_setup()


def note_submitted(request: JobRequest, notes: Iterable[str], subject: str, notify: Callable[[str], None]) -> None:
    """Tell the user the daemon's notes on a job or a study that it has taken, and what that will lack.

    `subject` is `the job runs` or `the trials run`.
    """
    warn_of_unread_input(request, notify)
    for note in (*notes, *(images.submit_notes(request, on_cluster=False) if request.containment else ())):
        notify(note)
    if request.image:
        notify(f"the local backend uses no images, so {subject} in this machine's environment")
    if request.checkpoint_claim:
        notify(f"this backend uses no claims, so {subject} with checkpoints on this machine's disk")


def choose_runtime(request: JobRequest) -> Runtime:
    """Return the runtime that the request names, or else torch for a command with a launcher, and python otherwise."""
    return find_runtime(request.runtime or (TORCH if _has_own_launcher(request) else PYTHON))


def _has_own_launcher(request: JobRequest) -> bool:
    if request.own_launcher is not None:
        return request.own_launcher
    # An image's own command runs once on each node, as on a cluster.
    return request.keeps_entrypoint or (bool(request.command) and commands.has_own_launcher(request.command))


def inherited_environ() -> dict[str, str]:
    """Return the caller's variables that a job inherits: all but those that Shunter sets for each job.

    PATH may gain the folder of Shunter's own Python at its end.
    """
    ours = {*variables.ALL, *variables.OF_A_TRIAL}
    if variables.JOB in os.environ:
        ours |= ranks.EVERY_VARIABLE  # The caller is itself a job, and these describe its own ranks.
    environ = {name: value for name, value in os.environ.items() if name and name not in ours}
    return environ | {"PATH": commands.path_with_our_programs(environ.get("PATH", os.defpath))}


def build_origin(environ: Mapping[str, str]) -> Origin:
    """Describe the caller's process for a job to start like it: its directory, variables, umask and limits."""
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise InvalidInputError("the current directory has been removed; change to one that exists") from None
    return Origin(
        python=escape_os_text(sys.executable),
        directory=escape_os_text(directory),
        environ=_escape_environ(environ),
        umask=_umask(),
        limits=soft_limits(),
        niceness=os.getpriority(os.PRIO_PROCESS, 0),
        cpus=tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else (),
    )


def _umask() -> int:
    """Return this process's umask. Reading it by setting it would affect other threads, so that is the last resort."""
    try:
        with open("/proc/self/status", "rb") as status:
            return next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
    except (OSError, StopIteration):
        mask = os.umask(0o077)
        os.umask(mask)
        return mask


def _escape_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Escape the bytes of variables that are not valid Unicode, so that JSON can carry them."""
    return {escape_os_text(name): escape_os_text(value) for name, value in environ.items()}

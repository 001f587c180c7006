"""The `operator` command, and its options, which `install` takes too."""

import functools
import os
from pathlib import Path
from typing import Any

import click

from shunter.cli.admin import gpu_sharing_options
from shunter.cli.options import Command, Decorator, repeatable_option, text_option, with_cluster_options, with_options
from shunter.kube.operator_options import KindName, Options, is_loopback, split_address
from shunter.model.constraints import Policy
from shunter.model.errors import InvalidInputError, did_you_mean
from shunter.model.text import decode_text
from shunter.model.units import parse_duration, parse_memory
from shunter.profiling.address import check_pyroscope_url

_DEFAULT = Options()
_OPTIONS: tuple[Decorator, ...] = (
    with_cluster_options,
    repeatable_option(
        "--enable-scheme", "KIND", "Handle only these kinds of object, such as pytorchjob.", name="schemes"
    ),
    repeatable_option(
        "--framework", "FILE", "Also queue the kinds of job that this file describes.", name="frameworks"
    ),
    click.option("--framework-text", "framework_texts", multiple=True, hidden=True),
    repeatable_option(
        "--enable-watch-resources",
        "Kind.version.group",
        "Look at a job again when an object of this kind that it owns changes.",
        name="watched",
    ),
    repeatable_option(
        "--trial-resources", "Kind.version.group", "Let trials be of this kind, or own their pods through it."
    ),
    text_option(
        "--gang-scheduler-name",
        "NAME",
        "The scheduler that starts a job's pods together: volcano, or the name of one with coscheduling.",
        name="gang_scheduler",
        default="",
    ),
    click.option("--autoscaled", is_flag=True, help="Start jobs on quota alone, so that an autoscaler adds nodes."),
    click.option("--leader-elect", is_flag=True, help="Of several operators, schedule only in the elected one."),
    click.option(
        "--http-bind",
        "--http_bind",
        "--health-probe-bind-address",
        "http_bind",
        metavar="ADDR",
        default=_DEFAULT.http_bind,
        show_default=True,
        help="Where to serve /healthz and /readyz, and on loopback also /filter and /bind.",
    ),
    text_option(
        "--metrics-bind-address",
        "ADDR",
        "Where to serve /metrics and /profile; 0 turns that off.",
        name="metrics_bind",
        default=_DEFAULT.metrics_bind,
    ),
    text_option("--webhook-bind", "ADDR", "Issue a certificate, and serve the webhooks here.", default=""),
    text_option(
        "--webhook-url",
        "URL",
        "Where the API server reaches the webhooks, if the operator runs outside the cluster.",
        default="",
    ),
    text_option(
        "--certificate-lifetime", "DURATION", "How long each certificate of the webhooks is valid.", default="90d"
    ),
    text_option(
        "--db-manager-bind",
        "ADDR",
        "Where the leader serves Katib's DB manager, to which trials send their metrics.",
        default="",
    ),
    text_option(
        "--db-manager-address", "HOST:PORT", "Where trials reach the DB manager.  [default: its Service]", default=""
    ),
    text_option(
        "--collector-image",
        "IMAGE",
        "The image of the sidecar that reads a trial's metrics.  [default: the operator's]",
        default="",
    ),
    text_option(
        "--mpi-kubectl-delivery-image",
        "IMAGE",
        "An image with sh and kubectl, for MPIJob's launcher.",
        name="kubectl_image",
        default="",
    ),
    text_option(
        "--cluster-domain",
        "DOMAIN",
        "The domain to add to the host names in TF_CONFIG.",
        default="",
        envvar="CUSTOM_CLUSTER_DOMAIN",
    ),
    click.option(
        "--policy",
        type=click.Choice([policy.value for policy in Policy]),
        default=_DEFAULT.policy,
        show_default=True,
        help="How to choose among the nodes that have room.",
    ),
    text_option(
        "--min-run-time",
        "DURATION",
        "How long a job runs before it may be stopped to make room for another.",
        default="0s",
    ),
    text_option("--backfill-wait", "DURATION", "How long smaller jobs may overtake a waiting job.", default="10m"),
    text_option("--snapshot-cap", "QUANTITY", "How much the cluster's Secrets may hold of snapshots.", default="512Mi"),
    *gpu_sharing_options.OPTIONS,
    click.option("--profiling", is_flag=True, help="Keep the last hour's profile, for `shunter profile`."),
    text_option("--pyroscope-url", "URL", "Profile, and push the profiles to this server.", default=""),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        show_default=True,
        help="The least severe kind of message to log.",
    ),
)


def operator_options(command: Command) -> Command:
    """Add the operator's options to a command, and pass it their checked values as `options`."""

    @functools.wraps(command)
    def parsed(**given: Any) -> Any:
        paths = given.pop("frameworks")
        texts = (*map(read_framework_file, paths), *given.pop("framework_texts"))
        given |= {
            "frameworks": texts,
            "schemes": _parse_schemes(given["schemes"], texts, paths),
            "watched": _parse_kinds(given["watched"], "--enable-watch-resources"),
            "trial_resources": _parse_kinds(given["trial_resources"], "--trial-resources"),
            "certificate_seconds": parse_duration(given.pop("certificate_lifetime"), "--certificate-lifetime"),
            "min_run_seconds": parse_duration(given.pop("min_run_time"), "--min-run-time", allow_zero=True),
            "snapshot_cap": parse_memory(given["snapshot_cap"], "--snapshot-cap"),
            "backfill_wait_seconds": parse_duration(given.pop("backfill_wait"), "--backfill-wait", allow_zero=True),
        }
        gpu_sharing_options.parse(given)
        options = Options(**{name: given.pop(name) for name in Options.__struct_fields__})
        if options.db_manager_address:
            split_address(options.db_manager_address, "--db-manager-address")
        if options.db_manager_bind:
            split_address(options.db_manager_bind, "--db-manager-bind")
        if options.pyroscope_url:
            check_pyroscope_url(options.pyroscope_url, "--pyroscope-url")
        elif options.profiling and options.metrics_bind == "0":
            raise InvalidInputError("--profiling needs --metrics-bind-address, where its profiles are served")
        return command(options=options, **given)

    return with_options(_OPTIONS, parsed)


@click.command()
@click.option("--hold-scheduler", is_flag=True, hidden=True)
@operator_options
def operator(options: Options, hold_scheduler: bool) -> None:
    """Run the operator, which queues and starts jobs on a Kubernetes cluster.

    \b
    Examples:
      shunter install --crds-only | kubectl apply -f -
      shunter operator --kubeconfig ~/.kube/config

    It does the work of Kubeflow's training operators, of Katib, of Kueue and of HAMi's scheduler. It usually runs
    inside the cluster, from the objects that `shunter install` prints. It can also run outside, once the CRDs (the
    definitions of its kinds of object) are installed. There it serves no webhooks unless you pass --webhook-bind.
    """
    host, _ = split_address(options.http_bind, "--http-bind")
    if not options.webhook_bind and not is_loopback(host):
        raise InvalidInputError(
            "--http-bind must be a loopback address, such as 127.0.0.1:8081, without --webhook-bind"
        )
    if options.webhook_url and not options.webhook_bind:
        raise InvalidInputError("--webhook-url needs --webhook-bind, which says where to serve the webhooks")
    for address, what in ((options.metrics_bind, "--metrics-bind-address"), (options.webhook_bind, "--webhook-bind")):
        if address not in ("", "0"):
            split_address(address, what)
    # NumPy would start a thread for each of the node's cores, and nothing here is big enough to need one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from shunter.operator.main import hold_scheduler_lease, run

    (hold_scheduler_lease if hold_scheduler else run)(options)


def _split_commas(values: tuple[str, ...]) -> list[str]:
    """Return the distinct words of a repeatable option, whose values may also be lists with commas."""
    return list(dict.fromkeys(word.strip() for value in values for word in value.split(",") if word.strip()))


def _parse_kinds(values: tuple[str, ...], flag: str) -> tuple[KindName, ...]:
    """Parse the values of an option as Kind.version.group."""
    return tuple(KindName.parse(text, flag) for text in _split_commas(values))


def _parse_schemes(given: tuple[str, ...], frameworks: tuple[str, ...], paths: tuple[str, ...]) -> tuple[str, ...]:
    """Return the kinds given to --enable-scheme in lower case, or raise if one is unknown.

    `frameworks` are the texts of the framework files, whose kinds are known too. `paths` name those files in errors.
    """
    from shunter.manifests.integrations.frameworks import read_frameworks
    from shunter.manifests.kubeflow.kinds import TRAINING_KINDS

    queued = (each.api.kind for each in read_frameworks(frameworks, paths))
    known = [name.lower() for name in (*TRAINING_KINDS, *queued, "Pod", "Experiment")]
    schemes = tuple(dict.fromkeys(word.lower() for word in _split_commas(given)))
    for scheme in schemes:
        if scheme not in known:
            hint = did_you_mean(scheme, known)
            raise InvalidInputError(f"--enable-scheme: {scheme!r} is not one of {', '.join(known)}{hint}")
    return schemes


def read_framework_file(path: str) -> str:
    try:
        return decode_text(Path(path).read_bytes(), path)
    except OSError as error:
        raise InvalidInputError(f"--framework: cannot read {path}: {error.strerror}") from None

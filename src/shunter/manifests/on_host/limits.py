"""Finds what a manifest asks for that one machine cannot give."""

from collections.abc import Iterator
from typing import NamedTuple

from shunter.manifests.hami.resources import MIG_PREFIX, NO_MIG
from shunter.manifests.k8s.requests import container_named, is_sidecar, mappings
from shunter.manifests.kubeflow.kinds import TRAINING_KINDS
from shunter.manifests.on_host.contained import container_mounts, containers_to_run, image_and_pull_policy
from shunter.manifests.on_host.pods import build_pods, job_on_one_machine
from shunter.manifests.on_host.programs import LOOPBACK, ContainerProgram, PodContext, container_program
from shunter.manifests.refusals import NO_DRA_HERE
from shunter.model.errors import InvalidInputError
from shunter.model.job import Job, Role, check_name
from shunter.model.resources import Node
from shunter.model.submission import MOST_PROCESSES, JobManifest
from shunter.model.workloads import GangRequest, Object, Workload

_ON_A_CLUSTER = "use --backend kubernetes"
_NO_MPI = f"its launcher enters other pods, which one machine lacks; {_ON_A_CLUSTER}, or `shunter run -- mpirun ...`"
# One machine honours or refuses these keys, or they ask for what a process has anyway. Any other gets a warning.
_POD_KEYS = frozenset(
    """affinity automountServiceAccountToken containers dnsPolicy enableServiceLinks hostIPC hostNetwork hostPID
    hostname imagePullSecrets initContainers nodeName nodeSelector overhead resourceClaims resources restartPolicy
    shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations volumes""".split()  # noqa: SIM905
)
_CONTAINER_KEYS = frozenset(
    """args command env envFrom image imagePullPolicy name ports resources terminationMessagePath
    terminationMessagePolicy volumeMounts workingDir""".split()  # noqa: SIM905
)
_IGNORED_BATCH_JOB_KEYS = (
    *("backoffLimitPerIndex", "maxFailedIndexes", "podFailurePolicy", "successPolicy", "ttlSecondsAfterFinished"),
    "managedBy",
)


class Limitation(NamedTuple):
    """One thing that a machine cannot do for a job. It refuses the job, or is only a warning."""

    message: str
    refuses: bool = True


class HostCheck(NamedTuple):
    """The result of checking a job for one machine."""

    limits: list[Limitation]
    programs: dict[str, ContainerProgram]
    """What the first replica of each role would run, by role, where that is known."""


def check_runs_on_host(manifest: JobManifest, workload: Workload, *, contained: bool = False) -> HostCheck:
    """Return what one machine cannot do for the job, and what each role would run.

    With `contained` it checks for the container backend, where the images decide the programs, so none are returned.
    """
    if refusal := _refusal_reason(manifest, workload):
        return HostCheck([Limitation(refusal)], {})
    job = job_on_one_machine(manifest, workload)
    pods = build_pods(manifest, workload, job, lambda step: (LOOPBACK, 0))
    verdict = HostCheck([Limitation(message, False) for message in _job_warnings(manifest.body, workload, job)], {})
    place = PodContext(job.namespace, job.uid, Node("", 1000, 0))
    for role in job.roles:
        pod, name = pods[f"{role.name}-0"], workload.pod_sets[role.name].container
        limits = list(_pod_limitations(role, pod["spec"], container_named(pod["spec"], name), contained))
        try:
            program = container_program(pod, name, place, {})
            _check_text(program)
            for each in containers_to_run(pod["spec"], name) if contained else ():
                _check_text(container_program(pod | {"spec": {"containers": [each]}}, each["name"], place, {}))
                image_and_pull_policy(each, "Never")
                list(container_mounts(pod["spec"], each, "", ""))
        except InvalidInputError as error:
            limits.append(Limitation(str(error)))
        else:
            if not (contained or any(each.refuses for each in limits)):
                verdict.programs[role.name] = program
        verdict.limits.extend(Limitation(f"{role.name}: {each.message}", each.refuses) for each in limits)
    return verdict


def _refusal_reason(manifest: JobManifest, workload: Workload) -> str:
    """Return why the job as a whole cannot run on one machine, or ""."""
    kind, spec, job = str(manifest.body["kind"]), manifest.body["spec"], workload.job
    if kind not in (*TRAINING_KINDS, "Job"):
        other_fix = ", or make it a batch Job" if kind == "Pod" else ""
        return f"a {kind} runs only on a cluster; {_ON_A_CLUSTER}{other_fix}"
    policy = (manifest.runtime["spec"].get("mlPolicy") or {}) if manifest.runtime else {}
    if kind == "MPIJob" or policy.get("mpi") is not None:
        return _NO_MPI
    if kind == "TrainJob" and any((spec.get("initializer") or {}).values()):
        return f"spec.initializer: an Experiment's trials cannot have an initializer on one machine; {_ON_A_CLUSTER}"
    if workload.managed_by:
        return f"it is managed by {workload.managed_by}, which one machine does not have; drop managedBy"
    if job.world_size > MOST_PROCESSES:
        return f"it has {job.world_size} processes; on one machine ask for {MOST_PROCESSES} or fewer"
    if kind == "Job" and (spec.get("completions") or 0) > job.replica_count:
        return "spec.completions: on one machine each pod of a Job runs once, so make parallelism as large"
    try:
        check_name(job.name)
        check_name(job.namespace, "namespace")
    except InvalidInputError as error:
        return f"on one machine the {error}"
    return ""


def _job_warnings(body: Object, workload: Workload, job: Job) -> Iterator[str]:
    """Yield a warning for each of the job's own fields that one machine ignores."""
    spec = body["spec"]
    if body["kind"] == "Job":
        yield from (_ignored_message(f"spec.{key}") for key in _IGNORED_BATCH_JOB_KEYS if spec.get(key) is not None)
    elif workload.ttl_seconds is not None:
        yield _ignored_message("ttlSecondsAfterFinished") + ", where a job stays until `shunter delete`"
    if workload.gang != GangRequest():
        yield _ignored_message("the PodGroup's policy") + ", where every job starts as a gang"
    if (spec.get("elasticPolicy") or {}).get("metrics"):
        yield _ignored_message("elasticPolicy.metrics")
    alone = any(pod_set.replaced_alone for pod_set in workload.pod_sets.values()) or body["kind"] == "Job"
    if alone and job.retries and job.replica_count > 1:
        yield "on one machine a replica that fails is not replaced alone: all of them restart"


def _pod_limitations(role: Role, spec: Object, main: Object, contained: bool) -> Iterator[Limitation]:
    """Yield what one machine refuses or ignores in a role's pod spec."""
    if not (contained or main.get("command")):
        yield Limitation(f"container {main['name']} has no command, and its image's is not known here; add one")
    sidecars = [each["name"] for each in spec["containers"] if each is not main]
    for container in spec.get("initContainers") or ():
        if is_sidecar(container):
            sidecars.append(container["name"])
        elif not contained:
            yield Limitation(
                f"init container {container['name']} cannot run on one machine; put its work into the command"
            )
    for source in main.get("envFrom") or ():
        if not any(each.get("optional") is True for each in mappings(list(source.values()))):
            fix = "put the variables into env" if contained else "export the variables in your shell"
            yield Limitation(f"envFrom needs a cluster's Secret or ConfigMap; drop it, and {fix}")
    for name in sidecars:
        yield Limitation(f"only container {main['name']} runs on one machine, and not {name}", False)
    for mount in main.get("volumeMounts") or ():
        if not contained and mount.get("mountPath") != "/dev/shm":
            yield Limitation(
                f"volume {mount.get('name')} is not mounted: {mount.get('mountPath')} is the machine's own", False
            )
    affinity = spec.get("affinity") or {}
    ignored = [
        *(key for key, value in spec.items() if value and key not in _POD_KEYS and value != "default-scheduler"),
        *(key for key, value in main.items() if value and key not in _CONTAINER_KEYS),
        *(key for key in ("podAffinity", "podAntiAffinity") if affinity.get(key)),
    ]
    if ignored:
        yield Limitation(_ignored_message(", ".join(dict.fromkeys(ignored))), False)
    for name, _ in role.extras:
        if name.startswith(MIG_PREFIX):
            yield Limitation(f"{name}: {NO_MIG}")
        else:
            yield Limitation(f"{name} counts against quota, and is not set aside on one machine", False)
    if role.constraints.claims:
        yield Limitation(f"resourceClaims: {NO_DRA_HERE}")


def _check_text(program: ContainerProgram) -> None:
    """Raise if the program has an argument or a variable that the operating system cannot take."""
    if any("\0" in text for text in (*program.command, *program.env, *program.env.values(), program.directory)):
        raise InvalidInputError("an argument or a variable holds a NUL character, which no process can take")
    for name in program.env:
        if not name or "=" in name:
            raise InvalidInputError(f"{name!r} cannot be the name of a variable")


def _ignored_message(what: str) -> str:
    return f"{what}: ignored on one machine"

"""Measures how fast a queueing controller unsuspends batch Jobs, and what that costs, beside a peer in one run.

Each controller gets a fresh API server and etcd on loopback, and nothing else. docs/performance.md has the figures.
"""

import argparse
import collections
import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.cluster.harness import Kube, KubeError, Kubelet, Plane, condition, free_port, name_of, program, wait_until
from tests.harness import SHUNTER

QUEUES, CREATORS, LONE_JOBS, JOBS_PER_NODE = 10, 8, 50, 100
QUIET_SECONDS = 6
EVERYTHING = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {
            "level": "Metadata",
            "users": ["system:serviceaccount:default:controller"],
            "verbs": ["create", "update", "patch", "delete", "deletecollection"],
        }
    ],
}


class Result(NamedTuple):
    jobs_a_second: float
    writes: dict[str, float]
    """For each job, by verb and resource. Refused ones count."""
    peak_mib: float
    lone_ms: float
    admitted_seconds: float
    """From the last start until every Job's Workload says Admitted."""
    cpu_ms: dict[str, float]
    """For each job, by process."""

    @property
    def writes_a_job(self) -> float:
        return sum(self.writes.values())


class Unsuspended:
    """When a watch first saw each Job with its flag lifted."""

    def __init__(self, kube: Kube) -> None:
        self.at: dict[str, float] = {}
        self._kube, self._changed = kube, threading.Condition()
        threading.Thread(target=self._follow, daemon=True).start()

    def wait_for(self, count: int) -> None:
        with self._changed:
            while len(self.at) < count:
                if not self._changed.wait(120):
                    raise AssertionError(f"the controller stopped after {len(self.at)} of {count} Jobs")

    def _follow(self) -> None:
        with contextlib.suppress(Exception):  # It ends with the API server. An earlier end makes `wait_for` fail.
            while True:
                for change, job in self._kube.watch("Job"):
                    if change != "ERROR" and not job["spec"]["suspend"]:
                        with self._changed:
                            self.at.setdefault(name_of(job), time.perf_counter())
                            self._changed.notify()


class Audit:
    """The controller's writes, as the API server logs them."""

    def __init__(self, folder: Path, quiet_seconds: float = QUIET_SECONDS) -> None:
        self._quiet_seconds = quiet_seconds
        policy, self._log, self._counted = folder / "policy.json", folder / "audit.log", 0
        policy.write_text(json.dumps(AUDIT_POLICY))
        self.flags = f"--audit-policy-file {policy} --audit-log-path {self._log} --audit-log-maxsize 10000"

    def writes_until_quiet(self) -> collections.Counter[str]:
        """Since the last call. A Lease is renewed for ever, so that counts but does not break the quiet."""
        writes: collections.Counter[str] = collections.Counter()
        for _ in range(300):
            time.sleep(self._quiet_seconds)
            with self._log.open("rb") as log:
                log.seek(self._counted)
                lines = [line for line in log if line.endswith(b"\n")]
            self._counted += sum(map(len, lines))
            new = [self._describe(json.loads(line)) for line in lines]
            writes.update(new)
            if all(each.endswith(" leases") for each in new):
                return writes
        raise AssertionError("the controller never stopped writing")

    @staticmethod
    def _describe(entry: dict[str, Any]) -> str:
        target = entry["objectRef"]
        return f"{entry['verb']} {'/'.join(filter(None, (target['resource'], target.get('subresource'))))}"


def shunter_command() -> str:
    """As `shunter install` sets it up: with its webhooks and its Lease."""
    port, shunter = free_port(3), shlex.quote(SHUNTER)
    url = f"--webhook-url https://127.0.0.1:{port}"
    binds = f"--webhook-bind 127.0.0.1:{port} --http-bind 127.0.0.1:{port + 1}"
    return (
        f"{shunter} install {url} | kubectl apply --server-side -f - && "
        f"exec {shunter} operator --leader-elect {url} {binds} --metrics-bind-address 127.0.0.1:{port + 2}"
    )


def queues(jobs: int) -> list[dict[str, Any]]:
    def queueing(kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
        return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}

    flavor = {"name": "any", "resources": [{"name": "cpu", "nominalQuota": jobs}]}
    ample = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["cpu"], "flavors": [flavor]}]}
    return [
        queueing("ResourceFlavor", "any", {}),
        *(queueing("ClusterQueue", f"q{n}", ample) for n in range(QUEUES)),
        *(queueing("LocalQueue", f"q{n}", {"clusterQueue": f"q{n}"}) for n in range(QUEUES)),
    ]


def submit(kube: Kube, name: str, number: int) -> None:
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": "1"}}}
    metadata = {"name": name, "labels": {"kueue.x-k8s.io/queue-name": f"q{number % QUEUES}"}}
    spec = {"suspend": True, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}
    kube.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})


def prepare(kube: Kube, controller: subprocess.Popen[bytes], jobs: int) -> Unsuspended:
    """Ends when each queue has admitted a Job, which is the one sign of readiness that all controllers give."""

    def accepted(manifest: dict[str, Any]) -> Any:
        assert controller.poll() is None, f"the controller exited with {controller.returncode}"
        with contextlib.suppress(KubeError):  # Its CRDs or its webhooks are not there yet.
            return kube.apply(manifest)

    def admits(number: int) -> bool:
        with contextlib.suppress(KubeError):
            submit(kube, f"warm-{number}", number)
            return True
        return False

    for number in range((jobs + LONE_JOBS + QUEUES) // JOBS_PER_NODE + 1):
        Kubelet(kube).add_node(f"node-{number}", cpu=JOBS_PER_NODE)
    for manifest in queues(jobs + LONE_JOBS + QUEUES):
        wait_until(lambda each=manifest: accepted(each), f"the {manifest['kind']} to be accepted")
    unsuspended = Unsuspended(kube)
    for number in range(QUEUES):
        wait_until(lambda each=number: admits(each), "a Job to be accepted")
    unsuspended.wait_for(QUEUES)
    return unsuspended


def lone_latency(kube: Kube, unsuspended: Unsuspended) -> float:
    seconds = []
    for number in range(LONE_JOBS):
        time.sleep(0.3)  # So that it is alone: a controller goes on writing about the one before.
        started = time.perf_counter()
        submit(kube, f"lone-{number}", number)
        unsuspended.wait_for(QUEUES + number + 1)
        seconds.append(unsuspended.at[f"lone-{number}"] - started)
    return statistics.median(seconds)


def burst_rate(kube: Kube, unsuspended: Unsuspended, jobs: int) -> float:
    """From the first request to the last Job unsuspended."""
    before, started = len(unsuspended.at), time.perf_counter()
    with ThreadPoolExecutor(CREATORS) as creators:
        list(creators.map(lambda number: submit(kube, f"burst-{number}", number), range(jobs)))
    unsuspended.wait_for(before + jobs)
    return jobs / (max(unsuspended.at.values()) - started)


def admitted_lag(kube: Kube, unsuspended: Unsuspended) -> float:
    """Waits until every Job's Workload says Admitted. It looks only after the burst, so as not to slow that down."""
    admitted = set()
    for change, workload in kube.watch("Workload"):
        if change != "ERROR" and condition(workload, "Admitted"):
            admitted.add(name_of(workload))
        if len(admitted) == len(unsuspended.at):
            return time.perf_counter() - max(unsuspended.at.values())
    raise AssertionError(f"only {len(admitted)} of {len(unsuspended.at)} Workloads say Admitted")


def family(pid: int) -> list[psutil.Process]:
    return [process := psutil.Process(pid), *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family(pid))


def peak_mib(pid: int) -> float:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in family(pid))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def drive(plane: Plane, audit: Audit, controller: subprocess.Popen[bytes], jobs: int) -> Result:
    kube = plane.admin.new_namespace()
    pids = {name: int((plane.folder / "pid" / name).read_text().split()[0]) for name in ("apiserver", "etcd")}
    pids = {"controller": controller.pid} | pids
    unsuspended = prepare(kube, controller, jobs)
    audit.writes_until_quiet()
    lone = lone_latency(kube, unsuspended)
    audit.writes_until_quiet()
    cpu_before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    rate = burst_rate(kube, unsuspended, jobs)
    lag = admitted_lag(kube, unsuspended)
    writes = {what: count / jobs for what, count in audit.writes_until_quiet().most_common()}
    cpu = {name: 1000 * (cpu_seconds(pid) - cpu_before[name]) / jobs for name, pid in pids.items()}
    assert not any(job["spec"]["suspend"] for job in kube.list("Job")), "the controller suspended some Jobs again"
    return Result(rate, writes, peak_mib(controller.pid), 1000 * lone, lag, cpu)


def measure(command: str, jobs: int) -> Result:
    with tempfile.TemporaryDirectory(prefix="shunter-bench-") as temporary:
        folder = Path(temporary)
        audit, log = Audit(folder), folder / "controller.log"
        with Plane(folder, components=(), apiserver_args=audit.flags) as plane, log.open("wb") as output:
            env = plane.admin.as_account("controller", cluster_rules=EVERYTHING).env
            env |= {"PATH": f"{Path(program('kubectl')).parent}:{env['PATH']}", "KUBECACHEDIR": str(folder / "cache")}
            controller = subprocess.Popen(
                command, shell=True, env=env, stdout=output, stderr=output, start_new_session=True
            )
            try:
                return drive(plane, audit, controller, jobs)
            except AssertionError as error:
                sys.exit(f"{log.read_text(errors='replace')[-4000:]}\n{command}: {error}")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(controller.pid, signal.SIGKILL)
                controller.wait()


def report(results: dict[str, list[Result]]) -> None:
    rows = {
        "Jobs unsuspended a second": "jobs_a_second",
        "API writes a job": "writes_a_job",
        "Peak memory, MiB": "peak_mib",
        "A lone job, ms": "lone_ms",
        "From the last start until all Workloads say Admitted, s": "admitted_seconds",
    }
    for title, field in rows.items():
        values = {name: [getattr(each, field) for each in rounds] for name, rounds in results.items()}
        middle = {name: statistics.median(each) for name, each in values.items()}
        cells = [f"{name} {middle[name]:.1f} ({min(each):.1f} to {max(each):.1f})" for name, each in values.items()]
        ratio = f"; ratio {middle['Shunter'] / middle['peer']:.2f}" if len(middle) == 2 else ""
        print(f"{title}: {', '.join(cells)}{ratio}")
    for name, (*_, last) in results.items():
        print(f"{name}, last round, writes a job: {', '.join(f'{n:.2f} {what}' for what, n in last.writes.items())}")
        print(f"{name}, last round, ms of CPU a job: {', '.join(f'{what} {n:.1f}' for what, n in last.cpu_ms.items())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer",
        metavar="COMMAND",
        help="a shell command that is given KUBECONFIG and kubectl, applies the CRDs and webhooks that its controller "
        "needs, and then runs that controller by `exec`",
    )
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-only", action="store_true")
    options = parser.parse_args()
    if options.peer_only and not options.peer:
        parser.error("--peer-only needs --peer")
    results: dict[str, list[Result]] = collections.defaultdict(list)
    # The two take turns, so that a change in the machine's load falls on both.
    for _ in range(options.rounds):
        if not options.peer_only:
            results["Shunter"].append(measure(shunter_command(), options.jobs))
        if options.peer:
            results["peer"].append(measure(options.peer, options.jobs))
    print(
        f"{options.jobs} Jobs over {QUEUES} ClusterQueues, {os.cpu_count()} cores; medians of {options.rounds} rounds"
    )
    report(results)


if __name__ == "__main__":
    main()

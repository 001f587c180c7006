"""Measures how the operator's costs grow with the number of jobs. A ratio near 1 means no faster than the work.

Each size gets a fresh API server and etcd on loopback. The jobs come to queues with quota for a tenth of them, some
that run are deleted, the leader is replaced, and then the quota is raised so that all start. No pod runs.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.operator_throughput import (
    CREATORS,
    EVERYTHING,
    JOBS_PER_NODE,
    QUEUES,
    Audit,
    cpu_seconds,
    peak_mib,
    queues,
    submit,
)
from tests.cluster.harness import Kube, Kubelet, Operator, Plane, wait_until
from tests.harness import SHUNTER

ENDINGS = 50
PATIENCE_SECONDS = 1800


def submit_training(kube: Kube, name: str, number: int) -> None:
    container = {"name": "pytorch", "image": "none", "resources": {"requests": {"cpu": "1"}}}
    metadata = {"name": name, "labels": {"kueue.x-k8s.io/queue-name": f"q{number % QUEUES}"}}
    spec = {"pytorchReplicaSpecs": {"Master": {"template": {"spec": {"containers": [container]}}}}}
    kube.create({"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata, "spec": spec})


SUBMITTERS = {"Job": submit, "PyTorchJob": submit_training}


class Run:
    """Of one size. `figures` fills as it goes."""

    def __init__(self, plane: Plane, audit: Audit, kind: str, jobs: int) -> None:
        self._kube, self._audit, self._kind, self._jobs = plane.admin.new_namespace(), audit, kind, jobs
        account = plane.admin.as_account("controller", cluster_rules=EVERYTHING)
        flags = "--leader-elect", "--system-namespace=default"
        self._leader, self._standby = (
            Operator(account.kubeconfig, Path(tempfile.mkdtemp(dir=plane.folder)), flags) for _ in range(2)
        )
        self.figures: dict[str, float] = {}

    def measure(self) -> None:
        kube, jobs = self._kube, self._jobs
        for number in range(jobs // JOBS_PER_NODE + 1):
            Kubelet(kube).add_node(f"node-{number}", cpu=JOBS_PER_NODE)
        kube.apply(queues(jobs // QUEUES // 10))
        try:
            self._leader.start().see("scheduling, with")
            self._standby.start()
            self._audit.writes_until_quiet()
            self._go_through_it()
        finally:
            for each in (self._leader, self._standby):
                if each.process:
                    each.kill()

    def _go_through_it(self) -> None:
        kube, jobs, idle_mib = self._kube, self._jobs, peak_mib(self._leader.process.pid)
        with self._cost("Submitted, nine in ten to wait", jobs), ThreadPoolExecutor(CREATORS) as creators:
            list(creators.map(lambda number: SUBMITTERS[self._kind](kube, f"j{number}", number), range(jobs)))
            self._wait_for(admitted=jobs // 10, pending=jobs - jobs // 10)
        with self._cost("Deleted, so that the next starts", ENDINGS):
            for number in range(ENDINGS):
                kube.delete(self._kind, f"j{number}")
                time.sleep(0.1)  # So that each is a change of its own.
            self._wait_for(admitted=jobs // 10, pending=jobs - jobs // 10 - ENDINGS)
        self._list()
        with self._cost("Taken over", jobs, self._standby):
            began = time.perf_counter()
            self._leader.stop()
            wait_until(lambda: "scheduling, with" in self._standby.log, "the standby to lead", PATIENCE_SECONDS)
            self._note("Taken over: seconds until it schedules", time.perf_counter() - began, jobs)
        with self._cost("Started, as the quota is raised", jobs - jobs // 10 - ENDINGS, self._standby):
            kube.apply(queues(jobs))
            self._wait_for(admitted=jobs - ENDINGS, pending=0)
        peak = peak_mib(self._standby.process.pid)
        self.figures["Peak memory, MiB"] = peak
        self.figures["Peak memory: KiB a job, above an idle leader's"] = 1024 * (peak - idle_mib) / jobs

    @contextlib.contextmanager
    def _cost(self, title: str, jobs: int, operator: Operator | None = None) -> Iterator[None]:
        pid = (operator or self._leader).process.pid
        before = cpu_seconds(pid)
        yield
        writes = self._audit.writes_until_quiet()
        self.figures[f"{title}: ms of CPU a job"] = cpu = 1000 * (cpu_seconds(pid) - before) / jobs
        self.figures[f"{title}: writes a job"] = sum(n for what, n in writes.items() if "leases" not in what) / jobs
        print(f"{self._jobs} jobs. {title}: {cpu:.2f} ms a job; {dict(writes)}", file=sys.stderr)

    def _list(self) -> None:
        began, command = time.perf_counter(), [SHUNTER, "jobs", "--backend=kubernetes"]
        with subprocess.Popen(command, env=self._kube.env, stdout=subprocess.PIPE) as listing:
            lines = sum(1 for _ in listing.stdout or ())
            usage = os.wait4(listing.pid, 0)[2]
        assert lines > self._jobs - ENDINGS, f"`shunter jobs` printed only {lines} lines"
        self._note("shunter jobs: seconds", time.perf_counter() - began, self._jobs)
        self._note("shunter jobs: seconds of CPU", usage.ru_utime + usage.ru_stime, self._jobs)
        self._note("shunter jobs: MiB", usage.ru_maxrss / 1024, self._jobs)

    def _note(self, title: str, amount: float, jobs: int) -> None:
        self.figures[f"{title}, for each 1,000 jobs"] = 1000 * amount / jobs

    def _wait_for(self, **counts: int) -> None:
        def are_shown() -> bool:
            for each in (self._leader, self._standby):
                assert not each.process.poll(), each.testimony()
            statuses: list[dict[str, Any]] = [each.get("status", {}) for each in self._kube.list("ClusterQueue")]
            return counts == {key: sum(each.get(f"{key}Workloads", 0) for each in statuses) for key in counts}

        wait_until(are_shown, f"the queues to show {counts}", PATIENCE_SECONDS)


def measure(kind: str, jobs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="shunter-bench-") as temporary:
        audit = Audit(Path(temporary), quiet_seconds=3)
        with Plane(Path(temporary), components=(), apiserver_args=audit.flags) as plane:
            plane.install_crds()
            (run := Run(plane, audit, kind, jobs)).measure()
            return run.figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[1000, 10_000], help="each a multiple of 1000")
    parser.add_argument("--kind", choices=SUBMITTERS, default="Job")
    options = parser.parse_args()
    if any(jobs < 1000 or jobs % 1000 for jobs in options.jobs):
        parser.error("--jobs takes multiples of 1000")
    results = [measure(options.kind, jobs) for jobs in options.jobs]
    print(f"{f'{options.kind}s over {QUEUES} ClusterQueues':60}", *(f"{jobs:>8}" for jobs in options.jobs), "   ratio")
    for title, first in results[0].items():
        ratio = f"{results[-1][title] / first:8.2f}" if first else ""
        print(f"{title:60}", *(f"{each[title]:8.2f}" for each in results), ratio)


if __name__ == "__main__":
    main()

"""Measures the time from submit to a job's first line on the two-node rig, with a snapshot, beside a bare pod.

`make bench-start` runs it. docs/performance.md has the figures and the method.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.cluster.harness import Kube, wait_until
from tests.cluster.nodes import images
from tests.cluster.nodes.installation import Installation
from tests.cluster.nodes.people import Person, make_claim

FIRST_LINE = "import time; print(time.time())"
FILES, FILE_BYTES = 320, 16 * 2**10


def seconds_to_first_line(kube: Kube, submit: Callable[[], object], pod: str) -> float:
    """Submit, wait for the pod to succeed, and return how long after the submit its program printed the time."""
    began = time.time()
    submit()
    for _, seen in kube.watch("Pod"):
        if seen["metadata"]["name"] == pod and seen["status"]["phase"] == "Succeeded":
            break
    return float(kube.logs(pod)) - began


def measure(kube: Kube, folder: Path, rounds: int) -> dict[str, list[float]]:
    """Take turns between a bare pod and the two kinds of snapshot. Each snapshot is new, and cannot be compressed."""
    make_claim(kube, folder / "claim", default=False)
    person = Person(kube, folder / "project")
    (person.folder / "main.py").write_text(FIRST_LINE)
    job = "--snapshot", "--", "python3", "main.py"
    bare = f"--image={images.PYTHON}", "--restart=Never", "--command", "--", "python3", "-c", FIRST_LINE
    ways = {
        "bare pod": (lambda: kube.kubectl("run", "j", *bare), "j"),
        "snapshot in Secrets": (lambda: person.start("--name", "j", *job), "j-node-0-0"),
        "snapshot on a claim": (lambda: person.start("--name", "j", "--checkpoint-claim", "home", *job), "j-node-0-0"),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, (submit, pod) in ways.items():
            for number in range(FILES):
                (person.folder / f"file{number}").write_bytes(os.urandom(FILE_BYTES))
            times[name].append(seconds_to_first_line(kube, submit, pod))
            kube.kubectl("delete", "trainjobs,pods", "--all")
            wait_until(lambda: not kube.list("Pod") and not kube.list("Secret"), "the last round to be cleared away")
            time.sleep(3)  # The kubelet goes on tidying for a while.
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        admin = Kube(os.environ["TEST_KUBECONFIG"], Path(folder))
        installation, kube = Installation(admin), admin.within("default", own_cleanup=True).new_namespace()
        try:
            installation.install()
            times = measure(kube, Path(folder), rounds)
        finally:
            kube.clean_up()
            installation.uninstall()
    bare = statistics.median(times["bare pod"])
    for name, each in times.items():
        median = statistics.median(each)
        print(
            f"{name:20} {median:.2f} s ({min(each):.2f} to {max(each):.2f}), {median - bare:+.2f} s beside a bare pod"
        )


if __name__ == "__main__":
    main()

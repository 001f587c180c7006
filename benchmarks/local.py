"""Measures the local backend beside its peers, in one run. docs/performance.md has the method and figures."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SHUNTER = str(Path(sys.executable).with_name("shunter"))
FIRST_LINE = str(Path(__file__).with_name("first_line.py"))


def first_line(client: str, runtime: str, rounds: int) -> list[float]:
    command = [sys.executable, FIRST_LINE, client, runtime, str(rounds)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare_first_line(runtime: str, rounds: int) -> tuple[list[float], list[float]]:
    """The two take turns, so that a change in the machine's load falls on both."""
    ours, theirs = [], []
    for _ in range(rounds):
        ours += first_line("shunter", runtime, 5)
        theirs += first_line("kubeflow", runtime, 1)
    return ours, theirs


def wall_time(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def compare_listing(rounds: int) -> tuple[list[float], list[float]]:
    pairs = [(wall_time([SHUNTER, "jobs"]), wall_time([sys.executable, "-c", "pass"])) for _ in range(rounds)]
    return [ours for ours, _ in pairs], [bare for _, bare in pairs]


def idle_daemon(seconds: float) -> tuple[float, float]:
    """Resident megabytes, and percent of one core."""
    info = json.loads(subprocess.check_output([SHUNTER, "daemon", "status", "-o", "json"]))
    daemon = psutil.Process(info["pid"])
    before, started = cpu_seconds(daemon), time.monotonic()
    time.sleep(seconds)
    return daemon.memory_info().rss / 1e6, 100 * (cpu_seconds(daemon) - before) / (time.monotonic() - started)


def cpu_seconds(process: psutil.Process) -> float:
    """Linux counts in nanoseconds here; `cpu_times` moves in steps of 10 ms."""
    threads = list(Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    if threads:
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
    return sum(process.cpu_times()[:2])


def spread(seconds: list[float]) -> str:
    low, middle, high = (1000 * pick(seconds) for pick in (min, statistics.median, max))
    return f"{middle:.0f} ms ({low:.0f} to {high:.0f}, n={len(seconds)})"


def ratio(slower: list[float], faster: list[float]) -> float:
    return statistics.median(slower) / statistics.median(faster)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="jobs for kubeflow; Shunter runs five for each")
    parser.add_argument("--torch-rounds", type=int, default=3)
    parser.add_argument("--idle-seconds", type=float, default=60)
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHUNTER_HOME"] = os.path.join(folder, "home")
        os.environ["TMPDIR"] = folder
        print(f"Starting the daemon: {1000 * wall_time([SHUNTER, 'daemon', 'start']):.0f} ms")
        try:
            for runtime, rounds in (("python", options.rounds), ("torch-distributed", options.torch_rounds)):
                if rounds:
                    ours, theirs = compare_first_line(runtime, rounds)
                    print(f"Submit to first line, {runtime}: {ratio(theirs, ours):.1f} times faster")
                    print(f"  shunter   {spread(ours)}\n  kubeflow  {spread(theirs)}")
            ours, bare = compare_listing(40)
            print(f"shunter jobs: {ratio(ours, bare):.1f} times a bare Python")
            print(f"  shunter jobs    {spread(ours)}\n  python -c pass  {spread(bare)}")
            megabytes, percent = idle_daemon(options.idle_seconds)
            print(f"Idle daemon, after all those jobs: {megabytes:.0f} MB resident, {percent:.3f}% of a core")
        finally:
            wall_time([SHUNTER, "daemon", "stop"])


if __name__ == "__main__":
    main()

"""Faults that need the insides of rig/cluster.sh. Each is undone at the end of its block."""

import contextlib
import json
from pathlib import Path

from tests.cluster.harness import name_of
from tests.cluster.programs import RIG, run

_POD_NAME = "authentication.kubernetes.io/pod-name"


class Rig:
    def __init__(self, state):
        self._state = Path(state)

    def unplugged(self, node):
        """Its containers run on. The way to Services lies through node-1, so the webhooks would go with that one."""
        return self._between("exec", ("ip", "link", "set", node, "down"), ("ip", "link", "set", node, "up"))

    def unheard(self, pod):
        """Nothing that it sends reaches the API server. It still hears, for as long as TCP lets it."""
        node = pod["spec"]["nodeName"]
        rule = "FORWARD", "-s", pod["status"]["podIP"], "-p", "tcp", "--dport", "6443", "-j", "DROP"
        # kube-proxy keeps its own rules at the head of the filter table.
        iptables = node, "iptables", "--wait", "--table", "mangle"
        return self._between("net", (*iptables, "-I", *rule), (*iptables, "-D", *rule))

    def frozen(self, pod, container):
        (status,) = (each for each in pod["status"]["containerStatuses"] if each["name"] == container)
        node, task = pod["spec"]["nodeName"], status["containerID"].removeprefix("containerd://")
        return self._between("ctr", (node, "task", "pause", task), (node, "task", "resume", task))

    def writes_of(self, pod, since):
        """Those of an operator's pod that reached the API server after that time, even if they were refused."""
        lines = (self._state / "log/audit.log").read_text().split("\n")[:-1]
        return [
            f"{entry['verb']} {entry['requestURI']}"
            for entry in map(json.loads, lines)
            if entry["user"].get("extra", {}).get(_POD_NAME) == [name_of(pod)]
            and entry["userAgent"].startswith("shunter/")
            and entry["requestReceivedTimestamp"] > since
        ]

    @contextlib.contextmanager
    def _between(self, verb, do, undo):
        run(RIG / "cluster.sh", verb, self._state, *do)
        try:
            yield
        finally:
            run(RIG / "cluster.sh", verb, self._state, *undo)

"""An installation whose operator runs beside the tests, with exactly the rights that `shunter install` grants."""

import json
import re

import pytest

from tests.cluster.harness import KubeError, free_port, wait_until
from tests.cluster.plane.training import pytorch_job

SYSTEM = "shunter-system"
RECORD = "shunter/record"
CONFIGURATIONS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")


class Installed:
    def __init__(self, plane, start_operator, *flags):
        self.port, self._start = free_port(2), start_operator
        self.flags = ("--webhook-url", f"https://127.0.0.1:{self.port}", *flags)
        self.kube = plane.admin.within(SYSTEM)
        self.printed = self.kube.shunter("install", *self.flags)
        self.kube.kubectl("apply", "--filename=-", input=self.printed.stdout)
        # `kubectl wait` fails at once on a CRD that has no conditions yet.
        for each in self.kube.list("CustomResourceDefinition"):
            self.kube.wait("CustomResourceDefinition", each, "Established")
        self.kubeconfig = self.kube.as_account("shunter").kubeconfig

    def start(self, *flags, spare=False, wait=True):
        """A spare replica is not called, but keeps the certificate like any other."""
        bind = f"--webhook-bind=127.0.0.1:{self.port + spare}"
        return self._start("--leader-elect", bind, *self.flags, *flags, kubeconfig=self.kubeconfig, wait=wait)

    def wait_until_called(self, job=None):
        """The API server takes a moment to notice a new CA."""
        forged = job or pytorch_job("probe")
        forged["metadata"]["annotations"] = {RECORD: "{}"}
        default = self.kube.within("default")
        wait_until(lambda: "denied the request" in refusal(lambda: default.create(forged, dry_run=True)), "a verdict")


def installed_operator(plane, start_operator):
    """The body of a module's fixture: an operator with only its installation's rights, which it must find enough."""
    installed = Installed(plane, start_operator)
    operator = installed.start()
    installed.wait_until_called()
    yield operator
    assert not complaints(operator)


def refusal(action):
    """Empty if it is not refused."""
    try:
        action()
    except KubeError as error:
        return error.message
    return ""


def refused(text):
    return pytest.raises(KubeError, match=rf"(?s)denied the request.*{re.escape(text)}")


def findings(kube, *flags, code=None):
    """By check, each as a line."""
    found = {}
    for each in json.loads(kube.shunter("doctor", "--backend=kubernetes", "-o", "json", *flags, code=code).stdout):
        found[each["check"]] = found.get(each["check"], "") + "{result}: {message}; {fix}\n".format_map(each)
    return found


def complaints(operator):
    """A namespace that is being deleted forbids new Events, whatever the operator's rights."""
    lines = (line for line in operator.log.splitlines() if "because it is being terminated" not in line)
    return [line for line in lines if re.search(r"(?i)forbidden|RBAC|Traceback", line)]

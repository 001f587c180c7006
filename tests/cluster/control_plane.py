"""A real control plane on loopback. It has no kubelets."""

import contextlib
import functools
import os
import re

import yaml

from tests.cluster.kube import Kube, manifests_in, name_of
from tests.cluster.programs import K8S_BIN, RIG, free_port, program, run
from tests.cluster.waiting import wait_until
from tests.harness import SHUNTER

# Without the node lifecycle controller and its admission plugin, a Node stays as a test made it.
_CONTROLLERS = (
    "clusterrole-aggregation,cronjob,deployment,garbagecollector,job,namespace,podgc,replicaset,resourcequota,"
    "resource-claim-controller,serviceaccount,statefulset,ttl-after-finished"
)
_APISERVER_ARGS = "--disable-admission-plugins TaintNodesByCondition --allow-privileged"
_CONTROLLER_MANAGER_ARGS = "--kube-api-qps 500 --kube-api-burst 500 --feature-gates WatchListClient=false"


@functools.cache
def our_crds():
    return run(SHUNTER, "install", "--crds-only").stdout


class Plane:
    def __init__(
        self,
        folder,
        components=("controller-manager", "scheduler"),
        apiserver_args="",
        scheduler_config=None,
        scheduler_qps=50,
        more_controllers=(),
    ):
        program("kube-apiserver")
        self.folder, self.port, self._components = folder, free_port(3), components
        controllers = ",".join([_CONTROLLERS, *more_controllers])
        self._env = os.environ | {
            "K8S_BIN": K8S_BIN,
            "SCHEDULER_QPS": str(scheduler_qps),
            "COMPONENTS": " ".join(components),
            "APISERVER_ARGS": f"{_APISERVER_ARGS} {apiserver_args}",
            "CONTROLLER_MANAGER_ARGS": f"--controllers {controllers} {_CONTROLLER_MANAGER_ARGS}",
        }
        if scheduler_config:
            self._env["SCHEDULER_CONFIG"] = str(more := folder / "scheduler-config.yaml")
            more.write_text(yaml.safe_dump(scheduler_config))

    def __enter__(self):
        self._script("start", self.port)
        try:
            self.admin = Kube(self.folder / "kubeconfig", self.folder)
        except BaseException:
            self._script("stop")
            raise
        self.kubeconfig, self.is_up = self.admin.kubeconfig, True
        return self

    def __exit__(self, *_):
        self._script("stop")

    def install_crds(self, *sources):
        """Ours by default; else from folders, files, text or objects. They stay for as long as the plane."""
        sources = [sorted(each.glob("*.yaml")) if hasattr(each, "glob") and each.is_dir() else each for each in sources]
        crds, known = manifests_in(sources or our_crds()), self.admin.discover()
        for crd in crds:
            self.admin.apply(crd)
        for crd in crds:
            self.admin.wait("CustomResourceDefinition", crd, "Established")
        wait_until(lambda: set(map(name_of, crds)) <= set(self.admin.discover()), "the CRDs to be listed")
        if "controller-manager" in self._components and not set(map(name_of, crds)) <= set(known):
            # Its garbage collector looks for new kinds only twice a minute.
            self.crash("controller-manager")
            self.revive("controller-manager")

    def crash(self, component):
        self._script("crash", component)

    def revive(self, component):
        self._script("revive", component)

    @contextlib.contextmanager
    def without(self, component):
        """It sees only the state that the block leaves. One that was merely paused could act on any state between."""
        self.crash(component)
        try:
            yield
        finally:
            self.revive(component)

    def stop_api_server(self):
        """Kubernetes' own controllers go and come back with it. Left running, they would give up or back off."""
        for name in (*self._components, "apiserver"):
            self.crash(name)
        self.is_up = False

    def start_api_server(self):
        for name in ("apiserver", *self._components):
            self.revive(name)
        self.is_up = True

    def restart_api_server(self):
        self.stop_api_server()
        self.start_api_server()

    def force_410(self):
        """Every open watch breaks, and gets 410 Gone when it goes on from the version that it had."""
        self.stop_api_server()
        # Only a restart empties the API server's own cache of past changes.
        etcdctl = program("etcdctl"), "--endpoints", f"http://127.0.0.1:{self.port + 1}"
        written = run(*etcdctl, "put", "/tests/compacted", "now", "--write-out=fields").stdout
        run(*etcdctl, "compact", re.search(r'"Revision" : (\d+)', written)[1])
        self.start_api_server()

    def _script(self, verb, *arguments):
        run(RIG / "control-plane.sh", verb, self.folder, *arguments, env=self._env)

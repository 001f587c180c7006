"""Slices and the replacement of a failed node, with Kubernetes' own Job controller and scheduler."""

import pytest

from shunter.kube.record import read_record
from tests.cluster.harness import name_of, wait_until
from tests.cluster.queueing import RACK, furnish, make_queue, reaches, told
from tests.manifests.queued_samples import KUEUE, job, template

INDEX = "batch.kubernetes.io/job-completion-index"


@pytest.fixture(scope="module", autouse=True)
def running(crds, cluster, module_kubelet, module_operator):
    furnish(cluster, module_kubelet)
    module_kubelet.automate()
    return module_operator()


def indexed(count, cpu, **asked):
    annotations = {f"{KUEUE}podset-{key.replace('_', '-')}": value for key, value in asked.items()}
    return job(parallelism=count, completions=count, completionMode="Indexed", template=template(cpu, annotations))


def running_pods(kube):
    pods = (pod for pod in kube.list("Pod") if pod["status"]["phase"] == "Running")
    return {int(pod["metadata"]["labels"][INDEX]): pod for pod in pods}


def test_neighbouring_ranks_share_a_slice(kube):
    make_queue(kube, {"racked": 8})
    kube.create(indexed(12, "600m", slice_required_topology="kubernetes.io/hostname", slice_size="3"))
    reaches(kube, "Job", "job", "Running")
    nodes = [pod["spec"]["nodeName"] for _, pod in sorted(running_pods(kube).items())]
    assert nodes == [node for node in nodes[::3] for _ in range(3)] and len(set(nodes)) == 4


def test_a_failed_node_is_replaced_in_its_rack_while_the_other_pods_run_on(kube, kubelet):
    make_queue(kube, {"racked": 8})
    kube.create(indexed(2, "2", required_topology=RACK))
    reaches(kube, "Job", "job", "Running")
    before = running_pods(kube)
    failed = before[1]["spec"]["nodeName"]
    kubelet.add_node(spare := f"{failed[0]}3", cpu=2, labels={"pool": "racked", RACK: failed[0]})
    kube.patch(
        "Node", failed, {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}, subresource="status"
    )
    kube.delete("Pod", before[1], grace=0)

    wait_until(lambda: running_pods(kube).get(1, before[1])["spec"]["nodeName"] == spare, "a pod on the spare", 45)
    assert name_of(running_pods(kube)[0]) == name_of(before[0])
    assert read_record(reaches(kube, "Job", "job", "Running")).status().attempt == 1
    wait_until(lambda: told(kube, "job", failed) and told(kube, "job", spare), "an Event that names both nodes")

"""Against Kueue's, HAMi's and Katib's own examples, and Kueue's schemas."""

import json
import re

import pytest
import yaml

from shunter.manifests.hami.resources import read_constraints, read_gpu_request
from shunter.manifests.kinds import KINDS
from shunter.manifests.parsing.problems import ManifestError
from shunter.manifests.reading import Destination, read_manifests
from shunter.manifests.refusals import NO_CHECKS_HERE, REFUSED_HERE, REFUSED_KINDS
from tests.manifests.tuning.samples import RUNTIMES


def documents(folder):
    found = [each for path in sorted(folder.rglob("*.yaml")) for each in yaml.safe_load_all(path.read_text()) if each]
    assert found
    return found


def problems(data):
    try:
        read_manifests([("q", data)])
    except ManifestError as error:
        return error.problems
    return ()


def refusal_of(manifest):
    if "admissionChecks" in str(manifest.get("spec")) or manifest["kind"] in (
        "AdmissionCheck",
        "ProvisioningRequestConfig",
    ):
        return NO_CHECKS_HERE
    return (REFUSED_KINDS | REFUSED_HERE).get(manifest["kind"])


def test_every_kueue_example_is_read_or_refused_by_name(corpus):
    paths = sorted((corpus / "kueue/examples").rglob("*.yaml"))
    assert paths
    for path in paths:
        held = list(filter(None, yaml.safe_load_all(path.read_text())))
        refused = list(filter(refusal_of, held))
        found = problems(path.read_bytes())
        assert len(found) == len(refused), found
        for problem, each in zip(found, refused, strict=True):
            assert f": {each['kind']}" in problem
            assert problem.endswith(refusal_of(each))
        if not refused:
            read = [body for _, body in read_manifests([("q", path.read_bytes())]).everything]
            assert [each["metadata"] for each in read] == [each["metadata"] for each in held]


def bodies(schema):
    """For each field and each word that it may be, the smallest value that holds it."""
    if "properties" in schema:
        for key, inner in schema["properties"].items():
            if key not in ("apiVersion", "kind", "metadata", "status"):
                yield from ({key: body} for body in bodies(inner))
    elif "items" in schema:
        yield from ([body] for body in bodies(schema["items"]))
    else:
        yield from schema.get("enum", [None])


def test_every_field_and_word_of_the_schemas_is_known(corpus):
    checked = 0
    for crd in documents(corpus / "kueue/crds"):
        kind = crd["spec"]["names"]["kind"]
        assert kind in KINDS or kind in REFUSED_KINDS
        for version in crd["spec"]["versions"] if kind in KINDS else ():
            header = {"apiVersion": f"kueue.x-k8s.io/{version['name']}", "kind": kind, "metadata": {"name": "x"}}
            for body in bodies(version["schema"]["openAPIV3Schema"]):
                found = "\n".join(problems(json.dumps(header | body).encode()))
                assert not re.search("unknown field|is not one of|exists only|v1beta.'s", found), found
                checked += 1
    assert checked > 100


def test_every_hami_example_asks_for_cards(corpus):
    for pod in documents(corpus / "hami/examples"):
        annotations = pod["metadata"].get("annotations", {})
        if annotations.get("nvidia.com/vgpu-mode") != "mig":
            assert (read_constraints(annotations) != read_constraints({})) == bool(annotations)
        for container in pod["spec"]["containers"]:
            limits = container["resources"]["limits"]
            assert read_gpu_request(limits, "limits")[0] == limits["nvidia.com/gpu"]


def test_every_katib_example_is_read_or_refused_for_a_named_reason(corpus):
    refused = {
        "enas-cpu.yaml": "the algorithm enas is not supported",
        "pipeline-run.yaml": "the template never uses ${trialParameters.learningRate}",
        "trial-configmap-source.yaml": "${trialParameters.momentum} is not among the trialParameters",
    }
    folder, read = corpus / "kubeflow/examples/tuning", 0
    templates = folder / "trial-templates-configmap.yaml"
    for path in sorted(set(folder.glob("*.yaml")) - {templates}):
        sources = [(each.name, each.read_bytes()) for each in (path, templates)]
        destination = Destination(runtimes=lambda: RUNTIMES)
        if path.name in refused:
            with pytest.raises(ManifestError, match=re.escape(refused.pop(path.name))):
                read_manifests(sources, destination=destination)
            continue
        (study,) = read_manifests(sources, destination=destination).studies
        assert study.body == yaml.safe_load(path.read_text())
        assert (study.sample is None) == (study.experiment.template.kind == "Workflow")
        read += 1
    assert (read, refused) == (27, {})

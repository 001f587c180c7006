"""Kueue's annotations for slices and groups."""

import json

import pytest

from shunter.manifests.integrations.frameworks import read_frameworks
from shunter.manifests.integrations.webhook import check_new
from shunter.manifests.parsing.problems import ManifestError
from tests.manifests.queued_samples import KUEUE, job, job_set, template

LEVEL, SIZE, LAYERS = "slice-required-topology", "slice-size", "slice-required-topology-constraints"


def asking(annotations):
    return template(annotations={f"{KUEUE}podset-{key}": value for key, value in annotations.items()})


def layers(*sizes):
    return json.dumps([{"topology": f"level{depth}", "size": size} for depth, size in enumerate(sizes)])


def problem_of(manifest):
    try:
        return "".join(check_new(manifest, read_frameworks([]), "default"))
    except ManifestError as error:
        (only,) = error.problems
        return only


@pytest.mark.parametrize(
    ("annotations", "problem"),
    [
        ({LEVEL: "rack", SIZE: "4"}, ""),
        ({LAYERS: layers(4, 2)}, ""),
        ({LEVEL: "rack"}, f"{LEVEL}]: needs {KUEUE}podset-{SIZE} beside it"),
        ({SIZE: "4"}, f"{SIZE}]: needs {KUEUE}podset-{LEVEL} beside it"),
        ({LEVEL: "rack", SIZE: "four"}, f"{SIZE}]: must be a whole number"),
        ({LEVEL: "rack", SIZE: "0"}, "divide the 8 pods; 0 does not"),
        ({LEVEL: "rack", SIZE: "3"}, "divide the 8 pods; 3 does not"),
        ({LAYERS: layers(4, 3)}, "divide the 4 pods; 3 does not"),
        ({LAYERS: layers(8, 4, 2, 1)}, "must list from 1 to 3 different levels"),
        ({LAYERS: "rack: 4"}, f"{LAYERS}]: must be JSON"),
        ({LAYERS: layers(4), SIZE: "4"}, f"{LAYERS}]: cannot be combined"),
        ({"group-name": "g"}, "group-name]: needs"),
        ({"slice-sise": "4"}, "did you mean 'slice-size'"),
    ],
)
def test_a_mistake_in_a_slice_is_named(annotations, problem):
    found = problem_of(job(parallelism=8, template=asking(annotations)))
    assert problem in found and bool(found) == bool(problem)


@pytest.mark.parametrize(
    ("leaders", "level", "problem"),
    [(1, "rack", ""), (2, "rack", "one has a single pod"), (1, "block", "same topology")],
)
def test_a_group_is_one_leader_and_its_workers(leaders, level, problem):
    manifest = job_set()
    driver, workers = manifest["spec"]["replicatedJobs"]
    driver["replicas"] = leaders
    for role, asked in ((driver, level), (workers, "rack")):
        role["template"]["spec"]["template"] = asking({"group-name": "g", "required-topology": asked})
    found = problem_of(manifest)
    assert problem in found and bool(found) == bool(problem)

import subprocess
import sys

import pytest

from shunter.manifests.hami.resources import read_constraints, read_gpu_request
from shunter.model.constraints import CardRules, Constraints, Policy
from shunter.model.errors import InvalidInputError
from shunter.model.resources import MIB, CardShare, covering_share
from tests.manifests.samples import cases


def request(short_names):
    return read_gpu_request({f"nvidia.com/{name}": value for name, value in short_names.items()} | {"cpu": 1}, "limits")


@cases(
    ("resources", "count", "share"),
    {
        "nothing": ({}, 0, None),
        "a bare count": ({"gpu": "2"}, 2, None),
        "memory implies one card": ({"gpumem": 3000}, 1, CardShare(3000 * MIB)),
        "as Kubernetes writes 3000": ({"gpu": 2, "gpumem": "3k"}, 2, CardShare(3000 * MIB)),
        "a size": ({"gpumem": "16Gi"}, 1, CardShare(16384 * MIB)),
        "a decimal size": ({"gpumem": "16G"}, 1, CardShare(15259 * MIB)),
        "cores alone": ({"gpucores": "30%"}, 1, CardShare(cores=30)),
        "a percentage": ({"gpumem-percentage": 40, "gpucores": 60}, 1, CardShare(0, 40, 60)),
        "memory beats the percentage": ({"gpumem": 1, "gpumem-percentage": 40}, 1, CardShare(MIB)),
        "zero is absent": ({"gpu": 1, "gpumem": 0, "gpucores": 0}, 1, None),
        "all of the card": ({"gpumem-percentage": 100, "gpucores": 100}, 1, None),
        "over 100 cores": ({"gpumem": 1, "gpucores": 150}, 1, CardShare(MIB, 0, 100)),
    },
)
def test_requests(resources, count, share):
    assert request(resources) == (count, share)


@cases(
    ("resources", "message"),
    {
        "half a card": ({"gpu": 0.5}, "gpu: 0.5 must be a whole number of cards"),
        "a flag": ({"gpu": True}, "gpu: True must be"),
        "negative": ({"gpumem": -1}, "gpumem: -1 must be a whole number of MiB"),
        "bytes": ({"gpumem": 2**34}, "gpumem: 17179869184 must be"),
        "no such unit": ({"gpumem": "16GB"}, "gpumem: '16GB' must be"),
        "under a MiB": ({"gpumem": "16Ki"}, "gpumem: '16Ki' must be"),
        "over 100 percent": ({"gpumem-percentage": 101}, "gpumem-percentage: 101 must be a whole percentage"),
        "a share of no card": ({"gpu": 0, "gpumem": 1}, "gpu is 0, but a share"),
    },
)
def test_bad_requests(resources, message):
    with pytest.raises(InvalidInputError, match=f"^limits: nvidia.com/{message}"):
        request(resources)


def test_annotations():
    assert read_constraints({"other": "x", "nvidia.com/use-gputype": " "}) == Constraints()
    assert read_constraints(
        {
            "nvidia.com/use-gputype": "A100, V100,",
            "nvidia.com/nouse-gputype": "1080",
            "nvidia.com/use-gpuuuid": "GPU-a",
            "nvidia.com/nouse-gpuuuid": "GPU-b",
            "nvidia.com/numa-bind": "True",
            "nvidia.com/vgpu-mode": "hami-core,mig",
            "hami.io/node-scheduler-policy": "spread",
            "hami.io/gpu-scheduler-policy": "mutex, binpack,topology-aware,spread",
            "hami.io/device-scoring-weights": "memory=3, slot=0,core=2",
        }
    ) == Constraints(
        cards=CardRules(("A100", "V100"), ("1080",), ("GPU-a",), ("GPU-b",), (), None, True, True, True, (0, 2, 3)),
        node_policy=Policy.SPREAD,
        card_policy=Policy.BINPACK,
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("nvidia.com/vgpu-mode", "mig", "dynamic MIG is not supported"),
        ("nvidia.com/numa-bind", "maybe", "must be true or false"),
        ("hami.io/node-scheduler-policy", "mutex", "is not one of"),
        ("hami.io/gpu-scheduler-policy", "binpak", "did you mean 'binpack'"),
        ("hami.io/device-scoring-weights", "slot=1,core=1", "three whole numbers"),
        ("hami.io/device-scoring-weights", "slot=0,core=0,memory=0", "not all 0"),
    ],
)
def test_bad_annotations(key, value, message):
    with pytest.raises(InvalidInputError, match=f"^{key}: .*{message}"):
        read_constraints({key: value})


def test_clients_need_not_load_yaml():
    program = "import sys, shunter.manifests.hami.resources; print('yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([CardShare(2, 0, 10), CardShare(1, 0, 30)], CardShare(2, 0, 30)),
        ([CardShare(0, 20), CardShare(0, 50)], CardShare(0, 50)),
        ([CardShare(2), CardShare(0, 50, 10)], CardShare(0, 0, 10)),
        ([CardShare(2), None], None),
    ],
)
def test_containers_that_differ_count_as_the_least_share_that_holds_each(shares, expected):
    assert covering_share(shares) == expected

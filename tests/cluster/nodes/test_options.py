import pytest

from tests.cluster.nodes import images
from tests.cluster.nodes.device_plugin import on_every_node
from tests.cluster.nodes.people import Person, make_claim
from tests.conformance.options import OptionConformance


class TestKubernetesOptions(OptionConformance):
    @pytest.fixture
    def site(self, kube, tmp_path):
        make_claim(kube, tmp_path / "claim")
        kube.kubectl("create", "secret", "generic", "words", "--from-literal=WORD=secret")
        person = Person(kube, tmp_path / "project")
        person.with_pip = "--image", images.SHUNTER
        return person

    @pytest.fixture
    def carded(self, kube, tmp_path):
        with on_every_node(kube):
            person = Person(kube, tmp_path / "project")
            person.card = "GPU-node-2-0"
            yield person

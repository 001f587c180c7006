from tests.conformance.options import OptionConformance
from tests.conformance.sites import OnOneMachine
from tests.conformance.suite import Conformance


class TestContainers(Conformance):
    """Its `config` is in conftest.py."""


class TestContainerOptions(OnOneMachine, OptionConformance):
    backend, with_pip = "container", ("--volume", "/usr/share/python-wheels:/usr/share/python-wheels:ro")

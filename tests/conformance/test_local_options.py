import os
import sys

import pytest

from tests.conformance.options import OptionConformance
from tests.conformance.sites import OnOneMachine

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def activated(monkeypatch):
    """The jobs' `python3` has Shunter and pip, as in a user's environment."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


class TestLocalOptions(OnOneMachine, OptionConformance):
    pass

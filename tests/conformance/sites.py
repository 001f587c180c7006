"""The sites of options.py on one machine."""

import pytest

from tests.harness import ROOMY


class OnOneMachine:
    backend, with_pip = "local", ()

    @pytest.fixture
    def site(self, shunter):
        shunter.backend, shunter.address, shunter.with_pip = self.backend, "127.0.0.1", self.with_pip
        return shunter

    @pytest.fixture
    def carded(self, alone):
        cards = ", ".join(f"{{model = 'Tesla T4', memory = '40Gi', id = 'GPU-{number}'}}" for number in (0, 1))
        alone.configure(ROOMY.replace("[]", f"[{cards}]"))
        alone.backend, alone.card = self.backend, "GPU-1"
        return alone

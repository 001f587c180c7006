"""Whatever a parser is given, it answers with a sound value, or with its own error in printable lines."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import fuzzed
from tests.fuzz.damage import TOKENS, mistyped, with_any_value_anywhere
from tests.fuzz.targets import TARGETS, as_bytes


def decoded(samples):
    for sample in samples:
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(sample), list | dict):
                yield value


@pytest.mark.parametrize("name", TARGETS)
def test_the_samples_are_sound(name):
    read, samples = TARGETS[name]
    assert all(map(read, samples))


@pytest.mark.parametrize("name", TARGETS)
@fuzzed
@given(st.data())
def test_any_slip_of_the_hand(name, data):
    read, samples = TARGETS[name]
    read(data.draw(mistyped(samples) | st.lists(st.sampled_from(TOKENS) | st.binary(max_size=4)).map(b"".join)))


@pytest.mark.parametrize("name", [name for name, (_, samples) in TARGETS.items() if any(decoded(samples))])
@fuzzed
@given(st.data())
def test_any_value_anywhere(name, data):
    read, samples = TARGETS[name]
    read(as_bytes(data.draw(with_any_value_anywhere(list(decoded(samples))))))

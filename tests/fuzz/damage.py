"""Strategies that spoil sound input a little, since noise alone seldom gets past a parser's first check."""

import copy

from hypothesis import strategies as st

from tests.manifests.samples import EVERYTHING

WORDS = sorted({*EVERYTHING.replace(":", " ").split(), "List", "ConfigMap", "Pod", "items", "data", "enable", "1e99"})
TOKENS = [
    *(each.encode() for each in "[]{}():,.-=?&*!|>%@`'\"#\\\t\r\n\0 \xa0\x85\u2028\ufeff\u0663\u00b2"),
    *rb"&a *a <<: !!int !%ff \ud800 1e999 nan -0".split(),
    *(b"---\n", b"\xff", b"9" * 30, b"9" * 5000, b"[" * 2000),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def mistyped(draw, samples):
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.sampled_from([b"", *TOKENS])) + data[at + draw(st.integers(0, 9)) :]
    return data


@st.composite
def with_any_value_anywhere(draw, samples):
    changed = copy.deepcopy(draw(st.sampled_from(samples)))
    holder, key = draw(st.sampled_from(list(places(changed))))
    holder[key] = draw(VALUES)
    return changed

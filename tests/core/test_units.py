import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.model import units
from shunter.model.errors import InvalidInputError
from shunter.model.submission import escape_os_text, unescape_os_text

PARSERS = (units.parse_cpu, units.parse_memory, units.parse_count, units.parse_duration)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_cpu, "2", 2000),
        (units.parse_cpu, 0.1, 100),
        (units.parse_cpu, "1500m", 1500),
        (units.parse_cpu, "0.0001", 1),
        (units.parse_memory, "8Gi", 8 * 2**30),
        (units.parse_memory, "8G", 8 * 10**9),
        (units.parse_memory, " 1.5Gi ", 3 * 2**29),
        (units.parse_memory, "1e9", 10**9),
        (units.parse_memory, "1E", 10**18),
        (units.parse_count, 2.0, 2),
        (units.parse_duration, "90", 90),
        (units.parse_duration, "1h 30m", 5400),
        (units.parse_duration, "1.5d", 129600),
        (units.parse_duration, "250ms", 0.25),
    ],
)
def test_values(parse, text, value):
    assert parse(text, "x") == value


@pytest.mark.parametrize(
    ("parse", "text", "fix"),
    [
        (units.parse_memory, "8GB", "write 8Gi .* or 8G "),
        (units.parse_memory, "8 GiB", "write 8Gi"),
        (units.parse_memory, "8g", "write 8Gi"),
        (units.parse_memory, "512m", "less than 1Mi; write 512Mi"),
        (units.parse_memory, 16, "less than 1Mi; write 16Gi"),
        (units.parse_memory, "-1Gi", "at least 1Mi"),
        (units.parse_cpu, "0", "positive"),
        (units.parse_cpu, "1,5", "0.5"),
        (units.parse_cpu, float("nan"), "positive"),
        (units.parse_count, 0.5, "whole number"),
        (units.parse_count, True, "whole number"),
        (units.parse_count, "2k", "whole number"),
        (units.parse_duration, "1:30", "1h30m"),
        (units.parse_duration, "0s", "positive"),
    ],
)
def test_slips_are_refused_with_their_fix(parse, text, fix):
    with pytest.raises(InvalidInputError, match=f"^--flag: .*{fix}"):
        parse(text, "--flag")


@given(st.text("0123456789.eE+-mkKMGiBhsd ", max_size=12) | st.text(max_size=5), st.sampled_from(PARSERS))
def test_any_text_gives_a_number_or_one_line(text, parse):
    try:
        assert parse(text, "x") >= 0
    except InvalidInputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0042, "4.2ms"), (0.25, "250ms"), (0.9999, "1s"), (59.99, "1m00s"), (3725, "1h02m"), (90000, "1d01h")],
)
def test_durations_are_shown_briefly(seconds, text):
    assert units.format_duration(seconds) == text


@given(st.binary().map(lambda data: data.replace(b"\0", b"")))
def test_any_bytes_survive_as_text(data):
    assert os.fsencode(unescape_os_text(escape_os_text(os.fsdecode(data)).encode().decode())) == data

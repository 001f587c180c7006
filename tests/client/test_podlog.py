"""Reading a pod's log, however its bytes are cut and its streams break."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from shunter.injob.marks import LINE_CONTINUES, MARK
from shunter.kube.pods.log_format import LogDeduplicator, MarkFilter

WRITTEN = b"first\n10%\r100%\nbad \xff \x1e\x1eshunt\n\nsame\nsame\nlast\x1f"
MARKED = (
    b"first\n10%\r"
    + LINE_CONTINUES
    + MARK
    + b'{"a":1}\n100%\nbad \xff \x1e\x1eshunt\n\nsa'
    + MARK
    + b"{}\nme\nsame\nlast\x1f"
)
# Standard output and standard error are stamped apart, so stamps repeat and are not quite in order.
SECONDS = ["00.1", "00.1", "01.0", "00.9", "01.5", "02.0", "07.0", "07.0", "08.0", "09.0", "09.5"]
LINES = [(f"2026-01-01T00:00:{second}00000000Z", b"line %d\n" % (n // 2)) for n, second in enumerate(SECONDS)]


def pieces(data, cuts):
    cuts = sorted({0, *(cut % (len(data) + 1) for cut in cuts), len(data)})
    return [data[start:end] for start, end in pairwise(cuts)]


def served(since, lines=LINES):
    return b"".join(f"{stamp} ".encode() + text for stamp, text in lines if stamp[:19] >= (since or "")[:19])


@given(st.lists(st.integers(0, 200)))
def test_marks_are_taken_out_wherever_the_chunks_end(cuts):
    mark_filter = MarkFilter(keep=True)
    assert b"".join(map(mark_filter.feed, pieces(MARKED, cuts))) + mark_filter.finish() == WRITTEN
    assert mark_filter.records == [b'{"a":1}', b"{}"]


@given(st.lists(st.integers(0, 500), max_size=6), st.lists(st.integers(0, 500)))
def test_each_byte_comes_once_wherever_the_streams_break(breaks, cuts):
    unrepeater, read = LogDeduplicator(), b""
    for length in (*breaks, None):
        read += b"".join(map(unrepeater.feed, pieces(served(unrepeater.begin())[:length], cuts)))
    assert read == b"".join(text for _, text in LINES)


def test_after_a_tail_the_earlier_lines_of_its_second_stay_out():
    unrepeater = LogDeduplicator()
    unrepeater.begin(at_tail=True)
    assert unrepeater.feed(served(None, LINES[4:6])) == b"line 2\nline 2\n"
    assert unrepeater.feed(served(unrepeater.begin(), LINES[:7])) == b"line 3\n"


def test_a_remark_of_the_kubelets_is_no_line_of_the_job():
    assert LogDeduplicator().feed(b"unable to retrieve container logs for containerd://0123456789abcdef") == b""

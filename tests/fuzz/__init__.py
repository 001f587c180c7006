"""The same examples at every run. `FUZZ_EXAMPLES=20000 pytest tests/fuzz --timeout 0` tries that many new ones."""

import os

from hypothesis import HealthCheck, settings

_ASKED = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzzed = settings(
    max_examples=_ASKED or 100,
    derandomize=not _ASKED,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

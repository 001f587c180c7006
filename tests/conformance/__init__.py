import pytest

pytest.register_assert_rewrite("tests.conformance.suite", "tests.conformance.options")

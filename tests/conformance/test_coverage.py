"""The suite must use every method of the client's interface, so that a new one cannot go untested on a backend."""

import ast
import inspect

import pytest

from shunter.cli.jobs.run import run
from shunter.cli.studies.tune import tune
from shunter.client.jobs import Capability, Jobs
from shunter.client.studies import Studies
from shunter.optimizer import OptimizerClient
from shunter.trainer import TrainerClient
from tests.conformance import options, suite

INTERFACES = {
    "jobs": [Jobs, *Capability.__subclasses__()],
    "studies": [Studies],
    "client": [TrainerClient],
    "optimizer": [OptimizerClient],
}
"""By the name that the suite gives to an instance."""


@pytest.mark.parametrize("variable", INTERFACES)
def test_the_suite_uses_every_method(variable):
    methods = {
        name
        for cls in INTERFACES[variable]
        for name, member in vars(cls).items()
        if not name.startswith("_") and (callable(member) or isinstance(member, property))
    }
    attributes = (node for node in ast.walk(ast.parse(inspect.getsource(suite))) if isinstance(node, ast.Attribute))
    used = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == variable}
    assert methods and methods - used == set()


def test_the_suite_uses_every_option_of_run_and_tune():
    words = {node.value for node in ast.walk(ast.parse(inspect.getsource(options))) if isinstance(node, ast.Constant)}
    flags = {flag for command in (run, tune) for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    # A site gives these two to every command.
    assert {flag for flag in flags if flag.startswith("--")} - words <= {"--backend", "--namespace"}

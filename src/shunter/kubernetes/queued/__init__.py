"""Drivers for the kinds whose pods others make."""

from shunter.kubernetes.driver import Driver, Surroundings
from shunter.kubernetes.install.scope import Scope
from shunter.kubernetes.queued.family import Family
from shunter.kubernetes.queued.gated import PodDriver
from shunter.kubernetes.queued.suspended import FrameworkDriver


def drivers(surroundings: Surroundings) -> list[Driver]:
    options = surroundings.options
    frameworks = Scope.of(options).frameworks
    family = Family(surroundings, frameworks)
    made: list[Driver] = [FrameworkDriver(surroundings, each, family) for each in frameworks]
    return [*made, PodDriver(surroundings, family)] if options.handles("pod") else made

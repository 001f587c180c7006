"""The values that a parameter may take."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from shunter.model.errors import InvalidInputError

__all__ = ["CategoricalSearchSpace", "ContinuousSearchSpace", "Distribution", "IntegerSearchSpace", "Search"]


class Distribution(Enum):
    UNIFORM = "uniform"
    LOG_UNIFORM = "logUniform"
    NORMAL = "normal"
    LOG_NORMAL = "logNormal"


@dataclass
class ContinuousSearchSpace:
    """Both ends are included. A normal distribution has its mean in the middle, and three deviations to each end."""

    min: float
    max: float
    distribution: Distribution = Distribution.UNIFORM
    step: float | None = None


@dataclass
class IntegerSearchSpace:
    """Both ends are included."""

    min: int
    max: int
    distribution: Distribution = Distribution.UNIFORM
    step: int | None = None


@dataclass
class CategoricalSearchSpace:
    choices: list[Any]


SearchSpace = ContinuousSearchSpace | IntegerSearchSpace | CategoricalSearchSpace


class Search:
    @staticmethod
    def uniform(min: float, max: float, step: float | None = None) -> ContinuousSearchSpace:
        return ContinuousSearchSpace(min, max, Distribution.UNIFORM, step)

    @staticmethod
    def loguniform(min: float, max: float, step: float | None = None) -> ContinuousSearchSpace:
        return ContinuousSearchSpace(min, max, Distribution.LOG_UNIFORM, step)

    @staticmethod
    def normal(min: float, max: float, step: float | None = None) -> ContinuousSearchSpace:
        return ContinuousSearchSpace(min, max, Distribution.NORMAL, step)

    @staticmethod
    def lognormal(min: float, max: float, step: float | None = None) -> ContinuousSearchSpace:
        return ContinuousSearchSpace(min, max, Distribution.LOG_NORMAL, step)

    @staticmethod
    def integer(min: int, max: int, step: int | None = None, *, log: bool = False) -> IntegerSearchSpace:
        return IntegerSearchSpace(min, max, Distribution.LOG_UNIFORM if log else Distribution.UNIFORM, step)

    @staticmethod
    def choice(values: Iterable[Any]) -> CategoricalSearchSpace:
        """Of numbers, text, booleans and None. The function gets the very value."""
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise InvalidInputError(f"Search.choice takes a list of values, not a {type(values).__name__}")
        # A set's order differs from one process to the next, and a seed must repeat a study.
        return CategoricalSearchSpace(sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values))

"""Searches that look at no result. A suggestion costs no more as trials pile up.

Optuna has these too, but its samplers build the whole grid, or go over every earlier trial for each new one.
"""

import hashlib
import math

from shunter.model.study import Study
from shunter.model.trials import Suggestion, Trial
from shunter.tuning.search.searcher import Pause
from shunter.tuning.search.space import Parameters, Space


class _Blind:
    def __init__(self, study: Study) -> None:
        self._space = Space(study)

    def tell(self, trial: Trial) -> None:
        pass


class Random(_Blind):
    def ask(self, number: int) -> Suggestion:
        return Suggestion(self._space.draw(self._space.chance(number)))


class Grid(_Blind):
    """In shuffled order, as in Katib, so that a study which ends early has still varied every parameter.

    It gives the first point that no trial has, since numbers do not tell that: a trial may have been cut short or
    deleted, or made by Katib in an order of its own.
    """

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._size = math.prod(axis.size for axis in self._space.axes)
        self._trial_at: dict[tuple[int, ...], int] = {}
        self._position = 0
        """Every point before it has a trial."""

    def tell(self, trial: Trial) -> None:
        try:
            point = self._point_of(trial.parameters)
        except (KeyError, ValueError):  # One that Katib made need not be on the grid.
            return
        if not trial.interrupted:
            self._trial_at[point] = trial.number
        elif self._trial_at.get(point) == trial.number:
            del self._trial_at[point]
            self._position = 0

    def ask(self, number: int) -> Suggestion | Pause:
        while self._position < self._size:
            rest, parameters = _shuffled(self._position, self._size, self._space.seed), {}
            for axis in self._space.axes:
                rest, index = divmod(rest, axis.size)
                parameters[axis.name] = axis.value_number(index)
            if self._point_of(parameters) not in self._trial_at:
                return Suggestion(parameters)
            self._position += 1
        return Pause.EXHAUSTED

    def _point_of(self, parameters: Parameters) -> tuple[int, ...]:
        return tuple(axis.index_of(parameters[axis.name]) for axis in self._space.free)


class Sobol(_Blind):
    def __init__(self, study: Study) -> None:
        from scipy.stats import qmc

        super().__init__(study)
        self._sequence = qmc.Sobol(len(self._space.free), seed=self._space.chance())
        self._latest = self._sequence.random(1)[0]

    def ask(self, number: int) -> Suggestion:
        sequence = self._sequence
        if number != sequence.num_generated - 1:
            if number < sequence.num_generated:
                sequence.reset()
            if number > sequence.num_generated:
                sequence.fast_forward(number - sequence.num_generated)
            self._latest = sequence.random(1)[0]
        return Suggestion(self._space.at(self._latest))


def _shuffled(index: int, size: int, seed: int) -> int:
    """A permutation of `range(size)` that needs no list: a Feistel network, applied until it lands within range."""
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            noise = hashlib.shake_128(f"{seed:x} {turn} {right:x}".encode()).digest(bits // 8 + 1)
            left, right = right, (left ^ int.from_bytes(noise)) % (1 << bits)
        if (index := left << bits | right) < size:
            return index

"""The ProbePlanner of ops/probe_planner.h, for a graph whose values are a framework's own objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from whynan._core import ProbePlanner, Risk, dtype_named


class Facts(NamedTuple):
    dtype: int
    is_scalar: bool = False
    constant: float | None = None
    is_checked: bool = False


class Planner:
    """A value is a Python number, or anything that `describe` takes."""

    def __init__(self, describe: Callable[[Any], Facts]) -> None:
        self._describe = describe
        self._native = ProbePlanner()
        self._values: list[Any] = []
        self._numbers: dict[int, int] = {}  # by identity, since not every value has a hash

    def add_op(self, neutral_name: str, operands: Iterable[Any], results: Iterable[Any]) -> int:
        return self._native.add_op(
            neutral_name, [*map(self._number, operands)], [*map(self._number, results)]
        )

    def add_results(self, values: Iterable[Any]) -> None:
        for value in values:
            self._native.add_result(self._number(value))

    def probes_of(self, op: int) -> list[Any]:
        return [self._values[number] for number in self._native.probes_of(op)]

    def outcome_leaves(self, value: Any) -> bool:
        return self._native.outcome_leaves(self._number(value))

    def risk(self) -> Risk:
        return self._native.risk()

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            is_number = isinstance(value, int | float)
            facts = Facts(dtype_named("float64"), True, float(value)) if is_number else self._describe(value)
            self._numbers[id(value)] = self._native.add_value(*facts)
            self._values.append(value)
        return self._numbers[id(value)]

"""Checks for a strategy's settings. Each raises ArgumentError."""

import numbers

from .._checks import real
from .._errors import ArgumentError


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
            raise ArgumentError(f"{name} must be a whole number of at least 1, got {count!r}")


def check_range(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low <= real(name, value) <= high:
        raise ArgumentError(f"{name} must be from {low} to {high}, got {value!r}")

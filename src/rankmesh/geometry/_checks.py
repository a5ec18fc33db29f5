"""Argument checks whose errors name the argument, the value and what is allowed."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def integer(name: str, value: Any) -> int:
    """`value` as a plain int. NumPy's integers pass; bools and floats do not."""
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")


def at_least(name: str, value: object, minimum: int) -> int:
    """`value` as an int that is `minimum` or more."""
    number = integer(name, value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def below(name: str, value: object, stop: int) -> int:
    """`value` as an int in `[0, stop)`."""
    number = integer(name, value)
    if not 0 <= number < stop:
        raise ValueError(f"{name} must be in [0, {stop}), got {number}")
    return number


def items(name: str, values: Iterable[_T], of: str = "integers") -> tuple[_T, ...]:
    """`values` as a tuple. Text is refused, though it can be iterated."""
    if not isinstance(values, str | bytes):
        try:
            iterator = iter(values)
        except TypeError:
            pass
        else:
            return tuple(iterator)
    raise TypeError(f"{name} must be a sequence of {of}, got {reprlib.repr(values)}")


def indices(name: str, values: Iterable[object], stop: int | None = None) -> tuple[int, ...]:
    """`values` as ints in `[0, stop)`, with no upper limit if `stop` is None."""
    numbers: tuple[Any, ...] = items(name, values)
    # Rank lists can be a million long, so the usual case builds no label per element.
    if (
        set(map(type, numbers)) == {int}
        and min(numbers) >= 0
        and (stop is None or max(numbers) < stop)
    ):
        return numbers
    if stop is None:
        return tuple(at_least(f"{name}[{i}]", value, 0) for i, value in enumerate(numbers))
    return tuple(below(f"{name}[{i}]", value, stop) for i, value in enumerate(numbers))


def distinct(name: str, values: Sequence[object]) -> None:
    """Refuse a sequence that holds a value twice."""
    if len(set(values)) == len(values):
        return
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{value!r} is repeated in {name}; each may appear only once")
        seen.add(value)

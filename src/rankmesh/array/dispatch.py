"""Which of our functions stands in for each of NumPy's."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def implements(*originals: Any) -> Callable[[F], F]:
    """The function gets the arguments that the program gave to any of the `originals`.

    An original is a NumPy function, a generalized ufunc such as `np.matmul`, or a method of all
    ufuncs such as `np.ufunc.accumulate`, whose first argument is then the ufunc.
    """

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register

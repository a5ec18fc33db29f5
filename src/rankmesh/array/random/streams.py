"""What a generator remembers: its key, and how many calls it has served."""

from typing import Any, Self

import numpy as np

from rankmesh.array.making import Placing
from rankmesh.array.operands import as_plain
from rankmesh.array.random.drawing import Call, Law, draw
from rankmesh.array.ranks import Over
from rankmesh.buffers.dtypes import Array
from rankmesh.geometry import integer

_KEY_WORDS = 4


class Streams:
    def __init__(self, seed: np.random.SeedSequence, over: Over = None) -> None:
        self._key: tuple[int, ...] = tuple(seed.generate_state(_KEY_WORDS).tolist())
        self._calls = self._children = 0
        self._over = over

    @property
    def state(self) -> Array:
        """A few integers for a checkpoint. Assigning them resumes the draws, on any ranks."""
        return np.array([*self._key, self._calls, self._children], np.int64)

    @state.setter
    def state(self, state: Any) -> None:
        words = np.asarray(as_plain(state))
        if words.shape != (_KEY_WORDS + 2,) or words.dtype.kind not in "iu" or words.min() < 0:
            raise ValueError(f"state must be what a generator's state was, not {words!r}")
        *key, self._calls, self._children = words.tolist()
        self._key = tuple(key)

    def spawn(self, n_children: int) -> list[Self]:
        """New generators, which are independent of this one and of each other."""
        if (count := integer("n_children", n_children)) < 0:
            raise ValueError(f"n_children must not be negative, and is {count}")
        first, self._children = self._children, self._children + count
        seeds = [np.random.SeedSequence(self._key, spawn_key=[first + n]) for n in range(count)]
        return [type(self)(seed, self._over) for seed in seeds]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_over": None}  # A communicator cannot be pickled.

    def __copy__(self, memo: object = None) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    __deepcopy__ = __copy__

    def _call(self, name: str) -> Call:
        return Call(name, self._key, self._calls, self._over)

    def _draw(self, name: str, law: Law, size: Any, placing: Placing, out: Any = None) -> Any:
        result = draw(self._call(name), law, size, out, placing)
        self._calls += 1
        return result

    def _numpys(
        self, name: str, parameters: Any, size: Any, placing: Placing, out: Any = None, **more: Any
    ) -> Any:
        """Draws by NumPy's method of that name, to which `more` goes as it is."""

        def sampler(stream: np.random.Generator, *values: Any, size: int | None) -> Any:
            return getattr(stream, name)(*values, size=size, **more)

        return self._draw(name, Law(sampler, parameters, [*more.values()]), size, placing, out)

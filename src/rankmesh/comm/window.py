"""An array on each rank, which all ranks of a communicator read and write without its help."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from rankmesh import _native
from rankmesh._native import Dtype, Op, WindowArrays, find_site
from rankmesh.buffers.buffer import as_output, describe_array
from rankmesh.buffers.dtypes import Array, DType, encode_dtype
from rankmesh.buffers.ops import name_foreign_op
from rankmesh.comm.window_indexing import Selection, runs_at, values_for, view_at
from rankmesh.comm.window_opening import OpenWindow, Part, open_window
from rankmesh.core.arguments import flag, rank_in, shape_and_dtype
from rankmesh.diagnostics.failures import name_failure
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.windows.contract import Accumulation, bytes_of, replace
from rankmesh.errors import UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rankmesh.comm.communicator import Communicator

_OPS: dict[str, tuple[Op, Any]] = {
    "sum": (Op.sum, np.add),
    "prod": (Op.prod, np.multiply),
    "min": (Op.min, np.minimum),
    "max": (Op.max, np.maximum),
    "and": (Op.and_, np.bitwise_and),
    "or": (Op.or_, np.bitwise_or),
    "xor": (Op.xor, np.bitwise_xor),
    "replace": (Op.none, None),
}
_CODES = {name: op.value for name, (op, _) in _OPS.items()}


class Window:
    """An array on each rank, which any rank can access while its owner does something else.

    `comm.window` makes it. An `index` is any of NumPy's, into the array of the `rank` named. Every
    access is complete when it returns. `accumulate`, `fetch_add` and `compare_swap` are atomic
    with respect to each other, element by element; `get` and `put` are not.

    Attributes:
        rank: This process's place among its ranks.
        size: How many ranks it has.
        dtype: That of every rank's array.
        shapes: The shape of each rank's array.
    """

    __module__ = "rankmesh"
    dtype: DType

    def __init__(self, comm: Communicator, shape: int | Iterable[int], dtype: DTypeLike) -> None:
        def make_part() -> Part:
            extents, self.dtype = shape_and_dtype(shape, dtype)
            encode_dtype(self.dtype)
            if self.dtype.subdtype or not self.dtype.itemsize:
                raise TypeError(f"dtype must have a size and no shape, and is {self.dtype!r}")
            np.empty((0,) * len(extents))  # Raises for more axes than NumPy allows.
            nbytes = math.prod(extents) * self.dtype.itemsize
            return Part(f"window(dtype={self.dtype})", nbytes, extents)

        opened = open_window(comm, make_part)
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.shapes: tuple[tuple[int, ...], ...] = tuple(opened.details)
        self._open: OpenWindow | None = opened
        self._name = opened.comm.name
        self._views: dict[int, Array | None] = {}
        self._fast: WindowArrays | None = None
        self._locks: dict[tuple[int, bool], AbstractContextManager[None]] = {}
        native = opened.memory.native
        self._fence = opened.comm.fence if native else None  # Shared memory needs no more.
        if native and encode_dtype(self.dtype)[0] not in (Dtype.opaque, Dtype.bfloat16):
            self._fast = WindowArrays(native, self.dtype, self.shapes)

    @property
    def name(self) -> str:
        """Shown in errors and `rankmesh status`. Setting it affects this rank only."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = self._live().comm.name = name

    @property
    def local(self) -> Array:
        """This rank's array, which starts as zeros."""
        return self.view(self.rank)

    def view(self, rank: int) -> Array:
        """That rank's array itself. Across hosts only this rank's own can be had."""
        view = self._view(rank_in(self.size, rank, "rank"))
        if view is None:
            raise UnsupportedError(
                f"{self._name!r} is on MPI, where a rank has a view of only its own array; "
                "use get and put"
            )
        return view[...]  # A new object, whose shape and flags are the caller's to change.

    def get(self, rank: int, index: Any = ..., *, out: Any = None) -> Any:
        """A copy of `array[index]` of that rank, in `out` if that is given."""
        if (fast := self._fast) and (found := fast.get(rank, index, out)) is not None:
            return found
        rank, selection = self._select("get", rank, index)
        if (view := self._view(rank)) is not None:
            is_view = np.may_share_memory(chosen := view[index], view)
            result = np.array(chosen, self.dtype, order="C", copy=is_view or None)
        else:
            result = np.empty(selection.shape, self.dtype)
            runs = selection.runs(self.dtype.itemsize)
            self._live().memory.read("get", rank, runs, bytes_of(result))
        if out is None:
            return result[()] if selection.is_scalar else result
        target = as_output(out, 2**63)
        if (target.array.dtype, target.array.shape) != (result.dtype, result.shape):
            selected = describe_array(result.dtype, result.shape)
            raise ValueError(f"out is {target.spec}, and the index selects {selected}")
        target.array[...] = result
        target.write_back()
        return out

    def put(self, x: Any, rank: int, index: Any = ...) -> None:
        """`array[index] = x` on that rank."""
        if (fast := self._fast) and fast.put(x, rank, index):
            return
        rank, selection = self._select("put", rank, index)
        values, memory = self._values("put", rank, x, selection), self._live().memory
        if (view := self._view(rank)) is not None:
            view[index] = values
            memory.sync()
        elif selection.is_basic:
            memory.write("put", rank, selection.runs(self.dtype.itemsize), bytes_of(values))
        else:
            positions, values = _merged(selection.positions(), values.reshape(-1), None)
            memory.write("put", rank, runs_at(positions, 1, values.itemsize), bytes_of(values))

    def accumulate(self, x: Any, rank: int, index: Any = ..., op: str = "sum") -> None:
        """Atomically combines `x` into `array[index]` of that rank.

        `op` is "sum", "prod", "min", "max", "and", "or", "xor" or "replace". An element that the
        index names several times gets each of its values, as with `np.add.at`.
        """
        code = _CODES.get(op) if type(op) is str else None
        if (fast := self._fast) and code is not None and fast.accumulate(x, rank, index, code):
            return
        rank, selection = self._select("accumulate", rank, index)
        ufunc, how = self._accumulation(op)
        values, memory = self._values("accumulate", rank, x, selection), self._live().memory
        if (view := self._view(rank)) is not None and memory.native:
            with np.errstate(all="ignore"), memory.updating("accumulate", rank):
                if ufunc is None:
                    view[index] = values
                elif selection.is_basic:
                    ufunc(there := view_at(view, index), values, out=there)
                else:
                    ufunc.at(view, index, values)
            return
        values = values.reshape(-1)
        if selection.is_basic:
            runs = selection.runs(values.itemsize)
        else:
            positions, values = _merged(selection.positions(), values, ufunc)
            runs = runs_at(positions, 1, values.itemsize)
        memory.accumulate("accumulate", rank, runs, values, how._replace(fetches=False))

    def fetch_add(self, x: Any, rank: int, index: Any = ...) -> Any:
        """Atomically adds `x` to `array[index]` of that rank, and gives what was there before."""
        if (fast := self._fast) and (before := fast.fetch_add(x, rank, index)) is not None:
            return before
        rank, selection = self._select("fetch_add", rank, index, is_distinct=True)
        _, how = self._accumulation("sum")
        values = self._values("fetch_add", rank, x, selection).reshape(-1)
        runs = selection.runs(values.itemsize)
        before = self._live().memory.accumulate("fetch_add", rank, runs, values, how)
        return _shaped(before, selection)

    def compare_swap(self, expected: Any, desired: Any, rank: int, index: Any = ...) -> Any:
        """Atomically stores `desired` in each element that has the bits of `expected`.

        It gives what was there before, which equals `expected` where it has stored.
        """
        fast = self._fast
        if fast and (before := fast.compare_swap(expected, desired, rank, index)) is not None:
            return before
        rank, selection = self._select("compare_swap", rank, index, is_distinct=True)
        old = self._values("compare_swap", rank, expected, selection, "expected").reshape(-1)
        new = self._values("compare_swap", rank, desired, selection, "desired").reshape(-1)
        starts = selection.positions() * self.dtype.itemsize
        before = self._live().memory.compare_swap("compare_swap", rank, starts, old, new)
        return _shaped(before, selection)

    def lock(self, rank: int, *, shared: bool = False) -> AbstractContextManager[None]:
        """For `with`: the lock on that rank's array, which one rank holds, or many if `shared`.

        It keeps out only those who take it too. If a holder is lost, a wait raises `PeerError`.
        """
        if type(rank) is not int or not 0 <= rank < self.size or type(shared) is not bool:
            rank, shared = rank_in(self.size, rank, "rank"), flag(shared, "shared")
        if (lock := self._locks.get(key := (rank, shared))) is None:
            memory = self._live().memory
            lock = memory.locking("lock", rank, shared)
            if memory.native:  # It checks the window whenever it is entered.
                self._locks[key] = lock
        return lock

    def fence(self) -> None:
        """Collective: afterwards every rank sees all that any rank wrote before it."""
        if fence := self._fence:
            fence()
            return
        comm, memory, _ = self._live()
        memory.sync()
        comm.fence()
        memory.sync()

    def free(self) -> None:
        """Collective. A rank's memory goes back to the system once no array refers to it."""
        self._close(is_collective=True)

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """After an error it waits for nobody, since the others may never come."""
        self._close(is_collective=kind is None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"window {self._name!r} cannot be pickled: it belongs to this process")

    def __repr__(self) -> str:
        own = describe_array(self.dtype, self.shapes[self.rank])
        state = f"{own} on rank {self.rank} of {self.size}" if self._open else "freed"
        return f"<Window {self._name!r}: {state}>"

    def _close(self, is_collective: bool) -> None:
        opened, self._open, self._fast, self._fence = self._open, None, None, None
        self._views, self._locks = {}, {}
        if opened:
            opened.close(is_collective)

    def _live(self) -> OpenWindow:
        if self._open is None:
            raise ValueError(f"window {self._name!r} has been freed")
        return self._open

    def _view(self, rank: int) -> Array | None:
        if rank not in self._views:
            data = self._live().memory.view(rank)
            typed = None if data is None else np.ndarray(self.shapes[rank], self.dtype, data)
            self._views[rank] = typed
        return self._views[rank]

    def _name_failure(self, call: str, rank: int) -> str:
        own = self._live().comm.group[self.rank]
        return name_failure(f"{call}(rank={rank})", self._name, name_site(*find_site()), own)

    def _select(
        self, call: str, rank: int, index: Any, is_distinct: bool = False
    ) -> tuple[int, Selection]:
        rank = rank_in(self.size, rank, "rank")
        self._live().memory.require_usable(call, rank)
        try:
            selection = Selection(self.shapes[rank], index)
        except IndexError as error:
            array = describe_array(self.dtype, self.shapes[rank])
            problem = f"rank {rank} has {array}, and {error}"
            raise IndexError(f"{self._name_failure(call, rank)}: {problem}") from None
        if is_distinct and not selection.is_basic:
            positions = selection.positions()
            if len(np.unique(positions)) < len(positions):
                problem = "the index names an element twice, which only accumulate takes"
                raise ValueError(f"{self._name_failure(call, rank)}: {problem}")
        return rank, selection

    def _values(
        self, call: str, rank: int, x: Any, selection: Selection, argument: str = "x"
    ) -> Array:
        try:
            return values_for(x, self.dtype, selection.shape, argument)
        except (TypeError, ValueError, OverflowError) as error:
            error.args = (f"{self._name_failure(call, rank)}: {error}",)
            raise

    def _accumulation(self, op: object) -> tuple[Any, Accumulation]:
        name = name_foreign_op(op) or op
        if not isinstance(name, str) or name not in _OPS:
            raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, not {op!r}")
        code, ufunc = _OPS[name]
        if ufunc is None:
            return None, Accumulation(self.dtype, replace)
        if _native.folded_dtype(encode_dtype(self.dtype)[0], code) is Dtype.none:
            raise TypeError(f"op {name!r} does not take the window's dtype, {self.dtype}")

        def combine(there: Array, operand: Array) -> Any:
            with np.errstate(all="ignore"):
                return ufunc(there, operand)

        return ufunc, Accumulation(self.dtype, combine, code)


def _shaped(flat: Array, selection: Selection) -> Any:
    return flat[0] if selection.is_scalar else flat.reshape(selection.shape)


def _merged(positions: Array, values: Array, ufunc: Any) -> tuple[Array, Array]:
    """Each position once, as MPI needs: with its values combined, or else with the last of them."""
    order = np.argsort(positions, kind="stable")
    distinct, first, counts = np.unique(positions[order], return_index=True, return_counts=True)
    if ufunc is None or len(distinct) == len(positions):
        return distinct, values[order[first + counts - 1]]
    with np.errstate(all="ignore"):
        return distinct, ufunc.reduceat(values[order], first, dtype=values.dtype)

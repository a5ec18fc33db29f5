"""The steps of a GradientSync.

Whatever a rank has added, it reduces every bucket, and only then do the ranks check whether the
step counts. So their collectives match even when their gradients do not, and a bucket can start
before anyone knows.
"""

import contextlib
import functools
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from rankmesh.buffers.array_kinds import ArrayKind, array_kind_of, restore, view_of
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.buffers.ops import OPS_BY_NAME, folded_dtype
from rankmesh.buffers.trees import flatten, unflatten
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.jit.detection import is_tracer, is_tracing
from rankmesh.comm.trees import is_traced_tree
from rankmesh.diagnostics.wording import name_error
from rankmesh.errors import Error, PeerError
from rankmesh.geometry import integer
from rankmesh.gradients.agreement import Account, find_mismatch, gather_accounts, report_change
from rankmesh.gradients.buckets import GradientSpec, GradientSpecs
from rankmesh.gradients.compression import Compression, RandomK, check_compression
from rankmesh.gradients.schedule import Schedule
from rankmesh.gradients.state import TENSORS, find_unusable, read_state, write_state
from rankmesh.gradients.trees import Name, name_at, names_in_pytrees, plain_name
from rankmesh.gradients.whole_steps import WholeSteps
from rankmesh.gradients.wire import Wire

Tree = TypeVar("Tree")


class _Step:
    """What has been added since the last `wait`."""

    def __init__(self) -> None:
        self.added: dict[Name, bool] = {}  # False for a None.
        # Copies of those that fit no bucket, as all do in the first step.
        self.unplaced: dict[Name, Array] = {}
        # What `restore` needs, for all but NumPy's arrays.
        self.kinds: dict[Name, tuple[ArrayKind, Any]] = {}
        self.pytree_names = ""


class GradientSync:
    """Reduces the same named gradients over `comm`'s ranks, step after step.

    Every rank makes one, with the same arguments and in the same order as its other `dup`s of
    `comm`. A step is either `reduce(tree)`, or `add` for each gradient and then `wait`.

    Args:
        op: "mean", "sum" or, without compression, any other named operation.
        bucket_bytes: The most that is reduced at once, unless one gradient is larger.
        compression: "float16", "bfloat16", "int8", `TopK(fraction)` or `RandomK(fraction)`.
            What a step leaves out is carried into the next.
    """

    __module__ = "rankmesh.gradients"

    def __init__(
        self,
        comm: Communicator,
        *,
        op: str = "mean",
        bucket_bytes: int = 25 * 2**20,
        compression: Compression = None,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a Communicator, not {comm!r}")
        # First, so that a rank that refuses its arguments has still made as many as the others.
        own = comm.dup()
        own.name = f"{comm.name}/gradients"
        self._wire = Wire(own, op)
        self._failure = ""
        self._peer: tuple[int, str] | None = None  # The rank and cause, if that was a PeerError.
        with self._ending_on_failure():
            _check_settings(op, bucket_bytes, compression)
        self._bucket_bytes, self._compression = int(bucket_bytes), compression
        self._lock = threading.Lock()
        self._schedule: Schedule | None = None
        self._whole_steps: WholeSteps | None = None  # From when there is a schedule.
        self._step = _Step()
        self._steps = 0
        self._loaded: dict[Name, Array] = {}  # Carried error that has no bucket yet.
        self._tensors: set[Name] = set()

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has handed to the communicator, with scales and indices."""
        return self._wire.bytes_sent

    def reduce(self, tree: Tree) -> Tree:
        """A whole step on nested dicts, lists, tuples and JAX's pytrees. A None stays None."""
        with self._lock:
            self._check_usable()
            self._check_between_steps("reduce")
            if self._compression is None and is_tracing() and is_traced_tree(tree):
                # In a dict, since a list by itself would be an array.
                return self._wire.comm.all_reduce({0: tree}, self._wire.op)[0]
            reduced: Tree = self._try_whole_step(tree)
            if reduced is not NotImplemented:
                return reduced
            try:
                leaves, skeleton = flatten(tree)
                self._step.pytree_names = names_in_pytrees(leaves)
                self._add([(name_at(path), leaf) for path, leaf in leaves], is_finishing=True)
            except BaseException as error:
                if self._failure or not isinstance(error, Exception):
                    self._end(error)
                else:
                    with contextlib.suppress(Error):  # The others hear why, and stay in step.
                        self._finish(refusal=error)
                raise
            reduced = unflatten(skeleton, iter(self._finish().values()))
            if self._whole_steps:
                self._whole_steps.accept(tree)
            return reduced

    def add(self, name: Name, grad: Any) -> None:
        """Copies in a gradient, and starts the buckets that are full. It waits for nobody."""
        with self._lock:
            self._check_usable()
            self._add([(name, grad)], is_finishing=False)
            if self._schedule and self._schedule.multi_stage:
                with self._ending_on_failure():
                    self._schedule.poll()

    def wait(self) -> dict[Any, Any]:
        """Collective: ends the step, and gives each name's result in the order added."""
        with self._lock:
            self._check_usable()
            self._try_whole_step(NotImplemented)
            return self._finish()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's carried error, as the last completed step left it."""
        with self._lock:
            carried = self._schedule.carried() if self._schedule else self._loaded
            return write_state(self._steps, carried, self._tensors)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces this rank's carried error. A gradient that has none there starts from zero."""
        steps, carried, tensors = read_state(state)
        with self._lock:
            self._check_between_steps("load_state_dict")
            if self._schedule is None:
                self._loaded, self._tensors = carried, tensors
            elif unusable := find_unusable(carried, self._schedule.specs, self._compression):
                raise unusable
            else:
                self._schedule.load(carried)
            self._steps = steps

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"<GradientSync {self._wire.comm.name!r}: {settings}>"

    def _try_whole_step(self, tree: Any) -> Any:
        if not (self._whole_steps and self._schedule):
            return NotImplemented
        try:
            reduced = self._whole_steps.reduce(tree)
        except BaseException as error:
            self._end(error)
            raise
        if reduced is not NotImplemented:
            self._steps += 1
            self._wire.bytes_sent += self._schedule.nbytes
        return reduced

    def _add(self, named: Iterable[tuple[Any, Any]], is_finishing: bool) -> None:
        step, schedule = self._step, self._schedule
        added, placements = step.added, schedule.placements if schedule else {}
        for name, given in named:
            try:
                bucket, view, shape, dtype = placements[name]
            except (KeyError, TypeError):
                name, bucket = plain_name(name), None
            if name in added:
                raise ValueError(f"gradient {name!r} has been added twice in this step")
            if given is None:
                added[name] = False
                continue
            grad = given if type(given) is np.ndarray else self._view_of(name, given)
            if bucket is None or grad.shape != shape or grad.dtype != dtype:
                self._check_reducible(name, grad)
                step.unplaced[name], added[name] = grad.copy(), True
                continue
            view[...] = grad
            added[name] = True
            bucket.missing -= 1
            if not bucket.missing and schedule:
                with self._ending_on_failure():
                    schedule.start_full(self._steps, is_finishing)

    def _view_of(self, name: Name, grad: Any) -> Array:
        array_kind = array_kind_of(grad)
        if array_kind is ArrayKind.JAX and is_tracer(grad):
            raise TypeError(
                f"gradient {name!r} is traced by JAX, and only `reduce` without compression takes "
                "those; return the gradients from the jitted function first"
            )
        is_counted = type(grad) is bool and self._wire.op == "sum"  # As all_reduce does.
        array = view_of(int(grad) if is_counted else grad, array_kind, f"gradient {name!r}")
        self._check_reducible(name, array)
        self._step.kinds[name] = array_kind, None if array_kind is ArrayKind.TORCH else grad
        return array

    def _finish(self, refusal: Exception | None = None) -> dict[Any, Any]:
        step, self._step = self._step, _Step()
        with self._ending_on_failure():
            outcome = self._conclude(step, refusal)
        if isinstance(outcome, Exception):
            raise outcome
        for name, (array_kind, like) in step.kinds.items():
            outcome[name] = restore(outcome[name], array_kind, like)
        return {name: outcome.get(name) for name in step.added}

    def _conclude(self, step: _Step, refusal: Exception | None) -> dict[Name, Any] | Exception:
        """Returns the errors after which all ranks are still in step, and raises the others."""
        if self._schedule is None:
            if problem := self._make_schedule(step, refusal):
                return problem
            if self._schedule is None:
                return {}
        schedule = self._schedule
        deviates = bool(refusal or step.unplaced or any(each.missing for each in schedule.buckets))
        results = schedule.finish(self._steps)
        overflows = not all(bucket.is_finite for bucket in schedule.lossy)
        # RandomK's choice follows from the count, which a checkpoint may have set on some ranks.
        steps = self._steps if isinstance(self._compression, RandomK) else 0
        shared = steps ^ zlib.crc32(step.pytree_names.encode()) << 30
        record_hash = np.array([deviates, overflows, shared, -shared], np.int64)
        any_deviates, any_overflows, most, least = self._wire.comm.all_reduce(record_hash, "max")
        if any_deviates or most != -least:
            specs = self._specs_of(step)
            mismatch = find_mismatch(self._wire.comm, self._accounts(step, specs, refusal))
            return mismatch or report_change(schedule.specs, specs)
        if any_overflows:
            # The carried error takes no part, so it stays right whether or not the step is used.
            return results | schedule.reduce_without_loss()
        for bucket in schedule.lossy:
            bucket.commit()
        self._steps += 1
        return results

    def _make_schedule(self, step: _Step, refusal: Exception | None) -> Exception | None:
        """A step that fails, or that has no gradients, fixes nothing."""
        specs = self._specs_of(step)
        if specs and not refusal:
            refusal = find_unusable(self._loaded, specs, self._compression)
        accounts = self._accounts(step, specs, refusal)
        if problem := refusal or find_mismatch(self._wire.comm, accounts):
            return problem
        if specs:
            in_order = {name: specs[name] for name in accounts[0].gradients}
            schedule = Schedule(self._wire, in_order, self._bucket_bytes, self._compression)
            schedule.load(self._loaded)
            for name, (bucket, view, _, _) in schedule.placements.items():
                view[...] = step.unplaced.pop(name)
                bucket.missing = 0
            self._schedule, self._loaded = schedule, {}
            if self._compression is None:
                self._whole_steps = WholeSteps(self._wire.dup(), self._wire.op, self._bucket_bytes)
            self._tensors = {
                name for name, (array_kind, _) in step.kinds.items() if array_kind in TENSORS
            }
        return None

    def _specs_of(self, step: _Step) -> GradientSpecs:
        placements = self._schedule.placements if self._schedule else {}
        arrays = {
            name: step.unplaced[name] if name in step.unplaced else placements[name][1]
            for name, is_array in step.added.items()
            if is_array
        }
        return {name: GradientSpec(array.dtype, array.shape) for name, array in arrays.items()}

    def _accounts(
        self, step: _Step, specs: GradientSpecs, refusal: Exception | None
    ) -> list[Account]:
        settings = self._settings() | {"names in pytrees": step.pytree_names}
        if isinstance(self._compression, RandomK):
            settings["steps"] = str(self._steps)
        return gather_accounts(self._wire.comm, settings, specs, refusal)

    def _settings(self) -> dict[str, str]:
        return {
            "op": repr(self._wire.op),
            "bucket_bytes": repr(self._bucket_bytes),
            "compression": repr(self._compression),
        }

    def _check_reducible(self, name: Name, grad: Array) -> None:
        if not _can_reduce(grad.dtype, op := self._wire.op):
            raise TypeError(
                f"gradient {name!r} has dtype {grad.dtype}, which op {op!r} cannot reduce"
            )

    def _check_between_steps(self, call: str) -> None:
        if self._step.added:
            raise ValueError(f"{call} cannot come between add and wait; call wait() first")

    def _check_usable(self) -> None:
        if self._failure:
            message = (
                f"this GradientSync was cut short by {self._failure}\n"
                "Make a new one, and give it this one's state_dict()."
            )
            # A program that recovers from lost ranks catches only PeerError.
            raise PeerError(message, *self._peer) if self._peer else Error(message)

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise

    def _end(self, error: BaseException) -> None:
        """This rank is out of step. Freeing tells the others, who would wait for it."""
        if not self._failure:
            self._failure = name_error(error)
            self._peer = (error.rank, error.cause) if isinstance(error, PeerError) else None
        self._wire.free()


@functools.lru_cache(maxsize=256)
def _can_reduce(dtype: DType, op: str) -> bool:
    try:
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        folded_dtype(buffer_of(np.empty(0, native)), OPS_BY_NAME[op])
    except TypeError:
        return False
    return True


def _check_settings(op: object, bucket_bytes: object, compression: object) -> None:
    if not (isinstance(op, str) and op in OPS_BY_NAME):
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"op must be one of {', '.join(map(repr, OPS_BY_NAME))}, not {op!r}"
        )
    if integer("bucket_bytes", bucket_bytes) < 1:
        raise ValueError(f"bucket_bytes must be at least 1, not {bucket_bytes}")
    check_compression(compression, op)

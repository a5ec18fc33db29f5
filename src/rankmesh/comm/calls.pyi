"""What each call gives, for type checkers: it depends on the kind of `x`, and on the flags.

No overload takes `x: Any`, since mypy would then find NumPy's own types ambiguous and give Any.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.ops import ReduceOp
from rankmesh.comm.collectives import Collectives
from rankmesh.comm.messages import Messages, Source, Tag
from rankmesh.comm.objects import ObjectCollectives
from rankmesh.core.arguments import Wildcard
from rankmesh.core.request import Request, Status

class Shaped(Protocol):
    @property
    def shape(self) -> Any: ...

T = TypeVar("T")
A = TypeVar("A", bound=Shaped)
V = TypeVar("V", bound=Shaped | complex)
R = TypeVar("R", bound=Shaped | complex | Mapping[Any, Any])  # Or a tree.
Plain: TypeAlias = Sequence[Any]
Counts: TypeAlias = Iterable[int] | None
No: TypeAlias = Literal[False]
Yes: TypeAlias = Literal[True]

class Calls(Collectives, ObjectCollectives, Messages):
    @overload
    def barrier(self, *, async_op: No = ...) -> None: ...
    @overload
    def barrier(self, *, async_op: Yes) -> Request[None]: ...
    @overload
    def barrier(self, *, async_op: bool = ...) -> Any: ...
    @overload
    def broadcast(
        self, x: Plain | None = ..., root: int = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def broadcast(
        self, x: R | None, root: int = ..., *, out: Any = ..., async_op: No = ...
    ) -> R: ...
    @overload
    def broadcast(
        self, x: R | None, root: int = ..., *, out: Any = ..., async_op: Yes
    ) -> Request[R]: ...
    @overload
    def broadcast(
        self, x: R | None, root: int = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: Plain | None = ...,
        root: int = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: No = ...,
    ) -> A: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: Yes,
    ) -> Request[A]: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def all_reduce(self, x: R, op: ReduceOp = ..., *, out: Any = ..., async_op: No = ...) -> R: ...
    @overload
    def all_reduce(
        self, x: R, op: ReduceOp = ..., *, out: Any = ..., async_op: Yes
    ) -> Request[R]: ...
    @overload
    def all_reduce(
        self, x: R, op: ReduceOp = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def all_reduce(
        self, x: Plain, op: ReduceOp = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def reduce(
        self, x: R, op: ReduceOp = ..., root: int = ..., *, out: Any = ..., async_op: No = ...
    ) -> R | None: ...
    @overload
    def reduce(
        self, x: R, op: ReduceOp = ..., root: int = ..., *, out: Any = ..., async_op: Yes
    ) -> Request[R | None]: ...
    @overload
    def reduce(
        self, x: R, op: ReduceOp = ..., root: int = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def reduce(
        self, x: Plain, op: ReduceOp = ..., root: int = ..., *, out: Any = ..., async_op: bool = ...
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: No = ...,
    ) -> A: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: Yes,
    ) -> Request[A]: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self,
        x: Plain,
        op: ReduceOp = ...,
        *,
        axis: int = ...,
        counts: Counts = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def scan(
        self, x: V, op: ReduceOp = ..., *, exclusive: No = ..., out: Any = ..., async_op: No = ...
    ) -> V: ...
    @overload
    def scan(
        self, x: V, op: ReduceOp = ..., *, exclusive: bool = ..., out: Any = ..., async_op: No = ...
    ) -> V | None: ...
    @overload
    def scan(
        self, x: V, op: ReduceOp = ..., *, exclusive: bool = ..., out: Any = ..., async_op: Yes
    ) -> Request[V | None]: ...
    @overload
    def scan(
        self,
        x: V,
        op: ReduceOp = ...,
        *,
        exclusive: bool = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def scan(
        self,
        x: Plain,
        op: ReduceOp = ...,
        *,
        exclusive: bool = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def all_gather(
        self,
        x: A,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: Yes,
        async_op: No = ...,
    ) -> tuple[A, list[int]]: ...
    @overload
    def all_gather(
        self,
        x: A,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: No = ...,
    ) -> A: ...
    @overload
    def all_gather(
        self,
        x: A,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: Yes,
    ) -> Request[A]: ...
    @overload
    def all_gather(
        self,
        x: A,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def all_gather(
        self,
        x: complex,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: No = ...,
    ) -> Array: ...
    @overload
    def all_gather(
        self,
        x: Plain | complex,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: Yes,
        async_op: No = ...,
    ) -> tuple[A, list[int]] | None: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: No = ...,
    ) -> A | None: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: Yes,
    ) -> Request[A | None]: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def gather(
        self,
        x: complex,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: No = ...,
    ) -> Array | None: ...
    @overload
    def gather(
        self,
        x: Plain | complex,
        root: int = ...,
        *,
        axis: int = ...,
        recv_counts: Iterable[int] | None = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        x: A,
        *,
        split_axis: int = ...,
        concat_axis: int = ...,
        counts: Counts = ...,
        recv_counts: Counts = ...,
        out: Any = ...,
        return_counts: Yes,
        async_op: No = ...,
    ) -> tuple[A, list[int]]: ...
    @overload
    def all_to_all(
        self,
        x: A,
        *,
        split_axis: int = ...,
        concat_axis: int = ...,
        counts: Counts = ...,
        recv_counts: Counts = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: No = ...,
    ) -> A: ...
    @overload
    def all_to_all(
        self,
        x: A,
        *,
        split_axis: int = ...,
        concat_axis: int = ...,
        counts: Counts = ...,
        recv_counts: Counts = ...,
        out: Any = ...,
        return_counts: No = ...,
        async_op: Yes,
    ) -> Request[A]: ...
    @overload
    def all_to_all(
        self,
        x: A,
        *,
        split_axis: int = ...,
        concat_axis: int = ...,
        counts: Counts = ...,
        recv_counts: Counts = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def all_to_all(
        self,
        x: Plain,
        *,
        split_axis: int = ...,
        concat_axis: int = ...,
        counts: Counts = ...,
        recv_counts: Counts = ...,
        out: Any = ...,
        return_counts: bool = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def broadcast_object(
        self, obj: None = ..., root: int = ..., *, async_op: bool = ...
    ) -> Any: ...
    @overload
    def broadcast_object(self, obj: T | None, root: int = ..., *, async_op: No = ...) -> T: ...
    @overload
    def broadcast_object(self, obj: T | None, root: int = ..., *, async_op: Yes) -> Request[T]: ...
    @overload
    def broadcast_object(self, obj: T | None, root: int = ..., *, async_op: bool = ...) -> Any: ...
    @overload
    def all_gather_object(self, obj: T, *, async_op: No = ...) -> list[T]: ...
    @overload
    def all_gather_object(self, obj: T, *, async_op: Yes) -> Request[list[T]]: ...
    @overload
    def all_gather_object(self, obj: T, *, async_op: bool = ...) -> Any: ...
    @overload
    def gather_object(self, obj: T, root: int = ..., *, async_op: No = ...) -> list[T] | None: ...
    @overload
    def gather_object(
        self, obj: T, root: int = ..., *, async_op: Yes
    ) -> Request[list[T] | None]: ...
    @overload
    def gather_object(self, obj: T, root: int = ..., *, async_op: bool = ...) -> Any: ...
    @overload
    def scatter_object(
        self, objects: None = ..., root: int = ..., *, async_op: bool = ...
    ) -> Any: ...
    @overload
    def scatter_object(
        self, objects: Iterable[T] | None, root: int = ..., *, async_op: No = ...
    ) -> T: ...
    @overload
    def scatter_object(
        self, objects: Iterable[T] | None, root: int = ..., *, async_op: Yes
    ) -> Request[T]: ...
    @overload
    def scatter_object(
        self, objects: Iterable[T] | None = ..., root: int = ..., *, async_op: bool = ...
    ) -> Any: ...
    @overload
    def all_to_all_object(self, objects: Iterable[T], *, async_op: No = ...) -> list[T]: ...
    @overload
    def all_to_all_object(self, objects: Iterable[T], *, async_op: Yes) -> Request[list[T]]: ...
    @overload
    def all_to_all_object(self, objects: Iterable[T], *, async_op: bool = ...) -> Any: ...
    @overload
    def recv(
        self, source: Source = ..., tag: Tag = ..., *, out: A, return_status: No = ...
    ) -> A: ...
    @overload
    def recv(
        self, source: Source = ..., tag: Tag = ..., *, out: A, return_status: Yes
    ) -> tuple[A, Status]: ...
    @overload
    def recv(
        self, source: Source = ..., tag: Tag = ..., *, out: None = ..., return_status: Yes
    ) -> tuple[Any, Status]: ...
    @overload
    def recv(
        self,
        source: Source = ...,
        tag: Tag = ...,
        *,
        out: A | Plain | None = ...,
        return_status: bool = ...,
    ) -> Any: ...
    def send(self, x: Any, dest: int | None, tag: int = ...) -> None: ...
    def isend(self, x: Any, dest: int | None, tag: int = ...) -> Request[None]: ...
    def send_object(self, obj: Any, dest: int | None, tag: int = ...) -> None: ...
    def probe(
        self, source: Source = ..., tag: Tag = ..., *, block: bool = ...
    ) -> Status | None: ...
    @overload
    def irecv(
        self, source: Source = ..., tag: Tag = ..., *, out: A, return_status: No = ...
    ) -> Request[A]: ...
    @overload
    def irecv(
        self, source: Source = ..., tag: Tag = ..., *, out: A, return_status: Yes
    ) -> Request[tuple[A, Status]]: ...
    @overload
    def irecv(
        self, source: Source = ..., tag: Tag = ..., *, out: None = ..., return_status: Yes
    ) -> Request[tuple[Any, Status]]: ...
    @overload
    def irecv(
        self,
        source: Source = ...,
        tag: Tag = ...,
        *,
        out: A | Plain | None = ...,
        return_status: bool = ...,
    ) -> Request[Any]: ...
    @overload
    def sendrecv(
        self,
        x: V,
        *,
        dest: int | None,
        source: int | Wildcard,
        tag: int = ...,
        out: Any = ...,
        async_op: No = ...,
    ) -> V: ...
    @overload
    def sendrecv(
        self,
        x: V,
        *,
        dest: int | None,
        source: Source,
        tag: int = ...,
        out: Any = ...,
        async_op: No = ...,
    ) -> V | None: ...
    @overload
    def sendrecv(
        self,
        x: V,
        *,
        dest: int | None,
        source: Source,
        tag: int = ...,
        out: Any = ...,
        async_op: Yes,
    ) -> Request[V | None]: ...
    @overload
    def sendrecv(
        self,
        x: V,
        *,
        dest: int | None,
        source: Source,
        tag: int = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...
    @overload
    def sendrecv(
        self,
        x: Plain | None,
        *,
        dest: int | None,
        source: Source,
        tag: int = ...,
        out: Any = ...,
        async_op: bool = ...,
    ) -> Any: ...

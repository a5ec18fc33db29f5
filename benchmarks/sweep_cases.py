"""The cases of the sweep: every operation, on every kind of input, in every spelling.

A case is code that both of two ranks run. It sees `x`, `out` and the names that `SETUP` defines.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

PLAIN = "comm.all_reduce(x, out=out)"

SETUP = """
from itertools import count
import numpy as np
import rankmesh as rm

comm = rm.world()
ring = comm.cartesian([2], periodic=True)
inter = comm.intercomm(comm.rank == 0)
peer = 1 - comm.rank
block = np.arange(8, dtype=np.float32).reshape(4, 2) % 2

read_op, np_op = b"max".decode(), np.str_("max")  # Unlike a literal, neither is interned.
np_0, np_1, np_peer = np.int64(0), np.int64(1), np.int64(peer)
count_list, count_tuple, count_array = [1, 3], (1, 3), np.array([1, 3])
arriving = [count_list[comm.rank]] * 2
tags = count()
"""


class Kind(NamedTuple):
    name: str
    code: str
    ndim: int = 2
    reduces: bool = True
    strided_out: bool = False


NOTHING = Kind("none", "None", 0)
FLOAT32 = Kind("float32", "block.copy()")
DTYPES = ("float64", "float16", "int64", "int32", "uint8", "bool", "complex64")
PYTHON_NUMBERS = [
    Kind(f"Python {type(number).__name__}", repr(number), 0) for number in (3, 1.5, True, 1j)
]
ARRAYS_AND_NUMBERS = [
    FLOAT32,
    *(Kind(dtype, f"block.astype('{dtype}')") for dtype in DTYPES),
    Kind("structured", "np.zeros((4, 2), [('id', 'i4'), ('mass', 'f4')])", reduces=False),
    Kind("datetime64", "np.zeros((4, 2), 'datetime64[s]')", reduces=False),
    Kind("1-d", "block[:, 0].copy()", 1),
    Kind("0-d", "np.array(1.5)", 0),
    Kind("strided", "np.tile(block, 2)[:, ::2]", strided_out=True),
    Kind("transposed", "block.T.copy().T"),
    *PYTHON_NUMBERS,
    *(Kind(f"np.{name}", f"np.{name}(1)", 0) for name in ("float32", "float64", "int64", "bool_")),
]
OBJECTS = [
    *PYTHON_NUMBERS[:2],
    Kind("str", "'shard-0.npy'", 0),
    Kind("dict", "{'step': 100, 'loss': 0.25}", 0),
]
TENSORS = [
    Kind(f"{dtype} tensor", f"torch.tensor(block, dtype=torch.{dtype})")
    for dtype in ("float32", "bfloat16")
]
NUMPY_TWINS = dict(
    zip(TENSORS, [FLOAT32, Kind("bfloat16", "block.astype(ml_dtypes.bfloat16)")], strict=True)
)
JAX = Kind("JAX float32", "jnp.asarray(block)")


class Operation(NamedTuple):
    """`code` has gaps: `{}` for each argument list of a spelling, and `{out}`.

    The first spelling is the plainest. The last statement gives the result.
    """

    name: str
    code: str
    async_code: str | None
    spellings: Sequence[str | tuple[str, ...]]
    calls: int = 1
    """A request's start and its wait count as one."""
    reduces: bool = False
    min_ndim: int = 0


def collective(
    name: str, *spellings: str, on: str = "comm", reduces: bool = False, min_ndim: int = 0
) -> Operation:
    start = f"{on}.{name}({{}}" + ("" if name.endswith("_object") else "{out}")
    async_code = f"{start}, async_op=True).wait()"
    return Operation(name, f"{start})", async_code, spellings, 1, reduces, min_ndim)


def messages(on: str, peer: str, np_peer: str) -> list[Operation]:
    """Each rank sends first and then receives, so that a call waits as a collective's does."""
    pairs = [
        (f"x, {peer}", peer),
        (f"x, {peer}, 5", f"{peer}, 5"),
        (f"x=x, dest={peer}, tag=5", f"source={peer}, tag=5"),
        (f"x, {np_peer}, np_1", f"{np_peer}, np_1"),
        (f"x, {peer}, tag := next(tags)", f"{peer}, tag"),
        (f"x, {peer}", "rm.ANY"),
        (f"x, {peer}", f"{peer}, return_status=True"),
    ]
    exchanges = [
        f"x, dest={peer}, source={peer}",
        f"x, dest={peer}, source=rm.ANY, tag=5",
        f"x, dest={np_peer}, source={np_peer}, tag=np_1",
        f"x, dest={peer}, source={peer}, tag=next(tags)",
    ]
    probes = [(sent, wanted, wanted) for sent, wanted in pairs[:-1]]
    prefix = "" if on == "comm" else "intercomm_"
    send, isend = f"{on}.send({{}})", f"sent = {on}.isend({{}})"
    recv, irecv = f"{on}.recv({{}}{{out}})", f"{on}.irecv({{}}{{out}})"
    return [
        Operation(
            f"{prefix}send_recv",
            f"{send}; {recv}",
            f"{isend}; got = {irecv}; sent.wait(); got.wait()",
            pairs,
            calls=2,
        ),
        Operation(
            f"{prefix}wait_all", f"{isend}; rm.wait_all([sent, {irecv}])[1]", None, pairs, calls=2
        ),
        Operation(f"{prefix}probe", f"{send}; {on}.probe({{}}); {recv}", None, probes, calls=3),
        collective("sendrecv", *exchanges, on=on)._replace(name=f"{prefix}sendrecv"),
    ]


OPS = ("x", "x, 'max'", "x=x, op='max'", "x, read_op", "x, np_op", "x, 'mean'")
ROOTS = ("x", "x, 1", "x=x, root=1", "x, np_1")
AXES = ("x, axis=1", "x, axis=-1", "x, axis=np_1")
COUNTS = ("x, counts=count_list", "x, counts=count_tuple", "x, counts=count_array")
FROM_ROOT = "None if comm.rank else x"

BARRIERS = [
    Operation(name, f"{on}.barrier()", f"{on}.barrier(async_op=True).wait()", [()])
    for name, on in [("barrier", "comm"), ("intercomm_barrier", "inter")]
]
OPERATIONS = [
    collective("all_reduce", *OPS, reduces=True),
    collective("reduce", *OPS, "x, 'sum', 1", "x, root=np_1", reduces=True),
    collective("scan", *OPS, "x, exclusive=True", reduces=True),
    collective("reduce_scatter", *OPS, *AXES, *COUNTS, reduces=True, min_ndim=1),
    collective("broadcast", *ROOTS, FROM_ROOT),
    collective("all_gather", "x", "x=x, axis=0", *AXES, "x, return_counts=True"),
    collective("gather", *ROOTS, *AXES, "x, return_counts=True"),
    collective("scatter", *ROOTS, FROM_ROOT, *AXES, *COUNTS, min_ndim=1),
    collective(
        "all_to_all",
        *("x", "x, split_axis=1", "x, split_axis=0, concat_axis=-1"),
        *("x, split_axis=np_1, concat_axis=np_1", *COUNTS),
        *("x, counts=count_list, recv_counts=arriving", "x, counts=count_list, return_counts=True"),
        min_ndim=1,
    ),
    collective("neighbor_all_gather", "x", "x=x", on="ring"),
    collective("neighbor_all_to_all", "[x, x]", "xs=(x, x)", on="ring"),
    *messages("comm", "peer", "np_peer"),
    *messages("inter", "0", "np_0"),
]
OBJECT_OPERATIONS = [
    collective("broadcast_object", "x", "obj=x, root=1", "x, np_1", FROM_ROOT),
    collective("all_gather_object", "x"),
    collective("gather_object", "x", "obj=x, root=1", "x, np_1"),
    collective("scatter_object", "[x, x]", "objects=(x, x), root=1", "[x, x], np_1"),
    collective("all_to_all_object", "[x, x]"),
    Operation(
        "send_recv_object",
        "comm.send_object({}); comm.recv_object({})",
        None,
        [
            ("x, peer", "peer"),
            ("x, np_peer, tag := next(tags)", "np_peer, tag"),
            ("obj=x, dest=peer", "return_status=True"),
        ],
        calls=2,
    ),
]


class Case(NamedTuple):
    code: str
    kind: Kind
    calls: int
    without_out: str
    """The same code, returning the result that `out` has to be shaped like."""

    @property
    def has_out(self) -> bool:
        return self.code != self.without_out


def cases(
    operations: Sequence[Operation], kinds: Sequence[Kind], *, every_spelling: bool = True
) -> Iterator[Case]:
    """The product of these with blocking or not, and `out` or not, less what is not allowed."""
    for operation, kind in product(operations, kinds):
        spellings = operation.spellings if every_spelling else operation.spellings[:1]
        forms = filter(None, (operation.code, operation.async_code))
        for form, spelling in product(forms, spellings):
            arguments = [spelling] if isinstance(spelling, str) else spelling
            plain = form.format(*arguments, out="")
            if _is_allowed(operation, kind, plain):
                yield Case(plain, kind, operation.calls, plain)
                if "{out}" in form and kind is not JAX:
                    code = form.format(*arguments, out=", out=out")
                    yield Case(code, kind, operation.calls, plain)


def _is_allowed(operation: Operation, kind: Kind, code: str) -> bool:
    if operation.reduces and not kind.reduces:
        return False
    if re.search(r"axis=(1|np_1)", code):
        return kind.ndim == 2
    return kind.ndim >= (1 if "axis=" in code else operation.min_ndim)

"""All that native code calls in Python, apart from the methods of plans and of requests."""

from __future__ import annotations

from enum import Enum
from pickle import dumps, loads
from typing import Any

from rankmesh.buffers import array_kinds
from rankmesh.buffers.array_kinds import ArrayKind, array_kind_of, is_array
from rankmesh.buffers.buffer import (
    ArraySpec,
    Buffer,
    as_input,
    as_output,
    describe_array,
    oversized_pickle,
    pickle_fully,
)
from rankmesh.buffers.dtypes import decode_dtype, encode_dtype
from rankmesh.buffers.ops import name_foreign_op, name_function
from rankmesh.buffers.tensors import torch_dtype
from rankmesh.buffers.trees import describe_static, open_node, pickle_containers, plain_key
from rankmesh.comm.base import Base
from rankmesh.comm.jit.detection import (
    belongs_to_jax,
    is_tracing,
    trace_state,
    traced_form,
    warn_if_tracing,
)
from rankmesh.comm.trees import call_on_tree, is_traced_tree, report_trees
from rankmesh.core.arguments import ANY, counts_of, listed, tag_of
from rankmesh.core.request import Request, Status, wait_for_all
from rankmesh.diagnostics.autograd import refuse_tracing, warn_of_cut_gradient
from rankmesh.engines.background import background
from rankmesh.engines.contract import to_raise

__all__ = [
    "ANY",
    "Buffer",
    "Enum",
    "Request",
    "Status",
    "array_kind_of",
    "as_input",
    "as_output",
    "belongs_to_jax",
    "call_on_tree",
    "counts_of",
    "decode_dtype",
    "describe_static",
    "dumps",
    "encode_dtype",
    "is_array",
    "is_traced_tree",
    "is_tracing",
    "listed",
    "loads",
    "name_foreign_op",
    "name_function",
    "open_node",
    "oversized_pickle",
    "pickle_containers",
    "pickle_fully",
    "plain_key",
    "refuse_tracing",
    "report_trees",
    "tag_of",
    "to_raise",
    "trace_state",
    "traced_form",
    "wait_for_all",
    "warn_of_cut_gradient",
]

PLANS_SLOT = vars(Base)["_plans"]
keep_transfer, forget_transfer = background.keep, background.forget
Fields = tuple[Any, ...]  # Of an ArraySpec.


def restore_result(result: Any, array_kind: int, like: Any) -> Any:
    if like is None and array_kind == ArrayKind.JAX:
        warn_if_tracing()
    return array_kinds.restore_result(result, array_kind, like)


def tensor_like(tensor: Any, result: Fields) -> Any:
    spec = ArraySpec(*result)
    return tensor.new_empty(spec.shape, dtype=torch_dtype(spec.dtype))


def wrong_total(counts: list[int], x: Fields, axis: int) -> Exception:
    spec = ArraySpec(*x)
    return ValueError(
        f"counts {counts} add up to {sum(counts)}, and must add up to "
        f"{spec.shape[axis]}, the length of {spec} along axis {axis}"
    )


def wrong_out(out: Fields, result: Fields, free_axis: int) -> Exception:
    found, wanted = ArraySpec(*out), ArraySpec(*result)
    text = describe_array(wanted.dtype, wanted.shape)
    if free_axis >= 0:
        text += f" apart from its length along axis {free_axis}"
    error = ValueError if found.dtype == wanted.dtype else TypeError
    return error(f"out is {found}, and must be {text}")


def too_many_blocks(most: int) -> Exception:
    return ValueError(
        f"a rank can send {most} blocks in one collective, and receive as many. The limit is "
        "1024, or half of the setting chunk_bytes if that is less"
    )


def oversized_tree(nbytes: int, max_bytes: int) -> Exception:
    return ValueError(f"the tree takes {nbytes} bytes, and max_message_bytes allows {max_bytes}")


def not_a_request(item: object) -> Exception:
    return TypeError(
        f"requests must hold Request objects, not {type(item).__name__}; "
        "a call returns one with async_op=True"
    )

"""NumPy's own functions on sharded arrays, which are looked up in `dispatch.FUNCTIONS`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rankmesh.array.dispatch import FUNCTIONS
from rankmesh.array.operands import sharded_among
from rankmesh.array.sharded import ShardedArray, check_out, unwrap
from rankmesh.array.shifted import apply_ufunc


def _as_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_plain, value))
    if not isinstance(value, ShardedArray):
        return value
    plain = np.asarray(value)
    if not value._shard.distribution.is_replicated:  # A write to this copy would be lost.
        plain.flags.writeable = False
    return plain


def _needs_no_gather(args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    arrays = sharded_among([*args, *keywords.values()])
    return bool(arrays) and all(each._needs_no_gather() for each in arrays)


def _leave_to_numpy(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """For a function that we lack, which is only possible if every rank has the whole arrays."""
    if not _needs_no_gather(args, keywords):
        raise TypeError(
            f"{name} is not supported on sharded arrays; apply it to the whole array, which "
            "gather() gives"
        )
    return function(*_as_plain(args), **{key: _as_plain(v) for key, v in keywords.items()})


def _check_not_only_out(name: str, inputs: Iterable[Any]) -> None:
    if not sharded_among(inputs):
        raise TypeError(f"{name} of plain arrays takes no sharded out; assign its result instead")


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    outs = keywords.pop("out", ())
    if outs and not sharded_among(outs) and _needs_no_gather(inputs, keywords):
        plain = {key: _as_plain(value) for key, value in keywords.items()}
        return getattr(ufunc, method)(*_as_plain(inputs), out=outs, **plain)
    if method == "__call__" and not ufunc.signature and ufunc not in FUNCTIONS:
        return _call_on_elements(ufunc, inputs, outs, keywords)
    name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
    _check_not_only_out(name, [*inputs, *keywords.values()])
    given = {**keywords, "out": outs[0]} if outs else keywords
    if method == "__call__" and ufunc in FUNCTIONS:
        return FUNCTIONS[ufunc](*inputs, **given)
    if method != "__call__" and getattr(np.ufunc, method) in FUNCTIONS:
        return FUNCTIONS[getattr(np.ufunc, method)](ufunc, *inputs, **given)
    return _leave_to_numpy(name, getattr(ufunc, method), inputs, given)


def _call_on_elements(
    ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    def call(*parts: Any, **out: Any) -> Any:
        masks = {"where": parts[-1]} if len(parts) > ufunc.nin else {}
        return ufunc(*parts[: ufunc.nin], **out, **masks, **keywords)

    operands = [*inputs, keywords.pop("where")] if "where" in keywords else inputs
    targets = [None if out is None else check_out(out)._shard for out in outs]
    shards = apply_ufunc(ufunc.__name__, call, [unwrap(each) for each in operands], targets)
    results = [
        ShardedArray(shard) if out is None else out
        for shard, out in zip(shards, outs or [None] * len(shards), strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    ours = FUNCTIONS.get(function)
    if ours is None:
        return _leave_to_numpy(name, function, args, keywords)
    if isinstance(keywords.get("out"), ShardedArray):
        _check_not_only_out(name, [*args, *(v for key, v in keywords.items() if key != "out")])
    return ours(*args, **keywords)

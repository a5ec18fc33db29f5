"""all_reduce, reduce and broadcast of a tree, where native/calls/tree_calls.cpp leaves them here.

That is with `out`, as a request, under a JAX transformation, and for the wording of errors.
"""

from __future__ import annotations

import contextlib
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from rankmesh._native import Kind, Op, find_site
from rankmesh.buffers.array_kinds import array_kind_of, view_of
from rankmesh.buffers.buffer import Buffer, as_input, as_output, buffer_of, describe_array
from rankmesh.buffers.ops import folded_dtype, name_function, parse_op
from rankmesh.buffers.trees import flatten, name_path, open_node, unflatten
from rankmesh.core.arguments import rank_in
from rankmesh.core.request import Request, chain_request
from rankmesh.diagnostics.calls import Purpose, table_of_calls
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.composite import Steps, Task, Together, Verdict
from rankmesh.errors import Error, MismatchError

if TYPE_CHECKING:
    from rankmesh.comm.communicator import Communicator

_MOST_SHOWN = 5
_MISSING = "missing"
_NO_LIMIT = 2**63  # Each call checks its own.


class _Account(NamedTuple):
    """One rank's call."""

    call: str
    site: str
    leaves: dict[str, str]
    identity: bytes = b""  # Its proposal for the communicator of a request's leaves.


def is_traced_tree(tree: Any) -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and any(isinstance(leaf, jax.core.Tracer) for _, leaf in flatten(tree)[0]))


def call_on_tree(
    comm: Communicator,
    kind: Kind,
    x: Any,
    op: Any,
    root: Any,
    out: Any,
    is_async: bool,
    error: BaseException | None,
) -> Any:
    """`error` is what native code has met in reading the tree."""
    with comm._refusing(kind, Purpose.ARRAYS):
        comm._engine_for(kind)
        if error and not isinstance(error, Exception):
            raise error
        if is_traced := is_traced_tree(x):
            if out is not None or is_async:
                raise TypeError("a traced tree takes neither out nor async_op")
        else:
            root = None if kind is Kind.all_reduce else rank_in(comm.size, root, "root")
            account = None if kind is Kind.broadcast else _account(kind, x, op, root)
            if error:
                for name, leaf in _named_leaves(x).items():  # Theirs names the leaf.
                    as_input(0 if leaf is None else leaf, _NO_LIMIT, name, lazy=True)
                raise error
            targets = None if out is None else _targets(out)
            if account and targets is not None and root in (None, comm.rank):
                _require_fit(targets, _results_of(x, op))
    if is_traced:
        return _call_traced(comm, kind, x, op, root)

    def finish(result: Any) -> Any:
        return result if targets is None or result is None else _fill(out, targets, result)

    if kind is Kind.broadcast:
        started = comm.broadcast(x if comm.rank == root else None, root, async_op=is_async)
        return chain_request(started, finish) if is_async else finish(started)
    assert account
    if is_async:
        return _start(comm, account, x, op, root, finish)
    return finish(_reduce(comm, x, op, root))


def report_trees(comm: Communicator, x: Any, op: Any, root: Any) -> NoReturn:
    """All ranks have found that their digests differ."""
    account = _account(Kind.all_reduce if root is None else Kind.reduce, x, op, root)
    accounts = comm._objects(Kind.all_gather, account, purpose=Purpose.tree_report)
    empty = f"ranks disagree on the empty containers of a tree on {comm.name!r}"
    raise _find_mismatch(comm, accounts) or MismatchError(_listed(comm, empty, accounts))


def _reduce(comm: Communicator, x: Any, op: Any, root: int | None, **options: Any) -> Any:
    return (
        comm.all_reduce(x, op, **options) if root is None else comm.reduce(x, op, root, **options)
    )


def _read(name: str, leaf: Any, code: Op) -> tuple[Buffer, Any]:
    """It, and the dtype of its result."""
    x = as_input(
        int(leaf) if type(leaf) is bool and code is Op.sum else leaf, _NO_LIMIT, name, True
    )
    native = x if x.array.dtype.isnative else buffer_of(x.array.view(x.array.dtype.newbyteorder()))
    try:
        folded = folded_dtype(native, code)
    except TypeError as error:
        raise TypeError(str(error).replace("and x has", f"and {name} has")) from None
    return x, x.array.dtype if folded == native.array.dtype else folded


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = flatten(tree)[0]
    named = {name_path(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("two keys of the tree cannot be told apart by their repr")
    return named


def _account(kind: Kind, x: Any, op: Any, root: int | None) -> _Account:
    code = parse_op(op)
    name = name_function(op)[0].decode() if code is Op.custom else code.name.rstrip("_")
    leaves = {
        path: "None" if leaf is None else str(_read(path, leaf, code)[0].spec)
        for path, leaf in _named_leaves(x).items()
    }
    call = f"{kind.name}(a tree, op={name}{'' if root is None else f', root={root}'})"
    return _Account(call, name_site(*find_site()), leaves)


def _listed(comm: Communicator, title: str, accounts: Sequence[_Account], *texts: str) -> str:
    rows = zip(
        texts or [each.call for each in accounts], (each.site for each in accounts), strict=True
    )
    return f"{title}\n{table_of_calls(dict(enumerate(rows)), comm.group.ranks)}"


def _find_mismatch(comm: Communicator, accounts: Sequence[_Account]) -> MismatchError | None:
    if len({each.call for each in accounts}) > 1:
        return MismatchError(_listed(comm, f"ranks disagree on a call of {comm.name!r}", accounts))
    reports: list[str] = []
    for name in dict.fromkeys(name for each in accounts for name in each.leaves):
        if len(set(texts := [each.leaves.get(name, _MISSING) for each in accounts])) > 1:
            title = f"ranks disagree on {name} in {accounts[0].call} on {comm.name!r}"
            reports.append(
                _listed(comm, title, accounts, *texts) if len(reports) < _MOST_SHOWN else name
            )
    if others := reports[_MOST_SHOWN:]:
        reports[_MOST_SHOWN:] = [f"and on {len(others)} more: {', '.join(others):.400}"]
    return MismatchError("\n".join(reports)) if reports else None


def _targets(out: Any) -> dict[str, Buffer]:
    if isinstance(out, list | tuple) or not open_node(out):
        raise TypeError(f"x is a tree, so out must be one too, and not {type(out).__name__}")
    return {
        name_path(path): as_output(leaf, _NO_LIMIT, name_path(path, "out"))
        for path, leaf in flatten(out)[0]
        if leaf is not None
    }


def _results_of(x: Any, op: Any) -> dict[str, str]:
    code, leaves = parse_op(op), _named_leaves(x).items()
    read = {name: _read(name, leaf, code) for name, leaf in leaves if leaf is not None}
    return {name: describe_array(dtype, each.array.shape) for name, (each, dtype) in read.items()}


def _require_fit(targets: dict[str, Buffer], results: dict[str, str]) -> None:
    for name in targets | results:
        found, due = str(targets[name].spec) if name in targets else _MISSING, results.get(name)
        if found != due:
            raise ValueError(f"out{name[1:]} is {found}, and must be {due or _MISSING}")


def _fill(out: Any, targets: dict[str, Buffer], result: Any) -> Any:
    leaves = _named_leaves(result).items()
    arrays = {name: view_of(x, array_kind_of(x), name) for name, x in leaves if x is not None}
    _require_fit(targets, {name: describe_array(x.dtype, x.shape) for name, x in arrays.items()})
    for name, target in targets.items():
        target.array[...] = arrays[name]
        target.write_back()
    return out


def _start(
    comm: Communicator, account: _Account, x: Any, op: Any, root: int | None, finish: Any
) -> Request[Any]:
    """The leaves go on a communicator of their own, since they start only once the ranks agree."""
    leaves, skeleton = flatten(x)
    names = [name_path(path) for path, _ in leaves]
    account = account._replace(identity=comm._next_identity("tree"))
    agreeing = comm._objects(Kind.all_gather, account, purpose=Purpose.tree_request, async_op=True)
    given, requests = dict(zip(names, (leaf for _, leaf in leaves), strict=True)), {}

    def steps() -> Steps[None]:
        try:
            yield _all_done(comm, [agreeing])
        finally:
            with contextlib.suppress(Error):  # This task raises it, so it needs no warning.
                if agreeing.done():
                    agreeing.wait()
        if mismatch := _find_mismatch(comm, accounts := agreeing.wait()):
            raise Verdict(mismatch)
        # One rank's, since the ranks' counts of such calls differ once one has refused its own.
        with _private(comm, accounts[0].identity) as own:
            for name in sorted(name for name in names if given[name] is not None):
                requests[name] = _reduce(own, given[name], op, root, async_op=True)
        yield _all_done(own, requests.values())

    def result(_: None) -> Any:
        reduced = [requests[name].wait() if name in requests else None for name in names]
        return finish(unflatten(skeleton, iter(reduced)) if root in (None, comm.rank) else None)

    return Request(Task(comm._engine, steps(), lambda: account.call), result)


def _private(comm: Communicator, identity: bytes) -> Communicator:
    """From its engine, which a task keeps alive even if `comm` has been freed."""
    from rankmesh.comm.communicator import Communicator

    engine = comm._engine.derive(range(comm.size), identity)
    engine.label = f"{comm.name}/tree"
    return Communicator(engine, identity)


def _all_done(comm: Communicator, requests: Iterable[Request[Any]]) -> Together:
    return Together(comm._engine, [transfer for each in requests if (transfer := each._transfer)])


def _call_traced(comm: Communicator, kind: Kind, x: Any, op: Any, root: Any) -> Any:
    """One call for each dtype. The shape of an empty array carries a digest of the keys."""
    jnp = sys.modules["jax"].numpy
    leaves, skeleton = flatten(x)
    arrays = {
        name_path(path): jnp.asarray(int(leaf) if type(leaf) is bool and op == "sum" else leaf)
        for path, leaf in leaves
        if leaf is not None
    }
    groups: dict[str, list[str]] = {}
    for name in sorted(arrays):  # A function need not work element by element.
        groups.setdefault(name if callable(op) else str(arrays[name].dtype), []).append(name)
    specs = {name: (array.shape, str(array.dtype)) for name, array in arrays.items()}
    digest = zlib.crc32(
        repr([(name, specs.get(name)) for name in sorted(_named_leaves(x))]).encode()
    )
    comm.all_reduce(jnp.zeros((0, digest >> 1), "uint8") + 0)
    for names in groups.values():
        parts = [arrays[name] for name in names]
        whole = jnp.concatenate([part.ravel() for part in (*parts, parts[0].ravel()[:0])])
        whole = whole.reshape(parts[0].shape) if len(parts) == 1 else whole
        if kind is Kind.broadcast:
            result = comm.broadcast(whole, root)
        else:
            result = _reduce(comm, whole, op, None if kind is Kind.all_reduce else root)
        start = 0
        for name, part in zip(names, parts, strict=True) if result is not None else ():
            arrays[name] = result.ravel()[start : (start := start + part.size)].reshape(part.shape)
    if kind is Kind.reduce and comm.rank != root:
        return None
    return unflatten(skeleton, (arrays.get(name_path(path)) for path, _ in leaves))

"""`einsum`: sums within each operand, and then products of two at a time."""

import itertools
import math
import operator
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rankmesh.array import reductions
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import whole_on
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.contraction import Labels, Term, contract
from rankmesh.array.products.diagonals import diagonal_of
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, placed
from rankmesh.buffers.dtypes import DType

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.einsum)
@taking_plain_arrays
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Any:
    """Einstein summation. Whatever `optimize` is, it multiplies by pairs, smallest result first."""
    given: Any
    if operands and isinstance(operands[0], str):
        given, arrays = operands[0], operands[1:]
    else:
        given = (*operands[1::2], *operands[len(operands) // 2 * 2 :])
        arrays = operands[:-1:2]
    with Call("einsum", *arrays, subscripts=given, dtype=dtype) as call:
        subscripts = given if isinstance(given, str) else _spelled(given, len(arrays))
        samples = [np.ones((1,) * len(each.shape), each.dtype) for each in call.operands]
        if dtype is None and isinstance(out, ShardedArray):
            dtype = np.result_type(out.dtype, *samples)
        # This also finds whatever is wrong with the subscripts.
        wanted = np.einsum(subscripts, *samples, dtype=dtype, order=order, casting=casting).dtype
        terms, labels = _parse(subscripts, call.operands)
    return deliver(contract_all(terms, labels, wanted, call.tag), out, casting)


def _spelled(lists: Sequence[Sequence[Any]], count: int) -> str:
    def letter(item: Any) -> str:
        if item is not ... and not 0 <= operator.index(item) < len(_LETTERS):
            raise ValueError(f"a subscript must be from 0 to {len(_LETTERS) - 1}, not {item}")
        return "..." if item is ... else _LETTERS[item]

    words = ["".join(map(letter, each)) for each in lists]
    return "->".join([",".join(words[:count]), *words[count:]])


def _parse(subscripts: str, shards: Sequence[Shard]) -> tuple[list[Term], Labels]:
    """The axes of an ellipsis are labelled by numbers, counted from its end."""

    def labels_of(word: str, ndim: int) -> Labels:
        before, _, after = word.partition("...")
        return (*before, *range(len(before) + len(after) - ndim, 0), *after)

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    words = zip(inputs.split(","), shards, strict=True)
    terms = [_without_repeats(Term(x, labels_of(word, len(x.shape)))) for word, x in words]
    lengths: dict[Hashable, int] = {}
    for label, length in (pair for each in terms for pair in each.lengths.items()):
        if length != 1 and lengths.setdefault(label, length) != length:
            name = repr(label) if isinstance(label, str) else "an axis of '...'"
            raise ValueError(f"einsum has lengths {lengths[label]} and {length} for {name}")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1))
    stack = {label for each in terms for label in each.labels if isinstance(label, int)}
    return terms, labels_of(output, len(output.replace("...", "")) + len(stack))


def _without_repeats(term: Term) -> Term:
    shard, labels = term
    for i, j in itertools.combinations(range(len(labels)), 2):
        if labels[i] == labels[j]:
            if shard.shape[i] != shard.shape[j]:
                raise ValueError(f"{labels[i]!r} names unequal axes of shape {shard.shape}")
            rest = (*labels[:i], *labels[i + 1 : j], *labels[j + 1 :], labels[i])
            return _without_repeats(Term(diagonal_of(shard, 0, i, j), rest))
    return term


def contract_all(terms: Sequence[Term], labels: Labels, dtype: DType, tag: int) -> Shard:
    terms = [each.without_broadcast_axes(terms) for each in terms]
    lengths = {label: n for each in terms for label, n in each.lengths.items()}

    def kept(*chosen: int) -> Labels:
        """Those labels of the chosen terms that the result or another term still needs."""
        needed = set(labels).union(*(t.labels for i, t in enumerate(terms) if i not in chosen))
        return tuple(dict.fromkeys(k for i in chosen for k in terms[i].labels if k in needed))

    terms = [_summed(each, kept(i), dtype) for i, each in enumerate(terms)]
    if len(terms) == 1:
        shard = terms[0].shard.transpose([terms[0].labels.index(label) for label in labels])
        shard = shard._replace(local=shard.local.astype(dtype, copy=False))
        return shard if labels else placed(shard, whole_on(shard.ranks.size, ()), tag)
    while len(terms) > 2:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(lengths[label] for label in kept(*pair)))
        terms[i] = Term(contract(terms[i], terms[j], kept(i, j), dtype, tag), kept(i, j))
        del terms[j]
    return contract(terms[0], terms[1], labels, dtype, tag)


def _summed(term: Term, kept: Labels, dtype: DType) -> Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    if not axes:
        return term
    total = reductions.reduce(term.shard, "einsum", np.add, axes, dtype)
    return Term(reductions.drop_axes(total, axes), kept)

"""The product of two arrays whose axes have labels, as in `einsum`. Every product is one.

The *work* is the space with an axis for each label, and each rank multiplies within one box of it.
The boxes follow the blocks of the result or of an operand, whichever moves least. That array stays
where it is, and the operands' missing parts are fetched in *panels*. If the boxes cut an *inner*
label, which the result lacks, the ranks' partial products are added up at the end.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, Shape, without_replicas
from rankmesh.array.operands import is_split
from rankmesh.array.placing import evened
from rankmesh.array.products.calls import first_split
from rankmesh.array.products.stacks import is_small
from rankmesh.array.reductions import combine
from rankmesh.array.shards import Shard, fetch, placed
from rankmesh.buffers.dtypes import Array, DType

Labels: TypeAlias = tuple[Hashable, ...]
Layout: TypeAlias = tuple[Distribution, Labels]

PANEL_BYTES = 2**25
_PANELS_PER_BLOCK = 4  # Beyond that many, BLAS loses time to packing the other operand again.
_PRODUCTS_PER_MOVE = 64  # Moving an element takes about as long as so many multiplications.


class Term(NamedTuple):
    shard: Shard
    labels: Labels

    @property
    def lengths(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.shard.shape, strict=True))

    def indexed(self, keys: dict[Hashable, Any]) -> "Term":
        if not keys.keys() & set(self.labels):
            return self
        index = tuple(keys.get(label, slice(None)) for label in self.labels)
        kept = tuple(label for label in self.labels if not isinstance(keys.get(label), int))
        return Term(self.shard.view(index), kept)

    def without_broadcast_axes(self, others: Sequence["Term"]) -> "Term":
        longer = {label for each in others for label, n in each.lengths.items() if n != 1}
        return self.indexed({k: 0 for k, n in self.lengths.items() if n == 1 and k in longer})


def contract(
    a: Term, b: Term, labels: Labels, dtype: DType, tag: int, result: Distribution | None = None
) -> Shard:
    """A label occurs once in a term, and is the result's or both terms'. The result's broadcast."""
    a, b = a.without_broadcast_axes([b]), b.without_broadcast_axes([a])
    ranks, lengths = a.shard.ranks, a.lengths | b.lengths
    if result is None:
        result = _distribution_for(a, b, labels, tuple(lengths[each] for each in labels))
        blocks = [t.shard.distribution.tiles.largest for t in (a, b) if is_split(t.shard)]
        largest = result.tiles.largest
        if largest > max(blocks, default=largest) and not is_small((largest,), dtype):
            result = evened(ranks, result)  # As in `x[:3] @ x.T`, where one rank has those rows.
    if 0 in lengths.values():
        return Shard(ranks, result, np.zeros(result.block_shape(ranks.rank), dtype))
    carry = np.dtype(np.float32) if dtype == np.float16 else dtype
    layouts = (result, labels), (a.shard.distribution, a.labels), (b.shard.distribution, b.labels)
    work, panels = _plan(layouts, max(PANEL_BYTES // carry.itemsize, 1))
    partials = _partials_of(work, len(labels))
    total = np.empty(partials.block_shape(ranks.rank), carry)
    _multiply_in_panels(a, b, labels, work, panels, total, tag)
    if partials.shape[-1] == 1:
        with np.errstate(all="ignore"):  # An error here or below would reach only some ranks.
            total = total.astype(dtype, copy=False)
        return placed(Shard(ranks, partials, total).view((..., 0)), result, tag)

    def add(parts: Array) -> Any:
        return parts.sum(-1, carry, keepdims=True)

    kept = result.with_axes([*range(len(labels)), None], (*result.shape, 1))
    with np.errstate(all="ignore"):
        added = combine([Shard(ranks, partials, total)], (len(labels),), add, kept, dtype, tag)
    return placed(added.view((..., 0)), result, tag)


def _distribution_for(a: Term, b: Term, labels: Labels, shape: Shape) -> Distribution:
    """The split of the first operand that has one, with its own blocks where they still fit."""
    model, other = (a, b) if first_split([a.shard, b.shard]) is a.shard else (b, a)
    ranks, own = model.shard.ranks, model.shard.distribution
    if not labels or not is_split(model.shard):
        return ranks.distribute(shape, {})
    cut = {name: (*model.labels, None)[axis] for name, axis in own.cuts_to_inherit.items()}
    inner = [axis for axis, label in enumerate(model.labels) if label not in labels]
    is_whole = (own.stops - own.starts == own.shape)[own.holds][:, inner].all()
    if own.cuts and is_whole and set(cut.values()) <= set(labels):
        return _aligned((own, model.labels), labels, shape)
    free = [label for label in other.labels if label not in model.labels] or labels
    longest = max(map(labels.index, free), key=shape.__getitem__)
    cuts = {name: labels.index(each) if each in labels else longest for name, each in cut.items()}
    return ranks.distribute(shape, cuts)


@lru_cache(maxsize=256)
def _aligned(layout: Layout, labels: Labels, shape: Shape) -> Distribution:
    """The same boxes along the labels in common, and whole along the others."""
    distribution, own = layout
    return distribution.with_axes([own.index(e) if e in own else None for e in labels], shape)


def _volumes(starts: Array, stops: Array, distribution: Distribution) -> Any:
    return np.maximum(stops - starts, 0).prod(axis=1, dtype=float) * distribution.holds


def _largest(distribution: Distribution) -> float:
    return float(_volumes(distribution.starts, distribution.stops, distribution).max())


def _missing(own: Distribution, needs: Distribution) -> float:
    """The most elements that any rank has to fetch."""
    common = _volumes(np.maximum(own.starts, needs.starts), np.minimum(own.stops, needs.stops), own)
    return float((_volumes(needs.starts, needs.stops, needs) - common * needs.holds).max())


def _space(*layouts: Labels) -> Labels:
    """The work's labels, which begin with the result's."""
    return tuple(dict.fromkeys(label for labels in layouts for label in labels))


@lru_cache(maxsize=256)
def _plan(
    layouts: tuple[Layout, Layout, Layout], panel: int
) -> tuple[Distribution, list[dict[Hashable, slice]]]:
    """The work's boxes and its panels, for the layouts of the result and of both operands."""
    space = _space(*(labels for _, labels in layouts))
    lengths = {k: n for own, labels in layouts for k, n in zip(labels, own.shape, strict=True)}
    (result, outer), shape = layouts[0], tuple(lengths[label] for label in space)
    block = max([_largest(own) for own, _ in layouts if not own.is_replicated], default=0)

    def needs(work: Distribution) -> list[Distribution]:
        return [_aligned((work, space), labels, own.shape) for own, labels in layouts]

    def cost(work: Distribution) -> float:
        products, *parts = needs(work)
        if _largest(products) > max(block, _largest(result), panel):
            return math.inf
        moved = sum(_missing(own, part) for (own, _), part in zip(layouts[1:], parts, strict=True))
        is_partial = any(map(work.is_cut, range(len(outer), len(space))))
        moved += 2 * _largest(products) if is_partial else _missing(products, result)
        return moved + _largest(work) / _PRODUCTS_PER_MOVE

    choices = [_aligned((without_replicas(own), labels), space, shape) for own, labels in layouts]
    work = min(choices, key=cost)
    pairs = zip(layouts[1:], needs(work)[1:], strict=True)
    fetched = [(labels, _largest(part)) for (own, labels), part in pairs if not own.covers(part)]
    count = math.ceil(sum(size for _, size in fetched) / max(panel, block / _PANELS_PER_BLOCK))
    uncut = [label for axis, label in enumerate(space) if not work.is_cut(axis)]

    def held(label: Hashable) -> float:
        return sum(n / min(count, lengths[label]) if label in own else n for own, n in fetched)

    useful = [label for label in uncut if any(label in own for own, _ in fetched)]
    if count < 2 or not useful:
        return work, [{}]
    label = min(useful, key=held)  # In a tie it is one of the result's, which needs no adding.
    step = -(-lengths[label] // count)
    return work, [{label: slice(at, at + step)} for at in range(0, lengths[label], step)]


@lru_cache(maxsize=256)
def _partials_of(work: Distribution, ndim: int) -> Distribution:
    """The result's axes, and a last one with an element for each piece of the inner labels."""
    numbers: dict[bytes, int] = {}
    pieces = np.zeros((len(work.holds), 1), np.int64)
    for rank in np.flatnonzero(work.holds):
        pieces[rank] = numbers.setdefault(work.starts[rank, ndim:].tobytes(), len(numbers))
    starts = np.hstack([work.starts[:, :ndim], pieces])
    stops = np.hstack([work.stops[:, :ndim], pieces + 1])
    return Distribution((*work.shape[:ndim], len(numbers)), starts, stops, work.holds, {})


def _multiply_in_panels(
    a: Term,
    b: Term,
    labels: Labels,
    work: Distribution,
    panels: Sequence[dict[Hashable, slice]],
    total: Array,
    tag: int,
) -> None:
    space = _space(labels, a.labels, b.labels)
    is_added = not panels[0].keys() <= set(labels)
    scratch = np.empty_like(total) if is_added else total

    def part_of(term: Term, panel: dict[Hashable, slice]) -> Array:
        source = term.indexed(panel).shard
        whole = tuple(None if label in panel else label for label in term.labels)
        return fetch(source, _aligned((work, space), whole, source.shape), tag)

    fixed = [None if panels[0].keys() & set(t.labels) else part_of(t, {}) for t in (a, b)]
    for number, panel in enumerate(panels):
        x, y = (part_of(t, panel) if p is None else p for t, p in zip((a, b), fixed, strict=True))
        index: Any = (*(panel.get(label, slice(None)) for label in labels), 0, ...)
        with sharing_errors(a.shard.ranks.comm):  # Such as an overflow under `np.errstate`.
            if total.size:
                _multiply(x, a.labels, y, b.labels, (scratch if number else total)[index], labels)
            if is_added and number:
                total += scratch
        del x, y


def _multiply(x: Array, of_x: Labels, y: Array, of_y: Labels, out: Array, labels: Labels) -> None:
    batch = [label for label in labels if label in of_x and label in of_y]
    rows = [label for label in labels if label not in of_y]
    columns = [label for label in labels if label not in of_x]
    inner = [label for label in of_x if label not in labels]
    inner.sort(key=lambda label: -abs(x.strides[of_x.index(label)]))  # So they merge in place.

    def turned(array: Array, own: Labels, first: list[Hashable], last: list[Hashable]) -> Array:
        return array.transpose([own.index(label) for label in (*batch, *first, *last)])

    def matrices(array: Array, count: int) -> Array:
        stack, rest = array.shape[: len(batch)], array.shape[len(batch) :]
        return array.reshape(*stack, math.prod(rest[:count]), -1)

    if out.dtype.kind != "m":  # A duration's factor stays a number.
        x, y = x.astype(out.dtype, copy=False), y.astype(out.dtype, copy=False)
    x, y = turned(x, of_x, rows, inner), turned(y, of_y, inner, columns)
    out = turned(out, labels, rows, columns)
    if not inner:
        new_axes = tuple(range(len(batch), x.ndim))
        np.multiply(x[(..., *[None] * len(columns))], np.expand_dims(y, new_axes), out=out)
    elif batch and not (rows or columns) and x.strides[-1] != x.itemsize:
        # Unlike `matmul`, this reads them in the order of their memory.
        axes = list(range(x.ndim))
        np.einsum(x, axes, y, axes, axes[: len(batch)], out=out)
    else:
        flat = matrices(out, len(rows))
        np.matmul(matrices(x, len(rows)), matrices(y, len(inner)), out=flat)
        if not np.may_share_memory(flat, out):
            out[...] = flat.reshape(out.shape)

"""From and to anything with a shape, a dtype and slicing, such as h5py's and Zarr's arrays.

Each rank that touches the dataset has one box of it, which it takes in slabs of whole chunks.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import Any, Unpack

import numpy as np

from rankmesh.array import exchange
from rankmesh.array.agreement import agree, refusing, sharing_errors
from rankmesh.array.distribution import (
    Distribution,
    Shape,
    whole_corners,
    whole_on,
    without_replicas,
)
from rankmesh.array.making import Maker, Placing
from rankmesh.array.planner import Tiles, Where, part
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, bind, tiled
from rankmesh.array.storage.sharing import (
    Access,
    access_of,
    check_same_addresses,
    check_writable,
    flush,
    several_writers,
)
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.wording import name_ranks, table
from rankmesh.errors import MismatchError


def read(dataset: Any, **placing: Unpack[Placing]) -> ShardedArray:
    """Collective: a copy of the dataset. If some ranks pass None, one other reads it all."""
    maker = Maker("read", **placing)
    ranks, comm = maker.ranks, maker.ranks.comm
    with maker.checking():
        own = None if dataset is None else access_of(dataset)
    agree(comm, "read()")
    accesses = _compare(comm, own)
    first = min(accesses)
    with maker.checking():
        array = maker.allocate(maker.distribute(accesses[first].shape), accesses[first].dtype)
    target, tag = array._shard, maker.finish(array)

    if len(accesses) == comm.size:
        with sharing_errors(comm):
            box = maker.box(target.distribution)
            for slab in _slabs(box, accesses[comm.rank]) if target.is_filled else ():
                inside = [
                    slice(s.start - b.start, s.stop - b.start)
                    for s, b in zip(slab, box, strict=True)
                ]
                part(target.local, inside)[...] = _take(dataset, slab)
        return array
    for tiles, turn in _rounds(whole_on(comm.size, array.shape, first), accesses, comm.rank):
        with sharing_errors(comm):
            values = [] if turn is None else [_take(dataset, turn)]
        bind(ranks, tag, tiled(target), (tiles, values), array.dtype).run()
    return array


def _take(dataset: Any, slab: Where) -> Array:
    values = dataset[slab]
    if np.ma.is_masked(values):
        raise ValueError(f"the dataset has masked elements in {slab}; turn its masking off")
    if np.shape(values) != _shape_of(slab):
        raise ValueError(f"the dataset gave shape {np.shape(values)} for {slab}")
    return np.asarray(values, dataset.dtype)


def write(dataset: Any, a: ShardedArray) -> None:
    """Collective: `dataset[...] = a`. Ranks that do not have the dataset open pass None."""
    if not isinstance(a, ShardedArray):
        raise TypeError(f"a must be a sharded array, not {type(a).__name__}")
    source, comm = a._shard, a._shard.ranks.comm
    with refusing(comm, "write"):
        own = None if dataset is None else access_of(dataset)
        check_writable(dataset)
    tag = agree(comm, f"write({source})", source.key)
    accesses = _compare(comm, own)
    shape, dtype, *_ = accesses[min(accesses)]
    if shape != a.shape:
        raise ValueError(f"the dataset has shape {shape}, and the array has shape {a.shape}")
    if not np.can_cast(a.dtype, dtype, "same_kind"):
        raise TypeError(f"the dataset holds {dtype}, and the array {a.dtype}; use astype first")

    # Hosts that map one file write back whole pages, whatever other hosts have written to them.
    is_one_host = len(comm._live().ranks_on_host()) == comm.size
    may_share = comm.all_reduce(is_one_host or not isinstance(dataset, np.ndarray), "min")
    for tiles, slab in _rounds(_writers(source, accesses, may_share), accesses, comm.rank):
        values = [] if slab is None else [np.empty(_shape_of(slab), a.dtype)]
        bind(source.ranks, tag, (tiles, values), tiled(source), a.dtype).run()
        with sharing_errors(comm):
            if slab is not None:
                dataset[slab] = values[0].astype(dtype, copy=False)
    with sharing_errors(comm):
        flush(dataset)
    check_same_addresses(comm, dataset)


def _compare(comm: Communicator, own: Access | None) -> dict[int, Access]:
    """Those of the ranks that have a dataset."""
    accesses = {rank: each for rank, each in enumerate(comm.all_gather_object(own)) if each}
    if not accesses:
        raise TypeError("dataset is None on every rank")
    alike: dict[str, list[int]] = {}
    for rank, each in accesses.items():
        alike.setdefault(describe_array(each.dtype, each.shape), []).append(comm.group[rank])
    if len(alike) > 1:
        listing = table([(name_ranks(members), form) for form, members in alike.items()])
        raise MismatchError(f"the ranks of {comm.name!r} have different datasets\n{listing}")
    return accesses


def _writers(source: Shard, accesses: dict[int, Access], may_share: bool) -> Distribution:
    """Every place gets the whole array, and none of its chunks has two writers."""
    places: dict[object, list[int]] = {}
    for rank, each in accesses.items():
        places.setdefault(rank if each.place is None else each.place, []).append(rank)
    for place, members in places.items():
        if len(members) > 1 and accesses[members[0]].has_one_writer:
            raise several_writers(str(place))
    ranks = source.ranks
    if len(places) == 1 and len(accesses) == ranks.size and may_share and source.shape:
        return without_replicas(_in_whole_chunks(ranks, source.distribution, accesses[0].chunks))
    holds = np.isin(np.arange(ranks.size), [members[0] for members in places.values()])
    return Distribution(source.shape, *whole_corners(ranks.size, source.shape), holds, {})


def _in_whole_chunks(ranks: Ranks, blocks: Distribution, chunks: Shape) -> Distribution:
    """The nearest to those blocks, or other ones if that would leave the work to a few ranks."""
    unit = np.array(chunks)

    def rounded(boxes: Distribution) -> Distribution:
        starts, stops = (
            np.where(c == boxes.shape, c, np.minimum((c + unit // 2) // unit * unit, boxes.shape))
            for c in (boxes.starts, boxes.stops)
        )
        return Distribution(boxes.shape, starts, stops, boxes.holds, {})

    near = rounded(blocks)
    if near.tiles.largest < 2 * blocks.tiles.largest:
        return near
    return rounded(ranks.distribute(blocks.shape, {None: int(np.argmax(blocks.shape / unit))}))


def _shape_of(slab: Where) -> Shape:
    return tuple(each.stop - each.start for each in slab)


def _slabs(box: Where, access: Access) -> Iterator[Where]:
    """They cover the box, and meet where chunks do."""
    steps, extents = list(access.chunks), _shape_of(box)
    for axis in reversed(range(len(box))):
        nbytes = math.prod(map(min, steps, extents)) * max(access.dtype.itemsize, 1)
        steps[axis] *= max(4 * exchange.SLAB_BYTES // nbytes, 1)
    return product(*map(_spans, box, steps, access.chunks))


def _spans(whole: slice, step: int, chunk: int) -> Sequence[slice]:
    starts = range(whole.start // chunk * chunk, whole.stop, step)
    return [slice(max(start, whole.start), min(start + step, whole.stop)) for start in starts]


def _rounds(
    blocks: Distribution, accesses: dict[int, Access], rank: int
) -> Iterator[tuple[Tiles, Where | None]]:
    """Every rank's next slab, and this rank's."""
    active = np.flatnonzero(blocks.is_filled).tolist()
    for slabs in zip_longest(*(_slabs(blocks.box(each), accesses[each]) for each in active)):
        boxes = {each: slab for each, slab in zip(active, slabs, strict=True) if slab is not None}
        edges = np.array([[(s.start, s.stop) for s in box] for box in boxes.values()], np.int64)
        edges = edges.reshape(len(boxes), len(blocks.shape), 2)
        yield Tiles(edges[..., 0], edges[..., 1], [[each] for each in boxes]), boxes.get(rank)

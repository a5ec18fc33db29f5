"""Run under MPICH's mpiexec: asks rankmesh and mpi4py the same seeded questions, on every rank."""

import random

from mpi4py import MPI

import rankmesh as rm

RELATIONS = {
    MPI.IDENT: rm.Relation.IDENTICAL,
    MPI.CONGRUENT: rm.Relation.CONGRUENT,
    MPI.SIMILAR: rm.Relation.SIMILAR,
    MPI.UNEQUAL: rm.Relation.UNEQUAL,
}
ours, theirs = rm.world(), MPI.COMM_WORLD
size, rank, everyone = theirs.size, theirs.rank, theirs.group
answers = 0


def same(actual, expected):
    global answers
    answers += 1
    assert actual == expected


def or_none(value):
    return None if value in (MPI.UNDEFINED, MPI.PROC_NULL) else value


def world_ranks(group):
    return tuple(group.Translate_ranks(list(range(group.size)), everyone))


def some_of(rng, count):
    return rng.sample(range(count), rng.randint(0, count))


def group_algebra(rng):
    lists = some_of(rng, size), some_of(rng, size)
    a, b = map(rm.Group, lists)
    mpi_a, mpi_b = map(everyone.Incl, lists)
    chosen = some_of(rng, a.size)
    for group, mpi_group in [
        (a | b, MPI.Group.Union(mpi_a, mpi_b)),
        (a & b, MPI.Group.Intersection(mpi_a, mpi_b)),
        (a - b, MPI.Group.Difference(mpi_a, mpi_b)),
        (a.include(chosen), mpi_a.Incl(chosen)),
        (a.exclude(chosen), mpi_a.Excl(chosen)),
    ]:
        same(group.ranks, world_ranks(mpi_group))
        same(group.compare(a), RELATIONS[mpi_group.Compare(mpi_a)])
    same(a.rank_of(rank), or_none(mpi_a.rank))
    same(a.translate(chosen, b), [or_none(each) for each in mpi_a.Translate_ranks(chosen, mpi_b)])


def splits(rng):
    pairs = [(ours, theirs), (ours.dup(), theirs.Dup())]
    for _ in range(2):
        colors = rng.choice([[0], [0, 1], [0, 1, 7, None]])
        color, key = [(rng.choice(colors), rng.randint(-1, 1)) for _ in range(size)][rank]
        part = ours.split(color, key)
        mpi_part = theirs.Split(MPI.UNDEFINED if color is None else color, key)
        same(part is None, mpi_part == MPI.COMM_NULL)
        if part:
            same((part.rank, part.group.ranks), (mpi_part.rank, world_ranks(mpi_part.group)))
            pairs.append((part, mpi_part))
    for left, mpi_left in pairs:
        for right, mpi_right in pairs:
            same(left.compare(right), RELATIONS[mpi_left.Compare(mpi_right)])


def grids(rng):
    dims = list(rm.balanced_dims(rng.randint(1, size), rng.randint(1, 3)))
    rng.shuffle(dims)
    periodic = [rng.random() < 0.5 for _ in dims]
    kept = some_of(rng, len(dims))
    grid, mpi_grid = ours.cartesian(dims, periodic), theirs.Create_cart(dims, periodic)
    same(grid is None, mpi_grid == MPI.COMM_NULL)
    if grid is None:
        return
    same(list(grid.coords), mpi_grid.coords)
    for other in range(grid.size):
        coords = mpi_grid.Get_coords(other)
        same(list(grid.coords_of(other)), coords)
        wrapped = [place - 3 * wraps for place, wraps in zip(coords, periodic, strict=True)]
        same(grid.rank_at(wrapped), mpi_grid.Get_cart_rank(wrapped))
    for axis in range(len(dims)):
        for steps in range(-4, 5):
            same(grid.shift_along(axis, steps), tuple(map(or_none, mpi_grid.Shift(axis, steps))))
    same(grid.sources, [or_none(each) for each in mpi_grid.inedges])
    if kept:  # With no axis kept, MPI libraries differ on who gets a communicator.
        sub, mpi_sub = grid.sub(kept), mpi_grid.Sub([axis in kept for axis in range(len(dims))])
        same(sub.group.ranks, world_ranks(mpi_sub.group))
        same(
            [list(each) for each in (sub.dims, sub.periodic, sub.coords)], list(mpi_sub.Get_topo())
        )


for seed in range(25):
    for _ in range(10):
        group_algebra(random.Random(f"{seed} {_}"))
    splits(random.Random(seed))
    grids(random.Random(seed))
total = ours.all_reduce(answers)
if rank == 0:
    print(f"{total} answers are the same")

"""Seeded programs on files. `file_programs.py DIRECTORY COUNT` saves what a rank has seen in each.

No two ranks write the same bytes, and no read reaches the end of the file, where MPICH miscounts.
"""

import pickle
import random
import sys
from pathlib import Path

import numpy as np

RANKS = 3
FILE_SIZE = 1 << 17


class Program:
    """All ranks draw the same numbers."""

    def __init__(self, MPI, comm, seed, path):
        self.MPI, self.comm, self.path = MPI, comm, path
        self.rng, self.seen, self.made = random.Random(seed), [], 0

    def own(self, low, high):
        """A number that differs between the ranks."""
        return [self.rng.randint(low, high) for _ in range(self.comm.size)][self.comm.rank]

    def subarray(self, etype, rank, size):
        shape = [self.rng.randint(size, 7) for _ in range(self.rng.randint(1, 3))]
        axis, counts, starts = self.rng.randrange(len(shape)), list(shape), [0] * len(shape)
        starts[axis], end = (shape[axis] * each // size for each in (rank, rank + 1))
        counts[axis] = end - starts[axis]
        if len(shape) > 1 and self.rng.random() < 0.5:  # A border that no rank has.
            counts[axis - 1], starts[axis - 1] = counts[axis - 1] - 1, 1
        order = self.rng.choice([self.MPI.ORDER_C, self.MPI.ORDER_F])
        return etype.Create_subarray(shape, counts, starts, order)

    def darray(self, etype, rank, size):
        MPI = self.MPI
        shape = [self.rng.randint(3 * size, 11 + size) for _ in range(2)]
        kinds = [self.rng.choice([MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC]) for _ in shape]
        blocks = [
            self.rng.randint(1, 3) if kind == MPI.DISTRIBUTE_CYCLIC else MPI.DISTRIBUTE_DFLT_DARG
            for kind in kinds
        ]
        return etype.Create_darray(size, rank, shape, kinds, blocks, self.rng.sample([1, size], 2))

    def dealt(self, rank, size):
        """This rank's blocks of a row that has holes too, and the length of the row."""
        owners = [*range(size), *self.rng.choices(range(size + 1), k=self.rng.randint(0, 14))]
        self.rng.shuffle(owners)
        lengths = [self.rng.randint(1, 4) for _ in owners]
        own = [at for at, owner in enumerate(owners) if owner == rank]
        return [lengths[at] for at in own], [sum(lengths[:at]) for at in own], sum(lengths)

    def indexed(self, etype, rank, size):
        lengths, starts, total = self.dealt(rank, size)
        return etype.Create_indexed(lengths, starts).Create_resized(0, total * etype.extent)

    def struct(self, etype, rank, size):
        lengths, starts, total = self.dealt(rank, size)
        offsets = [start * etype.extent for start in starts]
        fields = self.MPI.Datatype.Create_struct(lengths, offsets, [etype] * len(starts))
        row = fields.Create_resized(0, total * etype.extent)
        return row.Create_vector(2, 2, 3)

    def vector(self, etype, rank, size):
        count, length = self.rng.randint(1, 4), self.rng.randint(1, 3)
        blocks = etype.Create_vector(count, length, length * size)
        moved = blocks.Create_hindexed([1], [rank * length * etype.extent])
        return moved.Create_resized(0, count * length * size * etype.extent)

    def set_view(self, file, is_common):
        self.dtype = np.dtype(self.rng.choice("Bhidd"))
        self.etype = self.MPI.Datatype.fromcode(self.dtype.char)
        make = self.rng.choice([self.subarray, self.darray, self.indexed, self.struct, self.vector])
        filetype = make(self.etype, 1 if is_common else self.comm.rank, self.comm.size).Commit()
        if is_common and self.rng.random() < 0.4:
            filetype = self.etype.Dup()
        file.Set_view(self.rng.randint(0, 40), self.etype, filetype)
        filetype.Free()
        self.seen.append(("view", make.__name__, file.Get_view()[0], file.Get_view()[2].extent))

    def buffer(self):
        """An array that is filled by rank and position, and a specification of some of it."""
        count, kind = self.own(0, 12), self.rng.choice(["plain", "plain", "strided", "irregular"])
        datatype = self.etype
        if kind == "strided":
            datatype = datatype.Create_vector(2, 2, 3).Commit()
        elif kind == "irregular":
            datatype = datatype.Create_indexed([2, 1, 1], [4, 0, 2]).Commit()
        else:
            count *= 4
        self.made += 1
        values = np.arange(count * datatype.extent // self.dtype.itemsize + 1) * 3 + self.made
        array = (values % 80 + 80 * self.comm.rank).astype(self.dtype)
        return array, [array, count, datatype]

    def access(self, file, is_common):
        verb, (array, spec) = self.rng.choice(["Read", "Write"]), self.buffer()
        places = ["_ordered", "_shared"] if is_common else ["", "_at", "_all", "_at_all"] * 2
        place = self.rng.choice(places)
        forms = ["blocking", *["request"] * (place != "_ordered")]
        form = self.rng.choice(forms + ["split"] * place.endswith(("_all", "_ordered")))
        arguments = [self.own(0, 30), spec] if "_at" in place else [spec]
        status, takes_turns = self.MPI.Status(), place == "_shared"
        for turn in range(self.comm.size) if takes_turns else [self.comm.rank]:
            if turn != self.comm.rank:
                pass
            elif form == "blocking":
                getattr(file, verb + place)(*arguments, status)
            elif form == "request":
                getattr(file, f"I{verb.lower()}{place}")(*arguments).Wait(status)
            else:
                getattr(file, f"{verb}{place}_begin")(*arguments)
                getattr(file, f"{verb}{place}_end")(spec, status)
            self.comm.Barrier()
        # MPICH leaves the status of an empty access as it happens to be.
        count = status.Get_count(self.etype) if spec[1] else 0
        self.seen.append((verb + place, form, array.tobytes(), count))

    def seek(self, file, is_common):
        whence = self.rng.choice([self.MPI.SEEK_SET, self.MPI.SEEK_CUR])
        if is_common:
            file.Seek_shared(self.rng.randint(0, 20), whence)
        else:
            file.Seek(self.own(0, 20), whence)

    def play(self):
        MPI, comm, rng = self.MPI, self.comm, self.rng
        if comm.rank == 0:
            self.path.write_bytes((np.arange(FILE_SIZE) % 251).astype("u1").tobytes())
        comm.Barrier()
        hints = {"cb_buffer_size": str(rng.choice([50, 333, 4096, 1 << 20]))}
        hints |= rng.choice([{}, *({"collective_buffering": each} for each in ("true", "false"))])
        # These choose among rankmesh's ways, none of which may change the outcome.
        info = MPI.Info.Create(hints if MPI.get_vendor()[0] == "rankmesh" else {})
        file = MPI.File.Open(comm, self.path, MPI.MODE_RDWR, info)
        file.Set_atomicity(rng.random() < 0.15)
        for _ in range(2):
            self.set_view(file, is_common := rng.random() < 0.25)
            for _ in range(5):
                rng.choice([self.access, self.access, self.access, self.seek])(file, is_common)
                position = file.Get_position_shared() if is_common else file.Get_position()
                self.seen.append(("position", position, file.Get_byte_offset(position)))
                comm.Barrier()
        file.Close()
        comm.Barrier()
        contents = np.fromfile(self.path, "u1")
        changed = np.flatnonzero(contents != np.arange(len(contents)) % 251)
        comm.Barrier()
        return [*self.seen, ("file", len(contents), changed.tobytes(), contents[changed].tobytes())]


def play_all(MPI, comm, count, directory):
    return [Program(MPI, comm, seed, Path(directory, "data")).play() for seed in range(count)]


def differences(seen, expected):
    """By seed, the first step that differs."""
    assert len(seen) == len(expected) > 0
    return {
        seed: next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
        for seed, (ours, theirs) in enumerate(zip(seen, expected, strict=True))
        if ours != theirs
    }


if __name__ == "__main__":
    from mpi4py import MPI

    seen = play_all(MPI, MPI.COMM_WORLD, int(sys.argv[2]), sys.argv[1])
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(seen))

"""Seeded programs for mpi4py. `generated.py DIRECTORY COUNT` saves what a rank has seen in each.

Every rank draws the same choices, and sends around a ring. A program yields only what MPI defines,
or what MPICH does every time, so that nothing depends on timing.
"""

import array
import ctypes
import operator
import pickle
import random
import sys
import warnings
from pathlib import Path

import numpy as np

RANKS = 3
LENGTHS = (0, 1, 6, 6, 6, 5000, 40_000)  # The longest is offered before it is sent.
FORMS = """plain typed counted displaced bytearray array ctypes memoryview fortran vector backwards
indexed struct resized bottom address address_short address_empty address_slice"""
MODES = ("Isend", "Issend", "Ibsend", "Send_init", "Ssend_init")
FENCES = """Barrier barrier Allreduce Allgatherv Alltoall allreduce allgather Ibarrier Recv recv
Probe Iprobe Improbe Split"""


def summary(value):
    """Short, and equal only for equal values."""
    if isinstance(value, np.ndarray):
        weights = np.arange(value.size) % 1009 + 1
        return value.shape, value.flat[:8].tolist(), float(value.ravel() @ weights)
    if isinstance(value, list | tuple):
        return [summary(each) for each in value]
    return value


class Program:
    def __init__(self, MPI, comm, seed, uses_network):
        self.uses_network = uses_network
        self.MPI, self.comm, self.random = MPI, comm, random.Random(seed)
        self.after, self.before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        self.choices, self.kept = [], []

    def pick(self, *options):
        self.choices.append(choice := self.random.choice(options))
        return choice

    def buffer(self, n, *, full, form=None):
        """A specification of n doubles, and all the memory around them."""
        MPI, double = self.MPI, self.MPI.DOUBLE
        form = form or self.pick(*FORMS.split())
        memory, salt = np.full(3 * n + 8, -1.0), self.random.randrange(50)
        if full:
            memory[:] = np.arange(memory.size) % 97 + 100 * self.comm.rank + salt
        self.kept.append(memory)
        at, head = memory.ctypes.data, memory[:n]

        def vector():
            return double.Create_vector(n, 1, 3).Commit()

        def irregular():
            lengths = [n // 3, n // 2, n - n // 3 - n // 2]
            return lengths, [2 * n + 1, 0, n + 1]

        def of(datatype, buf=memory, count=1):
            return [buf, count, datatype.Commit()]

        if form in ("bytearray", "array"):
            raw = memory.tobytes()
            own = bytearray(raw) if form == "bytearray" else array.array("d", raw)
            self.kept.append(own)
            return [own, n, double], np.frombuffer(own)
        lengths, starts = irregular()
        in_bytes = [8 * start for start in starts]
        spec = {
            "plain": lambda: head,
            "typed": lambda: (head, "d"),
            "counted": lambda: [memory, n],
            "displaced": lambda: [memory, (n, 5), double],
            "ctypes": lambda: [(ctypes.c_double * n).from_buffer(memory), double],
            "memoryview": lambda: memory.data[2 : 2 + n],
            "fortran": lambda: head.reshape(2, n // 2).T if n % 2 == 0 else head,
            "vector": lambda: of(vector()),
            "backwards": lambda: of(double.Create_indexed_block(1, range(n, 0, -1))),
            "indexed": lambda: of(double.Create_indexed(lengths, starts)),
            "struct": lambda: of(MPI.Datatype.Create_struct(lengths, in_bytes, [double] * 3)),
            "resized": lambda: of(double.Create_resized(0, 16), count=n),
            "bottom": lambda: of(
                double.Create_hindexed(lengths, [at + each for each in in_bytes]), MPI.BOTTOM
            ),
            "address": lambda: [MPI.buffer.fromaddress(at, 8 * n), double],
            "address_short": lambda: of(vector(), MPI.buffer.fromaddress(at, 8 * n)),
            "address_empty": lambda: of(
                double.Create_indexed(lengths, starts), MPI.buffer.fromaddress(at, 0)
            ),
            "address_slice": lambda: of(vector(), MPI.buffer.fromaddress(at, 24)[16:]),
        }[form]()
        return spec, memory

    def object(self):
        rank = self.comm.rank
        kind = self.pick("none", "number", "dict", "array", "long")
        return {
            "none": None,
            "number": rank + 0.5,
            "dict": {"rank": rank, "text": "x" * rank},
            "array": np.arange(5.0) + rank,
            "long": np.arange(3000.0) * rank,
        }[kind]

    def fence(self):
        """After it, a rank knows that the one before it has come this far."""
        comm, how = self.comm, self.pick(*FENCES.split())
        if how in ("Barrier", "barrier"):
            getattr(comm, how)()
        elif how in ("allreduce", "allgather"):
            getattr(comm, how)(1.0)
        elif how == "Ibarrier":
            comm.Ibarrier().Wait()
        elif how == "Split":
            comm.Split().Free()
        elif how[0] == "A":
            sent = comm.size if how != "Allgatherv" else 1
            getattr(comm, how)(np.ones(sent), np.zeros(comm.size))
        else:
            sending, status = comm.isend(1, self.after, 99), self.MPI.Status()
            if how == "Recv":
                comm.Recv(np.zeros(99, np.uint8), self.before, 99)
            elif how == "Improbe":
                while not (message := comm.improbe(self.before, 99)):
                    pass
                message.recv()
            else:
                while how != "recv" and not getattr(comm, how)(self.before, 99, status):
                    pass
                comm.recv(None, self.before, 99)
            self.kept.append(sending)

    def complete(self, requests, lower=False, is_collective=False):
        """What each request gives, and its status."""
        MPI, n = self.MPI, len(requests)
        verb, extent = self.pick("Wait", "Test", "Get_status"), self.pick("", "all", "any", "some")
        peeks = verb == "Get_status"
        if is_collective and verb != "Wait":  # MPICH 5.0's tests of several can fail on these.
            extent = ""
        name = verb + ("_" if peeks and extent else "") + extent
        name = name.lower() if lower else name
        gives = lower and not peeks
        seen, left = {}, list(range(n))

        def note(at, status, value=None):
            seen[at] = value, status.source, status.tag, status.count, status.Is_cancelled()

        while left:
            status, statuses, chosen = MPI.Status(), [], [requests[at] for at in left]
            if not extent:
                got = getattr(chosen[0], name)(status)
                done, value = (True, got) if name == "wait" else got if gives else (got, None)
                if done:
                    note(left[0], status, value)
            elif extent == "any":
                got = getattr(MPI.Request, name)(chosen, status)
                got = got if isinstance(got, tuple) else (got,)
                if got[0] != MPI.UNDEFINED:
                    note(left[got[0]], status, got[-1] if gives else None)
            else:
                got = getattr(MPI.Request, name)(chosen, statuses)
                if extent == "some":
                    indices, values = got if gives else (got, None)
                else:
                    done, values = (
                        (True, got) if name == "waitall" else got if gives else (got, None)
                    )
                    indices = range(len(left)) if done else ()
                for k, index in enumerate(indices):
                    note(left[index], statuses[k], values[k] if gives else None)
            left = [at for at in left if at not in seen]
        return [seen[at] for at in range(n)], list(map(bool, requests))

    def send(self, n, tag):
        mode = self.pick(*MODES)
        request = getattr(self.comm, mode)(self.buffer(n, full=True)[0], self.after, tag)
        if mode.endswith("_init"):
            request.Start()
        return request

    def receives(self):
        n = [self.pick(*LENGTHS) for _ in range(self.pick(1, 2, 4))]
        targets = [self.buffer(each + self.pick(0, 0, 3), full=False) for each in n]
        return n, [spec for spec, _ in targets], [memory for _, memory in targets]

    def awaited(self):
        MPI, comm = self.MPI, self.comm
        lengths, specs, memories = self.receives()
        is_persistent, is_wild = self.pick(False, True), self.pick(False, True)
        start = comm.Recv_init if is_persistent else comm.Irecv
        source = self.pick(MPI.PROC_NULL, *["before"] * 2, MPI.ANY_SOURCE)
        source = self.before if source == "before" else source
        if source == MPI.PROC_NULL:
            status = MPI.Status()
            yield comm.Recv(specs[0], source, status=status), status.source == source, memories
            return
        for turn in range(1 + is_persistent):
            if not turn:
                requests = [
                    start(spec, source, MPI.ANY_TAG if is_wild else tag)
                    for tag, spec in enumerate(specs)
                ]
            if is_persistent:
                MPI.Prequest.Startall(requests)
            sending = [self.send(n, tag) for tag, n in enumerate(lengths)]
            yield self.complete(requests), memories
            for memory in memories:  # A request that `Get_status` found done writes no more.
                memory[:] = -2
            MPI.Request.Waitall(requests + sending)
            yield memories, list(map(bool, requests))

    def never_awaited(self):
        MPI, comm = self.MPI, self.comm
        lengths, specs, memories = self.receives()
        held = []
        for tag, spec in enumerate(specs):
            fate = self.pick("freed", "dropped", "held", "persistent")
            request = (comm.Recv_init if fate == "persistent" else comm.Irecv)(
                spec, self.before, tag
            )
            if fate == "persistent":
                request.Start()
            if fate == "held":
                held.append(request)
            elif fate != "dropped":
                request.Free()
            del request
        comm.Barrier()
        # MPICH's receiver has finished a synchronous send's receive by the time that it answers.
        for tag, n in enumerate(lengths):
            comm.Ssend(self.buffer(n, full=True)[0], self.after, tag)
        if self.uses_network:  # There the data may still be on its way, and a fence overtake it.
            comm.Sendrecv(np.zeros(0), self.after, 98, np.zeros(0), self.before, 98)
        self.fence()
        yield memories
        MPI.Request.Waitall(held)

    def cancelled(self):
        _, specs, memories = self.receives()
        start = getattr(self.comm, self.pick("Irecv", "Recv_init"))
        requests = [start(spec, self.before, 7) for spec in specs]
        for request in requests:
            if isinstance(request, self.MPI.Prequest):
                request.Start()
            request.Cancel()
        outcomes, alive = self.complete(requests)
        yield [each[-1] for each in outcomes], alive, memories
        self.MPI.Request.Waitall(requests)
        self.comm.Barrier()

        late = self.comm.Irecv(specs[0], self.before, 7)
        self.comm.Ssend(np.zeros(0), self.after, 7)
        self.fence()
        late.Cancel()
        yield self.complete([late]), memories
        late.Wait()

    def matched(self):
        comm, n, status = self.comm, self.pick(*LENGTHS), self.MPI.Status()
        sending, (spec, memory) = self.send(n, 3), self.buffer(n + self.pick(0, 3), full=False)
        probe = getattr(comm, self.pick("Mprobe", "Improbe"))
        while not (message := probe(self.before, 3, status)):
            pass
        yield status.source, status.tag, status.count, comm.Iprobe(self.before, 3)
        if self.pick("Recv", "Irecv") == "Recv":
            message.Recv(spec, status := self.MPI.Status())
            yield status.source, status.count
        else:
            yield self.complete([request := message.Irecv(spec)])
            request.Wait()
        yield memory, bool(message)
        sending.Wait()

    def exchanged(self):
        comm, n, status = self.comm, self.pick(*LENGTHS), self.MPI.Status()
        (sent, memory), how = self.buffer(n, full=True), self.pick("Recv", "Sendrecv", "replace")
        if how == "replace":
            comm.Sendrecv_replace(sent, self.after, 4, self.before, 4, status)
        else:
            spec, memory = self.buffer(n + self.pick(0, 3), full=False)
            if how == "Sendrecv":
                comm.Sendrecv(sent, self.after, 4, spec, self.before, 4, status)
            else:
                sending = comm.Isend(sent, self.after, 4)
                comm.Recv(spec, self.before, 4, self.pick(None, "status") and status)
                sending.Wait()
        yield memory, status.tag, status.count

    def collective(self):
        comm, n, root = self.comm, self.pick(*LENGTHS[1:]), self.pick(*range(self.comm.size))
        name = self.pick("Bcast", "Scatter", "Scatterv")
        if name == "Bcast":
            spec, memory = self.buffer(n, full=True)
            arguments = spec, root
        else:
            spec, memory = self.buffer(n, full=False)
            arguments = self.buffer(n * comm.size, full=True, form="plain")[0], spec, root
        how = self.pick("blocking", "immediate", "persistent")
        if how == "blocking":
            getattr(comm, name)(*arguments)
            yield memory
            return
        request = getattr(comm, f"I{name.lower()}" if how == "immediate" else f"{name}_init")(
            *arguments
        )
        if how == "persistent":
            request.Start()
        self.complete([request], is_collective=True)
        yield memory
        request.Wait()

    def objects(self):
        MPI, comm, count = self.MPI, self.comm, self.pick(1, 3)
        send = getattr(comm, self.pick("isend", "issend", "ibsend"))
        sending = [send(self.object(), self.after, tag) for tag in range(count)]
        how = self.pick("irecv", "irecv", "irecv", "recv", "mprobe", "improbe")
        kind = self.pick("none", "size", "bytearray", "array")
        make = {"none": lambda _: None, "size": int, "bytearray": bytearray}
        bufs = [make.get(kind, lambda n: np.zeros(n, "B"))(30_000) for _ in range(count)]
        if how == "irecv":
            requests = [comm.irecv(buf, self.before, tag) for tag, buf in enumerate(bufs)]
            yield self.complete(requests, lower=self.pick(True, True, False))
            yield MPI.Request.waitall(requests)
        for tag, buf in enumerate(bufs):
            if how == "recv":
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    yield comm.recv(buf, self.before, tag), [str(w.message) for w in caught]
            elif how != "irecv":
                while not (message := getattr(comm, how)(self.before, tag)):
                    pass
                yield message.recv() if self.pick(True, False) else message.irecv().wait()
            if kind in ("bytearray", "array"):
                yield pickle.loads(buf) if any(buf[:2]) else "unwritten"
        yield MPI.Request.waitall(sending)
        yield comm.sendrecv(self.object(), self.after, source=self.before)

    def no_pickles(self):
        """Only the methods in lower case unpickle, and nothing is pickled for nobody."""
        sending = self.comm.Isend(b"not a pickle", self.after, 5)
        request = self.comm.irecv(buf := bytearray(16), self.before, 5)
        yield self.complete([request]), bytes(buf)
        yield request.Wait(), sending.Wait(), self.comm.send(lambda: 0, self.MPI.PROC_NULL)

    def object_collective(self):
        comm, root = self.comm, self.pick(*range(self.comm.size))
        name = self.pick("bcast", "gather", "allgather", "scatter", "alltoall")
        obj = self.object()
        if name in ("scatter", "alltoall"):
            obj = [(obj, peer) for peer in range(comm.size)]
        yield getattr(comm, name)(obj, *() if name.startswith("all") else [root])

    def object_reduction(self):
        MPI, comm, rank = self.MPI, self.comm, self.comm.rank
        n = [self.pick(1, 3, 9000) for _ in range(comm.size)]
        created = MPI.Op.Create(lambda a, b, _: a + b)
        cases = {
            "number": (rank + 2, MPI.PROD),
            "located": ((rank % 2, rank), MPI.MAXLOC),
            "array": (np.arange(float(n[0])) + rank, MPI.SUM),
            "mixed": (np.ones(n[0]) if rank else 0, MPI.SUM),
            "uneven": ([float(rank)] * n[rank], MPI.SUM),
            "text": (str(rank) * 5 * n[rank], operator.add),
            "in place": (np.ones(n[0]), lambda a, b: np.add(a, b, out=b)),
            "created": ([rank] * n[rank], created),
            "none": (None, lambda a, b: None),
        }
        term, op = cases[kind := self.pick(*cases)]
        name = self.pick("allreduce", "allreduce", "reduce", "scan", "exscan", "across")
        if kind == "in place" and "scan" in name:  # mpi4py's scans use an operand twice.
            name = "allreduce"
        if name == "across":
            own = comm.Split(rank == 1)
            inter = own.Create_intercomm(0, comm, int(rank != 1))
            yield inter.allreduce(term, op), inter.reduce(term, op, MPI.ROOT if rank == 1 else 0)
            inter.Free()
            own.Free()
        else:
            root = [self.pick(*range(comm.size))] if name == "reduce" else []
            yield getattr(comm, name)(term, op, *root), term
        created.Free()


STEPS = """awaited awaited awaited never_awaited never_awaited cancelled matched exchanged
collective objects objects no_pickles object_collective object_reduction object_reduction"""


def play(MPI, comm, seed, uses_network):
    """The choices that made the program, and what this rank saw."""
    program = Program(MPI, comm, seed, uses_network)
    seen = [summary(each) for each in getattr(program, program.pick(*STEPS.split()))()]
    comm.Barrier()
    return program.choices, seen


def play_all(MPI, comm, count, uses_network=False):
    MPI.Attach_buffer(np.empty(1 << 20))
    try:
        return [play(MPI, comm, seed, uses_network) for seed in range(count)]
    finally:
        MPI.Detach_buffer()


if __name__ == "__main__":
    from mpi4py import MPI

    seen = play_all(MPI, MPI.COMM_WORLD, int(sys.argv[2]))
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(seen))

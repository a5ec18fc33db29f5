"""What the ranks of test_hosts.py run: `program.py STEP...`, each step a function below.

Starting a job costs far more than any check, so one job takes several steps. A step leaves what it
saw in a file for each rank, where no launcher can mix it up or lose it.
"""

import hashlib
import importlib
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import rankmesh as rm
from benchmarks import hosts, mistake_rank

DEMO = Path(__file__).parents[2] / "examples/digits.py"
LARGE_BYTES = 16 * 2**20
ABORT_CODE = 7
FOREVER = 3600


def record(name, value):
    path = Path(f"{name}.{rm.world().rank}")
    path.with_name(f"partial.{path.name}").write_text(json.dumps(value))
    path.with_name(f"partial.{path.name}").rename(path)


def await_files(pattern, count):
    while len(list(Path().glob(pattern))) < count:
        time.sleep(0.01)


def demo():
    """The demo as a script, with a digest of every reduction's result."""
    comm = rm.world()
    digest, calls = hashlib.sha256(), 0
    all_reduce = rm.Communicator.all_reduce

    def digesting(*args, **kwargs):
        nonlocal calls
        result = all_reduce(*args, **kwargs)
        digest.update(result.tobytes())
        calls += 1
        return result

    rm.Communicator.all_reduce = digesting
    runpy.run_path(str(DEMO), run_name="__main__")
    rm.Communicator.all_reduce = all_reduce
    sys.stdout.flush()
    record("demo", {"reductions": calls, "digest": digest.hexdigest()})
    record("seat", {"host": socket.gethostname(), "engine": comm.engine})
    comm.barrier()


def world_sums():
    """Each of the demo's reductions has two terms, whose order cannot show. These have four."""
    comm = rm.world()
    rng = np.random.default_rng(comm.rank)
    arrays = [rng.standard_normal(length, np.float32) for length in (100, 300_000)]
    results = [reduce(x) for x in arrays for reduce in (comm.all_reduce, comm.reduce_scatter)]
    record("world_sums", [hashlib.sha256(result.tobytes()).hexdigest() for result in results])


def traffic():
    comm = rm.world()
    host, tp = comm.split_by_host(), comm.mesh(dp=-1, tp=2)["tp"]
    tp_is_local = set(tp.group.ranks) <= set(host.group.ranks)
    x = np.full(LARGE_BYTES // 4, comm.rank + 1, np.float32)
    calls = {
        "all_reduce": lambda: comm.all_reduce(x),
        "broadcast": lambda: comm.broadcast(x),
        "all_gather": lambda: comm.all_gather(x[: len(x) // comm.size]),
        "local_axis": lambda: tp.all_reduce(x) if tp_is_local else x,
    }
    comm.barrier()
    seen = {"tp_engine": tp.engine}
    for name, call in calls.items():
        before = hosts.traffic()
        comm.barrier()
        result = call()
        comm.barrier()
        blocks = result.reshape(comm.size, -1)
        values = [[float(block.min()), float(block.max())] for block in blocks]
        seen[name] = {"link": hosts.traffic().since(before), "values": values}
    record("traffic", seen)


def torch_backend():
    """Joins the job, so it comes first."""
    import torch
    import torch.distributed as dist

    import rankmesh.torch

    dist.init_process_group("rankmesh")
    rank, mesh = dist.get_rank(), rankmesh.torch.device_mesh(rm.Layout(dp=2, tp=2))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model(torch.full([2], float(rank))).backward()
    dist.all_gather_single(column := torch.empty(2), torch.full([1], 1.0 * rank), mesh.get_group(0))
    sending = dist.isend(torch.tensor([rank]), 3 - rank)
    dist.recv(facing := torch.empty(1, dtype=torch.int64), 3 - rank)
    sending.wait()
    seen = [rankmesh.torch.communicator().engine, model.module.weight.grad, column, facing]
    record("torch", [seen[0], *(each.tolist() for each in seen[1:])])
    dist.destroy_process_group()


def last_rank_fails(fail):
    """The others are outside rankmesh by then, so no call of theirs can notice."""
    comm = rm.world()
    comm.barrier()
    record("idle", True)
    if comm.rank == comm.size - 1:
        await_files("idle.*", comm.size)
        record("failing", True)
        fail()
    time.sleep(FOREVER)


def kill():
    last_rank_fails(lambda: os.kill(os.getpid(), signal.SIGKILL))


def exception():
    last_rank_fails(lambda: {}["no such key"])


def abort():
    last_rank_fails(lambda: rm.world().abort(ABORT_CODE))


def early_finish():
    comm = rm.world()
    if comm.rank == comm.size - 1:
        return
    try:
        comm.all_reduce(np.ones(4))
    except rm.PeerError as error:
        record("peer_error", error.rank)


def mistakes():
    """Those of benchmarks/mistake_rank.py that end no rank, by a pair of ranks on two hosts."""
    comm, seen = rm.world(), {}
    for title, ranks, make in mistake_rank.CASES:
        if ranks == comm.size and not title.startswith("one rank"):
            library, began = mistake_rank.library_on(comm.dup()), time.monotonic()
            try:
                seen[title] = [bool(make(library)), ""]
            except rm.Error as error:
                seen[title] = [type(error).__name__, str(error)]
            seen[title].append(time.monotonic() - began)
            comm.barrier()
    record("mistakes", seen)


def bare_exit():
    comm = rm.world()
    comm.barrier()
    if comm.rank == comm.size - 1:
        raise SystemExit(3)
    try:
        comm.barrier()
    except rm.PeerError as error:
        record("cause", error.cause)
        raise  # After a success, torchrun would wait five minutes for the other host's.


def status():
    """Rank 0 asks, while the last rank computes and the others wait."""
    comm = rm.world()
    comm.barrier()
    if comm.rank == 0:
        time.sleep(0.5)
        command = [sys.executable, "-m", "rankmesh", "status", "--json", str(os.getpid())]
        record("status", json.loads(subprocess.check_output(command))[0]["ranks"])
    elif comm.rank == comm.size - 1:
        await_files("status.0", 1)
    else:
        comm.recv(0)
    if comm.rank == 0:
        for rank in range(1, comm.size - 1):
            comm.send(0, rank)


def soak():
    """Its test suspends ranks meanwhile."""
    record("pid", os.getpid())
    sys.path.append(str(Path(__file__).parents[1]))
    mix = importlib.import_module("soak").Soak(rm.world(), seed=0)
    for index in itertools.count():
        mix.step(index)
        if index % 50 == 0 and mix.world.all_reduce(Path("enough").exists(), "or"):
            break
    record("soak", index)


def window():
    """Rank 3 is in no call meanwhile."""
    comm = rm.world()
    with comm.window(2 + comm.rank, np.int64) as shared:
        tickets = []
        for _ in range(5 * (comm.rank < 3)):
            tickets.append(int(shared.fetch_add(1, 3, 0)))
            with shared.lock(3):
                shared.put(shared.get(3, -1) + 2, 3, -1)
        record("tickets", tickets)
        await_files("tickets.*", 4)
        shared.fence()
        record("window", shared.get(3).tolist())


def cut():
    # Importing takes longer than the timeout, and not equally long on every rank.
    __import__("torch.distributed" if "TORCHELASTIC_RUN_ID" in os.environ else "mpi4py.MPI")
    Path(f"imported.{os.getpid()}").touch()
    await_files("imported.*", 4)
    comm = rm.world()
    comm.all_reduce(np.ones(4))
    record("connected", True)
    await_files("cut", 1)
    try:
        comm.all_reduce(np.ones(1000, np.float32))
    except rm.TimeoutError as error:
        record("timeout", {"text": str(error), "line": error.__traceback__.tb_lineno})
        raise


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()

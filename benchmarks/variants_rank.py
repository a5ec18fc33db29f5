"""Each rank's part in variants.py: an all_reduce on other arrays, in turns with the plain one."""

from statistics import median

import ml_dtypes
import numpy as np
import torch

import rankmesh as rm
from rankmesh.cli.benchmark import loop
from rankmesh.cli.benchmark.cases import format_size
from rankmesh.cli.benchmark.rank import CALLS

MIB = 2**20
ROUNDS = 21
comm = rm.world()


def compare(title, nbytes, call=CALLS["all_reduce"], wrap=np.asarray, arrays=None):
    def timer(call, wrap, arrays):
        def view(array):
            return wrap(array) if array.dtype == np.float32 else array

        library = loop.Library(comm, comm.rank, comm.size, CALLS | {"all_reduce": call}, wrap=view)
        x, out = arrays or loop.buffers("all_reduce", nbytes, comm.size)
        return loop.Timer(library).prepare("all_reduce", nbytes, x, out)

    plain, other = timer(CALLS["all_reduce"], np.asarray, None), timer(call, wrap, arrays)
    pairs = [(other(3), plain(3)) for _ in range(ROUNDS)]
    if comm.rank == 0:
        micros = (1e6 * median(each) for each in zip(*pairs, strict=True))
        cells = title, format_size(nbytes), *map("{:,.0f}".format, micros)
        print(f"| {' | '.join(cells)} | {median(a / b for a, b in pairs):.2f} |")


if comm.rank == 0:
    print("| all_reduce of | Size | Microseconds | The plain case | Ratio |\n|---|--:|--:|--:|--:|")
for dtype in (np.float16, ml_dtypes.bfloat16):
    compare(dtype.__name__, MIB, wrap=lambda array, dtype=dtype: array.view(dtype))
compare("an array, without `out=`", MIB, "comm.all_reduce(x)")
compare("PyTorch tensors", MIB, wrap=torch.from_numpy)
compare("a transposed input", MIB, "comm.all_reduce(x.T, out=out)", lambda x: x.reshape(512, 512))
pooled = [comm.empty(4 * MIB, np.float32) for _ in range(2)]
compare("arrays from `comm.empty`", 16 * MIB, arrays=pooled)
for nbytes in (16 * MIB, 128 * MIB):
    compare("(a copy of the array on both ranks)", nbytes, "out[...] = x")

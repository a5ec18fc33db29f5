"""Each rank's part in sweep.py: `sweep_rank.py ROUNDS OPS FILE`. Rank 0 writes the file."""

import json
import math
import random
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import sweep_cases as sweep
from numpy.typing import NDArray
from sweep_cases import Case, Operation

from rankmesh.cli.benchmark.loop import MIN_CALLS, Sample, sampler

SAMPLE_SECONDS = 200e-6
RETIMED = 50
RETIMING_PASSES = 6
RETIMED_ROUNDS = 5  # Times as many.

Row = dict[str, Any]

NAMES: dict[str, Any] = {}
exec(sweep.SETUP, NAMES)
comm = NAMES["comm"]


def loop_of(code: str, **names: Any) -> Sample:
    used = {name: value for name, value in (NAMES | names).items() if name in code}
    return sampler("comm.barrier()", code, used | {"comm": comm})


def arrays_of(case: Case, x: Any) -> list[Any]:
    """Make the call without `out`, for the arrays or numbers that this rank gets."""
    names = NAMES | {"x": x}
    *statements, last = case.without_out.split("; ")
    exec("\n".join(statements), names)
    result = eval(last, names)
    if isinstance(result, tuple):  # With counts or a status.
        result = result[0]
    return result if isinstance(result, list) else [] if result is None else [result]


def prepare(case: Case) -> Sample:
    x, out = eval(case.kind.code, NAMES), None
    if case.has_out:
        outs = [empty_like(each, case.kind.strided_out) for each in arrays_of(case, x)]
        out = outs if "neighbor" in case.code else next(iter(outs), None)
    return loop_of(case.code, x=x, out=out)


def empty_like(result: Any, strided: bool) -> Any:
    if hasattr(result, "new_empty"):
        return result.new_empty(result.shape)
    like = np.asarray(result)
    if strided:
        return np.empty((*like.shape, 2), like.dtype)[..., 0]
    return np.empty(like.shape, like.dtype)


def in_turns(loops: Sequence[Sample], rounds: int, calls: int | None = None) -> NDArray[Any]:
    """The slower rank's microseconds, with a row for each loop and a column for each round."""
    if calls is None:
        estimates = [min(loop(2), loop(MIN_CALLS)) for loop in loops]
        slowest = comm.all_reduce(np.array(estimates), "max")
        counts = [max(MIN_CALLS, int(SAMPLE_SECONDS / seconds)) for seconds in slowest]
    else:
        counts = [calls] * len(loops)
    seconds = [[loop(n) for loop, n in zip(loops, counts, strict=True)] for _ in range(rounds)]
    return 1e6 * comm.all_reduce(np.array(seconds), "max").T


def row(case: Case, **figures: NDArray[Any]) -> Row:
    medians = {name: float(np.median(rounds)) for name, rounds in figures.items()}
    return {"code": case.code, "kind": case.kind.name, **medians}


def plain_loop() -> Sample:
    return loop_of(sweep.PLAIN, x=NAMES["block"], out=NAMES["block"].copy())


def against_plain(cases: Sequence[Case], rounds: int) -> list[Row]:
    plain = plain_loop()

    def timed(case: Case, rounds: int) -> Row:
        try:
            own, base = in_turns([prepare(case), plain], rounds)
        except Exception as error:
            error.add_note(f"in `{case.code}` on {case.kind.name}")
            raise
        return row(case, us=own / case.calls, plain_us=base, ratio=own / case.calls / base)

    rows = [timed(case, rounds) for case in cases]
    # The worst of thousands are mostly the unlucky, so those are timed anew, and for longer.
    retimed: set[int] = set()
    for _ in range(RETIMING_PASSES):
        worst = sorted(range(len(rows)), key=lambda index: -rows[index]["ratio"])[:RETIMED]
        for index in sorted(set(worst) - retimed):
            rows[index] = timed(cases[index], RETIMED_ROUNDS * rounds)
        retimed.update(worst)
    return rows


def against_numpy(case: Case, rounds: int) -> Row:
    """What a tensor adds to a call, and what `torch.empty` takes for the results that it makes."""
    twin = case._replace(kind=sweep.NUMPY_TWINS[case.kind])
    x = eval(case.kind.code, NAMES)
    results = [] if case.has_out else arrays_of(case, x)
    making = "; ".join(f"torch.empty({tuple(each.shape)}, dtype=dtype)" for each in results)
    loops = prepare(case), prepare(twin), loop_of(making or "pass", dtype=x.dtype)
    own, base, empty = in_turns(loops, rounds) / case.calls
    return row(case, us=own, numpy_us=base, added_us=own - base, empty_us=empty)


def new_shapes(rounds: int) -> Row:
    """An all_reduce of arrays of up to 128 elements, no two of the same shape."""
    shapes = [shape for shape in product(range(1, 17), repeat=4) if math.prod(shape) <= 128]
    random.Random(0).shuffle(shapes)
    rounds = min(rounds, len(shapes) // MIN_CALLS)
    case = Case("comm.all_reduce(next(arrays))", sweep.FLOAT32, 1, "")
    fresh = loop_of(case.code, arrays=iter([np.ones(shape, np.float32) for shape in shapes]))
    own, base = in_turns([fresh, plain_loop()], rounds, len(shapes) // rounds)
    return row(case, us=own, plain_us=base, ratio=own / base)


def measure(rounds: int, patterns: Sequence[str]) -> dict[str, list[Row]]:
    def chosen(operations: Sequence[Operation]) -> list[Operation]:
        return [each for each in operations if any(fnmatchcase(each.name, p) for p in patterns)]

    operations = chosen(sweep.OPERATIONS)
    arrays = [
        *sweep.cases(chosen(sweep.BARRIERS), [sweep.NOTHING]),
        *sweep.cases(operations, sweep.ARRAYS_AND_NUMBERS),
    ]
    objects = list(sweep.cases(chosen(sweep.OBJECT_OPERATIONS), sweep.OBJECTS))
    results = {"arrays": against_plain(arrays, rounds), "objects": against_plain(objects, rounds)}
    results["new_shapes"] = [new_shapes(rounds)]

    # Only now, so that the rest is timed as in a program that has not imported them.
    exec("import jax.numpy as jnp, ml_dtypes, torch", NAMES)
    tensors = sweep.cases(operations, sweep.TENSORS, every_spelling=False)
    results["tensors"] = [against_numpy(case, RETIMED_ROUNDS * rounds) for case in tensors]
    jax = list(sweep.cases(operations, [sweep.JAX], every_spelling=False))
    results["jax"] = against_plain(jax, rounds)
    return results


if __name__ == "__main__":
    results = measure(int(sys.argv[1]), sys.argv[2].split(","))
    if comm.rank == 0:
        Path(sys.argv[3]).write_text(json.dumps(results, indent=2) + "\n")

"""A mixture-of-experts layer, with the experts spread over the ranks.

    rankmesh run -n 4 examples/experts.py --ep 2

The dense part of a model cuts its tokens over dp x cp, with cp=2, so any even number of ranks
works. For this layer the same ranks are cut again as edp x ep: each group along ep holds one whole
set of experts, and edp counts the copies. Every token goes to its two best experts and comes back.
Routing is uneven, and nothing is padded or dropped to hide that. One expert gets no tokens at all.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import rankmesh as rm

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Expert = tuple[Array, Array]

EXPERTS, TOP, WIDTH, HIDDEN = 8, 2, 32, 64
SEQUENCES, LENGTH = 8, 64
# Real routers have favourites. This one also has an expert that it never picks.
POPULARITY = np.array([1.5, 0.5, 0.0, 0.0, -0.5, -np.inf, 0.0, -1.0])


def make_expert(number: int) -> Expert:
    # A seed per expert makes it the same on whichever rank holds it.
    rng = np.random.default_rng(number)
    return rng.normal(0, 0.2, (WIDTH, HIDDEN)), rng.normal(0, 0.2, (HIDDEN, WIDTH))


def route(scores: Array) -> tuple[Indices, Array]:
    """Each token's best experts, and the share of its output that each will have."""
    choices = np.argsort(-scores, axis=1)[:, :TOP]
    best = np.take_along_axis(scores, choices, axis=1)
    odds = np.exp(best - best[:, :1])
    return choices, odds / odds.sum(axis=1, keepdims=True)


def mixture(
    ep: rm.Communicator, experts: dict[int, Expert], tokens: Array, scores: Array
) -> tuple[Array, list[int]]:
    """The layer's output for this rank's tokens, and how many tokens each of its experts saw.

    `scores` has a row per token and a column per expert. `experts` holds this rank's share of
    them by number, cut as `rm.partition` does.
    """
    choices, gates = route(scores)

    # Dispatch. Each rank holds consecutive experts, so sorting by expert sorts by rank too.
    order = np.argsort(choices, axis=None)
    demand = np.bincount(choices.ravel(), minlength=scores.shape[1])
    sent = [demand[share].sum() for share in rm.partition(len(demand), ep.size)]
    # No rank knows how much is coming to it. The first exchange finds out, and the rest reuse it.
    wanted, received = ep.all_to_all(choices.ravel()[order], counts=sent, return_counts=True)
    arrived = ep.all_to_all(tokens[order // TOP], counts=sent, recv_counts=received)

    # An expert without tokens multiplies empty matrices, and needs no special case.
    answers, loads = np.empty_like(arrived), []
    for number, (w1, w2) in experts.items():
        rows = np.flatnonzero(wanted == number)
        answers[rows] = np.maximum(arrived[rows] @ w1, 0) @ w2
        loads.append(len(rows))

    # Combine: the same exchange with the counts swapped, and then the sort undone.
    returned = np.empty((choices.size, tokens.shape[1]))
    returned[order] = ep.all_to_all(answers, counts=received, recv_counts=sent)
    by_token = returned.reshape(*choices.shape, tokens.shape[1])
    return np.sum(gates[:, :, None] * by_token, axis=1), loads


def main(comm: rm.Communicator) -> None:
    parser = argparse.ArgumentParser(description="Mixture-of-experts dispatch and combine.")
    parser.add_argument("--ep", type=int, default=comm.size, help="ranks per set of experts")
    args = parser.parse_args()

    dense = comm.mesh(dp=-1, cp=2)
    sparse = comm.mesh(dense.layout.refactor(("dp", "cp"), edp=-1, ep=args.ep))
    dp, cp, edp, ep = dense["dp"], dense["cp"], sparse["edp"], sparse["ep"]

    rng = np.random.default_rng(EXPERTS)
    router = rng.normal(0, 0.2, (WIDTH, EXPERTS))
    batch = rng.normal(size=(SEQUENCES, LENGTH, WIDTH))
    sequences = np.array_split(batch, dp.size)[dp.rank]
    tokens = np.array_split(sequences, cp.size, axis=1)[cp.rank].reshape(-1, WIDTH)
    shares = rm.partition(EXPERTS, ep.size)
    experts = {number: make_expert(number) for number in shares[ep.rank]}

    output, loads = mixture(ep, experts, tokens, tokens @ router + POPULARITY)

    # An expert's copies lie along edp, which is also where training would sum its gradients.
    totals = ep.all_gather(edp.all_reduce(np.array(loads, np.int64)))
    norm = np.sqrt(dense["dp", "cp"].all_reduce(np.sum(output * output)))
    if comm.rank == 0:
        print(f"{SEQUENCES * LENGTH} tokens over {dense.layout}, experts over {sparse.layout}\n")
        print("expert  ep rank  tokens")
        for holder, share in enumerate(shares):
            for number in share:
                bar = "#" * round(40 * totals[number] / totals.max())
                print(f"{number:6}  {holder:7}  {totals[number]:6}  {bar}".rstrip())
        print(f"\nNorm of the output: {norm:.8f}")


if __name__ == "__main__":
    main(rm.world())

"""Train a small transformer with pipeline, data, expert and tensor parallelism, in PyTorch.

    rankmesh run -n 4 examples/train_torch.py --pp 2 --tp 2
    rankmesh run -n 4 examples/train_torch.py --ep 2

Only the forward pass is written, with `rankmesh.autograd`, and `loss.backward()` does the rest. The
losses are the same on any mesh. No size has to divide by the number of ranks.

pp: each stage has some layers, and microbatches pass along the stages as in GPipe.
dp: each rank has some of the batch. It takes the ranks that the other axes leave.
ep: each rank has some of the batch too, and some of every layer's experts.
tp: each rank has some attention heads, and some of each expert's hidden units.
"""

import argparse

import torch
from torch import Tensor
from torch.nn import functional

import rankmesh as rm
from rankmesh import autograd as ag

VOCABULARY, LENGTH, WIDTH, LAYERS, HEADS, HEAD_WIDTH, EXPERTS, HIDDEN = 11, 8, 16, 3, 3, 6, 5, 21
BATCH, MICROBATCHES, RATE = 14, 3, 0.01

Weights = dict[str, Tensor]


def initial_weights() -> Weights:
    """The whole model, which a large one would read in pieces from a checkpoint."""
    shapes = {"tokens": (VOCABULARY, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, VOCABULARY)}
    for layer in range(LAYERS):
        shapes[f"{layer}.qkv"] = (HEADS, 3, WIDTH, HEAD_WIDTH)
        shapes[f"{layer}.output"] = (HEADS, HEAD_WIDTH, WIDTH)
        shapes[f"{layer}.router"] = (WIDTH, EXPERTS)
        shapes[f"{layer}.up"] = (EXPERTS, HIDDEN, WIDTH)
        shapes[f"{layer}.down"] = (EXPERTS, HIDDEN, WIDTH)
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator, dtype=torch.float64)
        for name, shape in shapes.items()
    }


def own_range(length: int, comm: rm.Communicator) -> range:
    return rm.partition(length, comm.size)[comm.rank]


def own_part(weights: Weights, mesh: rm.Mesh) -> Weights:
    pp, tp = mesh["pp"], mesh["tp"]
    heads, hidden = own_range(HEADS, tp), own_range(HIDDEN, tp)
    experts = own_range(EXPERTS, mesh["ep"])
    names = ["tokens", "places"] * (pp.rank == 0) + ["head"] * (pp.rank == pp.size - 1)
    part = {name: weights[name].clone() for name in names}
    for layer in own_range(LAYERS, pp):
        part[f"{layer}.router"] = weights[f"{layer}.router"].clone()
        for name in (f"{layer}.qkv", f"{layer}.output"):
            part[name] = weights[name][heads]
        for name in (f"{layer}.up", f"{layer}.down"):
            part[name] = weights[name][experts][:, hidden]
    return part


def normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def attention(x: Tensor, qkv: Tensor, output: Tensor, tp: rm.Communicator) -> Tensor:
    queries, keys, values = torch.einsum("btw,hnwd->nbhtd", ag.replicate(x, tp), qkv)
    future = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
    mixed = (queries @ keys.mT / HEAD_WIDTH**0.5 + future).softmax(-1) @ values
    return ag.all_reduce(torch.einsum("bhtd,hdw->btw", mixed, output), tp, replicated=True)


def mixture(x: Tensor, router: Tensor, up: Tensor, down: Tensor, mesh: rm.Mesh) -> Tensor:
    """Sends each token to the rank that has its expert, and the expert's answer back."""
    ep, tp = mesh["ep"], mesh["tp"]
    tokens = x.flatten(0, 1)
    gates, choices = (tokens @ router).softmax(-1).max(-1)
    choices, order = choices.sort()
    loads = choices.bincount(minlength=EXPERTS)
    sent = [int(loads[experts].sum()) for experts in rm.partition(EXPERTS, ep.size)]

    rows, arrived = ag.all_to_all(tokens[order], ep, counts=sent, return_counts=True)
    experts = ag.all_to_all(choices, ep, counts=sent) - own_range(EXPERTS, ep).start
    hidden = functional.gelu(torch.einsum("tw,thw->th", ag.replicate(rows, tp), up[experts]))
    answers = ag.all_reduce(torch.einsum("th,thw->tw", hidden, down[experts]), tp, replicated=True)
    answers = ag.all_to_all(answers, ep, counts=arrived)
    return (gates[:, None] * answers[order.argsort()]).view_as(x)


def stage(x: Tensor, weights: Weights, mesh: rm.Mesh) -> Tensor:
    for layer in own_range(LAYERS, mesh["pp"]):
        qkv, output, router, up, down = (
            weights[f"{layer}.{name}"] for name in ("qkv", "output", "router", "up", "down")
        )
        x = x + attention(normalize(x), qkv, output, mesh["tp"])
        x = x + mixture(normalize(x), router, up, down, mesh)
    return x


def batch_loss(weights: Weights, batch: Tensor, mesh: rm.Mesh) -> Tensor:
    """The mean loss over the whole batch, the same on every rank."""
    pp, data = mesh["pp"], mesh["dp", "ep"]
    # Ranks that hold the same weight use it on different data, so its gradients are summed.
    weights = {
        name: ag.replicate(weight, mesh["dp"] if name.endswith(("up", "down")) else data)
        for name, weight in weights.items()
    }
    microbatches = ag.split(batch, data).tensor_split(MICROBATCHES)

    # Every stage takes part in the backward of every shift, so each one's loss must depend on all
    # of them. That is why `x` is carried through idle ticks, and why zeros are added below.
    x = torch.zeros(0, LENGTH, WIDTH, dtype=torch.float64, requires_grad=True)
    losses = []
    for tick in range(MICROBATCHES + pp.size - 1):
        x = ag.shift(x, pp)
        if not 0 <= tick - pp.rank < MICROBATCHES:
            continue
        text = microbatches[tick - pp.rank]
        if pp.rank == 0:
            x = weights["tokens"][text[:, :-1]] + weights["places"] + x.sum()
        x = stage(x, weights, mesh)
        if pp.rank == pp.size - 1:
            logits = normalize(x) @ weights["head"]
            losses.append(functional.cross_entropy(logits.mT, text[:, 1:], reduction="sum"))
    loss = sum(losses, 0 * x.sum()) / batch[:, 1:].numel()
    return ag.all_reduce(loss, mesh["pp", "dp", "ep"], replicated=True)


def make_batch(step: int) -> Tensor:
    """Sequences that count up from a random start by a random stride."""
    generator = torch.Generator().manual_seed(step)
    start, stride = torch.randint(VOCABULARY, (2, BATCH, 1), generator=generator)
    return (start + (1 + stride % 3) * torch.arange(LENGTH + 1)) % VOCABULARY


def train(mesh: rm.Mesh, steps: int) -> list[float]:
    weights = own_part(initial_weights(), mesh)
    optimizer = torch.optim.Adam([each.requires_grad_() for each in weights.values()], RATE)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = batch_loss(weights, make_batch(step), mesh)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(comm: rm.Communicator) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for axis in ("pp", "ep", "tp"):
        parser.add_argument(f"--{axis}", type=int, default=1, help="ranks along this axis")
    parser.add_argument("--steps", type=int, default=61)
    options = parser.parse_args()
    losses = train(comm.mesh(pp=options.pp, dp=-1, ep=options.ep, tp=options.tp), options.steps)
    if comm.rank == 0:
        for step in range(0, options.steps, 10):
            print(f"step {step:3}  loss {losses[step]:.8f}")


if __name__ == "__main__":
    main(rm.world())

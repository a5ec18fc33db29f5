import functools
import re

import pytest

torch = pytest.importorskip("torch")

from examples import train_torch as example  # noqa: E402

pytestmark = pytest.mark.needs("torch")
functional = torch.nn.functional


def serial_loss(weights, batch):
    """With PyTorch's own layers, no pieces, and every expert run on every token."""
    normalize = functools.partial(functional.rms_norm, normalized_shape=[example.WIDTH], eps=1e-6)
    x = weights["tokens"][batch[:, :-1]] + weights["places"]
    for layer in range(example.LAYERS):
        heads = [normalize(x)[:, None] @ each for each in weights[f"{layer}.qkv"].unbind(1)]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + (mixed @ weights[f"{layer}.output"]).sum(1)
        gates = (normalize(x) @ weights[f"{layer}.router"]).softmax(-1)
        gates = gates * functional.one_hot(gates.argmax(-1), example.EXPERTS)
        experts = zip(
            gates.unbind(-1), weights[f"{layer}.up"], weights[f"{layer}.down"], strict=True
        )
        x = x + sum(
            gate[..., None] * (functional.gelu(normalize(x) @ up.T) @ down)
            for gate, up, down in experts
        )
    return functional.cross_entropy((normalize(x) @ weights["head"]).mT, batch[:, 1:])


def meshes(comm):
    """Every way to lay the ranks over the four axes, or for 16 of them the one that has all."""
    if comm.size == 16:
        return [comm.mesh(pp=2, dp=2, ep=2, tp=2)]
    sizes = range(1, comm.size + 1)
    shapes = [(pp, ep, tp) for pp in sizes for ep in sizes for tp in sizes]
    return [
        comm.mesh(pp=pp, dp=-1, ep=ep, tp=tp)
        for pp, ep, tp in shapes
        if comm.size % (pp * ep * tp) == 0
    ]


def check_gradients(comm):
    whole = {name: each.requires_grad_() for name, each in example.initial_weights().items()}
    batch = example.make_batch(0)[:7]  # On 4 ranks, some microbatches are empty.
    expected = serial_loss(whole, batch)
    expected.backward()
    for mesh in meshes(comm):
        weights = example.own_part(example.initial_weights(), mesh)
        loss = example.batch_loss({k: v.requires_grad_() for k, v in weights.items()}, batch, mesh)
        loss.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-12), mesh
        torch.testing.assert_close(
            {name: each.grad for name, each in weights.items()},
            example.own_part({name: each.grad for name, each in whole.items()}, mesh),
            rtol=0,
            atol=1e-12,
        )


@pytest.mark.ranks(4)
def test_loss_and_gradients_are_those_of_one_process(comm):
    check_gradients(comm)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.ranks(1, 3, 6, 16)
def test_the_same_on_other_meshes(comm):
    check_gradients(comm)


@pytest.mark.exhaustive
@pytest.mark.timeout(300)
def test_the_script_learns_as_one_process_does(run_example):
    weights = {name: each.requires_grad_() for name, each in example.initial_weights().items()}
    optimizer, expected = torch.optim.Adam(weights.values(), example.RATE), []
    for step in range(41):
        optimizer.zero_grad()
        loss = serial_loss(weights, example.make_batch(step))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2

    for flags in (["--pp", "2", "--tp", "2"], ["--ep", "2"]):
        run = run_example("train_torch.py", 4, *flags, "--steps", "41")
        assert run.returncode == 0, run.stderr
        losses = [float(x) for x in re.findall(r"loss (.+)", run.stdout)]
        assert losses == pytest.approx(expected[::10], abs=1e-7)

"""The GPT-2 example on a small model with random weights, which needs no download."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import gpt2

WIDTH, HEADS, LAYERS, WORDS, LENGTH = 24, 6, 2, 101, 16


@pytest.fixture
def weights(tmp_path):
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (LENGTH, WIDTH)}
    parts = {"ln_f": (WIDTH,)}
    for layer in range(LAYERS):
        parts |= {
            f"h.{layer}.ln_1": (WIDTH,),
            f"h.{layer}.ln_2": (WIDTH,),
            f"h.{layer}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{layer}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{layer}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{layer}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    drawn = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    drawn |= {name: x / 4 for name, x in drawn.items() if "c_" in name or "bias" in name}
    save_file(drawn, tmp_path / "model.safetensors")
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "vocab_size": WORDS}
    config |= {"layer_norm_epsilon": 1e-5, "eos_token_id": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return drawn


def next_token(weights, tokens):
    """In float64, with the whole model and no cache."""

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(LAYERS)):
        parts = np.hsplit(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3 * HEADS)
        mixed = []
        for queries, keys, values in (parts[head::HEADS] for head in range(HEADS)):
            odds = np.tril(np.exp(queries @ keys.T / np.sqrt(WIDTH / HEADS)))
            mixed.append(odds / odds.sum(1, keepdims=True) @ values)
        x = x + linear(np.hstack(mixed), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{layer}.mlp.c_proj")
    return int((weights["wte.weight"] @ norm(x, "ln_f")[-1]).argmax())


@pytest.mark.ranks(1, 2, 3)
def test_tokens_are_those_of_one_process_with_no_cache(comm, weights, tmp_path):
    tokens = [3, 100, 50]
    while len(tokens) < LENGTH:
        tokens.append(next_token(weights, tokens))
    assert len(set(tokens[3:])) > 4
    assert list(gpt2.GPT2(comm, tmp_path, LENGTH).generate(tokens[:3], LENGTH - 3)) == tokens[3:]

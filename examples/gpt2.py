"""Greedy decoding of GPT-2 in NumPy, with its weights cut across the ranks.

    rankmesh run -n 2 examples/gpt2.py --prompt "The moon is" --tokens 40

The rank count must divide the 12 attention heads. Each rank loads only its own heads, hidden units
and words of the vocabulary. Reading the weights is what limits speed, and each rank reads 1/n.

Needs huggingface_hub, safetensors and tokenizers. The first run downloads 550 MB.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

import rankmesh as rm

Array = NDArray[np.float32]


def fetch(comm: rm.Communicator, model: str, *files: str) -> Path:
    """A folder that holds `files`. Rank 0 downloads them, so the ranks must share a disk."""
    folder = model
    if comm.rank == 0 and not (model.startswith(("/", ".")) or Path(model).is_dir()):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(model, allow_patterns=list(files))
    return Path(comm.broadcast_object(folder))


class GPT2:
    """One rank's share of the model, and of a key-value cache for `length` positions."""

    def __init__(self, tp: rm.Communicator, folder: Path, length: int) -> None:
        self.tp, self.config = tp, json.loads((folder / "config.json").read_text())
        width, heads, layers = (self.config[key] for key in ("n_embd", "n_head", "n_layer"))
        self.words = rm.partition(self.config["vocab_size"], tp.size)[tp.rank]
        self.cache = np.empty((layers, 2, heads // tp.size, length, width // heads), np.float32)
        self.weights: dict[str, Array] = {}
        with safe_open(folder / "model.safetensors", "numpy") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name, stored = key.removeprefix("transformer."), file.get_slice(key)
                shape = stored.get_shape()
                if name.endswith((".attn.bias", ".attn.masked_bias")):
                    continue  # Causal masks that some checkpoints carry, not weights.
                if "c_attn" in name:  # Queries, keys and values lie side by side.
                    cuts = [self.share(width, start) for start in range(0, shape[-1], width)]
                    part = np.concatenate([stored[..., cut] for cut in cuts], axis=-1)
                elif "c_fc" in name:
                    part = stored[..., self.share(shape[-1])]
                elif name.endswith(("c_proj.weight", "wte.weight")):
                    part = stored[self.share(shape[0])]
                else:
                    part = stored[:]
                self.weights[name] = np.asarray(part, np.float32)

    def share(self, count: int, offset: int = 0) -> slice:
        mine = rm.partition(count, self.tp.size)[self.tp.rank]
        return slice(offset + mine.start, offset + mine.stop)

    def norm(self, x: Array, name: str) -> Array:
        x = x - x.mean(axis=-1, keepdims=True)
        x /= np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def column_parallel(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def row_parallel(self, x: Array, name: str) -> Array:
        # Every rank holds the whole bias, so it is added after the sum or it would count n times.
        return self.tp.all_reduce(x @ self.weights[f"{name}.weight"]) + self.weights[f"{name}.bias"]

    def attend(self, qkv: Array, cache: Array, start: int) -> Array:
        (_, heads, _, depth), stop = cache.shape, start + len(qkv)
        qkv = qkv.reshape(len(qkv), 3, heads, depth).transpose(1, 2, 0, 3)
        cache[:, :, start:stop] = qkv[1:]
        keys, values = cache[:, :, :stop]
        scores = qkv[0] @ keys.mT * depth**-0.5
        if stop - start > 1:  # A single new token has no future to hide.
            scores[:, np.arange(start, stop)[:, None] < np.arange(stop)] = -np.inf
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = odds @ values / odds.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(stop - start, -1)

    def next_token(self, tokens: list[int], start: int) -> int:
        """The likeliest token after `tokens`, which follow `start` positions already cached."""
        table, rows = self.weights["wte.weight"], np.array(tokens) - self.words.start
        # Each token's row is on one rank. The others contribute zeros.
        held = (rows >= 0) & (rows < len(table))
        x = self.tp.all_reduce(table.take(rows, axis=0, mode="clip") * held[:, None])
        x += self.weights["wpe.weight"][start : start + len(tokens)]
        for layer, cache in enumerate(self.cache):
            qkv = self.column_parallel(self.norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            x += self.row_parallel(self.attend(qkv, cache, start), f"h.{layer}.attn.c_proj")
            h = self.column_parallel(self.norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            gelu = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
            x += self.row_parallel(gelu, f"h.{layer}.mlp.c_proj")
        # Greedy decoding needs only each rank's best word, not all 50,257 logits.
        logits = table @ self.norm(x[-1], "ln_f")
        best = self.tp.all_gather(np.array([[logits.max(), self.words[logits.argmax()]]]))
        return int(best[best[:, 0].argmax(), 1])

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        tokens, start = prompt, 0
        for _ in range(count):
            yield (token := self.next_token(tokens, start))
            if token == self.config["eos_token_id"]:
                return
            tokens, start = [token], start + len(tokens)


def main(comm: rm.Communicator) -> None:
    parser = argparse.ArgumentParser(description="Tensor-parallel greedy decoding of GPT-2.")
    parser.add_argument("--prompt", default="Alan Turing theorized that computers would one day")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate, at most")
    parser.add_argument("--model", default="openai-community/gpt2", help="hub name or local folder")
    args = parser.parse_args()

    # The small files come first, so that a mistake shows before the long download.
    folder = fetch(comm, args.model, "config.json", "tokenizer.json")
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # Required from tokenizers 1.0 on, and absent before.
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(args.prompt).ids
    heads, context = config["n_head"], config["n_positions"]
    room = context - len(prompt)
    if comm.rank == 0:  # One rank's exit ends the job, and the message appears once.
        if heads % comm.size:
            sys.exit(f"The rank count must divide the {heads} heads, and {comm.size} does not.")
        if not 0 < len(prompt) < context:
            sys.exit(f"--prompt has {len(prompt)} tokens; it needs from 1 to {context - 1}.")
        if not 0 < args.tokens <= room:
            sys.exit(f"--tokens is {args.tokens}; this prompt leaves room for 1 to {room}.")

    model = GPT2(comm, fetch(comm, args.model, "model.safetensors"), len(prompt) + args.tokens)
    stream = model.generate(prompt, args.tokens)
    first = next(stream)  # Not timed: it reads the whole prompt, and waits for the slowest load.
    began = time.perf_counter()
    rest = list(stream)
    seconds = time.perf_counter() - began
    if comm.rank == 0:
        print(tokenizer.decode([*prompt, first, *rest]))
        if rest:
            print(f"\n{len(rest) / seconds:.1f} tokens per second with tp={comm.size}")


if __name__ == "__main__":
    main(rm.world())

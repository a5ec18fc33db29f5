"""Each rank's part in timing models on both backends: `training_rank.py ROUNDS PART...`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import rankmesh.torch  # noqa: F401

# GPT-2 small. The weights are random, which changes nothing about the time.
LAYERS, WIDTH, HEADS, WORDS, TOKENS = 12, 768, 12, 50257, 24


class Decoder:
    """Greedy decoding with a key-value cache, the weights cut over `ways` ranks as in Megatron."""

    def __init__(self, ways: int) -> None:
        share, self.heads = WIDTH // ways, HEADS // ways
        shapes = [(3 * share, WIDTH), (WIDTH, share), (4 * share, WIDTH), (WIDTH, 4 * share)]
        self.layers = [[torch.randn(shape) * 0.02 for shape in shapes] for _ in range(LAYERS)]
        self.words = torch.randn(-(-WORDS // ways), WIDTH) * 0.02
        self.cache = torch.empty(LAYERS, 2, self.heads, TOKENS, WIDTH // HEADS)

    @torch.inference_mode()
    def decode(self, group: dist.ProcessGroup | None) -> None:
        def total(x: torch.Tensor) -> torch.Tensor:
            if group:
                dist.all_reduce(x, group=group)
            return x

        token, rank = 0, group.rank() if group else 0
        for position in range(TOKENS):
            owner, row = divmod(token, len(self.words))
            x = total(self.words[row] * (owner == rank))
            for (qkv, projection, up, down), cache in zip(self.layers, self.cache, strict=True):
                parts = (qkv @ functional.layer_norm(x, [WIDTH])).view(3, self.heads, 1, -1)
                cache[:, :, position] = parts[1:, :, 0]
                mixed = functional.scaled_dot_product_attention(
                    parts[0], *cache[:, :, : position + 1]
                )
                x = x + total(projection @ mixed.view(-1))
                hidden = functional.gelu(up @ functional.layer_norm(x, [WIDTH]), approximate="tanh")
                x = x + total(down @ hidden)
            score, word = (self.words @ functional.layer_norm(x, [WIDTH])).max(0)
            best = torch.tensor([[score, word + rank * len(self.words)]])
            if group:
                own, best = best, torch.empty(group.size(), 2)
                dist.all_gather_single(best, own, group=group)
            token = int(best[best[:, 0].argmax(), 1])


def in_turns(rounds: int, contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median seconds, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds[1:]) for name, seconds in times.items()}


def time_decoding(rounds: int, groups: dict[str, dist.ProcessGroup]) -> list[str]:
    cut = Decoder(dist.get_world_size())
    whole = Decoder(1) if dist.get_rank() == 0 else None

    def alone(threads: int) -> None:
        if whole:
            torch.set_num_threads(threads)
            whole.decode(None)
            torch.set_num_threads(1)

    contenders = {name: partial(cut.decode, group) for name, group in groups.items()}
    contenders["one process, one thread"] = partial(alone, 1)
    contenders["one process, a thread for each rank"] = partial(alone, dist.get_world_size())
    seconds = in_turns(rounds, contenders)
    rows = [f"| {name} | {TOKENS / each:.1f} |" for name, each in seconds.items()]
    return ["| GPT-2 decoding | Tokens a second |", "|---|--:|", *rows]


def time_ddp(rounds: int, groups: dict[str, dist.ProcessGroup]) -> list[str]:
    def stepper(width: int, group: dist.ProcessGroup, steps: int) -> Callable[[], None]:
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        model = nn.TransformerEncoder(layer, 4)
        ddp = nn.parallel.DistributedDataParallel(model, process_group=group)
        optimizer, batch = torch.optim.SGD(ddp.parameters(), 1e-3), torch.randn(4, 32, width)

        def run() -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                ddp(batch).square().mean().backward()
                optimizer.step()

        return run

    rows = []
    for width, steps in ((128, 10), (512, 3)):
        runs = {name: stepper(width, group, steps) for name, group in groups.items()}
        ours, theirs = (1e3 * each / steps for each in in_turns(2 * rounds, runs).values())
        rows.append(
            f"| 4 layers, width {width} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x |"
        )
    return ["| DDP step, in ms | rankmesh | Gloo | Speedup |", "|---|--:|--:|--:|", *rows]


if __name__ == "__main__":
    # The default group is Gloo's, whose barrier sleeps: an idle rank must not take a core.
    dist.init_process_group("gloo")
    both = {"rankmesh": dist.new_group(backend="rankmesh"), "Gloo": dist.new_group(backend="gloo")}
    for part in sys.argv[2:]:
        table = {"decoding": time_decoding, "ddp": time_ddp}[part](int(sys.argv[1]), both)
        if dist.get_rank() == 0:
            print("", *table, sep="\n", flush=True)
    dist.destroy_process_group()

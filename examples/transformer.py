"""Trains a small transformer with stock PyTorch, data parallel by FSDP2 and tensor parallel.

    rankmesh run -n 4 examples/transformer.py --tp 2
    torchrun --nproc-per-node 4 examples/transformer.py --tp 2 --backend gloo

The backend is one word. The model learns to continue sequences that count in steps, modulo 32.
"""

import argparse
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import rankmesh as rm
import rankmesh.torch

WORDS, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 32, 16, 64, 4, 2, 48


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.before_attention(x)
        # The head count is left open, since a rank has only its own heads.
        heads = (
            layer(normal).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.before_mlp(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.words(tokens) + self.places.weight))


def sequences() -> torch.Tensor:
    first, stride = torch.randint(WORDS, (BATCH, 1)), torch.randint(1, 4, (BATCH, 1))
    return (first + stride * torch.arange(LENGTH + 1)) % WORDS


def main() -> None:
    parser = argparse.ArgumentParser(description="A transformer on a dp x tp mesh.")
    parser.add_argument("--backend", choices=["rankmesh", "gloo"], default="rankmesh")
    parser.add_argument(
        "--tp", type=int, choices=[1, 2, 4], default=1, help="tensor-parallel ranks"
    )
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    dp, rest = divmod(dist.get_world_size(), args.tp)
    if rest or BATCH % dp:
        sys.exit(f"The rank count must be --tp times a divisor of the batch size, {BATCH}.")
    mesh = rankmesh.torch.device_mesh(rm.Layout(dp=dp, tp=args.tp))

    torch.manual_seed(0)  # Every rank makes the same model and the same batches.
    model = Transformer()
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        parallelize_module(
            block, mesh["tp"], plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()}
        )
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    began = time.perf_counter()
    for step in range(1, args.steps + 1):
        own = sequences().chunk(dp)[mesh["dp"].get_local_rank()]
        loss = functional.cross_entropy(model(own[:, :-1]).flatten(0, 1), own[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == args.steps:
            dist.all_reduce(total := loss.detach(), group=mesh["dp"].get_group())
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item() / dp:.4f}")
    if dist.get_rank() == 0:
        rate = args.steps / (time.perf_counter() - began)
        print(f"{rate:.1f} steps per second with dp={dp}, tp={args.tp} on {args.backend}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Time rankmesh.autograd against torch.distributed.nn.functional on Gloo, forward and backward."""

import subprocess

import click
from libraries import HERE, LIBRARIES, loopback_only


@click.command()
@click.option("--ranks", default=2, show_default=True, type=click.IntRange(1))
@click.option("--rounds", default=9, show_default=True, type=click.IntRange(1))
def autograd(ranks: int, rounds: int) -> None:
    """Time the two in turn, in one job under torchrun."""
    command = LIBRARIES["gloo"].command(ranks, HERE / "autograd_rank.py", str(rounds))
    subprocess.run([*loopback_only(), *command], check=True)


if __name__ == "__main__":
    autograd()

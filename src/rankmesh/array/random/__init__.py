"""Random sharded arrays, whose values do not depend on the ranks or the cut."""

from rankmesh.array.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]

"""The axis orders of well-known frameworks, outermost first."""

from collections.abc import Collection

# Megatron has two orders over the same ranks, one for dense layers and one for experts.
_ORDERS: dict[str, list[tuple[str, ...]]] = {
    "megatron": [("pp", "dp", "cp", "tp"), ("pp", "edp", "ep", "etp")],
    "tensorrt-llm": [("pp", "tp", "cp")],
    "vllm": [("dp", "pp", "tp")],
    "numr": [("dp", "pp", "tp")],
    "deepspeed": [("pp", "dp", "tp")],
    "torchtitan": [("pp", "dp_replicate", "dp_shard", "cp", "tp")],
}

PRESETS = tuple(_ORDERS)


def axis_order(name: str, axes: Collection[str]) -> tuple[str, ...]:
    """The first order of the preset `name` that has all of `axes`."""
    allowed = ", ".join(map(repr, PRESETS))
    if not isinstance(name, str):
        raise TypeError(f"the preset's name must be one of {allowed}, got {name!r}")
    if name not in _ORDERS:
        raise ValueError(f"unknown preset {name!r}; the presets are {allowed}")
    orders = _ORDERS[name]
    for order in orders:
        if all(axis in order for axis in axes):
            return order
    choices = " or ".join(map(repr, orders))
    for axis in axes:
        if not any(axis in order for order in orders):
            raise ValueError(f"preset {name!r} has no axis {axis!r}; its axes are {choices}")
    raise ValueError(
        f"preset {name!r} takes the axes {choices}, got a mix: {tuple(axes)}; "
        "make the dense layout, then lay the experts over it with refactor()"
    )

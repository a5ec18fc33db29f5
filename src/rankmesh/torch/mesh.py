"""A layout as torch's DeviceMesh."""

from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankmesh.geometry import Layout
from rankmesh.torch.collectives import NAME


def device_mesh(layout: Layout, device_type: str = "cpu") -> DeviceMesh:
    """Collective: a DeviceMesh with the layout's axes and groups, on the default group's backend.

    If there is no default group yet, it makes one on this backend. The layout must have as many
    ranks as that group. `device_type` is passed on to DeviceMesh.
    """
    if not isinstance(layout, Layout):
        raise TypeError(
            "layout must be a Layout, such as Layout(dp=2, tp=2) or "
            f"Layout.preset('megatron', tp=2), not {layout!r}"
        )
    if not dist.is_initialized():
        dist.init_process_group(NAME)
    if layout.size != (size := dist.get_world_size()):
        raise ValueError(f"{layout} has {layout.size} ranks, and must have {size}")
    extents = tuple(layout.sizes.values())
    ranks = [
        layout.rank(**dict(zip(layout.axes, point, strict=True)))
        for point in product(*map(range, extents))
    ]
    return DeviceMesh(device_type, torch.tensor(ranks).reshape(extents), mesh_dim_names=layout.axes)

"""What a call says when PyTorch is recording a tensor's history, of which the call is no part."""

import os
import sys
import warnings

from rankmesh._native import find_site
from rankmesh.errors import UnsupportedError

_warned: set[tuple[bytes, int]] = set()


def warn_of_cut_gradient(is_out: bool) -> None:
    """Once for each of the program's lines."""
    site = find_site()
    if site in _warned or not sys.modules["torch"].is_grad_enabled():
        return
    problem = (
        "out requires a gradient, and autograd does not see this call overwrite it, so gradients "
        "through it will be wrong"
        if is_out
        else "x requires a gradient, and none will flow back through this call"
    )
    file, _, library = os.fsdecode(site[0]).partition(" via ")
    file, line = file.rsplit(":", 1) if library else (file, site[1])
    warnings.warn_explicit(
        f"{problem}. To train through it, make the call in a torch.autograd.Function. "
        "If that is not meant, pass a detached tensor or use torch.no_grad()",
        UserWarning,
        file,
        int(line),
    )
    _warned.add(site)


def not_traceable() -> Exception:
    return UnsupportedError(
        "torch.jit.trace cannot record a call of a communicator, and would replay its result as "
        "a constant; use torch.compile, or keep the call outside the traced function"
    )

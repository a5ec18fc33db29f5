"""The warning and the error for a call on a tensor that autograd or a tracer is recording."""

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
        f"{problem}. To train through it, use rankmesh.autograd. "
        "If that is not meant, pass a detached tensor or use torch.no_grad()",
        UserWarning,
        file,
        int(line),
    )
    _warned.add(site)


def refuse_tracing() -> None:
    """A tracer sees only PyTorch's operators, and would record the program without this call."""
    native = sys.modules["torch"]._C
    if native._is_tracing() or (
        native._len_torch_dispatch_stack()
        and native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY)
    ):
        raise UnsupportedError(
            "torch.jit.trace and make_fx cannot record this call, and the trace would leave it "
            "out; use torch.compile, or under make_fx a functional collective"
        )

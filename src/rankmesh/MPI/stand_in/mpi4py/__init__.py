"""Stands in for mpi4py in a job that was started with `rankmesh run --mpi4py`."""

import sys
from types import SimpleNamespace
from typing import NoReturn

from . import _nesting

__version__ = "4.1.2"  # Of the interface.


class _Options(SimpleNamespace):
    def __call__(self, **options: object) -> None:
        vars(self).update(options)


# Only `initialize` has an effect.
rc = _Options(
    initialize=True,
    threads=True,
    thread_level="multiple",
    finalize=None,
    fast_reduce=True,
    recv_mprobe=True,
    irecv_bufsz=32768,
    errors="exception",
)
if _nesting.is_in_another_job():
    _nesting.make_way()
else:
    sys.modules[f"{__name__}.rc"] = rc  # type: ignore[assignment]  # For `import mpi4py.rc`.


def get_config() -> dict[str, str]:
    return {}


def get_include() -> NoReturn:
    raise NotImplementedError(
        "rankmesh stands in for mpi4py's Python interface, and has no headers"
    )

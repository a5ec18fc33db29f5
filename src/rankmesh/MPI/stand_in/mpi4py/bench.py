"""Replaces itself with the installed module."""

from . import _installed

_bench = _installed.replace(f"{__package__}.bench")
if __name__ == "__main__":
    _bench.main()

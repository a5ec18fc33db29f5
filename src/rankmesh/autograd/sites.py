"""Makes a backward call seem to come from the forward call's line."""

import ast
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

Site = tuple[bytes, int]


@lru_cache(maxsize=4096)
def caller_at(site: Site) -> Callable[..., Any]:
    """`caller(function, *arguments)` has a frame at that line, for reports and for tracebacks."""
    program, via, library = os.fsdecode(site[0]).partition(" via ")
    file = program + via + library.rpartition("-packages/")[2]  # Or it would count as a library's.
    tree = ast.parse("lambda function, *arguments: function(*arguments)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=site[1], end_lineno=site[1], col_offset=-1, end_col_offset=-1)
    caller: Callable[..., Any] = eval(compile(tree, file, "eval"), {})
    return caller

"""Keeps Inductor's scheduler from reordering an operator that has an ordered effect.

Inductor files an effect's dependency under the buffer's name and looks it up under the operation's,
so its pass for peak memory is free to swap two calls.
"""

from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch._library.effects import EffectType


def keep_in_order(operator: Any) -> None:
    fallback = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph = V.graph
        first, previous = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
        results = fallback(*arguments, **keywords)
        if previous is not None:
            for each in graph.operations[first:]:
                graph.additional_star_deps[each.get_operation_name()].add(previous.get_name())
        return results

    lowering.lowerings[operator] = lower

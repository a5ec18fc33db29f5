"""Finding an operand whose memory can hold the result, as that of `a + b` can in `a + b + c`.

A new block costs a page fault for each page, which is more than the arithmetic. NumPy reuses such
operands too. A count of references alone cannot prove that nothing else will see the operand,
since compiled code may lend its only reference. So the caller's bytecode must also show that the
operand comes straight from another operator.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

LEAST_BYTES = 2**18  # Smaller blocks come from memory that the allocator has kept.


class _Probe:
    def __add__(self, other: object) -> int:
        return sys.getrefcount(self)


# What an operator sees of an operand that has no name. It depends on the version of Python.
_UNNAMED = _Probe() + None


def _is_operator(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("BINARY_OP", "UNARY_NEGATIVE") and instruction.argrepr != "[]"


@lru_cache(maxsize=1024)
def _come_from_operators(code: CodeType, offset: int) -> tuple[bool, bool]:
    """Of the left and the right operand of the instruction at that offset."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if before[-1].opname != "BINARY_OP" or before.pop().is_jump_target:
        return False, False
    right, pushed = _is_operator(before[-1]), 0
    while pushed < 1:  # Back over the instructions that push the right operand.
        last = before.pop()
        if last.is_jump_target or last.opcode in dis.hasjrel or not before:
            return False, right
        pushed += dis.stack_effect(last.opcode, last.arg)
    return pushed == 1 and _is_operator(before[-1]), right


def is_temporary(array: Any, references: int, side: int, caller: FrameType | None) -> bool:
    """`references` is the operator's own count for the array, and `side` is 0 for the left one."""
    return (
        references == _UNNAMED
        and sys.getrefcount(array._shard) == sys.getrefcount(array._shard.local) == 2
        and array._shard.local.flags.owndata
        and caller is not None
        and _come_from_operators(caller.f_code, caller.f_lasti)[side]
    )

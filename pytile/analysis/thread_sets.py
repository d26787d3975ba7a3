"""Which of a block's threads a condition lets through. A set of threads is an int, with a bit for each."""

from __future__ import annotations

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Binary, Const, Expr, Var
from pytile.ir.walk import transform, variables
from pytile.ir.warps import NARROWEST_WARP, WARP_SIZE


def everyone(threads: int) -> int:
    return (1 << threads) - 1


def admitted(condition: Expr, thread: Var, threads: int, warp_size: int = NARROWEST_WARP) -> tuple[int, bool]:
    """The threads in which it may hold, and whether it surely holds in those.

    Tracing has no target to take a `warp_size` from, so `check_fixed_layouts` checks what was built on its answers.
    """
    if isinstance(condition, Binary) and condition.op == "and":
        (left, is_left_sure), (right, is_right_sure) = (
            admitted(side, thread, threads, warp_size) for side in (condition.left, condition.right)
        )
        return left & right, is_left_sure and is_right_sure
    if variables(condition) <= {thread}:
        known = transform(condition, lambda part: Const(warp_size) if part == WARP_SIZE else part)
        try:
            holds = np.broadcast_to(evaluate(known, {thread: np.arange(threads)}), threads)
            return sum(1 << int(number) for number in np.flatnonzero(holds)), True
        except LookupError:  # it reads data
            pass
    return everyone(threads), False


def described(members: int) -> str:
    first, last = (members & -members).bit_length() - 1, members.bit_length() - 1
    return f"{'' if members.bit_count() > last - first else 'some of '}threads {first} to {last}"

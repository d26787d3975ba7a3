"""Adds the comments that head the parts of a kernel: producer, consumers, mainloop and epilogue.

Only a reader depends on these, so they are found by the look of the code and need no proof.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from pytile.ir.effects import read, written
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    AwaitPhase,
    Block,
    Comment,
    For,
    Gemm,
    If,
    Invoke,
    Loop,
    NamedBarrier,
    Parallel,
    Split,
    Stmt,
    Wait,
)
from pytile.ir.walk import blocks, map_blocks, statements
from pytile.passes.place import Setting

PRODUCER, CONSUMERS = "Producer", "Consumers"
Lines = set[tuple[str, int]]  # of the author's Python


def mark_sections(kernel: Kernel, setting: Setting) -> Kernel:
    body = _with_warps(kernel.body, range(kernel.threads))
    return replace(kernel, body=_with_loops(body, kernel.plan.persistent, set()))


def _with_warps(block: Block, threads: range) -> Block:
    """Marks the producers and the consumers, whether the compiler or the author divided the warps."""

    def arm(body: Block, group: range, kind: str | None) -> Block:
        if not (body and kind):
            return _with_warps(body, group)
        who = f"threads {group[0]} to {group[-1]}" if len(group) > 1 else f"thread {group[0]}"
        return Comment(f"{kind}: {who}"), *body

    def marked(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Split):
            return map_blocks(stmt, lambda inner: _with_warps(inner, threads))
        lower, upper = (arm(*it) for it in _arms(stmt, threads))
        return replace(stmt, lower=lower, upper=upper)

    return tuple(map(marked, block))


def specializations(block: Block, threads: range) -> Iterator[tuple[range, str]]:
    """The threads of each producer, and of each group of consumers."""
    for stmt in block:
        arms = _arms(stmt, threads) if isinstance(stmt, Split) else [(it, threads, None) for it in blocks(stmt)]
        for body, group, kind in arms:
            yield from [(group, kind)] if body and kind else specializations(body, group)


def _arms(split: Split, threads: range) -> list[tuple[Block, range, str | None]]:
    lower, upper = (CONSUMERS, PRODUCER) if split.feeds else map(_specialization, (split.lower, split.upper))
    return [
        (split.lower, range(threads.start, split.boundary), lower),
        (split.upper, range(split.boundary, threads.stop), upper),
    ]


def _specialization(arm: Block) -> str | None:
    """None for threads that wait for no others, or that are divided further."""
    if not any(isinstance(it, AwaitPhase | NamedBarrier) for it in statements(arm)):
        return None
    if _gemms(*arm):
        return CONSUMERS if _gemms(*(it for it in arm if not isinstance(it, Split))) else None
    loads = any(it.scope == "global" for it in read(*arm)) and any(it.scope == "shared" for it in written(*arm))
    return PRODUCER if loads and not _outputs(*arm) else None


def _with_loops(block: Block, is_persistent: bool, postponed: Lines) -> Block:
    """Marks the loops, and what surrounds them. The `postponed` lines store one tile during the next one's mainloop."""
    headings: dict[int, str] = {}
    marked = list(block)
    last = None  # the statement that an epilogue would follow
    for at, stmt in enumerate(block):
        if is_persistent and isinstance(stmt, For) and stmt.independent:
            headings[at] = "Tile scheduler: this persistent block takes one tile after another"
            late = _lines(*_outputs(*block[at + 1 :])) & _lines(*_outputs(stmt))
            marked[at] = replace(stmt, body=_with_loops(stmt.body, False, late))
            headings |= {at + 1: "Epilogue of the last tile"} if late else {}
        elif isinstance(stmt, For | Loop) and _is_mainloop(stmt):
            around, last = _around_mainloop(block, at, postponed)
            headings |= around
            marked[at] = replace(stmt, body=tuple(_marked_if_late(it, postponed) for it in stmt.body))
        elif _initializes_barriers(stmt):
            headings |= {} if at and _initializes_barriers(block[at - 1]) else {at: "Initialize the mbarriers"}
        elif blocks(stmt) and not isinstance(stmt, Parallel):
            marked[at] = map_blocks(stmt, lambda inner: _with_loops(inner, is_persistent, postponed))
            last = at if any(map(_is_mainloop, statements((stmt,)))) else last
    if last is not None and _outputs(*block[last + 1 :]):
        headings[last + 1] = "Epilogue"
    elif last is not None and postponed:
        headings[last + 1] = "Epilogue: the result stays in registers, to be stored during the next tile's mainloop"
    return tuple(it for at, stmt in enumerate(marked) for it in (*_heading(headings.get(at)), stmt))


def _heading(text: str | None) -> Block:
    return (Comment(text),) if text else ()


def _is_mainloop(stmt: Stmt) -> bool:
    """The innermost pipelined loop or, where none is pipelined, the innermost loop around a gemm."""
    if not isinstance(stmt, For | Loop):
        return False
    inner = [it for it in statements(stmt.body) if isinstance(it, For | Loop)]
    if any(map(_stages, inner)):
        return False
    return _stages(stmt) > 0 or (_repeats_gemms(stmt) and not any(map(_repeats_gemms, inner)))


def _repeats_gemms(loop: For | Loop) -> bool:
    """One that is unrolled in full, or that runs over independent tiles, does not count."""
    return (isinstance(loop, Loop) or (loop.unroll != 0 and not loop.independent)) and bool(_gemms(loop))


def _around_mainloop(block: Block, at: int, postponed: Lines) -> tuple[dict[int, str], int]:
    """The headings of a mainloop and of what pipelining has peeled off it, and the index at which all that ends."""
    loop = block[at]
    own, inner = _lines(loop) - postponed, _lines(*blocks(loop)[0]) - postponed
    before = list(takewhile(lambda it: _lines(it) <= own, reversed(block[:at])))
    after = list(takewhile(lambda it: _lines(it) <= own, block[at + 1 :]))
    shapes = dict.fromkeys(" x ".join(map(str, gemm.sizes)) for gemm in _gemms(loop))
    headings = {at: f"Mainloop: GEMM tiles of M x N x K = {', '.join(shapes)}" if shapes else "Mainloop"}
    if peeled := [distance for distance, it in enumerate(before, 1) if _lines(it) & inner]:
        headings[at - peeled[-1]] = "Prologue: fills the pipeline"
    if _gemms(*after):
        headings[at + 1] = "Drains the pipeline"
    return headings, at + len(after)


def _marked_if_late(stmt: Stmt, postponed: Lines) -> Stmt:
    if not (postponed and _lines(*_outputs(stmt)) & postponed):
        return stmt
    return map_blocks(stmt, lambda body: body and (Comment("Part of the previous tile's epilogue"), *body))


def _initializes_barriers(stmt: Stmt) -> bool:
    if not isinstance(stmt, If):
        return False
    calls = [it for it in statements(stmt.then) if not blocks(it)]
    return bool(calls) and all(isinstance(it, Invoke) and it.name.startswith("barrier_init") for it in calls)


def _stages(loop: For | Loop) -> int:
    return loop.stages if isinstance(loop, For) else 0


def _gemms(*block: Stmt) -> list[Gemm]:
    return [it for it in statements(block) if isinstance(it, Gemm)]


def _lines(*block: Stmt) -> Lines:
    return {(it.location.file, it.location.line) for it in statements(block) if it.location}


def _outputs(*block: Stmt) -> list[Stmt]:
    """The statements that store to global memory."""
    work = (it for it in statements(block) if not isinstance(it, Wait))
    return [it for it in work if any(use.writes and use.buffer.scope == "global" for use in it.accesses())]

"""Inserts clock reads into a lowered kernel. No pass runs afterwards, so its schedule stays as it is.

The code is cut into segments, and a read at the end of each logs the segment's site. A read costs about as much as a
few lines of scalar arithmetic, so those go with the line beside them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pytile.analysis.cost.lines import FileLine
from pytile.errors import Location
from pytile.ir.dtypes import UINT32
from pytile.ir.effects import accesses, read, written
from pytile.ir.expressions import Address, Buffer, Const, Expr, Load, Select, Var, binary
from pytile.ir.function import Kernel
from pytile.ir.statements import Atomic, AwaitPhase, Block, Declare, For, Invoke, Loop, Parallel, Stmt, Wait
from pytile.ir.walk import blocks, bound_by, jumps, map_blocks, statements, subexpressions, variables, with_locations
from pytile.passes import synchronized
from pytile.passes.history import History
from pytile.profiling.awaited import causes, is_wait, names_of
from pytile.profiling.log import Log
from pytile.profiling.tracks import Track, tracks_of

_SLIGHT = 24  # operations: fewer are not worth a read
_LONG_LOOP = 64  # iterations, where their count is not a constant


class Site(NamedTuple):
    lines: tuple[FileLine, ...]  # several, if it cannot tell them apart
    awaited: str = ""  # empty for work


class Clocked(NamedTuple):
    kernel: Kernel
    tracks: list[Track]
    sites: list[Site]  # the kernel numbers them from 1


def with_timeline(lowered: Kernel, history: History, log: Log) -> Clocked:
    """Logs every read."""
    cutter = _Cutter(lowered, history, lambda site: Invoke("log_time", log.state, (site,)), merges_arithmetic=False)
    tracks = tracks_of(synchronized(history))
    start, end = Invoke("start_timeline", log.state), Invoke("end_timeline", log.state)
    body = *_opening(log, lowered, tracks), start, *cutter.cut_kernel(), end
    return Clocked(replace(lowered, body=body), tracks, list(cutter.numbers))


def with_sums(lowered: Kernel, history: History, log: Log, timed_site: Var) -> Clocked:
    """Logs only the time of `timed_site`, and the whole.

    ptxas interleaves neighbouring lines of arithmetic, and a read between them would stop that. So they have none.
    """
    sums = Address(Buffer("time_sums", (Const(4),), UINT32, "local"), ())
    cutter = _Cutter(lowered, history, lambda at: Invoke("add_time", (sums, timed_site), (at,)), merges_arithmetic=True)
    tracks = tracks_of(synchronized(history))
    start, end = Invoke("start_sums", (sums,)), Invoke("log_sums", (*log.state, sums))
    body = Declare(sums.buffer), start, *cutter.cut_kernel(), *_opening(log, lowered, tracks), end
    return Clocked(replace(lowered, body=body), tracks, list(cutter.numbers))


def _opening(log: Log, kernel: Kernel, tracks: list[Track]) -> Block:
    track: Expr = Const(-1)
    for number, it in enumerate(tracks):
        track = Select(binary("==", kernel.thread, it.threads[0]), Const(number), track)
    return Declare(log.position), Invoke("open_log", (*log.state, log.samples, track), (len(tracks),))


class _Loads(NamedTuple):
    line: FileLine
    tensors: frozenset[Buffer]


_InFlight = dict[Buffer | Var, _Loads]  # registers that loads from global memory are filling


class _Cutter:
    def __init__(self, lowered: Kernel, history: History, read: Callable[[int], Stmt], merges_arithmetic: bool) -> None:
        self._kernel, self._read, self._merges_arithmetic = lowered, read, merges_arithmetic
        self.numbers: dict[Site, int] = {}
        self._causes = causes(lowered)
        self._own_waits = {it.location for it in statements(history.traced.body) if isinstance(it, Wait | AwaitPhase)}
        loops = _parallel_loop_lines(synchronized(history))
        self._lines = {it: _line(loops.get(at, at)) for it, at in with_locations(lowered.body, lowered.location)}

    def cut_kernel(self) -> Block:
        return *self.cut(self._kernel.body, {}), self.read(Site((_line(self._kernel.location),)))

    def cut(self, block: Block, in_flight: _InFlight) -> Block:
        """A slight segment at its end runs on into whatever comes next."""
        result: list[Stmt] = []
        segment: Counter[FileLine] = Counter()
        accessing: set[FileLine] = set()  # the lines that do more than arithmetic

        def end_segment(least: int = _SLIGHT) -> None:
            if segment.total() >= least:
                lines = sorted(line for line, count in segment.items() if count >= min(_SLIGHT, max(segment.values())))
                result.append(self.read(Site(tuple(lines))))
            segment.clear()

        for stmt in block:
            line, is_cut = self._line_of(stmt), self._has_segments(stmt)
            # A wait inside a loop would be logged in each iteration, so it comes before the loop.
            due = [] if is_cut and not isinstance(stmt, For | Loop) else _due(stmt, line, in_flight)
            if due or is_cut or is_wait(stmt) or jumps(stmt):
                end_segment()
                result += self._await(due, in_flight)
            if is_wait(stmt):
                result += stmt, self.read(self._site_of_wait(stmt))
            elif is_cut:
                result.append(map_blocks(stmt, lambda inner: self.cut(inner, dict(in_flight))))
            else:
                own = Counter({line: _operations(stmt)})
                merged = segment + own
                accessing |= set() if _is_arithmetic(stmt) else {line}
                is_shared = self._merges_arithmetic and accessing.isdisjoint(merged)
                if not is_shared and merged.total() - max(merged.values(), default=0) >= _SLIGHT:
                    end_segment(1)
                segment += own
                result.append(stmt)
                _note_loads(stmt, line, in_flight)
        end_segment()
        return tuple(result)

    def read(self, site: Site) -> Stmt:
        return self._read(self.numbers.setdefault(site, len(self.numbers) + 1))

    def _await(self, due: list[Buffer | Var], in_flight: _InFlight) -> Block:
        result: list[Stmt] = []
        for line in dict.fromkeys([in_flight[it].line for it in due]):
            arrived = {it: in_flight.pop(it).tensors for it, loads in list(in_flight.items()) if loads.line == line}
            result += (Invoke("await_loads", (_whole(it),)) for it in due if it in arrived)
            result.append(self.read(Site((line,), f"loads from {names_of(frozenset().union(*arrived.values()))}")))
        return tuple(result)

    def _site_of_wait(self, wait: Stmt) -> Site:
        """A wait that the compiler added is a cost of the lines that it waits for."""
        text, starters = self._causes[wait]
        charged = starters if starters and wait.location not in self._own_waits else [wait]
        return Site(tuple(sorted({self._lines[it] for it in charged})), text)

    def _has_segments(self, stmt: Stmt) -> bool:
        """Whether it holds a wait, or several lines that are each worth a read."""
        inner = [it for block in blocks(stmt) for it in block]
        if any(is_wait(it) or self._has_segments(it) for it in inner):
            return True
        return len({self._line_of(it) for it in inner if _operations(it) >= _SLIGHT}) > 1

    def _line_of(self, stmt: Stmt) -> FileLine:
        """A loop or a branch has its body's line, if that is only one."""
        lines = {self._lines[it] for it in statements((stmt,)) if not blocks(it)}
        return lines.pop() if len(lines) == 1 else self._lines[stmt]


def _line(location: Location | None) -> FileLine:
    return (location.file, location.line) if location else ("<kernel>", 0)


def _parallel_loop_lines(kernel: Kernel) -> dict[Location | None, Location | None]:
    """The lines of a parallel loop's body alternate for each element, so only the whole loop can be timed."""
    found: dict[Location | None, Location | None] = {}
    for loop in (it for it in statements(kernel.body) if isinstance(it, Parallel) and it.location):
        inner = [it.location for it in statements(loop.body) if it.location]
        others = {_line(it): it for it in inner if _line(it) != _line(loop.location)}
        found |= dict.fromkeys([loop.location, *inner], others.popitem()[1] if len(others) == 1 else loop.location)
    return found


def _operations(stmt: Stmt) -> int:
    """Roughly, of one thread."""
    own = sum(not isinstance(it, Const | Var | Load | Address) for it in subexpressions(stmt))
    inner = sum(_operations(it) for block in blocks(stmt) for it in block)
    match stmt:
        case For(extent=Const(count)):
            return int(count) * max(inner, 1)
        case For() | Loop():
            return _LONG_LOOP * max(inner, 1)
        case Atomic():
            return _SLIGHT
        case Invoke() if stmt.imported or stmt.matrices or stmt.member or stmt.intrinsic.deferred:
            return _SLIGHT
    return own + inner + (_SLIGHT // 4) * sum(it.buffer.scope == "global" for it in accesses(stmt) if not inner)


def _is_arithmetic(stmt: Stmt) -> bool:
    return not any(it.deferred or it.buffer.scope in ("global", "shared") for it in accesses(stmt))


def _note_loads(stmt: Stmt, line: FileLine, in_flight: _InFlight) -> None:
    """Follows a loaded value through the moves of its own line."""
    tensors = {it.buffer for it in accesses(stmt) if it.buffer.scope == "global" and it.mode != "write"}
    tensors.update(*(in_flight[it].tensors for it in _uses(stmt) & in_flight.keys()))
    inner = {it.buffer for it in statements((stmt,)) if isinstance(it, Declare)}
    filled: list[Buffer | Var] = [it for it in written(stmt) - inner if it.scope in ("local", "fragment")]
    for it in filled + list(() if blocks(stmt) else bound_by(stmt)):
        in_flight.pop(it, None)
        if tensors:
            in_flight[it] = _Loads(line, frozenset(tensors))


def _due(stmt: Stmt, line: FileLine, in_flight: _InFlight) -> list[Buffer | Var]:
    """The loads of other lines that it would stall on."""
    uses = _uses(stmt) if in_flight else set()
    return [it for it, loads in in_flight.items() if it in uses and loads.line != line]


def _uses(stmt: Stmt) -> set[Buffer | Var]:
    return {*read(stmt), *(var for it in statements((stmt,)) for var in variables(it))}


def _whole(holder: Buffer | Var) -> Expr:
    return holder if isinstance(holder, Var) else (Address if holder.shape else Load)(holder, ())
